"""Lays matrices out on the host exactly as an instruction wants them, so that the kernels need only copy.

A layout is a pair of index arrays: the row and the column of each element of a tile, in the order of memory.
For register fragments that order is thread by thread. The rows of b's layout are columns of b.
"""

from collections.abc import Callable

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._formats.catalogue import FP16, Format
from tiletwin._probing.targets.cuda.instructions import PtxInstruction

Layout = tuple[Array, Array]
Launch = Callable[[Array, Array, Array], Array]
"""Takes a as (row of tiles, step, element), b as (column of tiles, step, element) and c as (row, column, element)."""

# wgmma reads shared memory in core matrices of 8 rows of 16 bytes. Without swizzling, its descriptor gives the
# distance to the next one along k (the leading offset) and to the one 8 rows on (the stride offset).
CORE_ROW_BYTES = 16
LEADING_BYTES = 8 * CORE_ROW_BYTES
STRIDE_BYTES = 2 * LEADING_BYTES


def _row_major(rows: int, columns: int) -> Layout:
    return np.divmod(np.arange(rows * columns), columns)


def _core_matrices(rows: int, fmt: Format) -> Layout:
    size = fmt.storage.itemsize
    offset = np.arange(0, rows // 8 * STRIDE_BYTES, size)
    row = offset // STRIDE_BYTES * 8 + offset % LEADING_BYTES // CORE_ROW_BYTES
    return row, (offset % STRIDE_BYTES // LEADING_BYTES * CORE_ROW_BYTES + offset % CORE_ROW_BYTES) // size


def _in_quad_pair(thread: Array) -> Array:
    return np.asarray(thread % 4 + thread // 16 * 4)  # all four quad pairs are given the same tile


def operand_layout(instruction: PtxInstruction, rows: int, fmt: Format) -> Layout:
    if instruction.family == "wmma":
        return _row_major(rows, instruction.k)
    if instruction.family == "wgmma":
        return _core_matrices(rows, fmt)
    if instruction.is_quad_pair:
        thread, value = _row_major(32, 4)
        return _in_quad_pair(thread), value
    thread, value = _row_major(32, rows * instruction.k // 32)
    per_register = max(4 // fmt.storage.itemsize, 1)
    register, part = np.divmod(value, per_register)
    along_k, down = np.divmod(register, rows // 8)
    return thread // 4 + 8 * down, (4 * along_k + thread % 4) * per_register + part


def accumulator_layout(instruction: PtxInstruction) -> Layout:
    if instruction.family == "wmma":
        return _row_major(instruction.m, instruction.n)
    if instruction.is_quad_pair:
        thread, value = _row_major(32, 8)
        thread = _in_quad_pair(thread)
        if instruction.formats.accumulate == FP16:
            return thread, value
        return (thread & 5) + (value & 2), (thread & 2) + (value & 5)
    thread, value = _row_major(instruction.threads, instruction.m * instruction.n // instruction.threads)
    return thread // 32 * 16 + thread % 32 // 4 + value // 2 * 8, thread % 4 * 2 + value % 2


def _tiles(x: Array, rows: int, columns: int, fmt: Format) -> Array:
    x = padded(padded(x, 0, rows), 1, columns).astype(fmt.storage)
    return x.reshape(-1, rows, x.shape[1] // columns, columns).swapaxes(1, 2)


def multiply(instruction: PtxInstruction, launch: Launch, a: Array, b: Array, c: Array) -> Array:
    """`a @ b + c`, with k running in order through one accumulator."""
    m, n, k, formats = instruction.m, instruction.n, instruction.k, instruction.formats
    left = _tiles(a, m, k, formats.a)[..., *operand_layout(instruction, m, formats.a)]
    right = _tiles(b.T, n, k, formats.b)[..., *operand_layout(instruction, n, formats.b)]
    tiles, layout = _tiles(c, m, n, formats.accumulate), accumulator_layout(instruction)
    tiles[..., *layout] = launch(*map(np.ascontiguousarray, (left, right, tiles[..., *layout])))
    return tiles.swapaxes(1, 2).reshape(tiles.shape[0] * m, -1)[: c.shape[0], : c.shape[1]]
