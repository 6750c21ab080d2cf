"""A weight that is multiplied where it lies: each column's codes in one run, as PyTorch and GGUF keep them."""

from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import Format
from tiletwin._simd import Buffer, Emitter, Index, Pointer, Value, picked
from tiletwin._units.layout.codes import code_type
from tiletwin._units.panels import PANEL, Packed

_RUN_BYTES = 32
"""What is read of a column at once."""
_BYTES_AHEAD = 256


def as_panels(b: Array, fmt: Format, step: int) -> Packed | None:
    """A view of (batch, k, column), if it holds codes of the format in whole panels and whole steps of K."""
    (batches, depth, width), size = b.shape, b.itemsize
    has_whole_runs = step * size >= _RUN_BYTES and step.bit_count() == 1 and not (depth % step or width % PANEL)
    lies_by_columns = b.strides[1] == size != b.strides[2] and b.flags.aligned
    if not (b.dtype == fmt.storage and size < 4 and has_whole_runs and lies_by_columns):
        return None
    codes = b.view(code_type(fmt)).reshape(batches, depth, width // PANEL, PANEL).swapaxes(1, 2)
    return Packed(codes, np.empty((*codes.shape[:3], 0), np.int16))


def panel_rows(program: Emitter, b: Buffer, batch: Value, panel: Value, k: Value, count: Index, most: int) -> Pointer:
    """`count` rows of a panel from `k` on, one after another. Those of `as_panels` are copied to lie so."""
    first, size = b.at(batch, panel, k), b.start.dtype.itemsize
    if size >= 4:
        return first
    run = run_of(first.dtype)
    copy, is_turned = program.scratch(first.dtype, most * PANEL), ~b.byte_strides[3].equals(size)
    with program.when(is_turned), program.loop(0, PANEL, run // 2) as left, program.loop(0, count, run) as top:
        starts = [b.at(batch, panel, k, left + lane) + top for lane in range(run // 2)]
        for start in starts:
            (start + _BYTES_AHEAD // size).prefetch(1)
        store_turned([start.load(run) for start in starts], copy + top * PANEL + left)
    return copy.or_else(is_turned, first)


def run_of(codes: np.dtype[Any]) -> int:
    """How many codes of a column are turned at once."""
    return _RUN_BYTES // codes.itemsize


def store_turned(lines: list[Value], corner: Pointer) -> None:
    """Write runs of neighbouring columns, half as many as a run is long, into a panel's rows."""
    side = len(lines)
    for row, x in enumerate(_transposed(lines)):
        for half in (0, side):
            (corner + (half + row) * PANEL).store(picked(x, x, range(half, half + side)))


def _transposed(lines: list[Value]) -> list[Value]:
    """Two squares side by side, each of 16 bytes across, which is what processors interleave quickly."""
    side = len(lines)

    def interleaved(x: Value, y: Value, first: int) -> Value:
        places = (square + first + lane for square in (0, side) for lane in range(side // 2))
        return picked(x, y, (place + other for place in places for other in (0, 2 * side)))

    for _ in range(side.bit_length() - 1):
        pairs = zip(lines[: side // 2], lines[side // 2 :], strict=True)
        lines = [interleaved(x, y, first) for x, y in pairs for first in (0, side // 2)]
    return lines
