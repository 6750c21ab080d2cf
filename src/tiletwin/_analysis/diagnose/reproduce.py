"""Finds a matmul's fault by its bits, where rounding is so coarse that the size of the error proves nothing."""

from collections.abc import Iterator

import numpy as np

from tiletwin._analysis.diagnose.dump import Dump
from tiletwin._analysis.diagnose.k_slices import LOST, TWICE, worded
from tiletwin._analysis.diagnose.sample import Sample, result_or_nan
from tiletwin._analysis.diagnose.structure import DISTINCT, Match
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.tile_formats import TILE
from tiletwin._parallel import spans

_MOST_BLOCKS = 128


def _faulty_orders(depth: int) -> Iterator[tuple[str, slice, Array]]:
    for length in (TILE << doublings for doublings in range(depth.bit_length())):
        blocks = spans(depth, length)
        for block in blocks if 1 < len(blocks) <= _MOST_BLOCKS else ():
            yield LOST, block, np.r_[: block.start, block.stop : depth]
            yield TWICE, block, np.r_[: block.stop, block.start : depth]
            yield TWICE, block, np.r_[:depth, block]


def _gives_the_dump(sample: Sample, order: Array, device: Device) -> bool:
    return not sample.dump.differs(result_or_nan(sample.call.along_k(order), device)).any()


def reproduce(dump: Dump, wide: Sample, believed: Device) -> Match | None:
    is_telling = len(np.unique(wide.observed)) >= DISTINCT and wide.fit(believed).mismatched >= 0.1
    if not is_telling or "scale_dtype" in believed.settings:
        return None
    small = Sample(wide.whole, dump, wide.whole.sample(1, 16, seed=1))
    for pattern, block, order in _faulty_orders(wide.call.depth):
        if _gives_the_dump(small, order, believed) and _gives_the_dump(wide, order, believed):
            return Match(1, pattern, worded(block), True)
    return None
