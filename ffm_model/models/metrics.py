"""Losses, AUC and calibration, accumulated in bounded memory over any number of rows."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Protocol, Self

import numpy as np

# The histograms' bin widths, in logits. AUC treats logits in one bin as tied.
_BINARY_BIN_WIDTH = 2.0**-13
_REGRESSION_BIN_WIDTH = 2.0**-8
_MAX_LOGIT = 32.0
_CALIBRATION_BIN_COUNT = 10
# The first rows of `LogitHistogram.sums`.
_WEIGHT, _LABEL, _OUTPUT = range(3)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Returns float64 probabilities."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def compute_log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each row's log loss."""
    logits = logits.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.logaddexp(0, logits) - labels * logits


def undo_negative_sampling(
    labels: np.ndarray, weights: np.ndarray, negative_rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns labels and weights in which each sampled negative counts `1 / negative_rate`."""
    if negative_rate == 1:
        return labels.astype(np.float64), weights.astype(np.float64)
    weight_factors = labels + (1 - labels.astype(np.float64)) / negative_rate
    return labels / weight_factors, weights * weight_factors


class Metrics(Protocol):
    """Statistics of scored rows, which their task can merge with those of other rows."""

    rows: int
    loss: float

    @property
    def weight(self) -> float:
        """The rows' total weight. The mean loss is `loss / weight`."""

    @property
    def auc(self) -> float | None:
        """The area under the ROC curve, if it is defined."""

    def summary(self) -> dict[str, Any]:
        """Returns the metrics by name."""

    def without(self, part: Any) -> Self:
        """Returns the statistics of the rows that are not in `part`."""

    def calibration_bins(self) -> list[dict[str, float]]:
        """Returns the points of the reliability diagram, if the statistics determine them."""


@dataclasses.dataclass
class MeanLoss:
    """The `Metrics` of a task that defines only its loss."""

    rows: int = 0
    loss: float = 0.0
    weight: float = 0.0
    auc = None

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """Returns the statistics of the rows of all the `parts`."""
        return cls(*map(sum, zip(*map(dataclasses.astuple, parts), strict=True)))

    def without(self, part: Self) -> Self:
        return type(self)(self.rows - part.rows, self.loss - part.loss, self.weight - part.weight)

    def summary(self) -> dict[str, Any]:
        if not self.weight:
            return {"rows": self.rows}
        return {"rows": self.rows, "loss": self.loss / self.weight}

    def calibration_bins(self) -> list[dict[str, float]]:
        return []


@dataclasses.dataclass
class LogitHistogram:
    """A sparse, mergeable histogram of scored rows by logit.

    Attributes:
        rows: The number of rows.
        loss: The weighted sum of their losses.
        bin_ids: [bins], increasing: the rounded `logit / bin width` of each non-empty bin.
        sums: [statistics, bins]. The first three are the weight, weighted label and weighted
            output.
    """

    rows: int = 0
    loss: float = 0.0
    bin_ids: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    sums: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((3, 0)))

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """Returns the statistics of the rows of all the `parts`."""
        parts = [part for part in parts if part.rows] or [cls()]
        bin_ids, sums = _sum_by_key(
            np.concatenate([part.bin_ids for part in parts]),
            np.concatenate([part.sums for part in parts], axis=1),
        )
        row_count = sum(part.rows for part in parts)
        loss = sum(part.loss for part in parts)
        return dataclasses.replace(parts[0], rows=row_count, loss=loss, bin_ids=bin_ids, sums=sums)

    def without(self, part: Self) -> Self:
        """Returns the statistics of the rows that are not in `part`."""
        sums = self.sums.copy()
        sums[:, np.searchsorted(self.bin_ids, part.bin_ids)] -= part.sums
        # A rounding residue would look like a class that is still present.
        sums[np.abs(sums) < 1e-12 * np.abs(self.sums)] = 0
        return dataclasses.replace(
            self, rows=self.rows - part.rows, loss=self.loss - part.loss, sums=sums
        )

    @functools.cached_property
    def weight(self) -> float:
        """The rows' total weight."""
        return float(self.sums[_WEIGHT].sum())

    def calibration_bins(self) -> list[dict[str, float]]:
        """Returns the mean prediction and mean label in each decile of the logit."""
        weights = self.sums[_WEIGHT]
        quantiles = (np.cumsum(weights) - weights / 2) / self.weight
        deciles = np.minimum(quantiles * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1)
        _, decile_sums = _sum_by_key(deciles.astype(int), self.sums[[_WEIGHT, _LABEL, _OUTPUT]])
        return [
            {"weight": weight, "predicted": output_sum / weight, "observed": label_sum / weight}
            for weight, label_sum, output_sum in decile_sums.T.tolist()
            if weight
        ]


