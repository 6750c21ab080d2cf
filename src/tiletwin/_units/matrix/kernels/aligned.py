"""NVIDIA's rule in vectors: float32 and int32 lanes in the quick form, float64 in the general one."""

from collections.abc import Sequence

import numpy as np

from tiletwin._formats.catalogue import Rounding
from tiletwin._formats.rounding import (
    TO_INTEGER,
    binade,
    larger_size,
    round_float,
    round_moderate_to_nearest,
    round_significand,
    scaled_inverse,
)
from tiletwin._simd import Emitter, Guard, Index, Value, maximum, multiply_add, where
from tiletwin._units.matrix.kernels.alignment import (
    GENERAL_LIMIT,
    general_top,
    quick_sum,
    quick_top,
    terms_in_int32,
)
from tiletwin._units.matrix.kernels.results import BlockStep, add_to_odd, result
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, Operands
from tiletwin._units.matrix.rules import Aligned
from tiletwin._units.matrix.unit import Unit

_SIGN_BIT = -(2**31)


class AlignedStep(BlockStep):
    def __init__(self, program: Emitter, unit: Unit, rule: Aligned) -> None:
        super().__init__(program, unit, rule)
        self.rule = rule
        self.floor = -GENERAL_LIMIT if rule.floor is None else rule.floor
        self.result_bits = rule.result_bits or unit.accumulate.fraction_bits
        self.group = terms_in_int32(unit, rule.align_bits)
        self.has_quick_form = (
            self.group > 0
            and rule.run == 1
            and self.has_usual_ends
            and not (rule.normalise_products or rule.signed_zero or rule.add_c == "unaligned")
            and (rule.align_rounding, rule.c_rounding) == ("truncate", "nearest")
            and (rule.rounding == "truncate" or self.result_bits <= 16)
        )

    def general(self, operands: Operands, acc: Value) -> Value:
        return self.chain(acc, lambda c, block: self._general_block(operands, block, c))

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        def add_c(total: Value, c: Value) -> Value:
            return self._quick_round(total + c, self.unit.accumulate.fraction_bits, "nearest", guard)

        return self.chain(acc, lambda c, block: self._quick_block(operands, block, c, guard), add_c)

    def _general_block(self, operands: Operands, block: Index, acc: Value) -> Value:
        program, rule, count = self.program, self.rule, self.unit.block

        def position(index: Index) -> Index:
            return self.unit.position(block, index)

        def term(first: Value) -> Value:
            total = operands.product(position(first), np.float64)
            for index in range(1, rule.run):
                total = multiply_add(*operands.factors(position(first) + index, np.float64), total)
            return total

        c = self.zeros() if rule.add_c == "unaligned" else acc.astype(np.float64)
        if rule.normalise_products:
            top = program.fold(c.like(2.0**self.floor), 0, count, 1, lambda top, i: maximum(binade(term(i)), top))
        else:
            top = general_top(program, operands, count, position, self.floor)
        top = maximum(top, self._c_top(c))
        # Any finite scale lets infinities and NaN through, and then IEEE addition settles them.
        top = where(top.is_finite(), top, 1.0)
        scale = scaled_inverse(top, rule.align_bits)
        whole = self.cutting(TO_INTEGER[rule.align_rounding])
        units = program.fold(whole(c * scale), 0, count, rule.run, lambda s, i: s + whole(term(i) * scale))
        total = units * (top * 2.0**-rule.align_bits) + 0.0  # a zero sum is +0
        if rule.add_c == "unaligned":
            total = add_to_odd(total, acc.astype(np.float64))
        return result(self.unit, rule, total, rule.rounding, self.result_bits)

    def _quick_block(self, operands: Operands, block: Index, c: Value, guard: Guard) -> Value:
        rule, fmt = self.rule, self.unit.accumulate
        positions: Sequence[Index] = range(self.unit.block)
        if rule.interleave:
            positions = [self.unit.position(block, index) for index in positions]
        else:
            operands = operands.after(block * self.unit.block)
        # A block of zero products is taken to stand at the quick bottom, so a smaller c is chopped too
        # little. Where chopping can shorten c, the margin keeps every result above that bottom.
        margin = rule.align_bits if rule.align_bits < fmt.fraction_bits else 0
        top = quick_top(self.unit, operands, positions, guard, self.floor, margin)
        top = larger_size(top, self._c_top(c))
        scale = scaled_inverse(top, rule.align_bits)

        groups = [positions[first : first + self.group] for first in range(0, len(positions), self.group)]
        units = (c * scale).astype(np.int32).frozen()
        if len(groups) == 1:
            units = quick_sum(self.program, operands, positions, scale, units)
            if len(positions) == self.group:  # only c can make it wrap, and then not by much
                guard.at_most(abs(units).view(np.uint32), 2**31 - 2 ** (rule.align_bits + 1))
        else:
            for group in groups:
                part = quick_sum(self.program, operands, group, scale, units.like(0))
                total = units + part
                guard.at_least(total, 1 - 2**31)  # the one value without a magnitude
                guard.at_least((units ^ total) & (part ^ total), 0)  # negative if the addition wrapped
                units = total

        total = self._to_float(units) * (top * 2.0**-rule.align_bits)
        return self._quick_round(total, self.result_bits, rule.rounding, guard)

    def _quick_round(self, x: Value, fraction_bits: int, rounding: Rounding, guard: Guard) -> Value:
        fmt = self.unit.accumulate
        if fmt.emin < QUICK_BOTTOM:  # it can neither underflow nor overflow
            return round_significand(x, fraction_bits, rounding)
        if rounding == "nearest":
            rounded = round_moderate_to_nearest(x, fraction_bits, fmt.emin)
        else:
            rounded = round_float(x, fraction_bits, fmt.emin, rounding) + 0.0
        guard.at_most(abs(rounded).bits, int(np.float32(fmt.largest).view(np.int32)))
        return rounded

    def _to_float(self, units: Value) -> Value:
        """Convert to float32 so that the rule's own rounding, which follows, is not disturbed."""
        if (4 * self.unit.block + 2) << self.rule.align_bits <= 2**24:
            return units.astype(np.float32)
        size = abs(units)
        if self.rule.rounding != "truncate":
            with_sticky_bit = (units | ((units & 127) + 127)) & ~127
            return where(size >= 2**24, with_sticky_bit, units).astype(np.float32)
        size &= ~(size >> 24)  # clears the bit below the 24 that fit, so the conversion rounds down
        return (size.astype(np.float32).bits | (units & _SIGN_BIT)).view(np.float32)

    def _c_top(self, c: Value) -> Value:
        """`2^exp(c)`, or 0 for a zero."""
        emin = self.unit.c_format.emin
        if c.dtype == np.float32 and emin < QUICK_BOTTOM:
            return binade(c)
        return where(c.equals(0), 0.0, larger_size(binade(c), c.like(2.0**emin)))
