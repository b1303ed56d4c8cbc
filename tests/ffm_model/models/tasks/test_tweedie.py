import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import auc, d2_tweedie_score, mean_tweedie_deviance

from ffm_model.config.errors import FfmError
from ffm_model.config.registry import TASKS
from ffm_model.config.rows import make_rows
from ffm_model.config.schema import Schema
from ffm_model.models.tasks.base import create_task
from ffm_model.models.tasks.tweedie import Tweedie, compute_deviances

SCHEMA = {"label": "y", "task": "tweedie", "fields": {"a": "categorical"}}


def fit_task(labels, weights, power):
    rows = make_rows(1, ids=np.zeros(len(labels)), weights=weights)._replace(labels=labels)
    label_scale = Tweedie().compute_label_scale([rows], np.average(labels, weights=weights))
    return create_task(Schema.load(SCHEMA | {"power": power}), label_scale)


def draw_rows(power, row_count=500):
    """Returns logits, labels and weights. Below power 2, most labels are 0."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=row_count)
    labels = rng.gamma(2, 40 * np.exp(logits))
    if power < 2:
        labels *= rng.random(row_count) < 0.3
    return logits, labels, rng.integers(1, 5, row_count) / 4


@pytest.mark.parametrize("power", [1, 1.2, 1.5, 1.9, 2])
def test_merged_metrics_and_the_training_loss_match_scikit_learn(power):
    logits, labels, weights = draw_rows(power)
    task = fit_task(labels[:100], weights[:100], power)
    predictions = task.link(logits).numpy()
    parts = [
        task.compute_metrics(logits[part], labels[part], weights[part])
        for part in (slice(200), slice(200, None))
    ]
    merged = task.merge([task.merge([]), *parts])
    summary = merged.summary()
    options = {"sample_weight": weights, "power": power}
    deviance = mean_tweedie_deviance(labels, predictions, **options)
    assert summary["deviance"] == pytest.approx(deviance)
    assert summary["d2"] == pytest.approx(d2_tweedie_score(labels, predictions, **options))
    assert summary["calibration"] == pytest.approx(predictions @ weights / (labels @ weights))
    order = np.argsort(predictions)
    lorenz_curve = [np.cumsum([0, *values[order]]) for values in (weights, weights * labels)]
    area = auc(*(totals / totals[-1] for totals in lorenz_curve))
    assert summary["gini"] == pytest.approx(1 - 2 * area, abs=1e-3)
    assert merged.without(parts[0]).summary() == pytest.approx(parts[1].summary())

    losses = task.loss(tf.constant(logits), task.compute_targets(labels)) * task.loss_scale
    assert np.average(losses, weights=weights) == pytest.approx(deviance)


@pytest.mark.parametrize(("power", "limit"), [(1 + 1e-12, 1), (2 - 1e-12, 2)])
def test_the_deviance_is_continuous_in_the_power(power, limit):
    labels = np.array([0.5, 3, 100])
    np.testing.assert_allclose(
        compute_deviances(labels, 2, power), compute_deviances(labels, 2, limit), rtol=1e-9
    )


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_training_does_not_depend_on_the_labels_unit(unit):
    logits, labels, weights = draw_rows(1.5)
    task = fit_task(labels, weights, 1.5)
    scaled_task = fit_task(labels * unit, weights, 1.5)
    np.testing.assert_allclose(
        scaled_task.compute_derivatives(logits, labels * unit),
        task.compute_derivatives(logits, labels),
    )
    np.testing.assert_allclose(
        scaled_task.compute_outputs(logits), task.compute_outputs(logits) * unit, rtol=1e-6
    )


def test_extreme_logits_give_positive_finite_predictions_and_a_restoring_gradient():
    task = Tweedie(mean=1e30, variance=9)
    logits = np.float32([-1e6, 1e6])
    for outputs in (task.compute_outputs(logits), task.link(logits).numpy()):
        assert np.all((outputs > 0) & np.isfinite(outputs))
    gradients, _ = task.compute_derivatives(logits.astype(float), np.full(2, 1e30))
    assert np.sign(gradients).tolist() == [-1, 1]


def test_calibration_matches_the_mean_and_a_warm_start_on_few_rows_changes_it_less():
    logits, labels, weights = draw_rows(1.5)
    task = fit_task(labels, weights, 1.5)

    def measure(task):
        return task.compute_metrics(logits - 3, labels, weights)

    calibrated = task.calibrate(measure(task), is_warm=False)
    restored = create_task(Schema.load(SCHEMA), calibrated.label_scale)
    assert measure(restored).summary()["calibration"] == pytest.approx(1)
    warm = task.calibrate(measure(task), is_warm=True)
    assert 0 < warm.log_correction < calibrated.log_correction / 2


def test_metrics_that_need_a_positive_label_are_none():
    summary = Tweedie().compute_metrics(np.zeros(3), np.zeros(3), np.ones(3)).summary()
    assert summary["deviance"] == pytest.approx(4)
    assert [summary[name] for name in ("d2", "gini", "calibration")] == [None] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"power": 0.5}, "power: .* greater than or equal to 1"),
        ({"power": 3}, "power: .* less than or equal to 2"),
        ({"task": "regression", "power": 1}, "power needs `task: tweedie`"),
        ({"negative_sampling": 0.5}, "negative_sampling needs `task: binary`"),
        ({"label": {"column": "y", "impressions": "n"}}, "impressions needs `task: binary`"),
    ],
)
def test_settings_that_do_not_apply_are_rejected(changes, message):
    with pytest.raises(FfmError, match=message):
        Schema.load(SCHEMA | changes)


@pytest.mark.parametrize("name", ["binary", "regression", "tweedie"])
def test_the_registry_has_each_tasks_loss_name(name):
    assert create_task(Schema.load(SCHEMA | {"task": name})).loss_name == TASKS[name].loss_name
