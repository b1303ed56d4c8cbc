"""Validates a model by ranking the item of each held-out positive within the catalog."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ffm_model.config.errors import FfmError
from ffm_model.config.rows import Rows, concatenate_rows
from ffm_model.models.catalog.items import NO_ID, Catalog, FieldRoles, find_distinct
from ffm_model.models.catalog.ranks import Embedder, Queries, RankMetrics

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_ROWS = 30_000
_MAX_TRAINING_ITEMS = 20_000
_MAX_SCORES = 50_000_000
# If fewer validation rows repeat a pair of the training rows, users rarely return to an item.
_MAX_REPEAT_FRACTION = 0.05

_log = logging.getLogger(__name__)


class CatalogValidator:
    """Ranks the items of the training and validation rows, or a sample, for each validation row.

    Unless users return to items, a user's training items are excluded. They would otherwise fill
    the top ranks, and the better a model fits, the lower its NDCG would be.
    """

    def __init__(
        self,
        roles: FieldRoles,
        scan_training: Callable[[], Iterable[Rows]],
        sample_validation: Callable[[int], Rows],
    ) -> None:
        self._roles = roles
        positives = sample_validation(_MAX_ROWS)
        positives = positives.take(np.flatnonzero(positives.weights))
        if not positives.num_rows:
            raise FfmError("Every sampled validation row has weight 0. Check the weight column.")
        item_indices = self._collect_items(Catalog.from_windows(scan_training(), roles), positives)

        context_hashes = roles.hash_fields(positives, ~roles.is_candidate)
        # Hash order makes the first contexts a uniform sample.
        _, first_rows, context_indices = np.unique(
            context_hashes, return_index=True, return_inverse=True
        )
        self._contexts = positives.take(first_rows[: _MAX_SCORES // self._items.num_rows])
        rows = np.flatnonzero(context_indices < self._contexts.num_rows)

        seen = self._find_seen_pairs(scan_training())
        is_repeat = seen[context_indices[rows], item_indices[rows]]
        excludes_seen = seen.nnz > 0 and is_repeat.mean() < _MAX_REPEAT_FRACTION
        if excludes_seen:
            rows = rows[~is_repeat]
        excluded = seen if excludes_seen else None
        self._queries = Queries(context_indices[rows], item_indices[rows], excluded)
        self._weights = positives.weights[rows].astype(float)
        _log.info(
            "The validation loss is 1 - NDCG, for %s rows among %s items%s.",
            f"{len(rows):,}",
            f"{self._items.num_rows:,}",
            ", excluding each user's training items" if excludes_seen else "",
        )

    def measure_model(self, embed: Embedder) -> RankMetrics:
        """Returns the metrics of the model whose vectors `embed` computes."""
        context_vectors = embed(self._contexts, False)
        item_vectors = embed(self._items, True)
        metrics = self._measure_vectors(context_vectors, item_vectors)
        if not np.isfinite(context_vectors.sum() + item_vectors.sum()):
            metrics.ranks.fill(np.nan)  # The trainer then reports the divergence.
        return metrics

    def measure_baseline(self) -> RankMetrics:
        """Returns the metrics of ranking the items by their number of training rows."""
        return self._measure_vectors(
            np.ones((self._contexts.num_rows, 1)), self._popularity[:, None]
        )

    def _measure_vectors(self, contexts: np.ndarray, items: np.ndarray) -> RankMetrics:
        with np.errstate(all="ignore"):
            ranks = self._queries.compute_ranks(contexts, items)
        return RankMetrics(ranks, self._weights, len(items))

    def _collect_items(self, catalog: Catalog, positives: Rows) -> np.ndarray:
        """Sets the items to rank, each with its last row's attributes. Returns the positives'."""
        roles = self._roles
        item_row_counts = catalog.count_item_rows(roles)
        is_anonymous = roles.find_anonymous_items(catalog.rows)
        variants = np.arange(len(is_anonymous)).repeat(
            np.where(is_anonymous, catalog.row_counts, 1).astype(int)
        )
        rows = concatenate_rows([catalog.rows.take(variants), positives])
        keys = roles.hash_fields(rows, roles.is_item_key)
        # Adding the row index makes each row without a known item id a separate item.
        keys += np.arange(1, 1 + len(keys), dtype=np.uint64) * roles.find_anonymous_items(rows)
        last_rows, item_indices = find_distinct(keys)
        popularity = np.zeros(len(last_rows))
        popularity[item_indices[: len(variants)]] = item_row_counts[variants]

        positive_items = item_indices[len(variants) :]
        sampled_items = np.random.default_rng(0).permutation(len(last_rows))[:_MAX_TRAINING_ITEMS]
        kept_items = np.union1d(sampled_items, positive_items)
        self._items = rows.take(last_rows[kept_items])
        self._item_keys = pd.Index(keys[last_rows[kept_items]])
        self._popularity = popularity[kept_items]
        return np.searchsorted(kept_items, positive_items)

    def _find_seen_pairs(self, windows: Iterable[Rows]) -> "csr_array":
        """Returns whether each context's user has each item in `windows`, [contexts, items]."""
        from scipy.sparse import csr_array  # `fast_imports` hides SciPy while a command starts.

        roles = self._roles
        context_users, user_ids = pd.factorize(roles.get_user_ids(self._contexts))
        shape = (len(user_ids), self._items.num_rows)
        seen = csr_array(shape, dtype=bool)
        for rows in windows:
            row_user_ids = roles.get_user_ids(rows)
            users = pd.Index(user_ids).get_indexer(row_user_ids)
            items = self._item_keys.get_indexer(roles.hash_fields(rows, roles.is_item_key))
            is_listed = (row_user_ids != NO_ID) & (users >= 0) & (items >= 0)
            pairs = (users[is_listed], items[is_listed])
            seen = seen + csr_array((is_listed[is_listed], pairs), shape)
        return seen[context_users]