class BinaryMetrics(LogitHistogram):
    """The `Metrics` of a binary task: log loss, AUC and calibration."""

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Self:
        """Returns the statistics of scored rows. Every argument is [rows]."""
        clipped_logits = _clip_logits(logits)
        bin_ids, sums = _sum_by_key(
            np.rint(clipped_logits / _BINARY_BIN_WIDTH).astype(np.int32),
            np.stack([weights, weights * labels, weights * sigmoid(clipped_logits)]),
        )
        return cls(
            len(logits), float((compute_log_losses(logits, labels) * weights).sum()), bin_ids, sums
        )

    @property
    def log_loss(self) -> float:
        """The weighted mean log loss."""
        return self.loss / self.weight

    @property
    def auc(self) -> float | None:
        """The area under the ROC curve, or None if there is only one class."""
        positives = self.sums[_LABEL]
        negatives = self.sums[_WEIGHT] - positives
        if positives.sum() <= 0 or negatives.sum() <= 0:
            return None
        negatives_below = np.cumsum(negatives) - negatives / 2
        auc = positives @ negatives_below / positives.sum() / negatives.sum()
        # Corrected delayed labels can make a bin's negatives negative, and so leave [0, 1].
        return float(np.clip(auc, 0, 1))

    @property
    def pr_auc(self) -> float | None:
        """The average precision, or None if there is no positive."""
        weights, positives = self.sums[:2, self.sums[_WEIGHT] > 0][:, ::-1]
        # A corrected delayed label can exceed 1.
        precisions = np.minimum(np.cumsum(positives) / np.cumsum(weights), 1)
        return float(precisions @ positives / positives.sum()) if positives.any() else None

    def summary(self) -> dict[str, Any]:
        """Returns the metrics. Those that need both classes can be None."""
        if not self.weight:
            return {"rows": self.rows}
        _, positive_rate, mean_probability = (self.sums.sum(axis=1) / self.weight).tolist()
        auc = self.auc
        entropy = 0 if auc is None else _compute_entropy(positive_rate)
        return {
            "rows": self.rows,
            "log_loss": self.log_loss,
            "auc": auc,
            "pr_auc": self.pr_auc,
            "normalized_entropy": float(self.log_loss / entropy) if entropy else None,
            "positive_rate": positive_rate,
            "mean_probability": mean_probability,
            "calibration": mean_probability / positive_rate if positive_rate else None,
        }


class RegressionMetrics(LogitHistogram):
    """The `Metrics` of a regression: squared and absolute errors.

    `sums` has three more rows: the absolute error, the centered label and its square.
    """

    auc = None

    @classmethod
    def from_logits(
        cls,
        logits: np.ndarray,
        outputs: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        center: float = 0.0,
    ) -> Self:
        """Returns the statistics of scored rows.

        A `center` near the mean label avoids catastrophic cancellation in the variance.
        """
        labels = labels.astype(np.float64)
        errors = np.abs(outputs - labels)
        centered = labels - center
        statistics = [np.ones(len(labels)), labels, outputs, errors, centered, centered**2]
        bin_ids, sums = sum_by_logit(logits, np.stack(statistics) * weights)
        return cls(len(logits), float(errors**2 @ weights), bin_ids, sums)

    def summary(self) -> dict[str, Any]:
        """Returns the metrics. `r2` is None if every label is the same."""
        if not self.weight:
            return {"rows": self.rows}
        means = self.sums.sum(axis=1) / self.weight
        _, mean_label, mean_prediction, mae, first_moment, second_moment = means.tolist()
        mse = max(self.loss, 0) / self.weight
        variance = second_moment - first_moment**2
        return {
            "rows": self.rows,
            "mse": mse,
            "rmse": mse**0.5,
            "mae": mae,
            "r2": 1 - mse / variance if variance > 1e-14 * second_moment else None,
            "mean_label": mean_label,
            "mean_prediction": mean_prediction,
        }


def sum_by_logit(logits: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a `LogitHistogram`'s `bin_ids` and `sums`, given `values` [statistics, rows]."""
    bin_ids = np.rint(_clip_logits(logits) / _REGRESSION_BIN_WIDTH).astype(np.int32)
    return _sum_by_key(bin_ids, values)


def _clip_logits(logits: np.ndarray) -> np.ndarray:
    return np.clip(np.nan_to_num(logits), -_MAX_LOGIT, _MAX_LOGIT)


def _compute_entropy(probability: float) -> float:
    return -probability * np.log(probability) - (1 - probability) * np.log1p(-probability)


def _sum_by_key(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct `keys` [n], and `values` [statistics, n] summed for each of them."""
    distinct_keys, indices = np.unique(keys, return_inverse=True)
    sums = [np.bincount(indices, statistic, len(distinct_keys)) for statistic in values]
    return distinct_keys, np.stack(sums)
