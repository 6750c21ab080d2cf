"""The layout in which every matmul kernel reads its operands: a by rows, and b in panels of columns."""

from __future__ import annotations

import math
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tiletwin._arrays import Array
from tiletwin._parallel import ceil_div
from tiletwin._simd import Pointer, Value

Side = Literal[0, 1]
"""0 for operand a, 1 for operand b."""
SIDES: tuple[Side, Side] = (0, 1)
PANEL = 32
"""Columns of b that lie side by side, so that one row of a meets all of them at once."""

# Stand-in exponents. The sum of two exponents then tells what kind of product it is, and fits in int16:
# a zero product lies below ZERO_PRODUCTS, and one with a non-finite factor (0 * inf too) above 3000.
ZERO_EXPONENT = -8192
NON_FINITE_EXPONENT = 12000
ZERO_PRODUCTS = -1024

_CACHE_LINE = 64


def doubled(exponent: Value) -> Value:
    """An int16 twice over in an int32. Broadcasting 32 bits from memory is free, and 16 bits is not."""
    return exponent.astype(np.int16).view(np.uint16).astype(np.int32) * 0x10001


def across_panel(pair: Pointer) -> Value:
    """The `doubled` exponent at this address, in every lane."""
    return pair.load().broadcast(PANEL // 2).regrouped(np.int16)


class Packed(NamedTuple):
    """Operand a as (batch, row, k), or operand b as (batch, panel, k, PANEL)."""

    values: Array
    """Floats, or else codes: the narrow bit patterns from which a kernel takes values and exponents as it goes."""
    exponents: Array
    """What each value adds to the exponent of a product: int16 for b, and `doubled` for a.

    Where a kernel needs none, it is never touched.
    """

    def part(self, *index: slice) -> Packed:
        return Packed(self.values[index], self.exponents[index])

    def along_k(self, span: slice) -> Packed:
        return self.part(slice(None), slice(None), span)

    @property
    def depth(self) -> int:
        return int(self.values.shape[2])

    @property
    def holds_codes(self) -> bool:
        return self.values.dtype.kind == "u"


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Start on a cache line, so that no vector load straddles two."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    start = -raw.__array_interface__["data"][0] % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def allocate(side: Side, batches: int, width: int, depth: int, dtype: DTypeLike, like: Array | None = None) -> Packed:
    """Room for `width` rows of a or columns of b, each of `depth` values. `like` is NumPy's, for a recording."""
    shape = (batches, ceil_div(width, PANEL), depth, PANEL) if side else (batches, width, depth)
    empty = aligned_empty if side and like is None else partial(np.empty, like=like)
    if side and np.dtype(dtype).kind == "u":
        return Packed(empty(shape, dtype), np.empty((*shape[:3], 0), np.int16, like=like))
    return Packed(empty(shape, dtype), empty(shape, np.int16 if side else np.int32))


def place(side: Side, source: Array, target: Array, padding: int) -> None:
    """Copy (batch, row, k) or (batch, k, column) into its layout."""
    if not side:
        target[...] = source
        return
    batches, depth, width = source.shape
    whole, rest = divmod(width, PANEL)
    target[:, :whole] = source[:, :, : whole * PANEL].reshape(batches, depth, whole, PANEL).swapaxes(1, 2)
    if rest:
        target[:, whole] = padding
        target[:, whole, :, :rest] = source[:, :, whole * PANEL :]
