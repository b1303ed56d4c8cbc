"""Statistics of the labels: their mean against a prediction, and their order of magnitude."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from pipelines.retraining.scores import Z_SCORE, Sample, ScoredSample

# Corrupt labels in one segment inflate the clustered standard error, and would hide behind it.
_MAX_CLUSTERED_RELATIVE_ERROR = 0.1
_MIN_NONZERO_LABELS = 10


@dataclasses.dataclass(frozen=True)
class MeanComparison:
    """The mean label of a sample, and the mean that was predicted for it.

    Attributes:
        name: What the mean is called in messages.
        standard_error: The standard error of `observed - predicted`.
        label_std: The standard deviation of the labels. Infinite for a binary label.
        sign_cancellation: `mean(|label|) - |mean(label)|`, which is 0 if all have one sign.
    """

    name: str
    observed: float
    predicted: float
    standard_error: float
    label_std: float = math.inf
    sign_cancellation: float = 0.0

    @property
    def scale(self) -> float:
        """The unit of the relative error: the smaller of the two means, so that it is symmetric.

        `sign_cancellation` keeps it from vanishing for labels that are centered on zero, and
        `label_std` bounds it for labels that have a large offset.
        """
        smaller_mean = min(abs(self.observed), abs(self.predicted))
        return max(min(smaller_mean + self.sign_cancellation, self.label_std), 1e-30)

    def compute_relative_error(self, z_score: float = Z_SCORE) -> float:
        """Returns `max(0, |observed - predicted| - z_score * standard_error) / scale`."""
        difference = abs(self.observed - self.predicted)
        return max(0.0, difference - z_score * self.standard_error) / self.scale


class LabelMagnitude(NamedTuple):
    """The geometric mean of the non-zero absolute labels, and the standard error of its log."""

    value: float
    log_standard_error: float


def compare_predicted_mean(scored: ScoredSample) -> MeanComparison:
    """Compares the mean label with a model's mean prediction."""
    training_std = None if scored.task.is_binary else scored.task.label_std
    return _compare_means(scored.sample, scored.predictions, training_std)


def compare_sample_means(sample: Sample, reference: Sample, is_binary: bool) -> MeanComparison:
    """Compares the mean label of `sample` with that of a `reference` sample."""
    predictions = np.full(len(sample.labels), reference.compute_mean(reference.labels))
    reference_std = None if is_binary else _compute_label_std(reference)
    comparison = _compare_means(sample, predictions, reference_std)
    reference_error = reference.compute_standard_error(reference.labels, max_clustered_error=0)
    standard_error = math.hypot(comparison.standard_error, reference_error)
    return dataclasses.replace(comparison, standard_error=standard_error)


def estimate_label_magnitude(sample: Sample) -> LabelMagnitude | None:
    """Returns the labels' magnitude, or None if too few are non-zero.

    A change of unit multiplies it exactly. For zero-inflated or heavy-tailed labels it has a far
    smaller sampling error than the mean.
    """
    nonzero = sample.take(np.flatnonzero((sample.labels != 0) & (sample.weights > 0)))
    if len(nonzero.labels) < _MIN_NONZERO_LABELS:
        return None
    logs = np.log(np.abs(nonzero.labels))
    standard_error = nonzero.compute_standard_error(logs, _MAX_CLUSTERED_RELATIVE_ERROR)
    return LabelMagnitude(math.exp(nonzero.compute_mean(logs)), standard_error)


def _compare_means(
    sample: Sample, predictions: np.ndarray, expected_std: float | None
) -> MeanComparison:
    """`expected_std` is the labels' standard deviation on other rows, or None if binary."""
    observed = sample.compute_mean(sample.labels)
    predicted = sample.compute_mean(predictions)
    if expected_std is None:
        comparison = MeanComparison("positive rate", observed, predicted, 0.0)
        expected_std = math.sqrt(predicted)
    else:
        sign_cancellation = sample.compute_mean(np.abs(sample.labels)) - abs(observed)
        label_std = _compute_label_std(sample)
        comparison = MeanComparison(
            "mean label", observed, predicted, 0.0, label_std, sign_cancellation
        )
    residual_error = sample.compute_standard_error(
        sample.labels - predictions, _MAX_CLUSTERED_RELATIVE_ERROR * comparison.scale
    )
    # A sample that has no positive by chance shows no variance, so the expected one is a floor.
    expected_error = expected_std / math.sqrt(sample.compute_effective_size())
    return dataclasses.replace(comparison, standard_error=max(residual_error, expected_error))


def _compute_label_std(sample: Sample) -> float:
    deviations = sample.labels - sample.compute_mean(sample.labels)
    return math.sqrt(sample.compute_mean(deviations**2))
