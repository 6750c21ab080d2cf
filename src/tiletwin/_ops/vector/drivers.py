"""The three shapes of vector op: each one's geometry, and how it is spread over threads in cache-sized pieces."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tiletwin._arrays import Array, require_size
from tiletwin._errors import InputError
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.execution import Execution
from tiletwin._ops.geometry import Arguments, Dependence, Geometry, Shape
from tiletwin._parallel import ceil_div, spans
from tiletwin._recording import traced

PIECE = 2**16


def _arrays(arguments: Arguments) -> dict[str, Array]:
    return {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}


def additive(mask: Array) -> Array:
    """A boolean mask is True where a value is seen."""
    return np.where(mask, np.float32(0), np.float32(-np.inf)) if mask.dtype == bool else mask


class Elementwise(Geometry):
    """Each output depends on the same element of every array."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        shapes = [x.shape for x in _arrays(arguments).values()]
        try:
            self.result_shape = np.broadcast_shapes(*shapes) if len(set(shapes)) > 1 else shapes[0]
        except ValueError:
            raise InputError(f"Shapes {' and '.join(map(str, shapes))} cannot be broadcast.") from None
        require_size(self.result_shape, "The result")
        self.batch, (self.rows, self.columns) = self.result_shape[:-2], (1, 1, *self.result_shape)[-2:]

    def inputs(self) -> dict[str, Dependence]:
        shape = (*self.batch, self.rows, self.columns)
        return {name: Dependence(np.broadcast_to(x, shape), "mn") for name, x in _arrays(self.arguments).items()}


def elementwise(execution: Execution, compute: Callable[..., Array], *given: Array | float) -> Array:
    """`compute` is given the core, and the same piece of each operand."""
    core, operands = execution.core, [x if isinstance(x, np.ndarray) else np.asarray(x) for x in given]
    shapes = {x.shape for x in operands}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else operands[0].shape
    if 0 < math.prod(shape) <= PIECE and not execution.progress and () not in shapes:
        return compute(core, *operands)
    result = np.empty((math.prod(shape[:-1]), shape[-1] if shape else 1), core.result_type, like=traced(*operands))
    matrices = [(x if x.shape == shape else np.broadcast_to(x, shape)).reshape(result.shape) for x in operands]

    def piece(*index: slice) -> None:
        result[index] = compute(core, *(x[index] for x in matrices))

    rows, width = result.shape
    pieces = product(spans(rows, ceil_div(PIECE, width or 1)), spans(width, PIECE))
    execution.run([partial(piece, *index) for index in pieces])
    return result.reshape(shape)


def band_of(length: int) -> int:
    """How many lines of this length to take at once. A sum has one lane for each."""
    return ceil_div(PIECE, length * TILE) * TILE


def axes_of(shape: Shape, axis: int | Sequence[int]) -> list[int]:
    """Counted from 0, in order. Each must have something to reduce."""
    given = [axis] if isinstance(axis, int) else list(axis)
    axes = sorted({number % len(shape) for number in given if -len(shape) <= number < len(shape)})
    if not given or len(axes) < len(given):
        raise InputError(f"x has shape {shape}, so it cannot be reduced along axis {axis}.")
    if not all(shape[number] for number in axes):
        raise InputError(f"x has shape {shape}, so there is nothing to reduce along axis {axis}.")
    return axes


class Pooled(Geometry):
    """Each output depends on one line of x. `across_rows` lays the lines along the tiles' rows, or down their columns.

    By default the last axis lies along rows, and any other down columns.
    """

    def __init__(self, arguments: Arguments, across_rows: bool | None = None) -> None:
        super().__init__(arguments)
        shape = arguments["x"].shape
        self.axes = axes_of(shape, arguments["axis"])
        self.across_rows = self.axes[-1] == len(shape) - 1 if across_rows is None else across_rows
        self.result_shape = tuple(length for axis, length in enumerate(shape) if axis not in self.axes)
        self.batch, lines = self.result_shape[:-1], (1, *self.result_shape)[-1]
        self.rows, self.columns = (lines, 1) if self.across_rows else (1, lines)
        self.depth = math.prod(shape[axis] for axis in self.axes)
        self.cost = 16 * self.depth

    def matrices(self) -> Array:
        last = np.moveaxis(self.arguments["x"], self.axes, range(-len(self.axes), 0))
        lines: Array = last.reshape(*self.batch, self.rows * self.columns, self.depth)
        return lines if self.across_rows else lines.swapaxes(-1, -2)

    def inputs(self) -> dict[str, Dependence]:
        return {"x": Dependence(self.matrices(), "mk" if self.across_rows else "kn")}

    def options(self) -> dict[str, Any]:
        return {"axis": -1 if self.across_rows else -2}


