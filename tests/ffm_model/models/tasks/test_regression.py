import numpy as np
import pytest

from ffm_model.config.errors import FfmError
from ffm_model.config.rows import make_rows
from ffm_model.models.tasks.regression import Regression


def fit_task(labels):
    rows = make_rows(1, ids=np.zeros(len(labels)), labels=labels, weights=np.ones(len(labels)))
    return Regression(
        *Regression().compute_label_scale([rows._replace(labels=labels)], labels.mean())
    )


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
def test_targets_are_standardized_and_losses_are_in_the_labels_unit(unit):
    labels = unit * np.random.default_rng(0).normal(50, 3, 100)
    task = fit_task(labels)
    targets = task.compute_targets(labels)
    assert targets.mean() == pytest.approx(0, abs=1e-9)
    assert targets.std() == pytest.approx(2)
    np.testing.assert_allclose(task.compute_outputs(targets), labels, rtol=1e-6)
    np.testing.assert_allclose(
        task.compute_losses(np.zeros(100), labels), (labels - labels.mean()) ** 2
    )


def test_constant_labels_are_rejected():
    with pytest.raises(FfmError, match="Every training label is 3"):
        fit_task(np.full(10, 3.0))


def test_only_non_negative_labels_bound_the_predictions():
    logits = np.float32([-50, 0])
    labels = np.array([0.0, 0, 0, 8])
    assert fit_task(labels).compute_outputs(logits).tolist() == [0, 2]
    assert fit_task(labels).link(logits).numpy().tolist() == [0, 2]
    assert fit_task(labels - 1).compute_outputs(logits)[0] < -1
    assert fit_task(labels).compute_losses(logits, np.array([3.0, 3.0])).tolist() == [9, 1]


def test_a_stored_scale_without_a_bound_keeps_its_negative_predictions():
    assert Regression(2.0, 1.0).compute_outputs(np.float32([-5])).tolist() == [-3]


def test_the_gradient_is_that_of_the_bounded_prediction():
    task = Regression(2.0, 1.0, min_label=0.0)
    gradients, _ = task.compute_derivatives(np.array([-9.0, -9, 1]), np.array([0.0, 4, 1]))
    assert gradients.tolist() == [0, -1, 0.5]


def test_a_warm_start_on_negative_labels_removes_the_bound():
    task = Regression(2.0, 1.0, min_label=0.0)
    rows = make_rows(1, ids=[0, 0], labels=[0, 5], weights=[1, 1])
    assert task.extend_label_range([rows]).label_scale == (2, 1, 0)
    signed_rows = rows._replace(labels=rows.labels - 1)
    assert task.extend_label_range([rows, signed_rows]).label_scale == (2, 1)
