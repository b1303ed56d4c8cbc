"""What users stored with a release must open in every later one.

Each numbered directory in `stored` was written by the release that introduced its format versions,
and each `mixed-case` one by the release in its name. None is ever written again. Release 0.2.0
could publish a version with mixed-case columns only if their `input_name` was lower-case, so its
store has those and its run does not.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from ffm_model.storage import checkpoint
from pipelines import FfmError, explain, predict, retrain, rollback, train, versions
from tests.helpers import read_named_rows
from tests.retraining_deployment import apply_large_data_policy

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(path.name for path in STORED.glob("*") if path.name.isdigit()))
def stored(request, tmp_path):
    """A sample of every format, including an interrupted run."""
    return shutil.copytree(STORED / request.param, tmp_path / "stored")


@pytest.fixture(params=sorted(path.parent.name for path in STORED.glob("*/store")))
def stored_deployment(request, tmp_path):
    """Any sample that has a store, with its configuration and data."""
    return shutil.copytree(STORED / request.param, tmp_path / "stored")


def assert_scores_equal(model, input_path, scores_path):
    expected = pd.read_csv(scores_path).probability
    scores = predict(model, pd.read_csv(input_path)).probability
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    [row] = explain(model, input_path, rows=1)["rows"]
    assert row["probability"] == pytest.approx(expected[0], abs=1e-6)


def test_records_are_read_and_trained_on(stored):
    assert read_named_rows(stored / "run")[0] == pytest.approx(
        {"user=u0": 1, "tags=a": 0.5**0.5, "tags=b": 0.5**0.5, "age in [-inf, 20)": 1}
    )
    assert train(stored / "run")["best"]["valid_auc"] == 1


def test_an_interrupted_runs_checkpoint_is_resumed(stored, caplog):
    earlier = checkpoint.read_header(str(stored / "run/.unfinished-train/.checkpoint")).history
    caplog.set_level("INFO", "ffm_model")
    metrics = train(stored / "run", l2=0.02, k=2, epochs=2)
    assert "Resuming from the checkpoint at epoch 0.5." in caplog.text
    assert metrics["best"]["valid_loss"] < earlier.best_step.valid_loss


def test_a_model_gives_the_scores_that_it_gave(stored_deployment):
    input_path = stored_deployment / "2027-01-01.csv"
    assert_scores_equal(stored_deployment / "store/1", input_path, stored_deployment / "scores.csv")


def test_a_mixed_case_run_is_scored_and_trained_again(tmp_path):
    sample = shutil.copytree(STORED / "0.2.0-mixed-case", tmp_path / "stored")
    assert_scores_equal(sample / "run", sample / "2027-01-01.csv", sample / "run-scores.csv")
    assert train(sample / "run", k=2, l2=0.02, epochs=3)["best"]["valid_auc"] == 1


def test_a_store_continues_warm_and_rolls_back(stored_deployment):
    if not (stored_deployment / "2027-01-02.csv").exists():
        shutil.copy(stored_deployment / "2027-01-01.csv", stored_deployment / "2027-01-02.csv")
    store = stored_deployment / "store"
    holdout_rows = sum(pq.read_metadata(path).num_rows for path in store.glob("_runs/1/*.parquet"))
    with apply_large_data_policy():
        assert retrain(stored_deployment / "nightly.yaml", "2027-01-02").start == "warm"
    metrics = json.loads((store / "_runs/2/metrics.json").read_text())
    assert metrics["rows"]["used"] == 200 + holdout_rows
    rollback(store)
    assert [record.start for record in versions(store)] == ["cold", "warm", "rollback"]


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("run/records/manifest.json", lambda directory: train(directory / "run")),
        ("run/.unfinished-train/.checkpoint", lambda directory: train(directory / "run", l2=0.02)),
        ("store/1/assets.extra/ffm.json", lambda directory: explain(directory / "store")),
        ("store/1/assets.extra/version.json", lambda directory: versions(directory / "store")),
    ],
)
def test_an_unknown_format_version_is_refused(stored, name, use):
    data = (stored / name).read_bytes()
    version = json.loads(data.partition(b"\n")[0])["format_version"]
    (stored / name).write_bytes(
        data.replace(b'"format_version":%d' % version, b'"format_version":99', 1)
    )
    with pytest.raises(FfmError, match=r"format version 99.*Upgrade"):
        use(stored)
