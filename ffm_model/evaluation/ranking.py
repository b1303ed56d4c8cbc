"""Ranking metrics within groups of rows, such as each user's or each query's."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

DEFAULT_K = 10
_METRIC_NAMES = ("gauc", "ndcg", "recall")
# The metrics that need two classes.
BINARY_METRICS = ("gauc", "recall")


class GroupedLabels(NamedTuple):
    """Each row's integer group id, label, weight and number of impressions."""

    groups: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    impressions: np.ndarray


@dataclasses.dataclass
class RankingMetrics:
    """Mergeable ranking statistics of complete groups.

    Attributes:
        group_count: The number of groups.
        mixed_group_count: The number of groups whose rows differ in gain. In any other group,
            every order has the same NDCG and recall.
        sums: The weighted sums of `gauc`, `ndcg` and `recall` over the groups.
        weights: The total weight of each of `sums`.
    """

    group_count: int = 0
    mixed_group_count: int = 0
    sums: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(len(_METRIC_NAMES)))
    weights: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(len(_METRIC_NAMES)))

    @classmethod
    def from_scores(cls, scores: np.ndarray, rows: GroupedLabels, k: int) -> Self:
        """Measures complete groups. Rows with tied scores share their ranks equally.

        `gauc` is the mean of the groups' AUC, weighted by their rows, where they have both
        classes. `ndcg` and `recall` are plain means over the groups that have a positive label.
        """
        if not len(scores):
            return cls()
        order = np.lexsort((-scores, rows.groups))
        rows = GroupedLabels(*(np.asarray(column)[order] for column in rows))
        is_group_start = np.concatenate([[True], rows.groups[1:] != rows.groups[:-1]])
        is_tie_start = is_group_start | np.concatenate([[True], np.diff(scores[order]) != 0])
        segments = _Segments(
            group_ids=np.cumsum(is_group_start) - 1,
            group_starts=np.flatnonzero(is_group_start),
            tie_ids=np.cumsum(is_tie_start) - 1,
            tie_starts=np.flatnonzero(is_tie_start),
        )
        gains = rows.labels.clip(0).astype(np.float64)
        aucs, auc_weights = _compute_aucs(rows, segments)
        ndcgs, recalls = _compute_top_k_metrics(gains, segments, k)
        min_gains = np.minimum.reduceat(gains, segments.group_starts)
        max_gains = np.maximum.reduceat(gains, segments.group_starts)
        return cls(
            group_count=len(segments.group_starts),
            mixed_group_count=int(np.count_nonzero(min_gains < max_gains)),
            sums=np.array([aucs @ auc_weights, ndcgs.sum(), recalls.sum()]),
            weights=np.array([auc_weights.sum(), len(ndcgs), len(recalls)]),
        )

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """Returns the statistics of the groups of all the `parts`."""
        total = cls()
        for part in parts:
            total = total._add(part, 1)
        return total

    def without(self, part: Self) -> Self:
        """Returns the statistics of the groups that are not in `part`."""
        return self._add(part, -1)

    def summary(self) -> dict[str, Any]:
        """Returns the metrics. One that is defined for no group is None."""
        metrics: dict[str, Any] = {"groups": self.group_count}
        for name, total, weight in zip(_METRIC_NAMES, self.sums, self.weights, strict=True):
            metrics[name] = float(total / weight) if weight > 1e-9 else None
        return metrics

    def _add(self, other: Self, sign: int) -> Self:
        return type(self)(
            self.group_count + sign * other.group_count,
            self.mixed_group_count + sign * other.mixed_group_count,
            self.sums + sign * other.sums,
            self.weights + sign * other.weights,
        )


class _Segments(NamedTuple):
    """For rows sorted by group and descending score: the groups, and the runs of tied scores.

    The `ids` are [rows], and the `starts` hold the index of each segment's first row.
    """

    group_ids: np.ndarray
    group_starts: np.ndarray
    tie_ids: np.ndarray
    tie_starts: np.ndarray


def _compute_aucs(rows: GroupedLabels, segments: _Segments) -> tuple[np.ndarray, np.ndarray]:
    """Returns the AUC and the impression count of each group that has both classes."""
    tie_groups = segments.group_ids[segments.tie_starts]
    positives = np.bincount(segments.tie_ids, rows.weights * rows.labels)
    negatives = np.bincount(segments.tie_ids, rows.weights * (1 - rows.labels))
    preceding_positives = np.cumsum(positives) - positives
    group_offsets = preceding_positives[segments.tie_ids[segments.group_starts]]
    positives_above = preceding_positives - group_offsets[tie_groups] + positives / 2
    concordant_pairs = np.bincount(tie_groups, positives_above * negatives)
    all_pairs = np.bincount(tie_groups, positives) * np.bincount(tie_groups, negatives)
    has_both_classes = all_pairs > 0
    aucs = concordant_pairs[has_both_classes] / all_pairs[has_both_classes]
    return aucs, np.bincount(segments.group_ids, rows.impressions)[has_both_classes]


def _compute_top_k_metrics(
    gains: np.ndarray, segments: _Segments, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns NDCG@k and recall@k of each group that has a positive gain."""
    group_ids = segments.group_ids
    ranks = np.arange(len(gains)) - segments.group_starts[group_ids]
    discounts = np.where(ranks < k, 1 / np.log2(ranks + 2), 0)
    tie_means = np.bincount(segments.tie_ids, gains) / np.bincount(segments.tie_ids)
    shared_gains = tie_means[segments.tie_ids]
    dcgs = np.bincount(group_ids, shared_gains * discounts)
    ideal_dcgs = np.bincount(group_ids, gains[np.lexsort((-gains, group_ids))] * discounts)
    retrieved_gains = np.bincount(group_ids, np.where(ranks < k, shared_gains, 0))
    total_gains = np.bincount(group_ids, gains)
    has_positive = ideal_dcgs > 0
    ndcgs = dcgs[has_positive] / ideal_dcgs[has_positive]
    return ndcgs, retrieved_gains[has_positive] / total_gains[has_positive]
