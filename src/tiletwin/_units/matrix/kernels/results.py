"""What the rules that round sums have in common: additions, the ends of the range, and when `c` is added."""

import math
from collections.abc import Callable

import numpy as np

from tiletwin._formats.catalogue import Format, Rounding
from tiletwin._formats.rounding import round_accumulator, round_significand
from tiletwin._simd import Emitter, Index, Value, where
from tiletwin._units.matrix.kernels.step import Step
from tiletwin._units.matrix.rule import BlockRule, RangeEnds
from tiletwin._units.matrix.unit import Unit


def two_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """The rounded sum and its exact error (Knuth)."""
    total = x + y
    y_part = total - x
    return total, (x - (total - y_part)) + (y - y_part)


def add_to_odd(x: Value, y: Value) -> Value:
    """The sum, truncated, with its last bit set if it is inexact. A later, coarser rounding is then right."""
    total, error = two_sum(x, y)
    truncated = total.bits + ((total.bits ^ error.bits) >> (8 * x.dtype.itemsize - 1))
    return where(abs(error) > 0, (truncated | 1).view(x.dtype), total)  # a non-finite sum's error is NaN


def flushed(x: Value, fmt: Format, keep_sign: bool = False) -> Value:
    result = where(abs(x) < 2.0**fmt.emin, 0.0, x)
    return result.with_sign_of(x) if keep_sign else result


def result(unit: Unit, rule: RangeEnds, x: Value, rounding: Rounding, fraction_bits: int | None = None) -> Value:
    """Round fp64 lanes to the accumulator, with the rule's own overflow and underflow."""
    if unit.exact_round:
        return x
    fmt = unit.accumulate
    if unit.flushes_results and rule.flush_before_underflow:
        unbounded = round_significand(x, fraction_bits or fmt.fraction_bits, rounding)
        x = where(abs(unbounded) < 2.0**fmt.emin, x * 0.0, x)
    rounded = round_accumulator(x, fmt, rounding, fraction_bits)
    if rule.ieee_overflow and rounding in ("truncate", "odd", "down", "up"):
        largest = (2 - 2.0 ** -(fraction_bits or fmt.fraction_bits)) * 2.0**fmt.emax
        for sign, away_from_zero in ((1, "up"), (-1, "down")):
            if rounding != away_from_zero:
                rounded = where(rounded.equals(sign * math.inf) & x.is_finite(), sign * largest, rounded)
    if unit.flushes_results:
        rounded = flushed(rounded, fmt, keep_sign=True)
    return rounded if rule.underflow_is_signed else rounded + 0.0


def add(unit: Unit, rule: RangeEnds, x: Value, y: Value, rounding: Rounding) -> Value:
    return result(unit, rule, add_to_odd(x.astype(np.float64), y.astype(np.float64)), rounding)


class BlockStep(Step):
    def __init__(self, program: Emitter, unit: Unit, rule: BlockRule) -> None:
        super().__init__(program, unit)
        self._rule = rule
        self.has_usual_ends = rule.has_usual_ends

    @property
    def length(self) -> int:
        return self.unit.k if self._rule.add_c == "last" or self.unit.flushes_c else self.unit.block

    def chain(
        self,
        acc: Value,
        run_block: Callable[[Value, Index], Value],
        add_c: Callable[[Value, Value], Value] | None = None,
    ) -> Value:
        if self.unit.flushes_c:
            acc = flushed(acc, self.unit.c_format, self._rule.flush_is_signed)
        c_comes_last = self._rule.add_c == "last"
        total = self.each_block(acc.like(0) if c_comes_last else acc, run_block)
        if not c_comes_last:
            return total
        return add_c(total, acc) if add_c else add(self.unit, self._rule, total, acc, self._rule.c_rounding)
