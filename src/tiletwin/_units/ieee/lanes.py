"""A fused multiply-add, and a sum in a stated order."""

from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._simd import LaneKernel, Value, fma


@dataclass(frozen=True)
class _Fused(LaneKernel):
    def compute(self, a: Value, b: Value, c: Value) -> Value:
        return fma(a, b, c)


def fused_multiply_add(a: Array, b: Array, c: Array, dtype: np.dtype[np.generic]) -> Array:
    """`a * b + c`, rounded once to `dtype`, which must hold the operands."""
    return _Fused.of().apply(dtype, *(x.astype(dtype, copy=False) for x in (a, b, c)))


def tree_sum(x: Array, lanes: int) -> Array:
    """Along the last axis. Lane l adds items l, l + lanes and so on; then the upper half joins the lower, in turn."""
    rounds = padded(x, -1, lanes, -0.0).reshape(*x.shape[:-1], -1, lanes)
    totals = np.add.accumulate(rounds, -2)[..., -1, :]  # unlike a sum, this promises its order
    while (half := totals.shape[-1] // 2) > 0:
        totals = totals[..., :half] + totals[..., half:]
    return totals[..., 0]
