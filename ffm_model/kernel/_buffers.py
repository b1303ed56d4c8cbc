"""The kernel's arguments and scratch memory, and the addressing of a row's features."""

from typing import Any, NamedTuple

import numba
import numpy as np

from ffm_model.config.rows import Rows
from ffm_model.kernel._memory import load_float, prefetch_to_l2, prefetch_to_write, store_float
from ffm_model.kernel._simd import (
    CACHE_LINE_BYTES,
    TILE_SIZE,
    VECTOR_BYTES,
    load,
    load_float16,
    splat,
    store,
)
from ffm_model.kernel._tile_ops import load_addresses
from ffm_model.kernel.table import TableLayout
from ffm_model.models.weights import allocate_aligned_rows

inline = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"}, _nrt=False)


class FeatureTables(NamedTuple):
    """A feature's weights are row `ranks[id]` of `frequent` or, if that is -1, `table[id]`.

    For scoring, `table` may be half-precision.
    """

    table: np.ndarray
    ranks: np.ndarray
    frequent: np.ndarray


class MergeState(NamedTuple):
    """How a thread merges its copies of the frequent features `ids` with the table.

    Every `interval` rows it adds `fractions` of their differences from the `originals`.
    All threads share the `locks`: up to 62 cache lines, each guarding an equal block of the rows.
    """

    ids: np.ndarray
    originals: np.ndarray
    fractions: np.ndarray
    interval: int
    locks: np.ndarray


class StepConstants(NamedTuple):
    """The scale of pairs, the optimizer's constants and the fields of `KernelLoss`, as float32."""

    pair_scale: float
    linear_rate: float
    latent_rate: float
    weight_scale: float
    sampling_threshold: float
    loss_type: float
    min_logit: float
    max_logit: float
    logit_scale: float
    power: float
    dispersion: float


class StepBuffers(NamedTuple):
    """The addresses of three arrays, which hold a quad for each entry or for each field.

    Attributes:
        norms: The squared length of the logit's gradient with respect to its vectors.
        decays: What an update multiplies the vectors by, in the quad's second float.
        step_sizes: What it multiplies that gradient by, likewise.
    """

    norms: int
    decays: int
    step_sizes: int


class ThreadBuffers(NamedTuple):
    """One thread's scratch space.

    Attributes:
        sums: A table row for each field's S[f], then one for every S[f][f], then a spare one.
        addresses: [2, entries] table rows of the features of this row and of the next.
        prefetch_queue: The cache lines of the next row that are still to be prefetched.
        bases: The address of each S[f]: its feature's own vectors, or its row of `sums`.
        quads: The entries' values, and then the memory behind `entries` and `fields`.
        entries: The step buffers of a row's features.
        fields: The step buffers of its fields.
        widened: A float32 table row for each entry, if the table is half-precision.
        writes: Whether the rows will be updated.
    """

    sums: np.ndarray
    addresses: np.ndarray
    prefetch_queue: np.ndarray
    bases: np.ndarray
    quads: np.ndarray
    entries: StepBuffers
    fields: StepBuffers
    widened: np.ndarray
    writes: bool

    @classmethod
    def allocate(
        cls, shape: TableLayout, max_entry_count: int, writes: bool = False, widens: bool = False
    ) -> "ThreadBuffers":
        """Allocates for rows of up to `max_entry_count` features."""
        padded_field_count = -(-shape.num_fields // 4) * 4
        padded_entry_count = max_entry_count // 4 * 4 + 4
        sums = allocate_aligned_rows(padded_field_count + 2, shape.row_size)
        quads = allocate_aligned_rows(7, 4 * padded_entry_count)
        quads[0] = 1
        return cls(
            sums,
            np.zeros((2, padded_entry_count), np.int64),
            np.zeros(padded_entry_count * sums.strides[0] // CACHE_LINE_BYTES, np.int64),
            sums.ctypes.data + CACHE_LINE_BYTES + sums.strides[0] * np.arange(padded_field_count),
            quads,
            StepBuffers(*(row.ctypes.data for row in quads[1:4])),
            StepBuffers(*(row.ctypes.data for row in quads[4:])),
            allocate_aligned_rows(padded_entry_count if widens else 0, shape.row_size),
            writes,
        )


@inline
def get_address(array: np.ndarray, index: int) -> int:
    """Returns the address of `array[index]`."""
    return np.int64(array.ctypes.data) + np.int64(index) * array.strides[0]


@inline
def get_value(rows: Rows, entry: int) -> float:
    """Returns an entry's value."""
    return rows.values[np.uint64(entry)] if len(rows.values) else np.float32(1)


@inline
def load_address_group(addresses: np.ndarray, group: int) -> Any:
    """Returns the `TILE_SIZE` addresses of one group."""
    return load_addresses(np.int64(addresses.ctypes.data) + 8 * TILE_SIZE * group)


@inline
def scale_and_add(target: int, decay: float, source: int, step: float, size: int) -> None:
    """Sets `size` bytes of floats to `decay * target + step * source`."""
    for offset in range(0, size, VECTOR_BYTES):
        store(
            target + offset,
            load(target + offset) * splat(decay) + load(source + offset) * splat(step),
        )


@inline
def locate_features(
    tables: FeatureTables, ids: np.ndarray, addresses: np.ndarray, prefetch_queue: np.ndarray
) -> int:
    """Fills `addresses`, queues the rare features' cache lines, and returns their number."""
    rare_count = 0
    for entry in range(len(ids)):
        rank = tables.ranks[np.uint64(ids[entry])]
        address = prefetch_queue[np.uint64(rare_count)] = get_address(tables.table, ids[entry])
        # Arithmetic, because the processor cannot predict a branch on this.
        addresses[entry] = address + (get_address(tables.frequent, rank) - address) * (rank >= 0)
        rare_count += rank < 0
    lines_per_row = (tables.table.strides[0] + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES
    for feature in range(rare_count - 1, -1, -1):
        last_line = prefetch_queue[np.uint64(feature)] + (lines_per_row - 1) * CACHE_LINE_BYTES
        for line in range(lines_per_row):
            prefetch_queue[np.uint64(feature * lines_per_row + line)] = (
                last_line - line * CACHE_LINE_BYTES
            )
    return rare_count * lines_per_row


@inline
def widen_rows(
    tables: FeatureTables, ids: np.ndarray, addresses: np.ndarray, widened: np.ndarray
) -> None:
    """Copies half-precision rows to float32 ones, and points `addresses` at the copies."""
    for entry in range(len(ids)):
        if tables.ranks[np.uint64(ids[entry])] < 0:
            source = addresses[entry]
            target = get_address(widened, entry)
            store_float(target, load_float(source))
            for offset in range(CACHE_LINE_BYTES, widened.strides[0], VECTOR_BYTES):
                store(target + offset, load_float16(source + offset // 2))
            addresses[entry] = target


@inline
def prefetch_next(buffers: ThreadBuffers, pending_lines: int) -> int:
    """Prefetches the last of the queue's `pending_lines`, and returns how many remain."""
    if pending_lines:
        pending_lines -= 1
        if buffers.writes:
            prefetch_to_write(buffers.prefetch_queue[np.uint64(pending_lines)])
        else:
            prefetch_to_l2(buffers.prefetch_queue[np.uint64(pending_lines)])
    return pending_lines
