"""Scores and trains rows. The update is that of the optimizer, with a batch of one."""

from typing import Any

import numpy as np

from ffm_model.config.rows import Rows
from ffm_model.kernel import _pooled
from ffm_model.kernel._buffers import (
    FeatureTables,
    MergeState,
    StepConstants,
    ThreadBuffers,
    get_address,
    get_value,
    inline,
    load_address_group,
    locate_features,
    prefetch_next,
    widen_rows,
)
from ffm_model.kernel._losses import compute_loss
from ffm_model.kernel._memory import (
    fetch_and_increment,
    load_float,
    prefetch,
    store_float,
    try_lock,
    unlock,
)
from ffm_model.kernel._simd import (
    CACHE_LINE_BYTES,
    QUAD_BYTES,
    TILE_SIZE,
    VECTOR_BYTES,
    flush_tiny_lanes,
    load,
    load_float16,
    splat,
    splat_pair,
    sqrt,
    store,
    store_float16,
    store_quad,
)
from ffm_model.kernel._tile_ops import gather, scatter
from ffm_model.kernel._tiles import step_pairs, sum_pairs
from ffm_model.kernel.caching import KERNEL_SOURCES, compile_cached
from ffm_model.kernel.table import LINE_FLOATS, TableLayout

_f32 = np.float32
_MIN_SAMPLING_PROBABILITY = 1 / 16
# Keeps a header's unused floats from dividing zero by zero.
_EPSILON = 1e-20

_kernel = compile_cached(KERNEL_SOURCES, error_model="numpy", fastmath={"contract"}, _nrt=False)


@inline
def _prefetch_row(rows: Rows, starts: np.ndarray, row: int) -> None:
    for entry in range(starts[row], starts[row + 1] + LINE_FLOATS, LINE_FLOATS):
        prefetch(get_address(rows.ids, entry))
        prefetch(get_address(rows.values, entry if len(rows.values) else 0))
    prefetch(get_address(rows.counts, row if len(rows.counts) else 0))
    prefetch(get_address(rows.labels, row))
    prefetch(get_address(rows.weights, row))


@inline
def _score_row(
    shape: TableLayout,
    rows: Rows,
    row: int,
    first_entry: int,
    addresses: np.ndarray,
    buffers: ThreadBuffers,
    pending_lines: int,
) -> tuple[float, float, int]:
    """Returns the sums of a row's linear terms and of its pairs, and the lines left to prefetch."""
    linear = _f32(0)
    for entry in range(len(addresses)):
        linear += load_float(addresses[entry]) * get_value(rows, first_entry + entry)
    if shape.slots <= 1:
        return linear, _pooled.sum_fm(rows, first_entry, addresses, buffers), pending_lines
    within = _f32(0)
    step_buffers = buffers.entries
    if len(rows.values):
        within = _pooled.sum_fields(shape, rows, row, first_entry, addresses, buffers)
        step_buffers = buffers.fields
    else:
        for field in range(shape.num_fields):
            buffers.bases[field] = addresses[field] + CACHE_LINE_BYTES
    between, pending_lines = sum_pairs(shape, buffers, step_buffers.norms, pending_lines)
    return linear, within + between, pending_lines


@inline
def _sample_update(constants: StepConstants, gradient: float, credit: float) -> tuple[float, float]:
    """Returns the importance weight of a row's latent update, or 0 to skip it, and `credit`.

    A row whose |gradient| is below the threshold t is sampled with probability |gradient| / t.
    This is systematic sampling: rows come in random order, and one is taken whenever `credit`, the
    running sum of their probabilities, reaches 1.
    """
    gradient = gradient * constants.weight_scale
    probability = _f32(1)
    if gradient < constants.sampling_threshold:
        probability = max(gradient / constants.sampling_threshold, _f32(_MIN_SAMPLING_PROBABILITY))
    credit += probability
    return (_f32(1) / probability, credit - _f32(1)) if credit >= 1 else (_f32(0), credit)