def pool(execution: Execution, geometry: Pooled, compute: Callable[[Array, int], Array]) -> Array:
    """`compute` is given a matrix as the arithmetic reads it, and the axis to pool."""
    core, across_rows, x = execution.core, geometry.across_rows, geometry.matrices()
    matrices = x.reshape((1, -1, geometry.depth) if across_rows else (math.prod(geometry.batch), *x.shape[-2:]))
    result = np.empty((len(matrices), matrices.shape[1 if across_rows else 2]), core.result_type, like=x)

    def piece(batch: int, lines: slice) -> None:
        data = core.load(matrices[batch, lines] if across_rows else matrices[batch, :, lines], "first", "input.x")
        result[batch, lines] = core.output(compute(data, int(across_rows))).reshape(-1)

    bands = spans(result.shape[1], band_of(geometry.depth))
    execution.run([partial(piece, *index) for index in product(range(len(matrices)), bands)])
    return result.reshape(geometry.result_shape)


class Normalised(Geometry):
    """Each output depends on its whole line of x. `weights` have one value for each place along the line.

    Any other array broadcasts to x.
    """

    def __init__(self, arguments: Arguments, weights: Sequence[str] = ("gamma", "beta")) -> None:
        super().__init__(arguments)
        self.weights = [name for name in weights if name in arguments]
        self.result_shape = shape = arguments["x"].shape
        (axis,) = axes_of(shape, arguments["axis"])
        self.depth = shape[axis]
        if axis == len(shape) - 1:
            self.batch, self.rows, self.columns, self.along = shape[:-2], (1, *shape)[-2], self.depth, "n"
        else:
            self.batch, self.rows, self.columns, self.along = (
                shape[:axis],
                self.depth,
                math.prod(shape[axis + 1 :]),
                "m",
            )
        self.whole = self.along
        for name, x in _arrays(arguments).items():
            if name in self.weights and (x.size != self.depth or max(x.shape, default=1) != self.depth):
                raise InputError(
                    f"{name} has shape {x.shape}, but needs one value for each of x's {self.depth} columns."
                )
            fits = x.ndim <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
            if name not in self.weights and not fits:
                raise InputError(f"{name} has shape {x.shape}, which does not fit x's {shape}.")

    def inputs(self) -> dict[str, Dependence]:
        def laid_out(name: str, x: Array) -> Dependence:
            if name in self.weights:
                return Dependence(x.reshape(-1), "k")
            matrices = np.broadcast_to(x, self.result_shape).reshape(*self.batch, self.rows, self.columns)
            return Dependence(matrices, "mk" if self.along == "n" else "kn")

        return {name: laid_out(name, x) for name, x in _arrays(self.arguments).items()}

    def options(self) -> dict[str, Any]:
        return {"axis": -1 if self.along == "n" else -2}


def by_rows(execution: Execution, x: Array, axis: int, compute: Callable[[Array], Array]) -> Array:
    """`compute` is given a band of lines along `axis`, as rows."""
    lines, result_type = x.swapaxes(axis, -1), execution.core.result_type
    rows = lines.reshape(-1, lines.shape[-1])
    bands = spans(len(rows), band_of(rows.shape[1]))
    if len(bands) == 1 and not execution.progress:
        result = compute(rows)
    else:
        result = np.empty(rows.shape, result_type, like=x)

        def piece(band: slice) -> None:
            result[band] = compute(rows[band])

        execution.run([partial(piece, band) for band in bands])
    return np.ascontiguousarray(result.reshape(lines.shape).swapaxes(axis, -1), result_type, like=result)
