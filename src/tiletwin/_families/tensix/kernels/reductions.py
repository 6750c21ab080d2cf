"""ttnn's sum, mean and max along one axis of a matrix. The result keeps that axis."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.tensix.kernels.steps import Steps, along, by_lines, kernel, whole_tiles
from tiletwin._formats.catalogue import BF16, FP32
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.execution import Execution
from tiletwin._ops.stages import note, rounding
from tiletwin._ops.vector.drivers import Pooled
from tiletwin._parallel import ceil_div, spans
from tiletwin._units.tensix.eltwise import eltwise, largest


def _tile_sum(steps: Steps, x: Array, axis: int, factor: float) -> Array:
    """The factor fills the scaler tile, which is bf16 unless the data is Float32."""
    return steps.sum(x, axis, steps.argument(factor, steps.source("first")))


def _lane_sum(steps: Steps, x: Array, axis: int, factor: float) -> Array:
    """The SFPU adds the tiles in turn, and then the 32 values that are left, in an order of its own."""
    add = partial(steps.lanes, "truncating.add", "accumulate.sum")

    def from_the_last(parts: list[Array]) -> Array:
        return reduce(lambda total, part: add(part, total), reversed(parts))

    x = whole_tiles(x, axis)
    tile = np.moveaxis(reduce(add, (x[along(axis, part)] for part in spans(x.shape[axis], TILE))), axis, 0)
    if axis:  # a register holds the even or the odd columns of a face, and rotates them
        total = from_the_last([tile[0:16:2], tile[1:16:2], tile[16::2], tile[17::2]])
        while len(total) > 1:
            total = add(*np.split(total, 2))
    else:  # a register holds four rows
        faces = (from_the_last(np.split(face, 4)) for face in np.split(tile, 2))
        total = from_the_last(np.split(add(*faces), 4))
    if factor != 1:
        total = steps.lanes("truncating.mul", "multiply.sum", total, steps.argument(factor, FP32))
    return np.moveaxis(total, 0, axis)


def _sum(on_sfpu: bool, steps: Steps, factor: float, axis: int, x: Array) -> Array:
    """A tall matrix is cut into `reduce_slices`, whose Float32 sums a second kernel adds."""
    first = _lane_sum if on_sfpu else _tile_sum
    x = steps.load(x, "first", "input.x", for_function=on_sfpu)
    slices = steps.tensix.device.reduce_slices or 1
    if slices == 1:
        return steps.output(first(steps, x, axis, factor))
    parts = spans(x.shape[axis], ceil_div(x.shape[axis], slices * TILE) * TILE)
    sums = np.concatenate([first(steps, x[along(axis, part)], axis, 1) for part in parts], axis)
    if steps.tensix.device.unpack_to_dest:
        return steps.output(_lane_sum(steps, sums, axis, factor))
    fmt = steps.tensix.source_format(FP32)
    return steps.output(steps.sum(steps.reused(sums, fmt, "spill.column.sum"), axis, steps.argument(factor, fmt)))


def _sum_planes(on_sfpu: bool, op: str, steps: Steps, factor: float, axis: int, x: Array) -> Array:
    """Each line is a matrix of `reduce_columns` columns. One call sums its rows, and a second one those sums."""
    tensix, columns = steps.tensix, steps.tensix.device.reduce_columns or 1
    if x.shape[axis] % columns:
        raise InputError(f"reduce_columns={columns} does not divide the {x.shape[axis]} values of a sum.")
    add = _lane_sum if on_sfpu else _tile_sum
    rows = np.moveaxis(x, axis, 1).reshape(-1, columns)
    sums = add(steps, steps.load(rows, "first", "input.x", for_function=on_sfpu), 1, 1)
    fmt = FP32 if op == "sum" and steps.formats["first"] == BF16 and tensix.dst == FP32 else tensix.out_format
    sums = rounding(steps.exact, "spill.column.sum", sums, lambda x: tensix.unpack(tensix.pack(x, fmt), fmt, on_sfpu))
    sums = sums.reshape(x.shape[1 - axis], -1).T
    total = (
        add(steps, sums, 0, factor)
        if on_sfpu
        else steps.sum(sums, 0, steps.argument(factor, tensix.source_format(fmt)))
    )
    return np.moveaxis(steps.output(total.T), 1, axis)


def _sum_batches(steps: Steps, factor: float, axis: int, x: Array) -> Array:
    """Along an axis that is not one of a tile's, ELWADD gathers whole tiles in Dst."""
    if factor != 1:
        raise NotModelledError("kernel=ttnn_batch takes no scaler. Use kernel=ttnn.")
    x = steps.load(x, "first", "input.x")
    unit = steps.tensix.unit(None, "accumulate.sum", "accumulate.sum")
    dst = zeros = np.zeros(x[along(axis, slice(1))].shape, np.float32)
    for part in spans(x.shape[axis], 1):
        dst = eltwise(unit, "add", x[along(axis, part)], zeros, dst)
    return steps.output(note("accumulate.sum", dst))


def _max(on_sfpu: bool, steps: Steps, factor: float, axis: int, x: Array) -> Array:
    x = steps.load(x, "first", "input.x", for_function=on_sfpu)
    return steps.output(note("accumulate.max", largest(x, axis)) if on_sfpu else steps.max(x, axis))


def _run(
    op: str, pool: Callable[..., Array], execution: Execution, steps: Steps, x: Array, axis: int, scaler: float = 1
) -> Array:
    geometry = Pooled({"x": x, "axis": axis}, {"row": True, "column": False}.get(op.partition("_")[0]))
    compute = partial(pool, steps, 1 / geometry.depth if op == "mean" else scaler)
    pooled = by_lines(execution, steps, geometry.options()["axis"], compute, geometry.matrices(), pools=True)
    return pooled.reshape(geometry.result_shape)


SUMS = ("sum", "mean", "row_sum", "column_sum")
MAXIMA = ("max", "row_max", "column_max")
KERNELS = (
    *(
        kernel(name, op, partial(_run, op, partial(_sum if op in SUMS else _max, name == "ttnn_sfpu")))
        for name in ("ttnn", "ttnn_sfpu")
        for op in (*SUMS, *MAXIMA)
    ),
    *(
        kernel(name, op, partial(_run, op, partial(_sum_planes, name == "ttnn_planes_sfpu", op)))
        for name in ("ttnn_planes", "ttnn_planes_sfpu")
        for op in ("sum", "mean")
    ),
    kernel("ttnn_batch", "sum", partial(_run, "sum", _sum_batches)),
)
