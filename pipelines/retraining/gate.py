"""The gate: compares models on rows that none of them was trained on, and selects one."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from ffm_model.config.retraining import GateConfig
from pipelines.retraining.label_statistics import MeanComparison, compare_predicted_mean
from pipelines.retraining.scores import Z_SCORE, ScoredSample
from pipelines.retraining.waivers import CheckFailure


class LossComparison(NamedTuple):
    """Two models' mean losses on the same rows, and the standard error of their difference."""

    loss: float
    reference_loss: float
    standard_error: float


@dataclasses.dataclass(frozen=True)
class Reference:
    """A model that a candidate must not be worse than.

    Attributes:
        name: What it is called in messages.
        scores: Its scores on the gate rows.
        z_score: The allowance for sampling error, in standard errors.
        min_allowance, max_allowance: Bounds on that allowance, relative to its loss.
    """

    name: str
    scores: ScoredSample
    z_score: float = Z_SCORE
    min_allowance: float = 0.0
    max_allowance: float = math.inf


def compare_losses(scores: ScoredSample, reference: ScoredSample) -> LossComparison:
    """Compares two models' losses, paired by row."""
    standard_error = scores.sample.compute_standard_error(scores.losses - reference.losses)
    return LossComparison(scores.loss, reference.loss, standard_error)


def check_candidate(
    scores: ScoredSample, references: Sequence[Reference], gate: GateConfig
) -> list[CheckFailure]:
    """Returns a candidate's failures. Its calibration is compared with the first reference's."""
    failures = [check_loss(scores, reference, gate) for reference in references]
    reference_means = compare_predicted_mean(references[0].scores)
    failures.append(check_calibration(compare_predicted_mean(scores), reference_means, gate))
    return [failure for failure in failures if failure]


def check_loss(scores: ScoredSample, reference: Reference, gate: GateConfig) -> CheckFailure | None:
    """Fails if `loss > reference_loss * (1 + max_loss_increase) + allowance`."""
    loss, reference_loss, standard_error = compare_losses(scores, reference.scores)
    allowance = max(reference.z_score * standard_error, reference.min_allowance * reference_loss)
    allowance = min(allowance, reference.max_allowance * reference_loss)
    if loss <= reference_loss * (1 + gate.max_loss_increase) + allowance:
        return None
    loss_name = scores.task.loss_name.replace("_", " ")
    return CheckFailure(
        "loss", f"its {loss_name} is {loss:.5g}, against {reference_loss:.5g} for {reference.name}"
    )


def check_calibration(
    means: MeanComparison, reference_means: MeanComparison, gate: GateConfig
) -> CheckFailure | None:
    """Fails if the candidate's mean prediction is further from the labels' than the reference's.

    The last hours of a day can have a rate of their own, which every model misses.
    """
    max_error = reference_means.compute_relative_error(z_score=0) + gate.max_calibration_error
    if means.compute_relative_error() <= max_error:
        return None
    return CheckFailure(
        "calibration",
        f"it predicts a {means.name} of {means.predicted:.5g}, where the gate rows have "
        f"{means.observed:.5g}",
    )
