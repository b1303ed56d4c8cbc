"""Numba intrinsics for vectors of floats, and the helpers that other intrinsics are written with.

They emit generic LLVM vector instructions, which LLVM lowers to whatever the processor has.
A quad is four adjacent lanes. A vector has `TILE_SIZE` quads.
Raw addresses spare the inner loops Numba's reference counting of array slices.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

# Numba compiles for these features. Two tiles of wider vectors would not fit in AVX2's registers.
_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
TILE_SIZE = 4 if "+avx512f" in _FEATURES else 2
LANES = 4 * TILE_SIZE
QUAD_BYTES = 16
VECTOR_BYTES = 4 * LANES
CACHE_LINE_BYTES = 64

declare = cgutils.get_or_insert_function
pack = cgutils.pack_array
unpack = cgutils.unpack_tuple

_TINY = 2.0**-44
IR_FLOAT = ir.FloatType()
IR_INT = ir.IntType(32)
IR_VECTOR = ir.VectorType(IR_FLOAT, LANES)
IR_QUAD = ir.VectorType(IR_FLOAT, 4)
_IR_FLOAT16_VECTOR = ir.VectorType(ir.HalfType(), LANES)


class _VectorType(types.Type):
    pass


vector_type = _VectorType(f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, ir_type: _VectorType) -> None:
        super().__init__(manager, ir_type, IR_VECTOR)


def make_intrinsic(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """Returns what `intrinsic` expects, for code that `emit(builder, *arguments)` writes."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


def shuffle(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, lanes: list[int]) -> ir.Value:
    """Picks lanes of two vectors, numbered on through the second."""
    return builder.shuffle_vector(
        left, right, ir.Constant(ir.VectorType(IR_INT, len(lanes)), lanes)
    )


def pick_quads(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, *picks: int) -> ir.Value:
    """As `shuffle`, for whole quads."""
    return shuffle(builder, left, right, [4 * quad + i for quad in picks for i in range(4)])


def emit_splat(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    """Writes the code of `splat`."""
    first = builder.insert_element(ir.Constant(IR_VECTOR, None), number, IR_INT(0))
    return shuffle(builder, first, first, [0] * LANES)


def to_pointer(builder: ir.IRBuilder, address: ir.Value, ir_type: ir.Type) -> ir.Value:
    """Turns an address into a pointer."""
    return builder.inttoptr(address, ir_type.as_pointer())


@intrinsic
def load(typing: Any, address: Any) -> Any:
    """Reads the vector at an address that is a multiple of `VECTOR_BYTES`."""
    return make_intrinsic(
        vector_type(types.int64),
        lambda b, address: b.load(to_pointer(b, address, IR_VECTOR), align=VECTOR_BYTES),
    )


@intrinsic
def store(typing: Any, address: Any, vector: Any) -> Any:
    """Writes a vector to an address that is a multiple of `VECTOR_BYTES`."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        builder.store(value, to_pointer(builder, address, IR_VECTOR), align=VECTOR_BYTES)

    return make_intrinsic(types.void(types.int64, vector_type), emit)


@intrinsic
def load_quad(typing: Any, address: Any) -> Any:
    """Reads four floats into every quad of a vector."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        quad = builder.load(to_pointer(builder, address, IR_QUAD), align=QUAD_BYTES)
        return shuffle(builder, quad, quad, [0, 1, 2, 3] * TILE_SIZE)

    return make_intrinsic(vector_type(types.int64), emit)


@intrinsic
def store_quad(typing: Any, address: Any, vector: Any) -> Any:
    """Writes a vector's first quad."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        builder.store(
            pick_quads(builder, value, value, 0),
            to_pointer(builder, address, IR_QUAD),
            align=QUAD_BYTES,
        )

    return make_intrinsic(types.void(types.int64, vector_type), emit)


@intrinsic
def load_float16(typing: Any, address: Any) -> Any:
    """Reads a vector that is stored as float16."""
    return make_intrinsic(
        vector_type(types.int64),
        lambda b, address: b.fpext(
            b.load(to_pointer(b, address, _IR_FLOAT16_VECTOR), align=VECTOR_BYTES // 2), IR_VECTOR
        ),
    )


@intrinsic
def store_float16(typing: Any, address: Any, vector: Any) -> Any:
    """Writes a vector as 16-bit floats."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        halves = builder.fptrunc(value, _IR_FLOAT16_VECTOR)
        builder.store(
            halves, to_pointer(builder, address, _IR_FLOAT16_VECTOR), align=VECTOR_BYTES // 2
        )

    return make_intrinsic(types.void(types.int64, vector_type), emit)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """Repeats a float in every lane."""
    return make_intrinsic(vector_type(types.float32), emit_splat)


@intrinsic
def splat_pair(typing: Any, first: Any, second: Any) -> Any:
    """Makes every quad [first, second, 0, 0]."""

    def emit(builder: ir.IRBuilder, *numbers: ir.Value) -> ir.Value:
        quad = ir.Constant(IR_QUAD, None)
        for lane, number in enumerate(numbers):
            quad = builder.insert_element(quad, number, IR_INT(lane))
        return shuffle(builder, quad, quad, [0, 1, 2, 3] * TILE_SIZE)

    return make_intrinsic(vector_type(types.float32, types.float32), emit)


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    """Takes each lane's square root."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        ir_type = ir.FunctionType(IR_VECTOR, [IR_VECTOR])
        name = f"llvm.sqrt.v{LANES}f32"
        return builder.call(declare(builder.module, ir_type, name), [value])

    return make_intrinsic(vector_type(vector_type), emit)


@intrinsic
def flush_tiny_lanes(typing: Any, vector: Any) -> Any:
    """Zeroes lanes that are decaying toward subnormal numbers, which slow many processors."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        below = builder.fcmp_ordered("<", value, ir.Constant(IR_VECTOR, [_TINY] * LANES))
        above = builder.fcmp_ordered(">", value, ir.Constant(IR_VECTOR, [-_TINY] * LANES))
        return builder.select(builder.and_(below, above), ir.Constant(IR_VECTOR, None), value)

    return make_intrinsic(vector_type(vector_type), emit)


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """Sums the lanes."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for half in (8, 4, 2, 1) if LANES == 16 else (4, 2, 1):
            other = shuffle(builder, value, value, [lane ^ half for lane in range(LANES)])
            value = builder.fadd(value, other)
        return builder.extract_element(value, IR_INT(0))

    return make_intrinsic(types.float32(vector_type), emit)


@intrinsic
def sum_quads(typing: Any, vector: Any) -> Any:
    """Replaces each lane with the sum of its quad."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for half in (2, 1):
            other = shuffle(builder, value, value, [lane ^ half for lane in range(LANES)])
            value = builder.fadd(value, other)
        return value

    return make_intrinsic(vector_type(vector_type), emit)


def _define_operator(symbol: Callable[[Any, Any], Any], name: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        return make_intrinsic(
            vector_type(vector_type, vector_type),
            lambda b, x, y: getattr(b, name)(x, y, flags=["contract"]),
        )

    def implementation(left: Any, right: Any) -> Any:
        return apply(left, right)

    @overload(symbol)
    def choose(left: Any, right: Any) -> Any:
        return implementation if left == right == vector_type else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
