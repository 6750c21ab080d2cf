"""Scales for fp8 that follow the data: which values share one, and how it comes from the largest of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, format_of

FP8 = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)
BLOCK = 128
BY_BLOCKS = ("block", "block_1d")
SCALINGS = ("tensor", "row", *BY_BLOCKS)


class ScalePair(NamedTuple):
    """Both are float32, so they are not quite each other's reciprocals."""

    before: Array
    """Multiplies an operand before its cast."""
    after: Array
    """Multiplies the sums."""


def _torchao(peaks: Array, largest: float) -> ScalePair:
    """`amax_to_scale` in torchao 0.18. Transformer Engine's is the same for a finite peak from 1e-12 up."""
    before = (largest / np.maximum(peaks.astype(np.float64), 1e-12)).astype(np.float32)
    return ScalePair(before, 1 / before)


def _power_of_two(peaks: Array, largest: float) -> ScalePair:
    plain = _torchao(peaks, largest).before
    before = np.where(plain > 0, np.ldexp(np.float32(0.5), np.frexp(plain)[1]), plain)
    return ScalePair(before, 1 / before)


def _deepgemm(peaks: Array, largest: float) -> ScalePair:
    """`per_token_cast_to_fp8` and `per_block_cast_to_fp8`, which find the other scale first."""
    after = np.maximum(peaks.astype(np.float32), 1e-4) / largest
    return ScalePair(1 / after, after)


SCALE_RULES: dict[str, Callable[[Array, float], ScalePair]] = {
    "torchao": _torchao,
    "power_of_two": _power_of_two,
    "deepgemm": _deepgemm,
}


def usual_rule(scaling: str) -> str:
    return "deepgemm" if scaling in BY_BLOCKS else "torchao"


def peaks_of(x: Array, side: int, scaling: str) -> Array:
    """The largest magnitude under each scale of a (..., m, k) or b (..., k, n), for every row of a or column of b.

    The k axis becomes one of blocks, or has length 1. A NaN is the peak of whatever shares its scale.
    """
    lines = np.abs((x.mT if side else x).astype(format_of(x.dtype).carrier, copy=False))
    *_, count, depth = lines.shape
    if scaling in BY_BLOCKS and lines.size:
        peaks = np.maximum.reduceat(lines, np.arange(0, depth, BLOCK), -1)
        if side and scaling == "block":
            peaks = np.maximum.reduceat(peaks, np.arange(0, count, BLOCK), -2).repeat(BLOCK, -2)[..., :count, :]
    else:
        peaks = lines.max(-1, keepdims=True, initial=0)
        if scaling == "tensor":
            peaks = np.full_like(peaks, peaks.max(initial=0))
    return np.asarray(peaks.mT if side else peaks)
