"""Paired comparison of two models on the same rows, by the delete-a-group jackknife.

Rows are assigned to buckets, with correlated rows in the same bucket. The standard error of a
difference comes from its variation as each bucket is left out. This works for any metric whose
statistics can be merged and subtracted, in one pass over the rows.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_model.config.registry import list_loss_names

JACKKNIFE_BUCKET_COUNT = 40
LOWER_IS_BETTER = (*list_loss_names(), "normalized_entropy", "rmse", "mae", "loss")
_COMPARED_METRICS = {
    *LOWER_IS_BETTER,
    *("auc", "pr_auc", "r2", "d2", "gini", "gauc", "ndcg", "recall", "calibration"),
}


class MetricDifference(NamedTuple):
    """A metric of an `old` and a `new` model, and the standard error of `new - old`, if known."""

    old: float
    new: float
    standard_error: float | None
    bucket_count: int

    def compute_interval(self, level: float = 0.95) -> tuple[float, float] | None:
        """Returns the Student's t confidence interval of `new - old`."""
        from scipy.special import stdtrit  # Slow to import, and retraining does not need it.

        if self.standard_error is None:
            return None
        half_width = self.standard_error * float(stdtrit(self.bucket_count - 1, (1 + level) / 2))
        return self.new - self.old - half_width, self.new - self.old + half_width


def compare_buckets(
    buckets: Sequence[tuple[Any, Any]], merge: Callable[[Iterable[Any]], Any]
) -> dict[str, MetricDifference]:
    """Compares each metric, given each bucket's statistics under the old and the new model."""
    old_total = merge(old for old, _ in buckets)
    new_total = merge(new for _, new in buckets)
    old_metrics = old_total.summary()
    replicates = [
        (old_total.without(old).summary(), new_total.without(new).summary()) for old, new in buckets
    ]
    differences = {}
    for name, new_value in new_total.summary().items():
        if name not in _COMPARED_METRICS or old_metrics[name] is None or new_value is None:
            continue
        values = np.array([(old.get(name), new.get(name)) for old, new in replicates], float)
        error = _compute_jackknife_error(values[:, 1] - values[:, 0])
        differences[name] = MetricDifference(old_metrics[name], new_value, error, len(buckets))
    return differences


def compare_losses(
    old_losses: np.ndarray, new_losses: np.ndarray, weights: np.ndarray, bucket_ids: np.ndarray
) -> MetricDifference:
    """Compares two models' weighted mean loss. Every argument is [rows]."""
    bucket_weights = np.bincount(bucket_ids, weights)
    bucket_deltas = np.bincount(bucket_ids, weights * (new_losses - old_losses))
    bucket_deltas = bucket_deltas[bucket_weights > 0]
    bucket_weights = bucket_weights[bucket_weights > 0]
    with np.errstate(all="ignore"):
        replicates = (bucket_deltas.sum() - bucket_deltas) / (bucket_weights.sum() - bucket_weights)
        error = _compute_jackknife_error(replicates)
    return MetricDifference(
        float(np.average(old_losses, weights=weights)),
        float(np.average(new_losses, weights=weights)),
        error,
        len(bucket_weights),
    )


def assign_contiguous_buckets(
    num_rows: int, bucket_count: int = JACKKNIFE_BUCKET_COUNT
) -> np.ndarray:
    """Returns each row's bucket. Buckets are contiguous, since adjacent rows are correlated."""
    return np.arange(num_rows) * min(bucket_count, num_rows) // max(num_rows, 1)


def _compute_jackknife_error(replicates: np.ndarray) -> float | None:
    """Returns a statistic's standard error, given its value with each bucket left out."""
    if len(replicates) < 2 or not np.isfinite(replicates).all():
        return None
    return math.sqrt((len(replicates) - 1) * replicates.var())
