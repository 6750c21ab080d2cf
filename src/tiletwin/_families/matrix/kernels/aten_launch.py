"""The threads that ATen's host code gives to each line of a tensor, from PyTorch 2.13's CUDA source."""

import math
from typing import NamedTuple

from tiletwin._families.matrix.kernel_settings import spell_threads
from tiletwin._families.matrix.products import ChipProduct
from tiletwin._formats.catalogue import FP16, FP32, Format
from tiletwin._ops.geometry import Shape
from tiletwin._ops.vector.drivers import axes_of
from tiletwin._parallel import ceil_div

SUMS = ("sum", "mean", "row_sum", "column_sum")
_MANY_ITEMS = 256
"""A thread with this many shares its row with more threads."""


class Lines(NamedTuple):
    """A contiguous tensor, as the lines that an op runs along."""

    number: int
    length: int
    inner: int = 1
    """The elements between one item of a line and the next."""
    is_one_axis: bool = True


class AtenLaunch(NamedTuple):
    width: int
    vector: int = 1
    height: int = 1
    blocks: int = 1

    @property
    def settings(self) -> dict[str, object]:
        return {"row_threads": spell_threads(self.width, self.height, self.blocks), "row_vector": self.vector}


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _log_above(number: int) -> int:
    return max(number - 1, 0).bit_length()


def lines_of(shape: Shape, axis: int | tuple[int, ...]) -> Lines:
    axes = axes_of(shape, axis)
    length, long = math.prod(shape[axis] for axis in axes), [axis for axis in axes if shape[axis] > 1] or axes
    is_one_axis = math.prod(shape[long[0] : long[-1] + 1]) == length
    return Lines(math.prod(shape) // length, length, math.prod(shape[long[-1] + 1 :]), is_one_axis)


def softmax_launch(lines: Lines, fmt: Format, out: Format) -> AtenLaunch:
    if lines.inner > 1:
        return AtenLaunch(
            _power_below(min(1024 // lines.inner, lines.length)) if lines.inner <= 64 <= lines.length else 1
        )
    if lines.length <= 2048:
        return AtenLaunch(min(1 << _log_above(lines.length), 32))
    if (fmt, out) == (FP16, FP32):  # only fp16 is widened inside the kernel, which then never keeps a row in registers
        return AtenLaunch(1024, 8)
    return AtenLaunch(1024, 1 if lines.length <= 9 * 1024 else 16 // max(fmt.storage.itemsize, out.storage.itemsize))


def sum_launch(lines: Lines, fmt: Format, card: ChipProduct) -> AtenLaunch:
    """The threads that share a line. A block's width runs along memory, and its height across."""
    is_along = lines.inner == 1
    vector = 16 // fmt.storage.itemsize if is_along and lines.is_one_axis and lines.length >= 128 else 1
    side_by_side = math.gcd(lines.inner, 4)
    along, across = (lines.length // vector, lines.number) if is_along else (lines.number // side_by_side, lines.length)
    most = 512 // side_by_side
    height = min(_power_below(across), most // min(_power_below(along), 32))
    width = min(_power_below(along), most // height)
    sharing = width if is_along else 1
    if ceil_div(lines.length, sharing) < min(16 * height, _MANY_ITEMS):
        return AtenLaunch(sharing, vector)
    items, blocks = ceil_div(lines.length, sharing * height), 1
    grid = lines.number if is_along else ceil_div(along, width)
    resident = (card.sms or 0) * ((card.threads_per_sm or 0) // (width * height))
    if items >= _MANY_ITEMS and 0 < grid <= resident:
        blocks = max(min(ceil_div(resident, grid), ceil_div(items, 16)), ceil_div(items, _MANY_ITEMS))
    return AtenLaunch(sharing, vector, height, blocks)


def scan_launch(lines: Lines, is_last_axis: bool) -> AtenLaunch:
    exponent = 9 + _log_above(lines.length) - _log_above(lines.number)
    # The source works in unsigned integers, so a negative exponent is a huge one.
    return AtenLaunch(1 << (9 if exponent < 0 else min(max(exponent // 2, 4), 9)) if is_last_axis else 1)


def norm_launch(lines: Lines) -> AtenLaunch:
    return AtenLaunch(128, 4) if lines.length % 4 == 0 and lines.length <= 2**24 else AtenLaunch(512)


def assumed_card(card: ChipProduct) -> tuple[str, ...]:
    return (f"the {card.sms} SMs of {card.stands_for}",) if card.stands_for else ()
