"""Finds a matmul's fault by its bits, where rounding is so coarse that the size of the error proves nothing."""

from collections.abc import Iterator

import numpy as np

from tiletwin._analysis.diagnose.beyond_rounding import RoundingLimits
from tiletwin._analysis.diagnose.patterns import Match
from tiletwin._analysis.diagnose.settings_search import Sample
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import spans

_MOST_BLOCKS = 128
_DISTINCT = 8
"""A dump with fewer distinct values could match by chance."""


def _faulty_orders(depth: int) -> Iterator[tuple[str, slice, Array]]:
    for length in (TILE << doublings for doublings in range(depth.bit_length())):
        blocks = spans(depth, length)
        for block in blocks if 1 < len(blocks) <= _MOST_BLOCKS else ():
            yield "K block lost", block, np.r_[: block.start, block.stop : depth]
            yield "K block counted twice", block, np.r_[: block.stop, block.start : depth]
            yield "K block counted twice", block, np.r_[:depth, block]


def _gives_the_dump(sample: Sample, order: Array, device: Device) -> bool:
    return np.array_equal(sample.call.along_k(order).run(device), sample.observed)


def _scaling(limits: RoundingLimits) -> Match | None:
    """Biased rounding also scales a result, but never to within the last place of widely spread values."""
    observed, predicted = limits.sample.observed, limits.sample.result(limits.device).astype(np.float64)
    factor, last_place = (observed * predicted).sum() / np.square(predicted).sum(), limits.last_place(observed)
    is_close = np.abs(observed - factor * predicted) <= 2 * last_place
    is_telling = np.abs(observed - predicted) > 16 * last_place
    if is_close.all() and is_telling.mean() > 0.9 and predicted.std() > np.abs(predicted).mean() / 3:
        return Match(1, "output scaled", f"by {factor:.4g}")
    return None


def reproduce(call: OpCall, observed: Array, limits: RoundingLimits, believed: Device) -> Match | None:
    wide = limits.sample
    if len(np.unique(wide.observed)) < _DISTINCT or wide.fit(limits.device).mismatched < 0.1:
        return None
    if (match := _scaling(limits)) or "scale_dtype" in believed.settings:
        return match
    small = Sample(call, observed, call.sample(1, 16, seed=1))
    for pattern, block, order in _faulty_orders(call.depth):
        if _gives_the_dump(small, order, believed) and _gives_the_dump(wide, order, believed):
            return Match(1, pattern, f"k {block.start} to {block.stop - 1}")
    return None
