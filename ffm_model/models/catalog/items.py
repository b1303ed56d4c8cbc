"""Finds the distinct items of encoded rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ffm_model.config.features import RESERVED_FEATURE_COUNT, UNSEEN
from ffm_model.config.fields import Categorical, has_vocabulary, is_multi_valued
from ffm_model.config.rows import Rows, concatenate_rows
from ffm_model.config.schema import Schema

# The id of a row whose id field is missing or out of vocabulary, or of any row if there is none.
NO_ID = -1


class FieldRoles:
    """Assigns each field to the context or to the item.

    An item is a distinct combination of the candidate fields that hold one token. Its other
    fields, such as a price, are attributes that may differ between its rows. On each side, the
    token field with the most features is the id.

    Attributes:
        is_candidate: bool [num_fields].
        is_item_key: bool [num_fields], the fields that identify an item.
    """

    def __init__(self, schema: Schema, field_sizes: Sequence[int]) -> None:
        is_token = np.array(
            [
                (isinstance(field, Categorical) or has_vocabulary(field))
                and not is_multi_valued(field)
                for field in schema.fields.values()
            ]
        )
        self.field_sizes = np.array(field_sizes)
        self.is_candidate = np.array(schema.candidate_fields)
        self._is_item_token = self.is_candidate & is_token
        self._is_context_token = ~self.is_candidate & is_token
        self.is_item_key = self._is_item_token if self._is_item_token.any() else self.is_candidate

    def get_item_ids(self, rows: Rows) -> np.ndarray:
        """Returns each row's index within the item's id field, or NO_ID."""
        return self._get_ids(rows, self._is_item_token)

    def get_user_ids(self, rows: Rows) -> np.ndarray:
        """Returns each row's index within the context's id field, or NO_ID."""
        return self._get_ids(rows, self._is_context_token)

    def find_anonymous_items(self, rows: Rows) -> np.ndarray:
        """Returns whether each row's item id is missing or out of vocabulary."""
        return (self.get_item_ids(rows) == NO_ID) & self._is_item_token.any()

    def hide_item_ids(self, rows: Rows, is_hidden: np.ndarray) -> Rows:
        """Returns the rows, with an out-of-vocabulary item id where `is_hidden`."""
        if not self._is_item_token.any():
            return rows
        start, is_id = self._find_id_entries(rows, self._is_item_token)
        ids = rows.ids.copy()
        ids[np.flatnonzero(is_id)[is_hidden]] = start + UNSEEN
        return rows._replace(ids=ids)

    def hash_fields(self, rows: Rows, is_selected: np.ndarray) -> np.ndarray:
        """Returns a uint64 hash of each row's entries in the fields where `is_selected`."""
        entries = rows.ids.astype(np.uint64) + np.uint64(1)
        if len(rows.values):
            entries |= rows.values.view(np.uint32).astype(np.uint64) << np.uint64(32)
        hashes = pd.util.hash_array(entries) * is_selected.repeat(self.field_sizes)[rows.ids]
        return np.add.reduceat(hashes, rows.compute_row_offsets()[:-1])

    def _get_ids(self, rows: Rows, is_eligible: np.ndarray) -> np.ndarray:
        if not is_eligible.any():
            return np.full(rows.num_rows, NO_ID)
        start, is_id = self._find_id_entries(rows, is_eligible)
        indices = rows.ids[is_id] - start
        return np.where(indices < RESERVED_FEATURE_COUNT, NO_ID, indices)

    def _find_id_entries(self, rows: Rows, is_eligible: np.ndarray) -> tuple[int, np.ndarray]:
        """Returns the largest eligible field's first feature id, and a mask of its entries."""
        field_index = np.argmax(self.field_sizes * is_eligible)
        start = int(self.field_sizes[:field_index].sum())
        return start, (rows.ids >= start) & (rows.ids < start + self.field_sizes[field_index])


class Catalog(NamedTuple):
    """The distinct values of some fields, called *variants*, in order of their last row.

    Attributes:
        rows: The last row of each variant.
        row_counts: [variants] the number of rows that hold each.
    """

    rows: Rows
    row_counts: np.ndarray

    @classmethod
    def from_windows(cls, windows: Iterable[Rows], roles: FieldRoles) -> Self:
        """Returns the distinct values of the candidate fields."""
        parts: list[Self] = []
        for rows in windows:
            parts.append(cls._merge([cls(rows, np.ones(rows.num_rows))], roles))
            # Merging only once the size has doubled keeps the total cost linear.
            if sum(part.rows.num_rows for part in parts) > 2 * parts[0].rows.num_rows:
                parts = [cls._merge(parts, roles)]
        return cls._merge(parts, roles)

    @classmethod
    def _merge(cls, parts: Sequence[Self], roles: FieldRoles) -> Self:
        rows = concatenate_rows([part.rows for part in parts])
        last_indices, variant_indices = find_distinct(roles.hash_fields(rows, roles.is_candidate))
        row_counts = np.concatenate([part.row_counts for part in parts])
        return cls(rows.take(last_indices), np.bincount(variant_indices, row_counts))

    def count_item_rows(self, roles: FieldRoles) -> np.ndarray:
        """Returns the number of rows of each variant's item.

        Each row without a known item id counts as a separate item. As one item, the rare ones
        would be the most popular of all, and every new item would be ranked first.
        """
        _, item_indices = find_distinct(roles.hash_fields(self.rows, roles.is_item_key))
        item_row_counts = np.bincount(item_indices, self.row_counts)[item_indices]
        return np.where(roles.find_anonymous_items(self.rows), 1, item_row_counts)


def find_distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each distinct key's last index, increasing, and each key's index among those."""
    last_indices = np.flatnonzero(~pd.Index(keys).duplicated(keep="last"))
    return last_indices, pd.Index(keys[last_indices]).get_indexer(keys)
