"""Samples negatives for positive rows, afresh in each epoch."""

import numpy as np

from ffm_model.config.rows import Rows, concatenate_rows
from ffm_model.models.catalog.items import Catalog, FieldRoles

NEGATIVES_PER_POSITIVE = 4
# The expected total weight of a positive's negatives, relative to its own.
NEGATIVE_WEIGHT = 8.0
_POPULARITY_POWER = 0.75
# The ids would otherwise explain the positives alone, and the attributes that a new item is scored
# by would learn little. This fraction of positives, with their negatives, trains without item ids.
_ID_DROPOUT = 0.2
_TABLE_SLOTS_PER_VARIANT = 8


class NegativeSampler:
    """Pairs each positive's context with items that are drawn from the catalog.

    The loss is that of uniform negatives, so that the logit estimates `log p(item | context)` up
    to a constant. Most of its gradient comes from popular items, so items are drawn in proportion
    to `popularity ** 0.75`, with importance weights. An item's variants are drawn in proportion
    to their rows, so that its attributes have the same distribution as in its positives.
    """

    rows_per_positive = 1 + NEGATIVES_PER_POSITIVE

    def __init__(self, catalog: Catalog, roles: FieldRoles) -> None:
        self._items = catalog.rows
        self._roles = roles
        item_row_counts = catalog.count_item_rows(roles)
        targets = catalog.row_counts / item_row_counts
        self._target_probabilities = targets / targets.sum()
        proposals = targets * item_row_counts**_POPULARITY_POWER
        slot_counts = np.ceil(proposals / proposals.mean() * _TABLE_SLOTS_PER_VARIANT).astype(int)
        # A uniform draw from this table follows the proposal distribution, as in word2vec.
        self._table = np.arange(len(slot_counts), dtype=np.int32).repeat(slot_counts)
        importance_weights = self._target_probabilities / (slot_counts / len(self._table))
        self._weights = (importance_weights * NEGATIVE_WEIGHT / NEGATIVES_PER_POSITIVE).astype("f4")

    def add_negatives(self, positives: Rows, rng: np.random.Generator) -> Rows:
        """Returns each of the `positives`, followed by its negatives."""
        slots = rng.integers(len(self._table), size=(positives.num_rows, NEGATIVES_PER_POSITIVE))
        item_indices = self._table[slots]
        labels = np.zeros((positives.num_rows, self.rows_per_positive), np.float32)
        labels[:, 0] = 1
        weights = np.ones_like(labels)
        weights[:, 1:] = self._weights[item_indices]
        weights *= positives.weights[:, None]
        combine = _combine_ragged if len(positives.counts) else _combine_dense
        rows = combine(positives, self._items, item_indices, self._roles.is_candidate)
        rows = rows._replace(labels=labels.ravel(), weights=weights.ravel())
        if self._roles.is_candidate.sum() == 1:  # An item has no attributes.
            return rows
        is_hidden = rng.random(positives.num_rows) < _ID_DROPOUT
        return self._roles.hide_item_ids(rows, is_hidden.repeat(self.rows_per_positive))

    def add_negative_counts(self, counts: np.ndarray, positive_count: float) -> np.ndarray:
        """Adds the expected weight of each feature's negatives to its `counts` in the positives."""
        entry_counts = np.diff(self._items.compute_row_offsets())
        probabilities = np.bincount(
            self._items.ids, self._target_probabilities.repeat(entry_counts), len(counts)
        )
        is_candidate = self._roles.is_candidate.repeat(self._roles.field_sizes)
        negative_counts = np.where(is_candidate, probabilities * positive_count, counts)
        return counts + NEGATIVE_WEIGHT * negative_counts


def _combine_dense(
    positives: Rows, items: Rows, item_indices: np.ndarray, is_candidate: np.ndarray
) -> Rows:
    """Returns the entries of each positive, and of its context with each of its items.

    `item_indices` is [positives, negatives]. Every field must have one entry.
    """
    field_count = len(is_candidate)

    def combine_entries(positive_entries: np.ndarray, item_entries: np.ndarray) -> np.ndarray:
        if not len(positive_entries):
            return positive_entries
        entries = positive_entries.reshape(-1, 1, field_count).repeat(1 + item_indices.shape[1], 1)
        for field_index in np.flatnonzero(is_candidate):
            entries[:, 1:, field_index] = item_entries[field_index::field_count][item_indices]
        return entries.ravel()

    return positives._replace(
        ids=combine_entries(positives.ids, items.ids),
        values=combine_entries(positives.values, items.values),
    )


def _combine_ragged(
    positives: Rows, items: Rows, item_indices: np.ndarray, is_candidate: np.ndarray
) -> Rows:
    """As `_combine_dense`, for fields that have any number of entries."""
    source = concatenate_rows([positives, items])
    source_counts = source.counts.ravel().astype(np.int64)
    source_starts = np.cumsum(source_counts) - source_counts
    # The source row of each field of each result row, [positives, 1 + negatives, num_fields].
    source_rows = np.empty((len(item_indices), 1 + item_indices.shape[1], len(is_candidate)), int)
    source_rows[...] = np.arange(positives.num_rows)[:, None, None]
    source_rows[:, 1:, is_candidate] = positives.num_rows + item_indices[:, :, None]
    segments = (source_rows * len(is_candidate) + np.arange(len(is_candidate))).ravel()
    counts = source_counts[segments]
    entry_indices = np.repeat(source_starts[segments] - np.cumsum(counts) + counts, counts)
    entry_indices += np.arange(len(entry_indices))
    return positives._replace(
        ids=source.ids[entry_indices],
        values=source.values[entry_indices],
        counts=counts.astype(source.counts.dtype).reshape(-1, len(is_candidate)),
    )
