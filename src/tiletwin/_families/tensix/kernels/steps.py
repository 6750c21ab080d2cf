"""What ttnn's kernels do to tiles, beyond the steps of a reduce program, and how they are spread over threads."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.evidence import Evidence
from tiletwin._families.tensix.core import TensixCore
from tiletwin._formats.catalogue import Format
from tiletwin._formats.tile_formats import TILE, SharedExponent, TileFormat
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import LibraryKernel
from tiletwin._ops.stages import note, rounding
from tiletwin._ops.vector.core import Role, true_function
from tiletwin._ops.vector.drivers import band_of
from tiletwin._parallel import spans
from tiletwin._units.tensix import convert, sfpu

TTNN = Evidence("simulator", "ttnn 0.81.1 on ttsim 1.10.0")
ONE = np.ones(1, np.float32)

_ARITHMETIC: dict[str, Callable[..., Array]] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


class Steps(TensixCore):
    def lanes(self, name: str, stage: str, *dst: Array, approximate: bool | None = None) -> Array:
        """A function of the SFPU. Some kernels fix `approximate`, whatever `math_approx_mode` is."""
        if covers(self.exact, stage):
            meant = name.rpartition(".")[2]
            with np.errstate(all="ignore"):
                wide = [x.astype(np.float64) for x in dst]
                return note(stage, _ARITHMETIC[meant](*wide) if meant in _ARITHMETIC else true_function(meant, *wide))
        return note(stage, sfpu.apply(_in_mode(self.sfpu, approximate), name, *dst))

    def function(self, name: str, x: Array, **options: Any) -> Array:
        if name == "square":
            return self.lanes("ttnn.square", "function.square", x)
        return self.reciprocal(x) if name == "reciprocal" else super().function(name, x, **options)

    def reciprocal(self, dst: Array, name: str = "ttnn.reciprocal", approximate: bool | None = None) -> Array:
        name = "reciprocal" if self.sfpu.herrera_reciprocal else name
        return self.lanes(name, "function.reciprocal", dst, approximate=approximate)

    def argument(self, value: float, fmt: Format) -> Array:
        """A number that the host passes as float32. A kernel that wants it in a bf16 tile takes its top half."""
        return rounding(self.exact, "input.constants", np.array([value]), lambda _: _truncated(value, fmt))

    def source(self, role: Role) -> Format:
        return self.tensix.source_format(self.formats[role])

    def packed(self, dst: Array, fmt: TileFormat, stage: str) -> Array:
        """A result that the next call takes straight back into Dst."""
        return rounding(self.exact, stage, dst, lambda x: self.tensix.pack(x, fmt))

    def reused(self, dst: Array, fmt: Format, stage: str) -> Array:
        """Dst, cut to the format of a source register."""
        return rounding(self.exact, stage, dst, lambda x: convert.unpack(x, fmt))


@functools.lru_cache(maxsize=1024)
def _truncated(value: float, fmt: Format) -> Array:
    return convert.from_host(np.array([value]), fmt, "truncate")


@functools.cache
def _in_mode(unit: sfpu.Sfpu, approximate: bool | None) -> sfpu.Sfpu:
    return unit if approximate is None else replace(unit, approximate=approximate)


_steps_of = functools.lru_cache(maxsize=1024)(Steps)


def kernel(name: str, op: str, run: Callable[..., Array], stages: Mapping[str, str] | None = None) -> LibraryKernel:
    """`run` is given the execution, its `Steps` and the op's arguments."""

    def with_steps(execution: Execution, **arguments: Any) -> Array:
        return run(execution, _steps_of(execution.device), **arguments)

    with_steps.__signature__ = inspect.signature(run)  # type: ignore[attr-defined]
    return LibraryKernel(name, op, with_steps, TTNN, stages or {})


def whole_tiles(x: Array, axis: int, filling: float = 0) -> Array:
    if not (missing := -x.shape[axis] % TILE):
        return x
    shape = list(x.shape)
    shape[axis] = missing
    return np.concatenate([x, np.full(shape, filling, x.dtype)], axis)


def along(axis: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, part)


def by_lines(
    execution: Execution, steps: Steps, axis: int, compute: Callable[..., Array], *operands: Array, pools: bool = False
) -> Array:
    """`compute` is given the axis of a matrix that holds a band of lines, and that matrix of each operand.

    The last axis lies along the rows. For any other, the last axis stays last, so that exponents are shared as before.
    The operands broadcast to the first. If `compute` pools, the result's `axis` has length 1.
    """
    shape, axis = operands[0].shape, axis % operands[0].ndim
    is_last = axis == len(shape) - 1
    laid = [x if x.shape == shape else np.broadcast_to(x, shape) for x in operands]
    if not is_last:
        shares = any(isinstance(fmt, SharedExponent) for fmt in (*steps.tensix.inputs, steps.tensix.out_format))
        laid = [np.moveaxis(whole_tiles(x, -1) if shares else x, axis, 0) for x in laid]
    others = laid[0].shape[:-1] if is_last else laid[0].shape[1:]
    lines, length = math.prod(others), 1 if pools else shape[axis]
    matrices = [x.reshape((lines, shape[axis]) if is_last else (shape[axis], lines)) for x in laid]
    result = np.empty((lines, length) if is_last else (length, lines), steps.result_type)

    def piece(band: slice) -> None:
        index = along(not is_last, band)
        result[index] = compute(int(is_last), *(x[index] for x in matrices))

    execution.run([functools.partial(piece, band) for band in spans(lines, band_of(shape[axis]))])
    if is_last:
        return result.reshape(*others, length)
    return np.ascontiguousarray(np.moveaxis(result.reshape(length, *others), 0, axis)[..., : shape[-1]])


def as_rows(
    execution: Execution, steps: Steps, axis: int, compute: Callable[..., Array], x: Array, other: Array | None
) -> Array:
    """For a kernel that only takes the last axis. `compute` is given a band of rows of each operand."""
    operands = [y.swapaxes(axis, -1) for y in ((x,) if other is None else (x, np.broadcast_to(other, x.shape)))]
    result = by_lines(execution, steps, -1, lambda _, *bands: compute(*bands), *operands)
    return np.ascontiguousarray(result.swapaxes(axis, -1))
