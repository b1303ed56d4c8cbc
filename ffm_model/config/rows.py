"""Encoded rows: the form that records store and that models take."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class Rows(NamedTuple):
    """A block of rows as feature ids, listed row by row and, within a row, field by field.

    An entry is one feature of one row. Every field has at least one entry in every row, and no
    feature repeats in a row.

    Attributes:
        ids: int32 [entries].
        values: float32 [entries], or empty if the schema makes them all 1.
        counts: uint16 [rows, fields] features in each field, or empty if no field has several.
        labels: float32 [rows] fraction of positives; or float64, read from a regression's records.
        weights: float32 [rows].
    """

    ids: np.ndarray
    values: np.ndarray
    counts: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @property
    def num_rows(self) -> int:
        """The number of rows."""
        return len(self.labels)

    def compute_row_offsets(self) -> np.ndarray:
        """Returns the CSR row offsets: each row's first entry, then the number of entries."""
        if not len(self.counts):
            return np.arange(self.num_rows + 1) * self.counts.shape[1]
        lengths = np.einsum("rf->r", self.counts, dtype=np.int64)  # `sum` is slow on short rows.
        return np.concatenate([[0], np.cumsum(lengths)])

    def take(self, indices: np.ndarray) -> "Rows":
        """Returns the rows at `indices`."""
        offsets = self.compute_row_offsets()
        lengths = np.diff(offsets)[indices]
        # Each entry's index is its index in the result, plus the distance that its row moves.
        entry_indices = np.repeat(offsets[indices] - np.cumsum(lengths) + lengths, lengths)
        entry_indices += np.arange(len(entry_indices))
        return self._select(entry_indices, indices)

    def split(self, bounds: Sequence[int]) -> list["Rows"]:
        """Returns views of the rows between each pair of consecutive `bounds`."""
        offsets = self.compute_row_offsets()
        return [
            self._select(slice(offsets[start], offsets[stop]), slice(start, stop))
            for start, stop in itertools.pairwise(bounds)
        ]

    def _select(self, entries: np.ndarray | slice, rows: np.ndarray | slice) -> "Rows":
        def index(array: np.ndarray, key: np.ndarray | slice) -> np.ndarray:
            return array[key] if len(array) else array

        return Rows(
            index(self.ids, entries),
            index(self.values, entries),
            index(self.counts, rows),
            index(self.labels, rows),
            index(self.weights, rows),
        )


DTYPES = {"ids": "<i4", "values": "<f4", "counts": "<u2", "labels": "<f4", "weights": "<f4"}


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    """Returns the rows of all the `parts`, in order."""
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def make_rows(num_fields: int, **arrays: npt.ArrayLike) -> Rows:
    """Builds rows from arrays of any shape and dtype. An omitted array is empty."""
    flat_arrays: dict[str, np.ndarray] = {
        name: np.ascontiguousarray(arrays.get(name, ()), dtype).ravel()
        for name, dtype in DTYPES.items()
    }
    flat_arrays["counts"] = flat_arrays["counts"].reshape(-1, num_fields)
    return Rows(**flat_arrays)
