"""Inputs that a model must score correctly or reject, whichever interface they arrive through."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ffm_model import load
from pipelines import FfmError, fit
from pipelines.runtime.tft_internals import tft

FIELDS = {
    "hour": "hour",
    "flag": {"type": "categorical", "candidate": True},
    "id": {"type": "numeric", "encoding": "token"},
    "ratio": {"type": "numeric", "edges": [1 / 3, 0.7, 100_000_003]},
}
MILLISECONDS = 1_798_859_050_000  # 2027-01-02 03:04:10 UTC
ROW = {"ts": MILLISECONDS, "flag": "1", "id": 7, "ratio": 0.7}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng = np.random.default_rng(0)
    hours = rng.integers(4, size=600)
    flags = rng.integers(2, size=600)
    columns = {
        "ts": MILLISECONDS + 3_600_000 * hours,
        "flag": flags,
        "id": rng.choice([7, 100_000_001, 0.123456789], size=600),
        "ratio": rng.random(600),
        "y": (rng.random(600) < (hours + 2 * flags) / 6).astype(int),
    }
    schema = {"label": "y", "time": {"column": "ts", "format": "epoch_ms"}, "fields": FIELDS}
    directory = tmp_path_factory.mktemp("run")
    fit(schema, columns, directory, valid=columns, k=2, epochs=3, l2=0.02, smooth=False)
    return directory


def score_row(predictor, **changes):
    columns = {name: [value] for name, value in (ROW | changes).items()}
    return predictor.predict(columns)["probability"][0]


def test_a_timestamp_is_read_in_the_unit_of_the_time_format(run):
    predictor = load(run)

    score = score_row(predictor, ts=pd.Timestamp("2027-01-02 03:04:10"))

    assert score == score_row(predictor) != score_row(predictor, ts=None)


def test_a_field_trained_on_0_and_1_takes_booleans(run):
    predictor = load(run)

    assert score_row(predictor, flag=True) == score_row(predictor, flag=1)
    assert score_row(predictor, flag=False) == score_row(predictor, flag=0)
    assert score_row(predictor, flag=True) != score_row(predictor, flag=False)


@pytest.mark.parametrize("signature", ["serving_default", "rank", "explain"])
def test_a_signature_fails_on_an_unreadable_time_and_takes_a_missing_one(mixed_run, signature):
    function = tf.saved_model.load(str(mixed_run / "model")).signatures[signature]
    inputs = {
        name: tf.constant([""] if spec.dtype == tf.string else [np.nan], spec.dtype)
        for name, spec in function.structured_input_signature[1].items()
    }
    assert 0 < function(**inputs)["probability"][0] < 1

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Column when .*2027-02-30"):
        function(**inputs | {"when": tf.constant(["2027-02-30"])})


def test_tf_transform_gives_the_models_ids_or_fails(run):
    output = tft.TFTransformOutput(str(run / "transform"))

    def transform(**changes):
        row = ROW | {"ts": np.nan} | changes
        tensors = {
            name: tf.constant([value], tf.string if name == "flag" else tf.float32)
            for name, value in row.items()
        }
        ids = output.transform_raw_features(tensors)["ids"][0]
        return [load(run).model.features.get_feature_name(index) for index in ids.numpy()]

    assert transform() == ["hour is missing", "flag=1", "id=7", "ratio in [0.7, 100000003)"]
    assert transform(ratio=1e9)[-1] == "ratio in [100000003, inf)"
    for column, value in [
        ("id", 100_000_001),
        ("id", 0.123456789),
        ("ratio", 1 / 3),
        ("ratio", 100_000_002),
        ("ts", MILLISECONDS),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"too few digits.*\[{column}\]"):
            transform(**{column: value})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang(run):
    predictor = load(run)
    context = multiprocessing.get_context("fork")
    messages = context.Queue()

    def use_model():
        for call in (lambda: score_row(predictor), lambda: load(run)):
            try:
                messages.put(str(call()))
            except FfmError as error:
                messages.put(str(error))

    child = context.Process(target=use_model)
    child.start()
    try:
        assert all("'spawn'" in messages.get(timeout=60) for _ in range(2))
    finally:
        child.kill()
        child.join()
    assert 0 < score_row(predictor) < 1


@pytest.mark.slow
def test_a_model_that_is_open_at_exit_prints_no_error(run):
    columns = {name: [value] for name, value in ROW.items()}
    # A reference from TensorFlow's modules keeps the model alive until they are torn down.
    script = (
        "import ffm_model, tensorflow as tf; from tensorflow.python.client import session; "
        f"tf.model = session.model = ffm_model.load({str(run)!r}); tf.model.predict({columns})"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"Exception ignored" not in process.stderr
