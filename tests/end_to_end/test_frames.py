import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

import ffm_model
from ffm_model.export.model import Model
from pipelines import FfmError, evaluate, explain, init, predict, preprocess
from tests.helpers import MIXED_SCHEMA, make_mixed_rows, read_csv, read_record_rows, write_csv

READERS = {
    "pandas": lambda path: pd.read_csv(path).astype({"user": "category"}),
    "polars": lambda path: pl.read_csv(path).cast({"user": pl.Categorical}),
    "arrow": pyarrow.csv.read_csv,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("frames") / "d.csv", make_mixed_rows(300, seed=3))


@pytest.fixture(scope="module")
def file_scores(mixed_run, path):
    predict(mixed_run, path, path.with_name("out.csv"))
    return [float(row["probability"]) for row in read_csv(path.with_name("out.csv"))]


@pytest.fixture(scope="module")
def file_metrics(mixed_run, path):
    return evaluate(mixed_run, path)


@pytest.mark.parametrize("library", READERS)
def test_a_frame_scores_as_its_file_and_returns_a_frame_of_the_same_type(
    library, mixed_run, path, file_scores, file_metrics
):
    frame = READERS[library](path)
    result = predict(mixed_run, frame, keep=["age"])
    assert type(result) is type(frame)
    assert pa.table(result).column_names == ["age", "probability", "reason"]
    assert pa.table(result)["age"].equals(pa.table(frame)["age"])
    np.testing.assert_allclose(result["probability"], file_scores, atol=1e-6)
    assert evaluate(mixed_run, frame) == file_metrics


def test_pandas_keeps_its_index_and_its_mixed_and_missing_cells(mixed_run, path, file_scores):
    frame = pd.read_csv(path).set_index(np.arange(300)[::-1] // 2)
    frame["item id"] = [str(item) if item % 2 else float(item) for item in frame["item id"]]
    frame["genres"] = [cell.split("|") if "|" in str(cell) else cell for cell in frame["genres"]]
    frame["age"] = ["old", *frame["age"][1:]]
    frame["unused"] = object()
    result = predict(mixed_run, frame)
    assert result.index.equals(frame.index)
    assert result.reason.iloc[0] == "'age' is not a number"
    np.testing.assert_allclose(result.probability, [np.nan, *file_scores[1:]], atol=1e-6)
    assert len(predict(mixed_run, frame[:0])) == 0
    with pytest.raises(FfmError, match="The frame has no column 'user'"):
        predict(mixed_run, frame.drop(columns="user"))
    with pytest.raises(FfmError, match="None of the 1 rows"):
        predict(mixed_run, frame[:1])


def test_every_command_takes_a_frame(mixed_run, path, tmp_path, file_scores):
    frame = pd.read_csv(path)
    file_manifest = preprocess(MIXED_SCHEMA, path, tmp_path / "file", path)
    frame_manifest = preprocess(MIXED_SCHEMA, frame, tmp_path / "frame", frame)
    assert frame_manifest.rows == file_manifest.rows
    for split in ("train", "valid"):
        assert read_record_rows(tmp_path / "frame", split) == read_record_rows(
            tmp_path / "file", split
        )
    assert init(frame, "click") == init(path, "click")
    [row] = explain(mixed_run, frame, rows=1)["rows"]
    assert row["probability"] == pytest.approx(file_scores[0], abs=1e-5)
    assert predict(mixed_run, frame, tmp_path / "out.csv").used == 300


def test_an_input_that_is_not_a_frame_is_rejected_by_type_name(mixed_run, path):
    frame = pd.read_csv(path)
    model = ffm_model.load(mixed_run)
    for non_frame in (frame.user, frame.to_numpy(), pl.scan_csv(path)):
        for call in (model.predict, lambda rows: evaluate(mixed_run, rows)):
            with pytest.raises(FfmError, match=f"A {type(non_frame).__name__} is not a frame"):
                call(non_frame)
    with pytest.raises(FfmError, match="'when' is one value"):
        model.predict(frame.iloc[0].to_dict())


def test_a_loaded_model_gives_each_fields_tokens_and_weights(mixed_run):
    table = ffm_model.load(mixed_run).features("genres")
    weights = Model(str(mixed_run / "model")).read_weights()
    assert table.feature[:2].tolist() == ["genres is missing", "genres is unseen"]
    assert set(table.token.dropna()) == {"Comedy", "Drama", "Action", "<b>Noir</b>"}
    np.testing.assert_array_equal(table.linear, weights["linear"][table.index])
    np.testing.assert_array_equal(np.stack(table.latent), weights["latent"][table.index])


LIBRARY_SCRIPT = """
import os, sys
import pandas as pd
import ffm_model
run, path = sys.argv[1:]
print(ffm_model.load(run).predict(pd.read_csv(path)).probability[0], "apache_beam" in sys.modules)
import pipelines, tensorflow as tf
pipelines.fit
print(tf.keras.version()[0], {"TF_USE_LEGACY_KERAS", "TF_CPP_MIN_LOG_LEVEL"} & set(os.environ))
"""


def test_the_library_needs_no_beam_to_score_and_does_not_configure_keras_or_logging(
    mixed_run, path, file_scores, monkeypatch
):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS")
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    output = subprocess.check_output([sys.executable, "-c", LIBRARY_SCRIPT, mixed_run, path])
    score, *other_words = output.decode().split()
    assert float(score) == pytest.approx(file_scores[0], abs=1e-6)
    assert other_words == ["False", "3", "set()"]
