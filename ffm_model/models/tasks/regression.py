"""Ratings, amounts and durations: a label that is any number, and the squared loss."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ffm_model.config.errors import FfmError
from ffm_model.config.rows import Rows
from ffm_model.config.sections import Label
from ffm_model.decoding.cells import as_numbers
from ffm_model.decoding.labels import Outcomes
from ffm_model.decoding.raw import RawBlock
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.models.kernel_loss import KernelLoss, LossType
from ffm_model.models.links import InverseLink
from ffm_model.models.metrics import Metrics, RegressionMetrics
from ffm_model.models.tasks.base import Task

# Records hold a float32 copy of each label, and outputs are usually float32.
_MAX_LABEL = 1e30
TARGET_STD = 2.0


class Regression(Task):
    """Predicts the label's mean.

    Targets have mean 0 and standard deviation 2, and the loss is an eighth of the
    squared error. Its gradient and hessian then match the log loss's at a logit of 0, so the same
    settings suit both.

    Attributes:
        min_label: The lower bound of predictions: 0 if no training label was negative.
    """

    loss_name = "mse"
    has_float64_labels = True

    def __init__(
        self, center: float = 0.0, scale: float = 1.0, min_label: float = -math.inf
    ) -> None:
        super().__init__(center, scale)
        self.min_label = min_label

    @property
    def label_scale(self) -> tuple[float, ...]:
        if self.min_label == -math.inf:  # JSON has no infinity.
            return self.center, self.scale
        return self.center, self.scale, self.min_label

    @property
    def label_std(self) -> float:
        return self.scale * TARGET_STD

    @property
    def kernel_loss(self) -> KernelLoss | None:
        # A subclass that overrides the loss is not what the kernel computes.
        if type(self).loss is not Regression.loss:
            return None
        return KernelLoss(LossType.SQUARED, self.get_constant_logit(self.min_label))

    def read_labels(self, raw: RawBlock, label: Label, row_errors: RowErrors) -> Outcomes:
        labels = read_numeric_labels(raw, label, row_errors)
        return Outcomes(np.where(row_errors.usable, labels, 0), np.ones(len(labels)))

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns the matching loss of the clipped link: its gradient is `(clipped - target) / 4`.

        Clipping a least-squares fit afterwards would raise the mean prediction above the labels'.
        """
        clipped = tf.maximum(logits, self.get_constant_logit(self.min_label))
        errors = clipped - targets
        return errors**2 / 8 + errors * (logits - clipped) / 4

    @property
    def loss_scale(self) -> float:
        return 8 * self.scale**2

    def compute_label_scale(self, windows: Iterable[Rows], mean_label: float) -> tuple[float, ...]:
        label_std, min_label = compute_label_statistics(windows, mean_label)
        lower_bound = 0.0 if min_label >= 0 else -math.inf
        return Regression(mean_label, label_std / TARGET_STD, lower_bound).label_scale

    def extend_label_range(self, windows: Iterable[Rows]) -> Task:
        if any(rows.labels.min() < self.min_label for rows in windows):
            return type(self)(self.center, self.scale)
        return self

    def compute_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.square(self.inverse_link.apply_to_array(logits) - labels)

    def get_baseline_gradient(self, mean_label: float) -> float:
        return 0.4  # E|target| / 4 for Gaussian targets.

    @property
    def inverse_link(self) -> InverseLink:
        return InverseLink("identity", self.scale, self.center, self.min_label)

    def compute_binning_targets(self, labels: np.ndarray) -> np.ndarray:
        return compute_midranks(labels)

    def compute_metrics(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Metrics:
        predictions = self.inverse_link.apply_to_array(logits)
        return RegressionMetrics.from_logits(logits, predictions, labels, weights, self.center)

    def merge(self, parts: Iterable[Any]) -> Metrics:
        return RegressionMetrics.merge(parts)


def read_numeric_labels(raw: RawBlock, label: Label, row_errors: RowErrors) -> np.ndarray:
    """Reads the label column as numbers, and rejects those that are missing or too large."""
    labels = as_numbers(raw.columns[label.column], label.column, row_errors, raw.decimal)
    row_errors.reject_rows(np.isnan(labels), f"the label {label.column!r} is missing")
    reason = f"the label {label.column!r} is beyond ±{_MAX_LABEL:g}"
    row_errors.reject_rows(np.abs(labels) > _MAX_LABEL, reason, pa.array(labels))
    return labels


def compute_label_statistics(windows: Iterable[Rows], mean_label: float) -> tuple[float, float]:
    """Returns the labels' weighted standard deviation and minimum. Raises if they are constant."""
    total_weight = 0.0
    sum_of_squares = 0.0
    min_label = np.inf
    max_label = -np.inf
    for rows in windows:
        total_weight += rows.weights.sum(dtype=float)
        sum_of_squares += rows.weights @ (rows.labels.astype(float) - mean_label) ** 2
        min_label = min(min_label, rows.labels.min())
        max_label = max(max_label, rows.labels.max())
    if min_label == max_label or not sum_of_squares:
        raise FfmError(f"Every training label is {mean_label:g}. Check the label column.")
    return math.sqrt(sum_of_squares / total_weight), float(min_label)


def compute_midranks(labels: np.ndarray) -> np.ndarray:
    """Returns each label's midrank in [0, 1], so that outliers do not determine supervised bins."""
    if not len(labels):
        return labels
    _, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts / 2) / len(labels))[indices]
