"""The rank of each positive's item in a catalog, and the metrics of those ranks."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffm_model.config.rows import Rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_CHUNK_SCORES = 1 << 21

# Maps rows to the vectors [rows, size] of their items, given True, or of their contexts.
Embedder = Callable[[Rows, bool], np.ndarray]


class Queries(NamedTuple):
    """Positives, as indices into some contexts and into a catalog.

    Attributes:
        context_indices, item_indices: [rows].
        excluded: bool [contexts, items], the pairs that are left out of the ranking. No positive
            is among them.
    """

    context_indices: np.ndarray
    item_indices: np.ndarray
    excluded: "csr_array | None" = None

    def compute_ranks(self, context_vectors: np.ndarray, item_vectors: np.ndarray) -> np.ndarray:
        """Returns the number of items above each positive's, [rows]. A tie counts as a half.

        The scores are the products of `context_vectors` [contexts, size] and `item_vectors`
        [items, size].
        """
        ranks = np.zeros(len(self.item_indices))
        chunk_size = max(1, _CHUNK_SCORES // len(item_vectors))
        for start in range(0, len(context_vectors), chunk_size):
            chunk = slice(start, min(start + chunk_size, len(context_vectors)))
            is_in_chunk = (self.context_indices >= start) & (self.context_indices < chunk.stop)
            contexts = self.context_indices[is_in_chunk] - start
            scores = context_vectors[chunk] @ item_vectors.T
            positive_scores = scores[contexts, self.item_indices[is_in_chunk]]
            if self.excluded is not None:
                scores[self.excluded[chunk].nonzero()] = -np.inf
            scores.sort(axis=1)
            lower_counts = _count_lower(scores, contexts, positive_scores)
            upper_counts = _count_lower(scores, contexts, np.nextafter(positive_scores, np.inf))
            ranks[is_in_chunk] = len(item_vectors) - (lower_counts + upper_counts + 1) / 2
        return ranks


def _count_lower(sorted_scores: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns `searchsorted(sorted_scores[row], value)` for each row and value."""
    width = sorted_scores.shape[1]
    counts = np.zeros(len(rows), int)
    for bit in reversed(range(width.bit_length())):
        larger_counts = np.minimum(counts + (1 << bit), width)
        counts = np.where(sorted_scores[rows, larger_counts - 1] < values, larger_counts, counts)
    return counts


@dataclasses.dataclass(frozen=True)
class RankMetrics:
    """The metrics of positives that are each ranked among `item_count` items.

    Each row is a query with one relevant item, so its NDCG is `1 / log2(2 + rank)`, where the
    first rank is 0. Its loss is 1 - NDCG. `ranks` and `weights` are [rows].
    """

    ranks: np.ndarray
    weights: np.ndarray
    item_count: int

    @property
    def losses(self) -> np.ndarray:
        """Each row's loss."""
        return 1 - 1 / np.log2(2 + self.ranks)

    @property
    def loss(self) -> float:
        """The weighted sum of the losses."""
        return float(self.losses @ self.weights)

    @property
    def weight(self) -> float:
        """The rows' total weight."""
        return float(self.weights.sum())

    @property
    def auc(self) -> float:
        """The probability that a positive's item is above another item, drawn uniformly."""
        mean_rank = float(self.ranks @ self.weights) / self.weight
        return 1 - mean_rank / (self.item_count - 1) if self.item_count > 1 else 0.5

    def summary(self) -> dict[str, Any]:
        """Returns the metrics by name."""
        mean_loss = self.loss / self.weight
        return {
            "rows": len(self.ranks),
            "items": self.item_count,
            "ndcg_loss": mean_loss,
            "ndcg": 1 - mean_loss,
            "auc": self.auc,
        }

    def calibration_bins(self) -> list[dict[str, float]]:
        """Returns no points, since a score is not a probability."""
        return []
