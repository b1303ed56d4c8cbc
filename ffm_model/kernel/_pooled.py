"""Vectors that must be summed before they pair: an FM's, and those of an FFM's pooled fields.

A field is pooled in a row unless it holds one feature of value 1. `addresses` lists the table
rows of the row's features, and `first_entry` is the index of its first entry in `rows`.
"""

import numpy as np

from ffm_model.config.rows import Rows
from ffm_model.kernel._buffers import ThreadBuffers, get_address, get_value, inline, scale_and_add
from ffm_model.kernel._memory import load_float
from ffm_model.kernel._simd import (
    CACHE_LINE_BYTES,
    QUAD_BYTES,
    TILE_SIZE,
    VECTOR_BYTES,
    load,
    load_quad,
    splat,
    splat_pair,
    store,
    store_quad,
    sum_lanes,
    sum_quads,
)
from ffm_model.kernel.table import TableLayout


@inline
def _count_features(rows: Rows, row: int, field: int) -> int:
    return np.int64(rows.counts[np.uint64(row), np.uint64(field)]) if len(rows.counts) else 1


@inline
def _get_pool(buffers: ThreadBuffers, field: int) -> int:
    return get_address(buffers.sums, field) + CACHE_LINE_BYTES


@inline
def _list_quad_offsets(shape: TableLayout, field: int) -> range:
    """Returns the offsets of the quads of a feature's vector for `field`."""
    return range(field * QUAD_BYTES, 4 * shape.planes * shape.plane_size, 4 * shape.plane_size)


@inline
def sum_fields(
    shape: TableLayout,
    rows: Rows,
    row: int,
    first_entry: int,
    addresses: np.ndarray,
    buffers: ThreadBuffers,
) -> float:
    """Points `buffers.bases` at each S[f], and returns the sum of the pairs within a field."""
    byte_count = buffers.sums.strides[0] - CACHE_LINE_BYTES
    entry = 0
    pairs = splat(0.0)
    for field in range(shape.num_fields):
        count = _count_features(rows, row, field)
        value = get_value(rows, first_entry + entry)
        if count == 1 and value == 1:
            buffers.bases[field] = addresses[np.uint64(entry)] + CACHE_LINE_BYTES
        else:
            base = buffers.bases[field] = _get_pool(buffers, field)
            for offset in range(0, byte_count, VECTOR_BYTES):
                store(
                    base + offset, load(addresses[entry] + CACHE_LINE_BYTES + offset) * splat(value)
                )
            for member in range(entry + 1, entry + count):
                vectors = addresses[member] + CACHE_LINE_BYTES
                value = get_value(rows, first_entry + member)
                for quad_offset in _list_quad_offsets(shape, field):
                    pairs = pairs + load_quad(base + quad_offset) * load_quad(
                        vectors + quad_offset
                    ) * splat(value)
                scale_and_add(base, np.float32(1), vectors, value, byte_count)
            for quad_offset in _list_quad_offsets(shape, field):  # `step_pairs` overwrites S[f][f].
                store_quad(
                    _get_pool(buffers, len(buffers.bases)) + quad_offset,
                    load_quad(base + quad_offset),
                )
        entry += count
    return sum_lanes(pairs) / np.float32(TILE_SIZE)


@inline
def compute_member_norms(
    shape: TableLayout,
    rows: Rows,
    row: int,
    first_entry: int,
    addresses: np.ndarray,
    buffers: ThreadBuffers,
) -> None:
    """Gives each entry its field's norm, plus that of its pairs within the field."""
    entry = 0
    diagonal_sums = _get_pool(buffers, len(buffers.bases))
    for field in range(shape.num_fields):
        count = _count_features(rows, row, field)
        norm = load_quad(buffers.fields.norms + field * QUAD_BYTES)
        if count == 1:
            store_quad(buffers.entries.norms + entry * QUAD_BYTES, norm)
        else:
            for member in range(entry, entry + count):
                value = splat(get_value(rows, first_entry + member))
                within = splat(0.0)
                for quad_offset in _list_quad_offsets(shape, field):
                    others = load_quad(diagonal_sums + quad_offset) - value * load_quad(
                        addresses[member] + CACHE_LINE_BYTES + quad_offset
                    )
                    within = within + others * others
                store_quad(buffers.entries.norms + member * QUAD_BYTES, norm + sum_quads(within))
        entry += count