@inline
def _update_headers(
    shape: TableLayout,
    addresses: np.ndarray,
    buffers: ThreadBuffers,
    weighted_gradients: Any,
    weights: Any,
    learning_rates: Any,
) -> None:
    """Updates AdaGrad's accumulators and the linear weights, and fills the step buffers.

    `weighted_gradients`, `weights` and `learning_rates` are (linear, latent) pairs.
    """
    latent_mean_scale = splat_pair(0.0, _f32(1) / _f32(max(1, shape.slots * shape.k)))
    for group in range(len(addresses) // TILE_SIZE):
        headers = load_address_group(addresses, group)
        quad_offset = group * VECTOR_BYTES
        linear = gather(headers, 0)
        accumulators = gather(headers, QUAD_BYTES)
        l2 = gather(headers, 2 * QUAD_BYTES)
        gradients = weighted_gradients * load(get_address(buffers.quads, 0) + quad_offset)
        squared_norms = (
            splat_pair(1.0, 0.0) + load(buffers.entries.norms + quad_offset) * latent_mean_scale
        )
        accumulators = accumulators + gradients * gradients * squared_norms
        root = sqrt(accumulators)
        inverse = splat(1.0) / (root + learning_rates * weights * l2 + splat(_EPSILON))
        decay = root * inverse
        step = splat(0.0) - learning_rates * inverse * gradients
        store(buffers.entries.decays + quad_offset, decay)
        store(buffers.entries.step_sizes + quad_offset, step)
        scatter(headers, 0, linear * decay + step * splat_pair(1.0, 0.0))
        scatter(headers, QUAD_BYTES, accumulators)


@inline
def _update_row(
    shape: TableLayout,
    constants: StepConstants,
    rows: Rows,
    row: int,
    first_entry: int,
    addresses: np.ndarray,
    padded: np.ndarray,
    buffers: ThreadBuffers,
    gradient: float,
    importance_weight: float,
    pending_lines: int,
) -> int:
    """Updates the weights of a row that was just scored. The vectors take the `importance_weight`.

    `padded` is `addresses`, then the bias, then a spare row up to a multiple of `TILE_SIZE`.
    """
    if not shape.slots:
        importance_weight = _f32(0)
    if len(rows.values):
        for entry in range(len(addresses)):
            store_quad(
                get_address(buffers.quads, 0) + entry * QUAD_BYTES,
                splat(rows.values[first_entry + entry]),
            )
        store_quad(get_address(buffers.quads, 0) + len(addresses) * QUAD_BYTES, splat(1.0))
    if importance_weight and shape.slots == 1:
        _pooled.compute_fm_norms(rows, first_entry, addresses, buffers)
    elif importance_weight and len(rows.values):
        _pooled.compute_member_norms(shape, rows, row, first_entry, addresses, buffers)
    weight = rows.weights[row] * constants.weight_scale
    weights = splat_pair(weight, weight * importance_weight)
    weighted_gradients = weights * splat_pair(gradient, gradient * constants.pair_scale)
    learning_rates = splat_pair(constants.linear_rate, constants.latent_rate)
    _update_headers(shape, padded, buffers, weighted_gradients, weights, learning_rates)
    if importance_weight and shape.slots == 1:
        _pooled.step_fm(rows, first_entry, addresses, buffers)
    elif importance_weight:
        if len(rows.values):
            _pooled.select_field_coefficients(shape, rows, row, buffers)
        pending_lines = step_pairs(
            shape, buffers, buffers.fields if len(rows.values) else buffers.entries, pending_lines
        )
        if len(rows.values):
            _pooled.step_members(shape, rows, row, first_entry, addresses, buffers)
    return pending_lines


@_kernel
def run_rows(
    shape: TableLayout,
    tables: FeatureTables,
    constants: StepConstants,
    rows: Rows,
    starts: np.ndarray,
    order: np.ndarray,
    buffers: ThreadBuffers,
    logits: np.ndarray,
) -> float:
    """Scores the rows that `order` lists into `logits`, or trains on them if `logits` is empty.

    Returns the weighted sum of the training losses.
    """
    bias_id = len(tables.table) - 1
    rank = tables.ranks[bias_id]
    bias = get_address(tables.frequent, rank) if rank >= 0 else get_address(tables.table, bias_id)
    padding_row = get_address(buffers.sums, len(buffers.sums) - 1)
    last = len(order) - 1
    loss = 0.0
    credit = _f32(0.5)
    for position in range(-1, len(order)):
        prefetch(get_address(starts, order[min(position + 6, last)]))
        _prefetch_row(rows, starts, order[min(position + 3, last)])
        next_row = order[min(position + 1, last)]
        ids = rows.ids[starts[next_row] : starts[next_row + 1]]
        pending_lines = locate_features(
            tables, ids, buffers.addresses[(position + 1) & 1], buffers.prefetch_queue
        )
        if position < 0:
            continue

        row = order[position]
        first_entry = starts[row]
        entry_count = starts[row + 1] - starts[row]
        address_buffer = buffers.addresses[position & 1]
        addresses = address_buffer[:entry_count]
        if len(buffers.widened):
            widen_rows(
                tables,
                rows.ids[first_entry : first_entry + entry_count],
                addresses,
                buffers.widened,
            )
        linear, pairs, pending_lines = _score_row(
            shape, rows, row, first_entry, addresses, buffers, pending_lines
        )
        logit = load_float(bias) + linear + pairs * constants.pair_scale
        if len(logits):
            logits[row] = logit
        else:
            row_loss, gradient = compute_loss(constants, logit, rows.labels[row])
            loss += rows.weights[row] * row_loss
            importance_weight, credit = _sample_update(
                constants, abs(gradient) * rows.weights[row], credit
            )
            padded = address_buffer[: entry_count // TILE_SIZE * TILE_SIZE + TILE_SIZE]
            padded[entry_count] = bias
            padded[entry_count + 1 :] = padding_row
            pending_lines = _update_row(
                shape,
                constants,
                rows,
                row,
                first_entry,
                addresses,
                padded,
                buffers,
                gradient,
                importance_weight,
                pending_lines,
            )
        while pending_lines:
            pending_lines = prefetch_next(buffers, pending_lines)
    return loss


@_kernel
def train_rows(
    shape: TableLayout,
    tables: FeatureTables,
    constants: StepConstants,
    rows: Rows,
    starts: np.ndarray,
    order: np.ndarray,
    buffers: ThreadBuffers,
    merge_state: MergeState,
    chunk_counter: np.ndarray,
) -> float:
    """Trains as `run_rows` does, a chunk at a time, and merges frequent features in between.

    Each idle thread takes the next chunk, counted in the one int32 of `chunk_counter`.
    """
    loss = 0.0
    no_logits = buffers.quads[0, :0]
    while True:
        _merge_frequent_rows(tables, merge_state)
        start = fetch_and_increment(get_address(chunk_counter, 0)) * merge_state.interval
        if start >= len(order):
            return loss
        chunk = order[start : start + merge_state.interval]
        loss += run_rows(shape, tables, constants, rows, starts, chunk, buffers, no_logits)


@inline
def _merge_frequent_rows(tables: FeatureTables, merge_state: MergeState) -> None:
    """Merges every block of frequent rows. One that another thread holds is retried later."""
    row_count = len(merge_state.ids)
    block_count = len(merge_state.locks)
    pending_mask = (1 << block_count) - 1
    while pending_mask:
        for block in range(block_count):
            lock = get_address(merge_state.locks, block)
            if pending_mask >> block & 1 and try_lock(lock):
                for rank in range(
                    row_count * block // block_count, row_count * (block + 1) // block_count
                ):
                    _merge_row(tables, merge_state, rank)
                unlock(lock)
                pending_mask ^= 1 << block


@inline
def _merge_row(tables: FeatureTables, merge_state: MergeState, rank: int) -> None:
    """Adds a fraction of the change in a thread's copy of a row to the table, and recopies it."""
    shared = get_address(tables.table, merge_state.ids[rank])
    fraction = splat(merge_state.fractions[rank])
    copy = get_address(tables.frequent, rank)
    original = get_address(merge_state.originals, rank)
    for offset in range(0, tables.table.strides[0], VECTOR_BYTES):
        change = load(copy + offset) - load(original + offset)
        merged = flush_tiny_lanes(load(shared + offset) + change * fraction)
        store(shared + offset, merged)
        store(copy + offset, merged)
        store(original + offset, merged)


@_kernel
def interpolate(target: np.ndarray, start: np.ndarray, end: np.ndarray, fraction: float) -> None:
    """Sets `target` to `start + fraction * (end - start)`. Only `end` is float32."""
    complement = _f32(1 - fraction)
    fraction = _f32(fraction)
    for row in range(len(end)):
        target_row = get_address(target, row)
        start_row = get_address(start, row)
        end_row = get_address(end, row)
        store_float(target_row, load_float(start_row) * complement + load_float(end_row) * fraction)
        for offset in range(CACHE_LINE_BYTES, end.strides[0], VECTOR_BYTES):
            interpolated = load_float16(start_row + offset // 2) * splat(complement) + load(
                end_row + offset
            ) * splat(fraction)
            store_float16(target_row + offset // 2, interpolated)
