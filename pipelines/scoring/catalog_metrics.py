"""Recall, NDCG and coverage of each group's top k items, and the most-popular baseline."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ffm_model.evaluation.comparison import JACKKNIFE_BUCKET_COUNT
from ffm_model.evaluation.ranking import RankingMetrics


class TopItems(NamedTuple):
    """Recommended pairs. Each array is [pairs], and the first of `ranks` is 0."""

    group_indices: np.ndarray
    item_ids: np.ndarray
    ranks: np.ndarray


class TopMetrics(NamedTuple):
    """Each group's NDCG and recall, and the distinct `item_ids` that any group was given."""

    ndcgs: np.ndarray
    recalls: np.ndarray
    item_ids: np.ndarray

    @classmethod
    def from_top_items(cls, top: TopItems, positives: pd.MultiIndex, k: int) -> Self:
        """Takes distinct pairs of a group index and an item id, at least one for each group."""
        is_hit = positives.get_indexer(pd.MultiIndex.from_arrays(top[:2])) >= 0
        positive_counts = np.bincount(positives.get_level_values(0))
        discounts = 1 / np.log2(2 + np.arange(k))
        hit_groups = top.group_indices[is_hit]
        dcgs = np.bincount(hit_groups, discounts[top.ranks[is_hit]], len(positive_counts))
        return cls(
            dcgs / discounts.cumsum()[np.minimum(positive_counts, k) - 1],
            np.bincount(hit_groups, minlength=len(positive_counts)) / positive_counts,
            np.unique(top.item_ids),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Returns the metrics of the groups of all the `parts`."""
        ndcgs, recalls, item_ids = map(np.concatenate, zip(*parts, strict=True))
        return cls(ndcgs, recalls, np.unique(item_ids))

    def summarize(self, item_count: int) -> dict[str, float]:
        """Returns the means over the groups, and the fraction of the catalog that is covered."""
        return {
            "ndcg": float(self.ndcgs.mean()),
            "recall": float(self.recalls.mean()),
            "coverage": len(self.item_ids) / item_count,
        }


def find_most_popular(
    item_ids: np.ndarray, group_count: int, excluded: tuple[np.ndarray, np.ndarray], k: int
) -> TopItems:
    """Returns each group's first `k` of `item_ids`, except the distinct `excluded` index pairs."""
    stride = len(item_ids) + k
    excluded_groups, excluded_items = np.divmod(np.sort(excluded[0] * stride + excluded[1]), stride)
    group_starts = np.searchsorted(excluded_groups, np.arange(group_count))
    # An exclusion shifts every rank from the number of remaining items before it onward.
    shifted_ranks = excluded_items - (
        np.arange(len(excluded_items)) - group_starts[excluded_groups]
    )
    groups, ranks = np.divmod(np.arange(group_count * k), k)
    ends = np.searchsorted(
        excluded_groups * stride + shifted_ranks, groups * stride + ranks, side="right"
    )
    item_indices = ranks + ends - group_starts[groups]
    is_item = item_indices < len(item_ids)
    return TopItems(groups[is_item], item_ids[item_indices[is_item]], ranks[is_item])


@dataclasses.dataclass(frozen=True)
class CatalogMeasurements:
    """The metrics of one model.

    Attributes:
        group_keys: The key of each group.
        baseline: None if the items' popularity is unknown.
        counts: The numbers of `rows`, `items`, `unreachable` positives and `rejected` rows.
    """

    group_keys: np.ndarray
    model: TopMetrics
    baseline: TopMetrics | None
    counts: dict[str, int]

    def summarize(self) -> dict[str, Any]:
        """Returns the result of `evaluate`."""
        item_count = self.counts["items"]
        return {
            "groups": len(self.group_keys),
            **self.model.summarize(item_count),
            "baseline": self.baseline.summarize(item_count) if self.baseline else None,
            **self.counts,
        }

    def pair_buckets(self, other: Self) -> list[list[RankingMetrics]]:
        """Returns both models' statistics of the groups that they share, by jackknife bucket."""
        keys, *indices = np.intersect1d(self.group_keys, other.group_keys, return_indices=True)
        buckets = keys % JACKKNIFE_BUCKET_COUNT
        return [
            [
                self._sum_groups(indices[0][buckets == bucket]),
                other._sum_groups(indices[1][buckets == bucket]),
            ]
            for bucket in np.unique(buckets)
        ]

    def _sum_groups(self, indices: np.ndarray) -> RankingMetrics:
        count = len(indices)
        sums = np.array([0, self.model.ndcgs[indices].sum(), self.model.recalls[indices].sum()])
        return RankingMetrics(count, count, sums, np.array([0, count, count]))
