"""Activations as Q8_1: blocks of 32 int8 codes, with a scale and a sum."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._simd import Buffer, CompiledKernel, Emitter, maximum, minimum, where
from tiletwin._units.cuda.mufu import rcp
from tiletwin.ggml._cuda.blocks import PANEL
from tiletwin.ggml._cuda.steps import flushed, half, mul

GROUP = 32
_LARGEST = 127


class Activations(NamedTuple):
    """All float32, with a row for each token."""

    codes: Array
    scales: Array
    sums: Array
    """Of the codes, times the scale."""


@dataclass(frozen=True)
class _Quantise(CompiledKernel):
    for_mmvq: bool
    """It divides by the scale, where the other kernels multiply by 127 over the peak. Both use the rough rcp."""
    in_halves: bool

    def emit(self, program: Emitter, codes: Buffer, scales: Buffer, sums: Buffer, source: Buffer) -> None:
        with program.loop(0, scales.shape[0]) as row, program.loop(0, scales.shape[1]) as group:
            x = flushed((source.at(row) + group * GROUP).load(GROUP))
            peak = where(x.is_nan(), 0.0, abs(x)).bits.largest().view(np.float32).broadcast(PANEL)
            if self.for_mmvq:
                scale = mul(peak, float(np.float32(1 / _LARGEST)))
                inverse = rcp(scale)
            else:
                inverse = mul(rcp(peak), _LARGEST)
                scale = rcp(inverse)
            scaled = x * inverse.bits.largest().view(np.float32)
            rounded = where(scaled.is_nan(), 0.0, minimum(maximum(scaled.round_away(), -_LARGEST), _LARGEST))
            target = codes.at(row) + group * GROUP
            target.store(rounded)
            total = mul(scale, sum((target + i).load() for i in range(GROUP)))
            for array, value in ((scales, scale), (sums, total)):
                value = half(value) if self.in_halves else value
                array.at(row, group).store(value.bits.largest().view(np.float32))


def quantise(x: Array, *, for_mmvq: bool, in_halves: bool) -> Activations:
    groups = len(x), x.shape[1] // GROUP
    result = Activations(*(np.empty(shape, np.float32, like=x) for shape in (x.shape, groups, groups)))
    _Quantise.of(for_mmvq, in_halves)(*result, x)
    return result
