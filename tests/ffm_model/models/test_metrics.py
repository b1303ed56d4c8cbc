import numpy as np
import pytest
from sklearn import metrics

from ffm_model.models.metrics import BinaryMetrics, RegressionMetrics


def test_merged_binary_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    logits = np.round(rng.normal(-1, 2, 9000), 2)  # Rounding creates ties.
    probabilities = 1 / (1 + np.exp(-logits))
    labels = (rng.random(9000) < probabilities).astype(float)
    weights = rng.uniform(0, 3, 9000)

    merged = BinaryMetrics.merge(
        BinaryMetrics.from_logits(logits[i::7], labels[i::7], weights[i::7]) for i in range(7)
    )

    positive_rate = np.average(labels, weights=weights)
    loss = metrics.log_loss(labels, probabilities, sample_weight=weights)
    base_loss = metrics.log_loss(labels, np.full(9000, positive_rate), sample_weight=weights)
    expected = {
        "rows": 9000,
        "log_loss": loss,
        "auc": metrics.roc_auc_score(labels, logits, sample_weight=weights),
        "pr_auc": metrics.average_precision_score(labels, logits, sample_weight=weights),
        "normalized_entropy": loss / base_loss,
        "calibration": np.average(probabilities, weights=weights) / positive_rate,
    }
    assert {name: merged.summary()[name] for name in expected} == pytest.approx(expected)
    deciles = merged.calibration_bins()
    assert len(deciles) == 10
    for decile in deciles:
        assert decile["weight"] == pytest.approx(weights.sum() / 10, rel=0.05)
        assert decile["observed"] == pytest.approx(decile["predicted"], abs=0.06)


def test_one_class_has_a_loss_but_no_auc():
    actual = BinaryMetrics.from_logits(np.zeros(3), np.ones(3), np.ones(3)).summary()
    assert actual["log_loss"] == pytest.approx(np.log(2))
    assert actual["auc"] is None


def test_merged_regression_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=2000).round(2)
    weights = rng.random(2000)
    outputs = logits + 1e3
    labels = outputs + rng.normal(size=2000)

    actual = RegressionMetrics.merge(
        RegressionMetrics.from_logits(logits[part], outputs[part], labels[part], weights[part])
        for part in (slice(700), slice(700, None))
    ).summary()

    for name, compute_metric in {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }.items():
        assert actual[name] == pytest.approx(compute_metric(labels, outputs, sample_weight=weights))
