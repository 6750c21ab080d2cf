"""NumPy's assignment as a kernel, for the pairs of types between which no bit is in doubt."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tiletwin._simd import Buffer, CompiledKernel, Emitter, Value

AXES = 4
_LANES = 16
_WIDENING = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)

Axis = tuple[int, int, int]
"""A length, and the strides of the target and of the source."""


@dataclass(frozen=True)
class StridedCopy(CompiledKernel):
    """Between unsigned words. A narrower one becomes the top of a wider one."""

    last_axis: Literal["contiguous", "repeated", "strided"]

    def emit(self, program: Emitter, target: Buffer, source: Buffer) -> None:
        dtype, length = target.start.dtype, target.shape[3]
        shift = 8 * (dtype.itemsize - source.start.dtype.itemsize)
        whole = 0 if self.last_axis == "strided" else length - length % _LANES

        def converted(x: Value) -> Value:
            return x.astype(dtype) << shift

        with (
            program.loop(0, target.shape[0]) as i,
            program.loop(0, target.shape[1]) as j,
            program.loop(0, target.shape[2]) as k,
        ):
            first = source.at(i, j, k)
            with program.loop(0, whole, _LANES) as column:
                x = first.load().broadcast(_LANES) if self.last_axis == "repeated" else (first + column).load(_LANES)
                (target.at(i, j, k) + column).store(converted(x))
            with program.loop(whole, length) as column:
                target.at(i, j, k, column).store(converted(source.at(i, j, k, column).load()))


def can_copy(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    return (source == target and source.itemsize in (1, 2, 4, 8)) or (source, target) == _WIDENING


def merged_axes(axes: list[Axis]) -> list[Axis]:
    """The fewest that cover the same elements, in the target's order, and at least `AXES`."""
    merged: list[Axis] = []
    for length, *strides in sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -abs(axis[1])):
        if merged and merged[-1][1:] == (length * strides[0], length * strides[1]):
            length *= merged.pop()[0]
        merged.append((length, strides[0], strides[1]))
    return [(1, 0, 0)] * (AXES - len(merged)) + merged


def copier(last: Axis, target_size: int, source_size: int) -> StridedCopy:
    if last[1] != target_size or last[2] not in (0, source_size):
        return StridedCopy.of("strided")
    return StridedCopy.of("contiguous" if last[2] else "repeated")
