"""Scores encoded rows with the trees that `models/trees.py` defines, in NumPy and Numba."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from ffm_model.config.rows import Rows
from ffm_model.kernel.caching import compile_cached
from ffm_model.models.trees import (
    KEY_RADIX,
    LOGIT_SCALE,
    MAX_INPUT,
    MID_INPUT,
    VALUE_SCALE,
    compute_key_codes,
)
from ffm_model.models.weights import Weights

# The inputs of this many rows stay in the CPU's cache while every tree reads them.
_BLOCK_ROWS = 1024
_CHUNK_ROWS = 8192


class TreeScorer:
    """Adds the trees to the logits of `score_base`, in any thread."""

    def __init__(
        self, stored: Weights, field_sizes: Sequence[int], score_base: Callable[[Rows], np.ndarray]
    ) -> None:
        self._score_base = score_base
        self._logit_shift = stored["bias"] - stored["training_bias"]
        self._inputs = TreeInputs(stored, field_sizes)
        names = ("split_leaves", "split_inputs", "split_thresholds", "leaf_values")
        self._trees = [np.array(stored[name], order="C") for name in names]

    def __call__(self, rows: Rows) -> np.ndarray:
        """Returns float32 logits."""
        chunks = rows.split([0, *range(_CHUNK_ROWS, rows.num_rows, _CHUNK_ROWS), rows.num_rows])
        return np.concatenate([self._score_chunk(chunk) for chunk in chunks])

    def _score_chunk(self, rows: Rows) -> np.ndarray:
        base_logits = self._score_base(rows)
        positions = compute_grid_positions(base_logits - self._logit_shift)
        lower = np.floor(positions)
        inputs = np.tile(self._inputs.compute(rows, lower), 2)
        inputs[0, rows.num_rows :] += 1
        lower_sums, upper_sums = _sum_leaf_values(inputs, *self._trees).reshape(2, -1)
        return base_logits + lower_sums + (positions - lower) * (upper_sums - lower_sums)


class TreeInputs:
    """Computes the inputs of the trees from encoded rows."""

    def __init__(self, stored: Weights, field_sizes: Sequence[int]) -> None:
        self._field_sizes = field_sizes
        self._feature_inputs = stored["tree_input"]
        self._tree_fields = stored["tree_fields"]
        self._key_fields = stored["key_fields"]
        self._statistics = np.ascontiguousarray(stored["key_statistics"]).view(np.uint16).ravel()
        self._entries = pd.Index(stored["key_codes"])
        self._entries.get_indexer([0])  # Builds the hash table, before threads share it.

    def compute(self, rows: Rows, grid_points: np.ndarray) -> np.ndarray:
        """Returns uint8 [inputs, rows], given integer `compute_grid_positions`."""
        codes = encode_keys(get_feature_indices(rows, self._field_sizes), self._key_fields)
        # An absent code has the index -1, and the last entry has the statistics for that.
        entries = self._entries.get_indexer(codes.ravel())
        statistics = self._statistics[entries].view(np.uint8).reshape(*codes.shape, 2)
        return self.assemble(rows, grid_points, statistics)

    def assemble(self, rows: Rows, grid_points: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """As `compute`, with the keys' uint8 `statistics` [keys, rows, 2] given."""
        ids = _get_first_entries(rows, rows.ids)[self._tree_fields]
        field_inputs = self._feature_inputs[ids]
        if len(rows.values):
            values = _get_first_entries(rows, rows.values)[self._tree_fields]
            field_inputs = field_inputs + np.floor(values * VALUE_SCALE) - VALUE_SCALE
        groups = [grid_points[None] + MID_INPUT, field_inputs, *np.moveaxis(statistics, 2, 0)]
        return np.concatenate(groups, dtype=np.uint8, casting="unsafe")


def compute_grid_positions(logits: np.ndarray) -> np.ndarray:
    """Returns the logits in units of the grid that the trees take, within its range."""
    return np.clip(logits * LOGIT_SCALE, -MID_INPUT, MAX_INPUT - MID_INPUT - 1)


def get_feature_indices(rows: Rows, field_sizes: Sequence[int]) -> np.ndarray:
    """Returns the index of each field's first feature within the field, int32 [fields, rows]."""
    offsets = np.cumsum([0, *field_sizes[:-1]], dtype=np.int32)
    return np.subtract(_get_first_entries(rows, rows.ids), offsets[:, None], order="C")


def encode_keys(indices: np.ndarray, key_fields: np.ndarray, first_key: int = 0) -> np.ndarray:
    """Returns the int64 codes [keys, rows] of consecutive keys, given `get_feature_indices`."""
    part_indices = indices[key_fields] & (KEY_RADIX - 1)
    return compute_key_codes(part_indices, first_key + np.arange(len(key_fields)))


def _get_first_entries(rows: Rows, array: np.ndarray) -> np.ndarray:
    """Returns the element of `array` [entries] for each field's first entry, [fields, rows]."""
    if len(rows.counts):
        counts = rows.counts.ravel()
        array = array[np.cumsum(counts, dtype=np.int64) - counts]
    return array.reshape(-1, rows.counts.shape[1]).T


@compile_cached([])
def _sum_leaf_values(
    inputs: np.ndarray,
    split_leaves: np.ndarray,
    split_inputs: np.ndarray,
    split_thresholds: np.ndarray,
    leaf_values: np.ndarray,
) -> np.ndarray:
    """Returns float32 [rows], given uint8 `inputs` [inputs, rows].

    Each split is applied to a whole block of rows without branches, which LLVM vectorizes.
    """
    sums = np.zeros(inputs.shape[1], np.float32)
    leaves = np.empty(_BLOCK_ROWS, np.uint8)
    for start in range(0, len(sums), _BLOCK_ROWS):
        block = inputs[:, start : start + _BLOCK_ROWS].copy()
        block_sums = sums[start : start + _BLOCK_ROWS]
        row_count = len(block_sums)
        for tree in range(len(leaf_values)):
            leaves[:row_count] = 0
            for split in range(split_leaves.shape[1]):
                column = np.uint32(split_inputs[tree, split])
                threshold = split_thresholds[tree, split]
                old_leaf = split_leaves[tree, split]
                new_leaf = np.uint8(split + 1)
                for row in range(row_count):
                    leaf = leaves[row]
                    is_moved = (leaf == old_leaf) & (block[column, row] > threshold)
                    leaves[row] = new_leaf if is_moved else leaf
            for row in range(row_count):
                block_sums[row] += leaf_values[tree, leaves[row]]
    return sums
