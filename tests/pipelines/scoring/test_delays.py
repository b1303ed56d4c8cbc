import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ffm_model import load
from pipelines import compare, evaluate
from tests.delayed_log import DelayedLog


def test_evaluate_estimates_the_metrics_on_final_labels(delayed_run):
    run = delayed_run[0]
    log = DelayedLog(2, 60_000, seed=1)
    rows = log.get_snapshot(2)
    scores = load(run).predict(rows[["shop", "device"]])["probability"]
    metrics = evaluate(run, rows, by="device")
    assert rows["bought"].mean() < 0.5 * log.final_labels.mean()
    assert metrics["observation_time"].startswith("2027-03-02T23:5")
    assert metrics["positive_rate"] == pytest.approx(log.final_labels.mean(), rel=0.03)
    assert metrics["log_loss"] == pytest.approx(log_loss(log.final_labels, scores), rel=0.02)
    assert metrics["auc"] == pytest.approx(roc_auc_score(log.final_labels, scores), abs=0.01)
    assert [entry["calibration"] for entry in metrics["slices"].values()] == pytest.approx(
        [1, 1, 1], abs=0.08
    )


@pytest.mark.parametrize("dropped_columns", [[], ["bought at", "clicked at"]])
def test_labels_without_event_times_are_final(delayed_run, dropped_columns):
    log = DelayedLog(1, 500, seed=1)
    rows = log.get_snapshot().assign(**{"bought at": None}).drop(columns=dropped_columns)
    metrics = evaluate(delayed_run[0], rows)
    assert metrics["positive_rate"] == pytest.approx(log.final_labels.mean())
    assert "observation_time" not in metrics


def test_compare_corrects_the_labels_for_both_models(delayed_run):
    run = delayed_run[0]
    result = compare(run, run, DelayedLog(2, 20_000, seed=2).get_snapshot(2), group="shop")
    assert result["verdict"] == "unclear"
    calibration = result["metrics"]["calibration"]
    assert calibration["old"] == calibration["new"] == pytest.approx(1, abs=0.06)
    assert result["observation_time"].startswith("2027-03-02T23")
