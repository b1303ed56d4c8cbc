"""Numba intrinsics for tiles. A tile is `TILE_SIZE` vectors, each from a separate address."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ffm_model.kernel._simd import (
    IR_FLOAT,
    IR_QUAD,
    IR_VECTOR,
    LANES,
    QUAD_BYTES,
    TILE_SIZE,
    VECTOR_BYTES,
    emit_splat,
    make_intrinsic,
    pack,
    pick_quads,
    shuffle,
    to_pointer,
    unpack,
    vector_type,
)

_TILE = types.UniTuple(vector_type, TILE_SIZE)
_ADDRESSES = types.UniTuple(types.int64, TILE_SIZE)


@intrinsic
def load_addresses(typing: Any, address: Any) -> Any:
    """Reads `TILE_SIZE` addresses, one for each vector of a tile."""
    ir_type = ir.ArrayType(ir.IntType(64), TILE_SIZE)
    return make_intrinsic(
        _ADDRESSES(types.int64), lambda b, address: b.load(to_pointer(b, address, ir_type))
    )


def _make_pointers(
    builder: ir.IRBuilder, rows: ir.Value, offset: ir.Value, ir_type: ir.Type
) -> list[ir.Value]:
    addresses = unpack(builder, rows)
    return [to_pointer(builder, builder.add(row, offset), ir_type) for row in addresses]


@intrinsic
def load_tile(typing: Any, addresses: Any, offset: Any) -> Any:
    """Reads the vector at an offset from each address."""

    def emit(builder: ir.IRBuilder, rows: ir.Value, offset: ir.Value) -> ir.Value:
        pointers = _make_pointers(builder, rows, offset, IR_VECTOR)
        return pack(builder, [builder.load(pointer, align=VECTOR_BYTES) for pointer in pointers])

    return make_intrinsic(_TILE(_ADDRESSES, types.int64), emit)


@intrinsic
def store_tile(typing: Any, addresses: Any, offset: Any, tile: Any) -> Any:
    """Writes a vector to an offset from each address."""

    def emit(builder: ir.IRBuilder, rows: ir.Value, offset: ir.Value, vectors: ir.Value) -> None:
        for row, pointer in enumerate(_make_pointers(builder, rows, offset, IR_VECTOR)):
            builder.store(builder.extract_value(vectors, row), pointer, align=VECTOR_BYTES)

    return make_intrinsic(types.void(_ADDRESSES, types.int64, _TILE), emit)


@intrinsic
def gather(typing: Any, addresses: Any, offset: Any) -> Any:
    """Reads the quad at an offset from each address into one vector."""

    def emit(builder: ir.IRBuilder, rows: ir.Value, offset: ir.Value) -> ir.Value:
        parts = [
            builder.load(pointer, align=QUAD_BYTES)
            for pointer in _make_pointers(builder, rows, offset, IR_QUAD)
        ]
        while len(parts) > 1:
            lanes = list(range(2 * parts[0].type.count))
            parts = [shuffle(builder, *pair, lanes) for pair in _pair_adjacent(parts)]
        return parts[0]

    return make_intrinsic(vector_type(_ADDRESSES, types.int64), emit)


@intrinsic
def scatter(typing: Any, addresses: Any, offset: Any, vector: Any) -> Any:
    """Writes a vector's quads back to where `gather` read them."""

    def emit(builder: ir.IRBuilder, rows: ir.Value, offset: ir.Value, value: ir.Value) -> None:
        for quad, pointer in enumerate(_make_pointers(builder, rows, offset, IR_QUAD)):
            builder.store(pick_quads(builder, value, value, quad), pointer, align=QUAD_BYTES)

    return make_intrinsic(types.void(_ADDRESSES, types.int64, vector_type), emit)


@intrinsic
def broadcast_tile(typing: Any, address: Any) -> Any:
    """Reads a tile of which each vector repeats one float. The floats are a quad apart."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        row_addresses = (
            builder.add(address, address.type(QUAD_BYTES * row)) for row in range(TILE_SIZE)
        )
        numbers = (
            builder.load(to_pointer(builder, row_address, IR_FLOAT))
            for row_address in row_addresses
        )
        return pack(builder, [emit_splat(builder, number) for number in numbers])

    return make_intrinsic(_TILE(types.int64), emit)


def _add_product(builder: ir.IRBuilder, start: ir.Value, *factors: ir.Value) -> ir.Value:
    return builder.fadd(start, builder.fmul(*factors, flags=["contract"]), flags=["contract"])


def _zip_rows(builder: ir.IRBuilder, *tiles: ir.Value) -> Iterator[tuple[ir.Value, ...]]:
    return zip(*(unpack(builder, tile) for tile in tiles), strict=True)


@intrinsic
def add_dot(typing: Any, vector: Any, left: Any, right: Any) -> Any:
    """Adds the products of two tiles' vectors to a vector."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, *tiles: ir.Value) -> ir.Value:
        for factors in _zip_rows(builder, *tiles):
            sums = _add_product(builder, sums, *factors)
        return sums

    return make_intrinsic(vector_type(vector_type, _TILE, _TILE), emit)


@intrinsic
def scale_and_add_tiles(typing: Any, old: Any, decay: Any, gradient: Any, step: Any) -> Any:
    """Returns the tile `old * decay + gradient * step`."""

    def emit(builder: ir.IRBuilder, *tiles: ir.Value) -> ir.Value:
        rows = _zip_rows(builder, *tiles)
        mixed = [_add_product(builder, builder.fmul(a, b), c, d) for a, b, c, d in rows]
        return pack(builder, mixed)

    return make_intrinsic(_TILE(_TILE, _TILE, _TILE, _TILE), emit)


@intrinsic
def transpose(typing: Any, tile: Any) -> Any:
    """Transposes a tile as a square matrix of quads."""

    def emit(builder: ir.IRBuilder, vectors: ir.Value) -> ir.Value:
        rows = unpack(builder, vectors)
        for _ in range(TILE_SIZE // 2):  # Each round takes the even quads and then the odd ones.
            rows = [
                pick_quads(builder, *pair, *range(first, 2 * TILE_SIZE, 2))
                for first in (0, 1)
                for pair in _pair_adjacent(rows)
            ]
        return pack(builder, rows)

    return make_intrinsic(_TILE(_TILE), emit)


@intrinsic
def zero_diagonal(typing: Any, tile: Any) -> Any:
    """Zeroes the diagonal of a tile."""

    def emit(builder: ir.IRBuilder, rows: ir.Value) -> ir.Value:
        zero = ir.Constant(IR_VECTOR, None)
        cleared = [
            shuffle(builder, row, zero, [i + LANES * (i // 4 == quad) for i in range(LANES)])
            for quad, row in enumerate(unpack(builder, rows))
        ]
        return pack(builder, cleared)

    return make_intrinsic(tile(tile), emit)


def _pair_adjacent(values: list[ir.Value]) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Like `itertools.batched(values, 2, strict=True)`, which needs Python 3.13."""
    return zip(values[::2], values[1::2], strict=True)
