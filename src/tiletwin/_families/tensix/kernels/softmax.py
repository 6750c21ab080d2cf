"""ttnn's softmax kernels, on a matrix.

The first two serve the last axis of a tensor of up to four axes, and take a scale and a mask. Every other call goes
to the kernels that Moreh wrote, which also serve log_softmax.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from tiletwin._arrays import Array
from tiletwin._families.tensix.kernels.steps import ONE, Steps, along, as_rows, by_lines, kernel, whole_tiles
from tiletwin._formats.catalogue import BF16
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.execution import Execution
from tiletwin._ops.vector.drivers import additive
from tiletwin._parallel import spans


def tiles_per_block(tiles: int, fp32_dst: bool) -> int:
    """How many tiles go through Dst together. It is cut to a divisor where that takes no more rounds."""
    most = 4 if fp32_dst else 8
    divisor = next(size for size in range(most, 0, -1) if tiles % size == 0 and size not in (5, 7))
    return divisor if tiles // divisor == -(-tiles // most) else most


def _logits(steps: Steps, x: Array, scale: float | None, mask: Array | None, large: bool) -> Array:
    """What the maximum and the subtraction read. The last tile's padding gets a mask of its own."""
    width = x.shape[1]
    x = steps.load(x, "first", "input.x")
    if mask is None and scale is None:
        return whole_tiles(x, 1, -np.inf)
    x = steps.binary("mul", x, steps.argument(1 if scale is None else scale, BF16), "logits")
    added = ONE * 0 if mask is None else steps.load(additive(mask), "weight", "input.mask")

    def add_mask(x: Array) -> Array:
        return steps.binary("add", steps.spill(x, "map", "spill.map"), added, "mask")

    if large:
        x = add_mask(x)
    if width % TILE:
        last = np.s_[:, width - width % TILE :]
        x[last] = steps.reused(x[last], steps.source("weight" if large else "first"), "spill.map")
    return whole_tiles(steps.spill(x if large else add_mask(x), "map", "spill.map"), 1, -np.inf)


def _powers(steps: Steps, x: Array) -> Array:
    if steps.tensix.device.numeric_stable is not False:
        x = steps.binary("sub", x, steps.max(x, 1), "subtract")
    return steps.spill(steps.function("exp", x), "map", "spill.map")


def _normalised(steps: Steps, powers: Array, total: Array, width: int) -> Array:
    inverse = steps.reciprocal(total, approximate=False if steps.sfpu.fp32_dst else None)
    factor = steps.spill(inverse, "column", "spill.column.reciprocal")
    return steps.output(steps.binary("mul", powers, factor, "scale"))[:, :width]


def _whole_rows(steps: Steps, scale: float | None, x: Array, mask: Array | None = None) -> Array:
    powers = _powers(steps, _logits(steps, x, scale, mask, large=False))
    return _normalised(steps, powers, steps.sum(powers, 1, ONE), x.shape[1])


def _rows_in_passes(steps: Steps, scale: float | None, x: Array, mask: Array | None = None) -> Array:
    """A row that does not fit in memory is summed about 80 tiles at a time."""
    powers = _powers(steps, _logits(steps, x, scale, mask, large=True))
    block = tiles_per_block(powers.shape[1] // TILE, steps.sfpu.fp32_dst)
    total = None
    for part in spans(powers.shape[1], 80 // block * block * TILE):
        dst = steps.sum(powers[:, part], 1, ONE)
        if total is not None:
            dst = steps.lanes("truncating.add", "accumulate.sum", dst, total)
        total = steps.spill(dst, "column", "spill.column.sum")
    assert total is not None
    return _normalised(steps, powers, total, x.shape[1])


def _add_parts(steps: Steps, powers: Array, axis: int, size: int) -> Array:
    """The running sum goes through its buffer after each part."""

    def add(total: Array, part: Array) -> Array:
        return steps.spill(steps.binary("add", total, part, "sum"), "column", "spill.column.sum")

    return reduce(add, (powers[along(axis, part)] for part in spans(powers.shape[axis], size)))


def _moreh(steps: Steps, part: int | None, log: bool, axis: int, x: Array) -> Array:
    """`part` is a tile where the axis is too long for memory, and 1 where it is not one of a tile's two axes."""
    data = along(axis, slice(x.shape[axis]))
    x = steps.load(x, "first", "input.x")
    if part != 1:
        x = whole_tiles(x, axis)  # the padding is zeroed, and so takes part in the maximum
    centred = steps.spill(steps.binary("sub", x, steps.max(x, axis), "subtract"), "map", "spill.map")
    powers = steps.spill(steps.lanes("exp", "function.exp", centred, approximate=False), "map", "spill.map")
    masked = powers if part == 1 else whole_tiles(powers[data], axis)
    total = _add_parts(steps, masked, axis, part) if part else masked
    if part != 1:
        total = steps.sum(total, axis, ONE)
    if log:
        column = steps.spill(steps.lanes("log", "function.log", total, approximate=False), "column", "spill.column.log")
        return steps.output(steps.binary("sub", centred, column, "centre"))[data]
    column = steps.spill(steps.reciprocal(total), "column", "spill.column.reciprocal")
    return steps.output(steps.binary("mul", powers if part else masked, column, "scale"))[data]


def _along_rows(
    rows: Callable[..., Array],
    execution: Execution,
    steps: Steps,
    x: Array,
    axis: int,
    mask: Array | None = None,
    scale: float | None = None,
) -> Array:
    return as_rows(execution, steps, axis, partial(rows, steps, scale), x, mask)


def _along_any_axis(part: int | None, log: bool, execution: Execution, steps: Steps, x: Array, axis: int) -> Array:
    return by_lines(execution, steps, axis, partial(_moreh, steps, part, log), x)


KERNELS = (
    kernel("ttnn", "softmax", partial(_along_rows, _whole_rows)),
    kernel("ttnn_large", "softmax", partial(_along_rows, _rows_in_passes)),
    *(
        kernel(name, op, partial(_along_any_axis, part, op == "log_softmax"))
        for name, part in (("moreh", None), ("moreh_large", TILE), ("moreh_batch", 1))
        for op in ("softmax", "log_softmax")
    ),
)
