"""The kernel's memory layout: one aligned row of floats for each feature.

A row is a header of one cache line, then the latent vectors. An FFM's vectors are split into
planes four floats wide, so that any k is the same code as k = 4: a plane lists four floats for
each field, padded with zeros to a multiple of four fields. An FM's one vector is contiguous.
The row after the last feature's holds the bias.

A half-precision table has float16 values at the same indices, so its rows are half as long. Its
header holds only the linear weight, which stays float32.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ffm_model.kernel._simd import CACHE_LINE_BYTES
from ffm_model.machine import run_in_chunks
from ffm_model.models.weights import allocate_aligned_rows

LINE_FLOATS = CACHE_LINE_BYTES // 4
# A header's quads are the linear weight, AdaGrad's accumulators and the L2 terms. In each, the
# first float is for the linear weight and the second for the vectors, so one instruction
# updates both.
WEIGHT = 0
LINEAR_ACCUMULATOR = 4
LATENT_ACCUMULATOR = 5
LINEAR_L2 = 8
LATENT_L2 = 9


class TableLayout(NamedTuple):
    """The sizes of a model, and of its rows in floats."""

    num_fields: int
    slots: int
    k: int
    planes: int
    plane_size: int

    @classmethod
    def from_sizes(cls, num_fields: int, slots: int, k: int) -> "TableLayout":
        """Lays out a model whose features have `slots` vectors of length `k`."""
        if slots > 1:
            return cls(num_fields, slots, k, -(-k // 4), -(-slots // 4) * LINE_FLOATS)
        return cls(num_fields, slots, k, slots, -(-k // LINE_FLOATS) * LINE_FLOATS)

    @property
    def row_size(self) -> int:
        """The floats in a row."""
        return LINE_FLOATS + self.planes * self.plane_size


def copy_aligned(rows: np.ndarray) -> np.ndarray:
    """Returns a copy of a table's rows that starts on a cache line."""
    copy = allocate_aligned_rows(*rows.shape)
    copy[:] = rows
    return copy


class LatentView:
    """A table's latent vectors, [features, slots, k]. Only the slices that are read are copied."""

    dtype = np.dtype(np.float32)

    def __init__(self, shape: TableLayout, table: np.ndarray) -> None:
        self._layout = shape
        self._table = table[:-1]
        self.shape = len(self._table), shape.slots, shape.k

    def __getitem__(self, rows: slice) -> np.ndarray:
        table = self._table[rows]
        latent = np.empty((len(table), *self.shape[1:]), np.float32)

        def copy(chunk: slice) -> None:
            full_rows = to_float32_rows(self._layout, table[chunk])
            for table_view, latent_view in _iterate_views(self._layout, full_rows, latent[chunk]):
                latent_view[...] = table_view

        run_in_chunks(copy, len(latent), latent[:1].nbytes)
        return latent

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self[:]


def pack_table(
    shape: TableLayout,
    bias: np.ndarray,
    linear: np.ndarray,
    latent: np.ndarray | Iterable[np.ndarray],
    halved: bool = False,
) -> np.ndarray:
    """Returns a table of the weights. `latent` may come in consecutive chunks."""
    table = allocate_aligned_rows(
        len(linear) + 1, shape.row_size // 2 if halved else shape.row_size
    )
    floats = table.view(np.float16) if halved else table

    def copy(start: int, chunk: np.ndarray) -> None:
        for table_view, latent_view in _iterate_views(shape, floats[start:], chunk):
            table_view[...] = latent_view

    if isinstance(latent, np.ndarray):
        run_in_chunks(lambda rows: copy(rows.start, latent[rows]), len(latent), latent[:1].nbytes)
    else:
        start = 0
        for chunk in latent:
            copy(start, chunk)
            start += len(chunk)
    table[:, WEIGHT] = np.append(linear, bias)
    return table


def unpack_table(
    shape: TableLayout, table: np.ndarray
) -> tuple[np.ndarray, np.ndarray, LatentView]:
    """Returns a table's bias, linear weights and latent vectors."""
    return np.array(table[-1, WEIGHT]), table[:-1, WEIGHT].copy(), LatentView(shape, table)


def to_float32_rows(shape: TableLayout, rows: np.ndarray) -> np.ndarray:
    """Returns a table's rows as float32, if they are half-precision."""
    if rows.shape[1] == shape.row_size:
        return rows
    full_rows = np.zeros((len(rows), shape.row_size), np.float32)
    full_rows[:, WEIGHT] = rows[:, WEIGHT]
    full_rows[:, LINE_FLOATS:] = rows.view(np.float16)[:, LINE_FLOATS:]
    return full_rows


def _iterate_views(
    shape: TableLayout, table: np.ndarray, latent: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields views of the same numbers in a table and in [features, slots, k]."""
    width = 4 if shape.slots > 1 else shape.plane_size
    for plane in range(shape.planes):
        start = LINE_FLOATS + plane * shape.plane_size
        latent_view = latent[:, :, plane * width : (plane + 1) * width]
        table_view = table[: len(latent), start : start + shape.slots * width].reshape(
            len(latent), -1, width
        )
        if latent_view.shape[2] == 4 and latent_view.dtype == table.dtype == np.float32:
            # NumPy then copies a quad at a time.
            yield table_view[:, :, :4].view(np.complex128), latent_view.view(np.complex128)
        else:
            yield table_view[:, :, : latent_view.shape[2]], latent_view
