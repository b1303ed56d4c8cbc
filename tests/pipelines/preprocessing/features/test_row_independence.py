import numpy as np
import pytest
import tensorflow as tf

from ffm_model.decoding.decode import DecodeOptions, decode_block
from ffm_model.decoding.frames import read_frame
from pipelines import FfmError, preprocess
from pipelines.preprocessing.features.row_independence import check_row_independence
from pipelines.preprocessing.features.tracing import load_schema

ROW_COUNT = 500
COLUMNS = {
    "price": np.where(np.arange(ROW_COUNT) == 77, np.nan, np.arange(ROW_COUNT) % 13),
    "tags": ["a b c"[: 1 + index % 5] for index in range(ROW_COUNT)],
    "y": np.arange(ROW_COUNT) % 2,
}


def zero_nan(numbers):
    return tf.where(tf.math.is_nan(numbers), np.float64(0), numbers)


def impute_maximum(price, tags):
    return tf.where(tf.math.is_nan(price), tf.reduce_max(zero_nan(price)), price)


BATCH_DEPENDENT = {
    "centering": lambda price, tags: price - tf.reduce_mean(zero_nan(price)),
    "scaling": lambda price, tags: price / tf.reduce_max(zero_nan(price)),
    "imputation": impute_maximum,
    "running total": lambda price, tags: tf.cumsum(zero_nan(price)),
    "previous row": lambda price, tags: tf.roll(price, 1, 0),
    "factorizing": lambda price, tags: tf.unique(tags).idx,
    "filtering": lambda price, tags: tf.boolean_mask(price, price > 3),
}
ROW_WISE = {
    "arithmetic": lambda price, tags: tf.math.log1p(tf.cast(price, tf.float32)),
    "ragged reduction": lambda price, tags: tf.reduce_sum(
        tf.strings.length(tf.strings.split(tags)), axis=1
    ),
}


def make_schema(function):
    def derive(columns):
        return {"made": function(columns["price"], columns["tags"])}

    fields = {"made": {"type": "numeric", "edges": [0]}, "price": "numeric"}
    return {"label": "y", "derive": derive, "fields": fields}


def check_function(function):
    request = DecodeOptions(load_schema(make_schema(function)))
    [raw] = read_frame(COLUMNS, request.selection, None)
    return check_row_independence(decode_block(raw, request).block, request.schema)


@pytest.mark.parametrize("name", BATCH_DEPENDENT)
def test_a_derive_that_reads_other_rows_is_rejected(name):
    with pytest.raises(FfmError, match="computes 'made' from other rows"):
        check_function(BATCH_DEPENDENT[name])


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_row_wise_derive_is_accepted(name):
    assert check_function(ROW_WISE[name]) is None


def test_preprocess_runs_the_check(tmp_path):
    with pytest.raises(FfmError, match="from other rows"):
        preprocess(make_schema(BATCH_DEPENDENT["centering"]), COLUMNS, tmp_path)
