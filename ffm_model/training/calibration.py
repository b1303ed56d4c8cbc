"""Calibrates a trained model's mean prediction, for tasks whose loss does not match the mean."""

from collections.abc import Sequence

from ffm_model.config.history import EvaluationStep
from ffm_model.export.scoring import make_scorer
from ffm_model.models.families.base import Family
from ffm_model.models.weights import Weights
from ffm_model.training.dataset import Dataset


def calibrate_task(
    data: Dataset, family: Family, weights: Weights, splits: Sequence[str], is_warm: bool
) -> None:
    """Replaces `data.task` with one that is calibrated on the rows of `splits`."""
    if not data.task.needs_calibration:
        return
    score = make_scorer(family, family.store(weights))
    metrics = data.task.merge(
        data.measure_logits(score(rows), rows.labels, rows.weights)
        for rows in data.open_records(splits).scan()
    )
    data.task = data.task.calibrate(metrics, is_warm)


def reevaluate_step(
    data: Dataset, family: Family, weights: Weights, step: EvaluationStep
) -> EvaluationStep:
    """Returns `step` with the validation metrics under the calibrated `data.task`."""
    if not data.task.needs_calibration:
        return step
    logits = data.compute_valid_logits(family, weights)
    return step.with_validation_metrics(data.measure_valid_logits(logits))
