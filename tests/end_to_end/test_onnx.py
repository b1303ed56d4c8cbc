"""`ffm export`, on a model with every field type that ONNX can express."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from ffm_model import load
from ffm_model.config.manifest import MODEL_ONNX_FILE
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.export.onnx import families
from ffm_model.inference.onnx_export import export_onnx
from pipelines import FfmError, export, fit
from pipelines.cli.main import main
from pipelines.scoring.export import check_onnx_support
from tests.ffm_model.export.onnx.helpers import score_onnx
from tests.helpers import MIXED_SCHEMA, call, make_mixed_rows, write_csv
from tests.retraining_deployment import SCHEMA as SITE_SCHEMA
from tests.retraining_deployment import make_day_rows

ROOT = Path(__file__).parents[2]
SCHEMA = MIXED_SCHEMA | {
    "negative_sampling": 0.5,
    "fields": MIXED_SCHEMA["fields"]
    | {
        "item id": "categorical",
        "slot": {"type": "numeric", "encoding": "token", "training_only": True},
        "user_genres": {"cross": ["user", "genres"]},
    },
}
ROWS = make_mixed_rows(300, seed=1, with_edge_cases=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that also holds its `model.onnx`."""
    directory = tmp_path_factory.mktemp("onnx")
    train = write_csv(directory / "train.csv", make_mixed_rows(1500, seed=0))
    run = directory / "run"
    fit(SCHEMA, train, run, epochs=3, l2=0.02, smooth=False, threads=1)
    assert main(["export", f"--model={run}", "--format=onnx", f"--output={run}/model.onnx"]) == 0
    return run


@pytest.fixture(scope="module")
def predictor(run):
    return load(run)


def assert_equal_to_predict(predictor, onnx_path, rows):
    expected = predictor.predict(pd.DataFrame(rows).astype(str))[predictor.output]
    scores = score_onnx(onnxruntime.InferenceSession(onnx_path), predictor.schema, rows)
    assert expected.std() > 0.05
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)
    return scores


def test_scores_equal_predicts_and_a_rejected_row_is_nan(run, predictor):
    invalid_rows = [ROWS[0] | {"when": "2026-02-30"}, ROWS[0] | {"words": "w1:2 w2"}]

    scores = assert_equal_to_predict(predictor, run / "model.onnx", invalid_rows + ROWS)

    assert np.flatnonzero(np.isnan(scores)).tolist() == [0, 1]


def test_the_model_is_standard_and_has_the_signatures_inputs(run):
    model = onnx.load(run / "model.onnx")
    input_names = Schema.load(SCHEMA).input_names
    properties = {entry.key: entry.value for entry in model.metadata_props}

    onnx.checker.check_model(model, full_check=True)
    assert {opset.domain for opset in model.opset_import} == {"", "ai.onnx.ml"}
    assert [value.name for value in model.graph.input] == list(input_names.values())
    assert [value.name for value in model.graph.output] == ["probability"]
    assert json.loads(properties["ffm.inputs"]) == input_names
    assert "NaN" in properties["ffm.caller_normalization"]


def test_columns_of_unequal_length_are_an_error(run):
    session = onnxruntime.InferenceSession(run / "model.onnx")
    inputs = {
        value.name: np.array(["", ""], object) if "string" in value.type else np.zeros(2)
        for value in session.get_inputs()
    }
    for name, column in inputs.items():
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            session.run(None, inputs | {name: column[:1]})


def test_a_large_model_uses_external_data(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr("ffm_model.export.onnx.model.MAX_FILE_BYTES", 0)

    export_onnx(predictor, f"{tmp_path}/first/large.onnx")

    directory = (tmp_path / "first").rename(tmp_path / "moved")
    assert {path.name for path in directory.iterdir()} == {"large.onnx", "large.onnx.data"}
    assert_equal_to_predict(predictor, directory / "large.onnx", ROWS)


def test_a_failed_verification_leaves_the_output_unchanged(predictor, tmp_path, monkeypatch):
    build_ffm = families.LOGIT_BUILDERS["ffm"]
    monkeypatch.setitem(families.LOGIT_BUILDERS, "ffm", lambda *args: build_ffm(*args) + 1e-3)
    (tmp_path / "model.onnx").write_text("previous")

    with pytest.raises(FfmError, match="failed verification"):
        export_onnx(predictor, f"{tmp_path}/model.onnx")

    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_too_many_tokens_are_rejected_with_the_largest_field(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr("ffm_model.export.onnx.model.MAX_KEY_BYTES", 100)
    with pytest.raises(FfmError, match="Shrink field 'user_genres'"):
        export_onnx(predictor, f"{tmp_path}/model.onnx")


def test_a_bad_output_or_format_is_rejected(run):
    with pytest.raises(FfmError, match="is a directory"):
        export(run, run)
    with pytest.raises(FfmError, match="The format is 'pmml'"):
        export(run, run / "model.pmml", format="pmml")


def test_what_onnx_cannot_express_is_rejected_by_name():
    fields = {
        "probability": "numeric",
        "site": {"type": "categorical", "hash_buckets": 8},
        "pair": {"cross": ["site", "probability"], "hash_buckets": 8},
    }
    schema = Schema.load({"label": "y", "derive": "features.py:derive", "fields": fields})

    with pytest.raises(FfmError) as error:
        check_onnx_support(schema, Settings())

    for name in ("'site' has hash_buckets", "'pair'", "features.py:derive", "'probability'"):
        assert name in str(error.value)


def test_a_missing_library_gives_the_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(FfmError, match=re.escape("[onnx]")):
        export(run, run / "model.onnx")


def test_retraining_writes_onnx_into_the_version(deployment):
    hashed_fields = SITE_SCHEMA["fields"] | {"user": {"type": "categorical", "hash_buckets": 8}}
    deployment.write(4)
    deployment.configure(SITE_SCHEMA | {"fields": hashed_fields}, onnx=True)
    with pytest.raises(FfmError, match="'user' has hash_buckets"):
        deployment.retrain(4)

    deployment.configure(onnx=True)
    assert deployment.retrain(4).start == "warm"

    assert_equal_to_predict(
        load(deployment.store), deployment.store / "2" / MODEL_ONNX_FILE, make_day_rows(5, 100)
    )


@pytest.mark.package
def test_the_java_example_gives_predicts_scores(tmp_path):
    """The model has the fields of the first guide, which the example's request is for."""
    fields = {name: SCHEMA["fields"][name] for name in ("user", "age", "genres")}
    rows = pd.DataFrame(make_mixed_rows(1500, seed=0))
    rows["item"] = "i" + rows["item id"].astype(str)
    schema = {"label": "click", "fields": fields | {"item": "categorical"}}
    fit(schema, rows, tmp_path / "run", epochs=3, l2=0.02, smooth=False)
    export(tmp_path / "run", tmp_path / "model.onnx")
    project = shutil.copytree(ROOT / "examples/java", tmp_path / "java")
    request = {
        "user": ["u2", "u2", "new-user"],
        "age": [31, 31, None],
        "item": ["i3", "i4", "i4"],
        "genres": ["Comedy", "Comedy|Drama", ""],
    }

    output = call(
        project, "mvn", "-B", "-q", "compile", "exec:exec", f"-Dmodel={tmp_path}/model.onnx"
    )

    scores = [float(score) for score in re.findall(r"\bi\d (\S+)", output)]
    expected = load(tmp_path / "run").predict(request)["probability"]
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)
