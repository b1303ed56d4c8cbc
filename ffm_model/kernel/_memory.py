"""Numba intrinsics for the float, lock, counter or cache line at an address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ffm_model.kernel._simd import IR_FLOAT, IR_INT, declare, make_intrinsic, to_pointer


@intrinsic
def load_float(typing: Any, address: Any) -> Any:
    """Reads one float."""
    return make_intrinsic(
        types.float32(types.int64), lambda b, address: b.load(to_pointer(b, address, IR_FLOAT))
    )


@intrinsic
def store_float(typing: Any, address: Any, number: Any) -> Any:
    """Writes one float."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        builder.store(value, to_pointer(builder, address, IR_FLOAT))

    return make_intrinsic(types.void(types.int64, types.float32), emit)


@intrinsic
def try_lock(typing: Any, address: Any) -> Any:
    """Acquires the lock at an address if it is free, which is 0, and returns whether it was."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        previous = builder.atomic_rmw(
            "xchg", to_pointer(builder, address, IR_INT), IR_INT(1), "acquire"
        )
        return builder.icmp_unsigned("==", previous, IR_INT(0))

    return make_intrinsic(types.boolean(types.int64), emit)


@intrinsic
def unlock(typing: Any, address: Any) -> Any:
    """Releases a lock that `try_lock` acquired."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        builder.atomic_rmw("xchg", to_pointer(builder, address, IR_INT), IR_INT(0), "release")

    return make_intrinsic(types.void(types.int64), emit)


@intrinsic
def fetch_and_increment(typing: Any, address: Any) -> Any:
    """Returns the int32 at an address and increments it, atomically."""
    return make_intrinsic(
        types.int32(types.int64),
        lambda b, address: b.atomic_rmw(
            "add", to_pointer(b, address, IR_INT), IR_INT(1), "monotonic"
        ),
    )


def _prefetch(builder: ir.IRBuilder, address: ir.Value, level: int, writes: bool = False) -> None:
    line = to_pointer(builder, address, ir.IntType(8))
    ir_type = ir.FunctionType(ir.VoidType(), [line.type, IR_INT, IR_INT, IR_INT])
    function = declare(builder.module, ir_type, "llvm.prefetch.p0")
    builder.call(function, [line, IR_INT(int(writes)), IR_INT(4 - level), IR_INT(1)])


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Starts to bring a line into the first-level cache. Any address is safe."""
    return make_intrinsic(
        types.void(types.int64), lambda b, address: _prefetch(b, address, level=1)
    )


@intrinsic
def prefetch_to_l2(typing: Any, address: Any) -> Any:
    """As `prefetch`, into the second level, which leaves the first's few slots for misses free."""
    return make_intrinsic(
        types.void(types.int64), lambda b, address: _prefetch(b, address, level=2)
    )


@intrinsic
def prefetch_to_write(typing: Any, address: Any) -> Any:
    """As `prefetch_to_l2`, and takes the line from other cores, which a store would wait for."""
    return make_intrinsic(
        types.void(types.int64), lambda b, address: _prefetch(b, address, 2, writes=True)
    )
