import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest

from ffm_model import load
from ffm_model.config.errors import FfmError
from ffm_model.storage.records import read_manifest
from pipelines import Preprocess, fit, preprocess
from tests.delayed_log import DELAYED_SCHEMA, DelayedLog


def get_calibration(run, log):
    scores = load(run).predict(log.get_snapshot()[["shop", "device"]])["probability"]
    return scores.mean() / log.final_labels.mean()


def test_fit_is_calibrated_on_final_labels(delayed_run):
    run, log, metrics = delayed_run
    assert log.get_snapshot(7)["bought"].mean() < 0.8 * log.final_labels.mean()
    assert get_calibration(run, log) == pytest.approx(1, abs=0.03)
    probabilities = log.probabilities
    entropies = -probabilities * np.log(probabilities) - (1 - probabilities) * np.log1p(
        -probabilities
    )
    assert metrics["best"]["valid_loss"] == pytest.approx(entropies.mean(), rel=0.05)


def test_report_shows_the_delay_distribution(delayed_run):
    run, log, _ = delayed_run
    median = read_manifest(str(run)).delays.get_quantile(0.5)
    assert median == pytest.approx(np.median(log.delay_days), rel=0.05)
    assert f"<td>50%</td><td>{median:.3g}</td>" in (run / "report.html").read_text()


def test_fit_is_calibrated_with_weights_and_negative_sampling(tmp_path):
    log = DelayedLog(7, 12_000, "log-normal")
    rows = log.get_snapshot(7).assign(value=1 + log.devices)
    schema = DELAYED_SCHEMA | {"weight": "value", "negative_sampling": 0.3}
    fit(schema, rows, tmp_path / "run", model="linear", epochs=4)
    assert get_calibration(tmp_path / "run", log) == pytest.approx(1, abs=0.03)


def test_each_beam_input_has_its_own_observation_time(tmp_path):
    log = DelayedLog(6, 6000)
    snapshots = {"train": log.get_snapshot(6), "valid": log.get_snapshot()}
    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        inputs = {
            split: pipeline | split >> beam.Create([pa.RecordBatch.from_pandas(rows)])
            for split, rows in snapshots.items()
        }
        inputs | Preprocess(DELAYED_SCHEMA, tmp_path / "run")
    splits = read_manifest(str(tmp_path / "run")).splits
    assert splits["train"].positive_rate == pytest.approx(log.final_labels.mean(), rel=0.03)
    assert splits["valid"].positive_rate == pytest.approx(log.final_labels.mean(), rel=0.001)


def test_training_rows_need_event_times(tmp_path):
    rows = DelayedLog(2, 200).get_snapshot().assign(**{"bought at": ""})
    with pytest.raises(FfmError, match="remove event_time from the label"):
        preprocess(DELAYED_SCHEMA, rows, tmp_path / "run")
