"""Moving numbers between lanes: joining vectors, transposing them, and reading a table."""

from collections.abc import Iterable, Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from tiletwin._arrays import Array
from tiletwin._simd.emitter import Pointer
from tiletwin._simd.values import Value, llvm_type


def picked(x: Value, y: Value, positions: Iterable[int]) -> Value:
    """These lanes of x followed by y."""
    order = [cgutils.int32_t(position) for position in positions]
    mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(order)), order)
    return Value(x.builder, x.builder.shuffle_vector(x.node, y.node, mask), x.dtype)


def lane_of(x: Value, position: int) -> Value:
    return Value(x.builder, x.builder.extract_element(x.node, cgutils.int32_t(position)), x.dtype)


def joined(parts: Sequence[Value]) -> Value:
    """Scalars, or a power of two of equal vectors, end to end."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.lanes == 1:
        node = first.broadcast(len(parts)).node
        for position, part in enumerate(parts):
            node = first.builder.insert_element(node, part.node, cgutils.int32_t(position))
        return Value(first.builder, node, first.dtype)
    half = len(parts) // 2
    return picked(joined(parts[:half]), joined(parts[half:]), range(len(parts) * first.lanes))


def columns(rows: Sequence[Value]) -> list[Value]:
    """Transpose rows of four lanes. No step crosses a group of four, which is what processors do quickly."""
    lanes = len(rows)

    def mixed(x: Value, y: Value, pattern: Sequence[int]) -> Value:
        return picked(x, y, (group + at % 4 + at // 4 * lanes for group in range(0, lanes, 4) for at in pattern))

    a, b, c, d = (joined(rows[first::4]) for first in range(4))
    pairs = [(mixed(a, b, pattern), mixed(c, d, pattern)) for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(x, y, pattern) for x, y in pairs for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


def look_up(table: Array, index: Value) -> list[Value]:
    """The four columns of `table[index]`. The table becomes part of the kernel, and the index is not checked."""
    builder = index.builder
    contents = cgutils.make_bytearray(np.ascontiguousarray(table).tobytes())
    stored = cgutils.global_constant(builder, builder.module.get_unique_name("table"), contents)
    stored.align = 64
    start = Pointer(builder, builder.bitcast(stored, llvm_type(table.dtype).as_pointer()), table.dtype)
    offsets = (index * 4).view(np.uint32)
    return columns([(start + lane_of(offsets, lane).astype(np.intp)).load(4) for lane in range(index.lanes)])
