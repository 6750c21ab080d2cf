"""How far a unit's sum can be from the filter's estimate of it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tiletwin._formats.catalogue import FP32
from tiletwin._formats.rounding import binade, larger_size
from tiletwin._simd import Emitter, Index, Pointer, Value, Variable, lane_of, minimum, multiply_add, where
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL

LINE = 8
"""Blocks are a multiple of this many products."""
DEEPEST = 2**16
_OWN_ROUNDINGS = 2.0**-7
"""Working out the radius in float32 loses less than this part of it, up to the deepest K."""
_NEAR = 64
"""A total within one such part of the next power of two counts as having reached it."""
_HALF_ULP = 2.0**-24
# With operands of zero or these sizes nothing overflows or underflows, in the unit or in the estimate.
_LEAST, _MOST = 2.0**-40, 2.0**40


class _Sizes:
    """Watches, in each lane, for a number that is neither zero nor of moderate size."""

    def __init__(self, zeros: Value) -> None:
        self._below_least, self._most = Variable(zeros.view(np.uint32) - 1), Variable(zeros)

    def watch(self, size: Value) -> Value:
        self._below_least.value = minimum(self._below_least.value, size.view(np.uint32) - 1)  # zero wraps round
        self._most.value = larger_size(self._most.value, size)
        return size

    def are_extreme(self) -> Value:
        least = self._most.value.like(_LEAST).view(np.uint32)
        return (self._below_least.value < least - 1) | ~(self._most.value <= _MOST)


def magnitude(total: Value) -> Value:
    """The power of two that the unit's own total lies above, unless the two are far apart."""
    return binade((total.bits + 2 ** (FP32.fraction_bits + 1) // _NEAR).view(np.float32))


def is_extreme(x: Value) -> Value:
    return ~(x.equals(0) | ((abs(x) >= _LEAST) & (abs(x) <= _MOST)))


@dataclass(frozen=True)
class Bound:
    """The radius is `margin * (of_totals * magnitudes + row_norm * column_norm)`.

    A norm is NaN where the proof does not hold.
    """

    block: int
    emin: tuple[int, int]
    of_totals: float
    of_products: float
    of_partial_sums: float

    @classmethod
    def of(cls, unit: Unit) -> Self | None:
        is_real = not (unit.exact_align or unit.exact_round)
        error = unit.rule.block_error(unit) if is_real and unit.accumulate == unit.c_format == FP32 else None
        if error is None or unit.block % LINE:
            return None
        emin = unit.exponent_format(0).emin, unit.exponent_format(1).emin
        return cls(unit.block, emin, error.of_c + error.of_result + _HALF_ULP, error.of_product, _HALF_ULP)

    @property
    def most_totals(self) -> float:
        """Keeps the margin finite, with room to spare."""
        return 0.25 / (_NEAR * self.of_totals)

    def margin(self, totals: Value) -> Value:
        """The magnitudes are those of the estimate's totals, so the radius has to cover its own effect on them."""
        drift = totals.astype(np.float32) * (_NEAR * self.of_totals)
        return drift.like(1 + _OWN_ROUNDINGS) / (1 - drift)

    def _raised(self, size: Value, side: int) -> Value:
        least_normal = 2.0 ** self.emin[side]
        return size if least_normal <= _LEAST else where(size > 0, larger_size(size, size.like(least_normal)), size)

    def row_norm(self, program: Emitter, row: Pointer, depth: Index) -> Value:
        zeros = program.constant(0, np.float32, self.block)
        sizes = _Sizes(zeros)

        def add_square(total: Value, k: Value) -> Value:
            size = self._raised(sizes.watch(abs((row + k).load(self.block))), 0)
            return multiply_add(size, size, total)

        squares = program.fold(zeros, 0, depth, self.block, add_square)
        total = sum((lane_of(squares, lane) for lane in range(1, self.block)), lane_of(squares, 0))
        return where(sizes.are_extreme().any(), math.nan, total.sqrt())

    def column_norms(self, program: Emitter, columns: Pointer, depth: Index, lanes: int) -> Value:
        """Of so many neighbouring columns of a panel."""
        zeros = program.constant(0, np.float32, lanes)
        sizes, weighted, largest = _Sizes(zeros), Variable(zeros), Variable(zeros)
        with program.loop(0, depth, self.block) as start:
            top = squares = zeros
            for k in range(self.block):
                size = sizes.watch(abs((columns + (start + k) * PANEL).load(lanes)))
                later_sums = self.block - max(k, 1)  # the rounded partial sums that hold this product
                top, squares = larger_size(top, size), multiply_add(size * later_sums**2, size, squares)
            top = self._raised(top, 1)
            weighted.value += squares
            largest.value = multiply_add(top, top, largest.value)
        norms = weighted.value.sqrt() * self.of_partial_sums + largest.value.sqrt() * self.of_products
        return where(sizes.are_extreme(), math.nan, norms)
