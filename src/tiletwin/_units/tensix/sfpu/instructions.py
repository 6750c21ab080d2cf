"""The SFPU's instructions, on fp32 words held as int32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiletwin._formats.rounding import round_significand
from tiletwin._simd import Value, minimum, where
from tiletwin._units.tensix.convert import EXPONENT_FIELD, SIGN_BIT, round_away_and_flush
from tiletwin._units.tensix.sfpmad import FRACTION, Form, exponent_of, quick_sfpmad

ONE = 0x3F800000
NAN = 0x7FC00000
_TABLE_BREAKS = (0.5, 1, 1.5, 2, 3)


def word(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def from_hex(numbers: str) -> tuple[float, ...]:
    return tuple(map(float.fromhex, numbers.split()))


def negated(x: Value) -> Value:
    return x ^ SIGN_BIT


def magnitude(x: Value) -> Value:
    return x & ~SIGN_BIT


def absolute(x: Value) -> Value:
    """SFPABS, which leaves NaN as it is."""
    return where(magnitude(x) > EXPONENT_FIELD, x, magnitude(x))


def with_exponent(x: Value, exponent: Value | int) -> Value:
    return x & ~EXPONENT_FIELD | (exponent & 255) << 23


def with_sign_of(x: Value, other: Value) -> Value:
    return magnitude(x) | other & SIGN_BIT


def halved(x: Value) -> Value:
    """SFPDIVP2, whose exponent wraps below zero."""
    return where(exponent_of(x).equals(255), x, with_exponent(x, exponent_of(x) - 1))


def rank(x: Value) -> Value:
    """The SFPU compares as sign and magnitude, so NaN is ordered too, and -0 is below +0."""
    return x ^ magnitude(x >> 31)


def below(x: Value, limit: float) -> Value:
    return rank(x) < rank(x.like(word(limit)))


def above(x: Value, limit: float) -> Value:
    return rank(x) > rank(x.like(word(limit)))


def at_most(x: Value, limit: float) -> Value:
    return where(above(x, limit), word(limit), x)


def at_least(x: Value, limit: float) -> Value:
    return where(below(x, limit), word(limit), x)


def nearest_integer(x: Value, largest: int) -> Value:
    """The magnitude, saturated, with ties away from zero."""
    return minimum(magnitude(x), word(largest)).view(np.float32).round_away().astype(np.int32)


def signed_integer(x: Value, largest: int) -> Value:
    size = nearest_integer(x, largest)
    return where(x < 0, -size, size)


def from_integer(x: Value) -> Value:
    return x.astype(np.float32).bits


def to_bf16(x: Value) -> Value:
    flushed = where(exponent_of(x) > 0, x, 0)
    return round_away_and_flush(flushed.view(np.float32), 7).bits


def to_bf16_even(x: Value) -> Value:
    """Ties to even in integer steps, which can carry a NaN into the sign."""
    return round_significand(x.view(np.float32), 7, "nearest").bits


def approximate_reciprocal(x: Value) -> Value:
    """Blackhole's SFPARECIP. Its table holds the reciprocals of the intervals' midpoints, to nearest."""
    midpoint = (x & 0x7F0000 | ONE | 0x8000).view(np.float32)
    fraction = round_significand(midpoint.like(1) / midpoint, 7, "nearest").bits & FRACTION
    exponent = exponent_of(x)
    size = where(exponent.equals(0), EXPONENT_FIELD, where(exponent >= 253, 0, fraction | (253 - exponent) << 23))
    return with_sign_of(size, x)


def _piecewise(size: Value, breaks: Sequence[float], constants: Sequence[float]) -> Value:
    chosen = size.like(word(constants[0]))
    for start, constant in zip(breaks, constants[1:], strict=True):
        chosen = where(size < word(start), chosen, word(constant))
    return chosen


@dataclass(frozen=True)
class Sfpu:
    wormhole: bool
    fp32_dst: bool
    approximate: bool = False
    herrera_reciprocal: bool = False

    def mad(self, a: Value, b: Value | float, c: Value | float = 0) -> Value:
        form: Form = "multiply" if c == 0 else "add" if b in (1, -1) else "general"
        b, c = (x if isinstance(x, Value) else a.like(word(x)) for x in (b, c))
        return quick_sfpmad(a, b, c, self.wormhole, form)

    def add(self, a: Value, b: Value | float) -> Value:
        return self.mad(a, 1, b)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """Horner's rule, from the highest power down."""
        total = x.like(word(coefficients[0]))
        for coefficient in coefficients[1:]:
            total = self.mad(total, x, coefficient)
        return total

    def lines(
        self, x: Value, slopes: Sequence[float], offsets: Sequence[float], breaks: Sequence[float] = _TABLE_BREAKS
    ) -> Value:
        """SFPLUT and SFPLUTFP32: a line in the magnitude for each interval. The constants are held in fp16."""
        size = magnitude(x)
        slope, offset = (_piecewise(size, breaks, np.array(row, np.float16).tolist()) for row in (slopes, offsets))
        return self.mad(size, slope, offset)

    def for_dst(self, x: Value) -> Value:
        """Storing to a 16-bit Dst truncates, so the accurate functions round first."""
        return x if self.fp32_dst else to_bf16(x)

    def stored(self, x: Value) -> Value:
        """SFPSTORE."""
        return where(exponent_of(x) > 0, x if self.fp32_dst else x & -0x10000, x & SIGN_BIT)
