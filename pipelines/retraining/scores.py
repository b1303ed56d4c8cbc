"""Labelled rows, a model's scores on them, and the sampling error of means over them."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import numpy as np

from ffm_model.config.rows import Rows
from ffm_model.decoding.block import MATURITIES, ORDINALS, TIMES, Block
from ffm_model.evaluation.comparison import assign_contiguous_buckets, compare_losses
from ffm_model.inference.predictor import Predictor
from ffm_model.models.metrics import BinaryMetrics, undo_negative_sampling
from ffm_model.models.tasks.base import Task

# Each check allows this many standard errors, so it fails by chance a few times in a thousand.
Z_SCORE = 3
_SEGMENT_COUNT = 12


@dataclasses.dataclass(frozen=True)
class Sample:
    """The labels of some rows, weighted to undo negative sampling. Each array is [rows].

    Attributes:
        impressions: The number of events that each row aggregates, or a delayed label's maturity.
        segments: The index of each row's time segment. Segments have equal row counts.
    """

    labels: np.ndarray
    weights: np.ndarray
    impressions: np.ndarray
    segments: np.ndarray

    @classmethod
    def from_block(cls, block: Block, negative_rate: float) -> Self:
        """Returns the sample of a block that contains `negative_rate` of the negative rows."""
        sort_keys = block.extras.get(TIMES, block.extras[ORDINALS])
        ranks = np.argsort(sort_keys, kind="stable").argsort()
        labels, weights = undo_negative_sampling(block.labels, block.weights, negative_rate)
        impressions = block.impressions * block.extras.get(MATURITIES, 1)
        return cls(
            labels,
            weights,
            impressions,
            assign_contiguous_buckets(len(ranks), _SEGMENT_COUNT)[ranks],
        )

    def take(self, indices: np.ndarray) -> Self:
        """Returns the rows at `indices`."""
        arrays = (self.labels, self.weights, self.impressions, self.segments)
        return type(self)(*(array[indices] for array in arrays))

    def compute_mean(self, values: np.ndarray) -> float:
        """Returns the weighted mean of one value for each row."""
        return float(np.average(values, weights=self.weights))

    def compute_standard_error(
        self, values: np.ndarray, max_clustered_error: float = math.inf
    ) -> float:
        """Returns the standard error of the weighted mean of `values`.

        Rows that are close in time, such as one user's, are correlated. The result is the larger
        of the error for independent rows and the error clustered by segment, of which the latter
        is capped at `max_clustered_error`.
        """
        zeros = np.zeros(len(values))
        independent = compare_losses(
            zeros, values, self.weights, np.arange(len(values))
        ).standard_error
        clustered = compare_losses(zeros, values, self.weights, self.segments).standard_error
        return max(independent or 0.0, min(clustered or 0.0, max_clustered_error))

    def compute_effective_size(self, fractions: np.ndarray | float = 1.0) -> float:
        """Returns Kish's effective sample size, in impressions, of a fraction of each row."""
        weights = self.weights * fractions
        square_weights = weights * self.weights / np.where(self.impressions, self.impressions, 1)
        return float(weights.sum() ** 2 / square_weights.sum())


class AucEstimate(NamedTuple):
    """An AUC, and the standard error that it has if the scores are independent of the labels."""

    auc: float
    standard_error: float


@dataclasses.dataclass(frozen=True)
class ScoredSample:
    """A sample and one model's float64 logits for it."""

    task: Task
    sample: Sample
    logits: np.ndarray

    def replace_with_constant(self, mean_label: float) -> Self:
        """Returns the same rows, scored by the model that always predicts `mean_label`."""
        logits = np.full_like(self.logits, self.task.get_constant_logit(mean_label))
        return dataclasses.replace(self, logits=logits)

    def take(self, indices: np.ndarray) -> Self:
        """Returns the rows at `indices`."""
        return type(self)(self.task, self.sample.take(indices), self.logits[indices])

    @functools.cached_property
    def predictions(self) -> np.ndarray:
        """Each row's expected label."""
        return np.asarray(self.task.link(self.logits))

    @functools.cached_property
    def losses(self) -> np.ndarray:
        """Each row's loss."""
        return self.task.compute_losses(self.logits, self.sample.labels)

    @property
    def loss(self) -> float:
        """The weighted mean loss."""
        return self.sample.compute_mean(self.losses)

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """The metrics of `ffm evaluate`, with an AUC for any task and the loss's standard error."""
        metrics = self.task.compute_metrics(
            self.logits, self.sample.labels, self.sample.weights
        ).summary()
        if "auc" not in metrics:
            estimate = self.estimate_auc()
            metrics["auc"] = estimate.auc if estimate else None
        metrics[f"{self.task.loss_name}_error"] = self.sample.compute_standard_error(self.losses)
        return metrics

    def estimate_auc(self) -> AucEstimate | None:
        """Returns the AUC, or None for one class. A regression's positives are above the mean."""
        sample = self.sample
        if not sample.weights.any():
            return None
        positives = sample.labels
        if not self.task.is_binary:
            positives = (sample.labels > sample.compute_mean(sample.labels)).astype(float)
        auc = BinaryMetrics.from_logits(self.logits, positives, sample.weights).auc
        if auc is None:
            return None
        positive_count = sample.compute_effective_size(positives)
        negative_count = sample.compute_effective_size(1 - positives)
        return AucEstimate(auc, math.sqrt((1 / positive_count + 1 / negative_count) / 12))

    def estimate_segment_aucs(self) -> dict[int, AucEstimate]:
        """Returns the AUC of each time segment that has both classes, by its index."""
        estimates = {}
        for segment in np.unique(self.sample.segments).tolist():
            if estimate := self.take(
                np.flatnonzero(self.sample.segments == segment)
            ).estimate_auc():
                estimates[segment] = estimate
        return estimates


def encode_logged_values(predictor: Predictor, block: Block) -> Rows:
    """Encodes rows with the values that their labels were observed under.

    The model's own `training_only` values, joined columns and aggregates are those of later rows.
    """
    if predictor.schema.training_only_columns or predictor.schema.tables:
        return predictor.model.encode(block)
    return predictor.encode(block)


def score_rows(predictor: Predictor, rows: Rows, sample: Sample) -> ScoredSample:
    """Scores the encoded `rows` of a sample."""
    return ScoredSample(predictor.model.task, sample, predictor.score(rows).astype(np.float64))
