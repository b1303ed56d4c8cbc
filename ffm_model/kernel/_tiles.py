"""The pairs between different fields of one row, a square tile of fields at a time.

`buffers.bases[f]` is the address of S[f], field f's summed vectors. One vector load holds S[f][g]
for `TILE_SIZE` fields g, so that many loads make a tile. Transposing it aligns S[g][f] with
S[f][g]. A few lines of the next row are prefetched among the tiles. All at once would stall this
row.
"""

from ffm_model.kernel._buffers import (
    StepBuffers,
    ThreadBuffers,
    inline,
    load_address_group,
    prefetch_next,
)
from ffm_model.kernel._simd import TILE_SIZE, VECTOR_BYTES, load, splat, store, sum_lanes, sum_quads
from ffm_model.kernel._tile_ops import (
    add_dot,
    broadcast_tile,
    load_tile,
    scale_and_add_tiles,
    store_tile,
    transpose,
    zero_diagonal,
)
from ffm_model.kernel.table import TableLayout


@inline
def _prefetch_lines(buffers: ThreadBuffers, pending_lines: int) -> int:
    for _ in range(TILE_SIZE // 2):
        pending_lines = prefetch_next(buffers, pending_lines)
    return pending_lines


@inline
def sum_pairs(
    shape: TableLayout, buffers: ThreadBuffers, norms: int, pending_lines: int
) -> tuple[float, int]:
    """Returns the sum of dot(S[f][g], S[g][f]) over f < g, and the lines left to prefetch.

    Fills field f's quad of `norms` with the sum of |S[g][f]|^2 over g != f.
    """
    bases = buffers.bases
    group_count = -(-shape.num_fields // TILE_SIZE)
    pairs = splat(0.0)
    for group in range(group_count):
        store(norms + group * VECTOR_BYTES, splat(0.0))
    for plane in range(shape.planes):
        start = 4 * plane * shape.plane_size
        for i in range(group_count):
            rows = load_address_group(bases, i)
            offset = start + i * VECTOR_BYTES
            tile = zero_diagonal(load_tile(rows, offset))
            group_pairs = add_dot(splat(0.0), tile, transpose(tile)) * splat(0.5)
            norm = add_dot(load(norms + i * VECTOR_BYTES), tile, tile)
            for j in range(i + 1, group_count):
                pending_lines = _prefetch_lines(buffers, pending_lines)
                other_rows = load_address_group(bases, j)
                tile = load_tile(rows, start + j * VECTOR_BYTES)
                mirror = load_tile(other_rows, offset)
                group_pairs = add_dot(group_pairs, tile, transpose(mirror))
                norm = add_dot(norm, mirror, mirror)
                store(norms + j * VECTOR_BYTES, add_dot(load(norms + j * VECTOR_BYTES), tile, tile))
            store(norms + i * VECTOR_BYTES, norm)
            pairs = pairs + group_pairs
            pending_lines = _prefetch_lines(buffers, pending_lines)
    for group in range(group_count):
        store(norms + group * VECTOR_BYTES, sum_quads(load(norms + group * VECTOR_BYTES)))
    return sum_lanes(pairs), pending_lines


@inline
def step_pairs(
    shape: TableLayout, buffers: ThreadBuffers, step_buffers: StepBuffers, pending_lines: int
) -> int:
    """Sets every S[f][g] to `decays[f] * S[f][g] + step_sizes[f] * S[g][f] * (f != g)`.

    It goes backwards, since what `sum_pairs` read last is the likeliest to be cached.
    """
    bases = buffers.bases
    group_count = -(-shape.num_fields // TILE_SIZE)
    decays = step_buffers.decays + 4
    step_sizes = step_buffers.step_sizes + 4
    for plane in range(shape.planes - 1, -1, -1):
        start = 4 * plane * shape.plane_size
        for i in range(group_count - 1, -1, -1):
            rows = load_address_group(bases, i)
            offset = start + i * VECTOR_BYTES
            decay = broadcast_tile(decays + i * VECTOR_BYTES)
            step = broadcast_tile(step_sizes + i * VECTOR_BYTES)
            tile = load_tile(rows, offset)
            store_tile(
                rows, offset, scale_and_add_tiles(tile, decay, transpose(zero_diagonal(tile)), step)
            )
            for j in range(i + 1, group_count):
                pending_lines = prefetch_next(buffers, pending_lines)
                other_rows = load_address_group(bases, j)
                tile = load_tile(rows, start + j * VECTOR_BYTES)
                mirror = load_tile(other_rows, offset)
                store_tile(
                    rows,
                    start + j * VECTOR_BYTES,
                    scale_and_add_tiles(tile, decay, transpose(mirror), step),
                )
                other_decay = broadcast_tile(decays + j * VECTOR_BYTES)
                other_step = broadcast_tile(step_sizes + j * VECTOR_BYTES)
                store_tile(
                    other_rows,
                    offset,
                    scale_and_add_tiles(mirror, other_decay, transpose(tile), other_step),
                )
            pending_lines = prefetch_next(buffers, pending_lines)
    return pending_lines
