"""Counts and spend: a non-negative label, a log link and the Tweedie deviance."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import scipy.special
import tensorflow as tf

from ffm_model.config.rows import Rows
from ffm_model.config.schema import DEFAULT_POWER, Schema
from ffm_model.config.sections import Label
from ffm_model.decoding.labels import Outcomes
from ffm_model.decoding.raw import RawBlock
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.models.kernel_loss import KernelLoss, LossType
from ffm_model.models.links import InverseLink
from ffm_model.models.metrics import LogitHistogram, Metrics, sum_by_logit
from ffm_model.models.tasks.base import Task
from ffm_model.models.tasks.regression import (
    compute_label_statistics,
    compute_midranks,
    read_numeric_labels,
)

# Bounds `|log(prediction / mean)|`, so that a prediction is positive and finite in float32.
_MAX_LOG_RATIO = 18.0
_GAMMA_POWER = 2
# The loss's dispersion, as a fraction of the targets' variance. It was chosen on validation rows.
_DISPERSION_FRACTION = 1 / 16
# The prior standard deviation of the change in `log_correction` at a warm start.
_CORRECTION_DRIFT = 0.05


class Tweedie(Task):
    """Predicts the mean of a label whose variance is proportional to `mean ** power`.

    Training fits `exp(scale * logit)` to the target `label / mean`, so it does not depend on the
    label's unit. The loss is the negative log-likelihood, `deviance / (2 * dispersion)`. Its
    hessian at a logit of 0 is at most the log loss's, 1/4, so the same settings suit both.

    Attributes:
        mean: The weighted mean of the training labels.
        variance: The weighted variance of the training targets.
        log_correction: Added to the log of each prediction by `calibrate`. The loss ignores it.
        power: From 1 (Poisson) to 2 (gamma).
    """

    loss_name = "deviance"
    has_float64_labels = True
    needs_calibration = True

    def __init__(
        self,
        mean: float = 1.0,
        variance: float = 1.0,
        log_correction: float = 0.0,
        *,
        power: float = DEFAULT_POWER,
    ) -> None:
        self.mean = mean
        self.variance = variance
        self.log_correction = log_correction
        self.power = power
        self.dispersion = variance * _DISPERSION_FRACTION
        super().__init__(math.log(mean) + log_correction, min(1.0, math.sqrt(self.dispersion / 4)))

    @classmethod
    def from_schema(cls, schema: Schema, label_scale: Sequence[float] = ()) -> Self:
        return cls(*label_scale, power=schema.power)

    @property
    def label_scale(self) -> tuple[float, ...]:
        return self.mean, self.variance, self.log_correction

    @property
    def label_std(self) -> float:
        return self.mean * math.sqrt(self.variance)

    @property
    def kernel_loss(self) -> KernelLoss | None:
        if type(self).loss is not Tweedie.loss:
            return None
        max_logit = _MAX_LOG_RATIO / self.scale
        return KernelLoss(
            LossType.TWEEDIE, -max_logit, max_logit, self.scale, self.power, self.dispersion
        )

    def read_labels(self, raw: RawBlock, label: Label, row_errors: RowErrors) -> Outcomes:
        labels = read_numeric_labels(raw, label, row_errors)
        reason = f"the label {label.column!r} is negative; for signed labels set `task: regression`"
        row_errors.reject_rows(labels < 0, reason, pa.array(labels))
        if self.power == _GAMMA_POWER:
            reason = f"the label {label.column!r} is 0, which needs a `power` below 2"
            row_errors.reject_rows(labels == 0, reason)
        return Outcomes(np.where(row_errors.usable, labels, 0), np.ones(len(labels)))

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        log_means = logits * self.scale
        clipped = tf.clip_by_value(log_means, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        # A straight-through estimator, so that a clipped logit still has a gradient.
        log_means = tf.stop_gradient(clipped) + (log_means - tf.stop_gradient(log_means))
        targets = tf.cast(targets, log_means.dtype)
        is_positive = targets > 0
        log_targets = tf.math.log(tf.where(is_positive, targets, tf.ones_like(targets)))
        # The limit of the antiderivative as a target goes to 0. Gamma targets are never 0.
        limit = 0.0 if self.power == _GAMMA_POWER else -1 / (2 - self.power)
        minima = tf.where(
            is_positive,
            self._integrate_gradient(log_targets, targets),
            tf.constant(limit, targets.dtype),
        )
        return (self._integrate_gradient(log_means, targets) - minima) / self.dispersion

    def _integrate_gradient(self, log_means: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns the antiderivative of `mean ** (1 - power) * (mean - target)` in `log(mean)`."""

        def apply_box_cox(exponent: float) -> tf.Tensor:
            return tf.math.expm1(exponent * log_means) / exponent if exponent else log_means

        return apply_box_cox(2 - self.power) - targets * apply_box_cox(1 - self.power)

    @property
    def loss_scale(self) -> float:
        return float(2 * self.dispersion * self.mean ** (2 - self.power))

    def compute_label_scale(self, windows: Iterable[Rows], mean_label: float) -> tuple[float, ...]:
        label_std, _ = compute_label_statistics(windows, mean_label)
        return mean_label, (label_std / mean_label) ** 2

    def calibrate(self, metrics: Metrics, is_warm: bool) -> Task:
        """Scales predictions so that their mean is the labels'.

        Under a log link, regularization biases the mean downward, and only the Poisson deviance
        is minimal at the labels' mean. A warm start sees few rows, so its change is shrunk.
        """
        calibration = metrics.summary()["calibration"]
        if not calibration:
            return self
        change = -math.log(calibration)
        if is_warm:
            change *= _CORRECTION_DRIFT**2 / (_CORRECTION_DRIFT**2 + self.variance / metrics.rows)
        return type(self)(self.mean, self.variance, self.log_correction + change, power=self.power)

    def compute_targets(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(np.float64) / self.mean

    def compute_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return compute_deviances(labels, self.inverse_link.apply_to_array(logits), self.power)

    def get_baseline_gradient(self, mean_label: float) -> float:
        # E|target - 1| for Gaussian targets. For non-negative ones it cannot exceed 2.
        mean_deviation = min(0.8 * math.sqrt(self.variance), 2.0)
        return mean_deviation * self.scale / self.dispersion

    @property
    def output_dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def inverse_link(self) -> InverseLink:
        lower = self.center - _MAX_LOG_RATIO
        upper = self.center + _MAX_LOG_RATIO
        return InverseLink("exp", self.scale, self.center, lower, upper)

    def get_error_scale(self, outputs: np.ndarray) -> np.ndarray | float:
        return outputs

    def get_constant_logit(self, mean_label: float) -> float:
        log_mean = math.log(mean_label) if mean_label > 0 else self.inverse_link.lower
        return (log_mean - self.center) / self.scale

    def compute_binning_targets(self, labels: np.ndarray) -> np.ndarray:
        return compute_midranks(labels)

    def compute_metrics(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Metrics:
        return TweedieMetrics.from_logits(self, logits, labels, weights)

    def merge(self, parts: Iterable[Any]) -> Metrics:
        return TweedieMetrics.merge(parts)

    def compute_log_likelihood_ratio(self, loss: float, reference_loss: float) -> float:
        return (loss - reference_loss) / self.loss_scale * _DISPERSION_FRACTION


@dataclasses.dataclass
class TweedieMetrics(LogitHistogram):
    """The `Metrics` of a Tweedie model, whose `loss` is the deviance.

    `sums` has three more rows: the absolute error, the squared error, and the deviance of always
    predicting `reference_mean`.
    """

    power: float = DEFAULT_POWER
    reference_mean: float = 1.0
    auc = None

    @classmethod
    def from_logits(
        cls, task: Tweedie, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Self:
        """Returns the statistics of scored rows. Each array is [rows]."""
        labels = labels.astype(np.float64)
        predictions = task.inverse_link.apply_to_array(logits)
        errors = np.abs(predictions - labels)
        reference_deviances = compute_deviances(labels, task.mean, task.power)
        statistics = [np.ones(len(labels)), labels, predictions, errors, errors**2]
        bin_ids, sums = sum_by_logit(logits, np.stack([*statistics, reference_deviances]) * weights)
        loss = float(compute_deviances(labels, predictions, task.power) @ weights)
        return cls(len(logits), loss, bin_ids, sums, task.power, task.mean)

    @property
    def gini(self) -> float | None:
        """Twice the area between the diagonal and the Lorenz curve of the labels by prediction."""
        weights, label_sums = self.sums[:2]
        if label_sums.sum() <= 0:
            return None
        midranks = (np.cumsum(weights) - weights / 2) / self.weight
        return float(2 * (midranks @ label_sums) / label_sums.sum() - 1)

    def summary(self) -> dict[str, Any]:
        """Returns the metrics. Those that need positive or distinct labels can be None."""
        if not self.weight:
            return {"rows": self.rows}
        means = self.sums.sum(axis=1) / self.weight
        _, mean_label, mean_prediction, mae, mse, reference_deviance = means.tolist()
        deviance = self.loss / self.weight
        # As for any Bregman divergence, this is the deviance of predicting `mean_label`.
        null_deviance = reference_deviance - float(
            compute_deviances(max(mean_label, 0), self.reference_mean, self.power)
        )
        has_distinct_labels = null_deviance > 1e-12 * reference_deviance
        return {
            "rows": self.rows,
            "deviance": deviance,
            "d2": 1 - deviance / null_deviance if has_distinct_labels else None,
            "gini": self.gini,
            "rmse": max(mse, 0) ** 0.5,
            "mae": mae,
            "mean_label": mean_label,
            "mean_prediction": mean_prediction,
            "calibration": mean_prediction / mean_label if mean_label > 0 else None,
        }


def compute_deviances(
    labels: npt.ArrayLike, predictions: npt.ArrayLike, power: float
) -> np.ndarray:
    """Returns each row's unit deviance. Box-Cox transforms keep it accurate near powers 1 and 2."""
    predictions = np.asarray(predictions, np.float64)
    ratios = np.divide(labels, predictions)
    label_terms = ratios * scipy.special.boxcox(np.where(ratios > 0, ratios, 1), 1 - power)
    mean_terms = scipy.special.boxcox(ratios, 2 - power)
    return np.asarray(2 * predictions ** (2 - power) * (label_terms - mean_terms))