@inline
def select_field_coefficients(
    shape: TableLayout, rows: Rows, row: int, buffers: ThreadBuffers
) -> None:
    """Gives each field its feature's coefficients, or those that make a pool its gradient."""
    entry = 0
    for field in range(shape.num_fields):
        decay = load_quad(buffers.entries.decays + entry * QUAD_BYTES)
        step = load_quad(buffers.entries.step_sizes + entry * QUAD_BYTES)
        if buffers.bases[field] == _get_pool(buffers, field):
            decay = splat(0.0)
            step = splat_pair(0.0, 1.0)
        store_quad(buffers.fields.decays + field * QUAD_BYTES, decay)
        store_quad(buffers.fields.step_sizes + field * QUAD_BYTES, step)
        entry += _count_features(rows, row, field)


@inline
def step_members(
    shape: TableLayout,
    rows: Rows,
    row: int,
    first_entry: int,
    addresses: np.ndarray,
    buffers: ThreadBuffers,
) -> None:
    """Updates the features of pooled fields, once each pool holds its gradient."""
    byte_count = buffers.sums.strides[0] - CACHE_LINE_BYTES
    entry = 0
    diagonal_sums = _get_pool(buffers, len(buffers.bases))
    for field in range(shape.num_fields):
        count = _count_features(rows, row, field)
        base = buffers.bases[field]
        if base == _get_pool(buffers, field):
            for member in range(entry, entry + count):
                vectors = addresses[member] + CACHE_LINE_BYTES
                value = splat(get_value(rows, first_entry + member))
                for quad_offset in _list_quad_offsets(shape, field):
                    store_quad(
                        base + quad_offset,
                        load_quad(diagonal_sums + quad_offset)
                        - value * load_quad(vectors + quad_offset),
                    )
                decay, step = _get_coefficients(buffers, member)
                scale_and_add(vectors, decay, base, step, byte_count)
        entry += count


@inline
def _get_coefficients(buffers: ThreadBuffers, entry: int) -> tuple[float, float]:
    return load_float(buffers.entries.decays + entry * QUAD_BYTES + 4), load_float(
        buffers.entries.step_sizes + entry * QUAD_BYTES + 4
    )


@inline
def sum_fm(rows: Rows, first_entry: int, addresses: np.ndarray, buffers: ThreadBuffers) -> float:
    """Sums an FM's vectors into the first pool, and returns the sum of its pairs."""
    pairs = splat(0.0)
    for offset in range(CACHE_LINE_BYTES, buffers.sums.strides[0], VECTOR_BYTES):
        sums = splat(0.0)
        for entry in range(len(addresses)):
            vector = load(addresses[entry] + offset) * splat(get_value(rows, first_entry + entry))
            pairs = pairs + sums * vector
            sums = sums + vector
        store(get_address(buffers.sums, 0) + offset, sums)
    return sum_lanes(pairs)


@inline
def compute_fm_norms(
    rows: Rows, first_entry: int, addresses: np.ndarray, buffers: ThreadBuffers
) -> None:
    """Gives each entry of an FM its norm. Its gradient is the sum of the other vectors."""
    for entry in range(len(addresses)):
        value = splat(get_value(rows, first_entry + entry))
        norm = splat(0.0)
        for offset in range(CACHE_LINE_BYTES, buffers.sums.strides[0], VECTOR_BYTES):
            others = (
                load(get_address(buffers.sums, 0) + offset)
                - load(addresses[entry] + offset) * value
            )
            norm = norm + others * others
        store_quad(buffers.entries.norms + entry * QUAD_BYTES, splat(sum_lanes(norm)))


@inline
def step_fm(rows: Rows, first_entry: int, addresses: np.ndarray, buffers: ThreadBuffers) -> None:
    """Updates an FM's vectors."""
    for entry in range(len(addresses)):
        decay, step = _get_coefficients(buffers, entry)
        decay -= step * get_value(rows, first_entry + entry)
        scale_and_add(
            addresses[entry] + CACHE_LINE_BYTES,
            decay,
            _get_pool(buffers, 0),
            step,
            buffers.sums.strides[0] - CACHE_LINE_BYTES,
        )
