import pytest
import tensorflow as tf

from pipelines import FfmError
from pipelines.preprocessing.features.tracing import load_schema


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda c: {"x": c["y"] + 1}, "is the label"),
        (lambda c: {"other": c["a"] + 1}, "no field uses"),
        (lambda c: {"x": c["a"] + tf.random.uniform([], dtype=tf.float64)}, "RandomUniform"),
        (lambda c: {"x": tf.reduce_sum(c["a"] + 1)}, r"dense tensor \[batch\]"),
        (lambda c: {"x": c["a"] + undefined}, "NameError"),  # noqa: F821
    ],
)
def test_a_derive_that_cannot_work_is_rejected(function, message):
    with pytest.raises(FfmError, match=message):
        load_schema({"label": "y", "derive": function, "fields": {"x": "numeric"}})


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"cross": ["a", "usr"]}, "not a field"),
        ({"cross": ["a", "v"]}, "cannot cross 'v'"),
        ({"type": "categorical", "column": "y"}, "is the label"),
        ({"type": "categorical", "column": "a", "training_only": True}, "nothing else reads"),
        ({"type": "categorical", "reference": "1"}, "would be ignored"),
    ],
)
def test_fields_that_are_incompatible_are_rejected(field, message):
    fields = {"a": "categorical", "v": {"type": "numeric", "encoding": "value"}, "f": field}
    with pytest.raises(FfmError, match=message):
        load_schema({"label": "y", "fields": fields})
