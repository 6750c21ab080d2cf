"""The host's arithmetic leaves a NaN any payload and sign, so results are given the chip's own."""

import math
from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._simd import LaneKernel, Value, where


@dataclass(frozen=True)
class _WithNan(LaneKernel):
    word: int | None

    def compute(self, x: Value) -> Value:
        return where(x.is_nan(), math.nan if self.word is None else x.bits.like(self.word).view(np.float32), x)


def with_nan(x: Array, word: int | None) -> Array:
    """Every NaN becomes this float32 word, or for None the usual quiet one. It may overwrite `x`."""
    flat = x.ravel()
    _WithNan.of(word)(flat, flat)
    return flat.reshape(x.shape)
