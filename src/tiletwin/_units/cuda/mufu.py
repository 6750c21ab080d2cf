"""The special function unit in vectors of float32. `plain.py` states what it computes."""

import numpy as np

from tiletwin._formats.catalogue import FP32, FP64
from tiletwin._formats.rounding import power_of_two, round_significand
from tiletwin._simd import Value, look_up, minimum, where
from tiletwin._units.cuda.plain import NAN, segments

_FRACTION = 0x7FFFFF
LEAST_NORMAL = 2.0**FP32.emin


def or_nan(invalid: Value, x: Value) -> Value:
    """The card has one NaN."""
    return where(invalid, NAN, x.bits).view(np.float32)


def _square(x: Value) -> Value:
    """One row of the squarer for each of x's top 7 bits. The two lowest reach no column, so 16-bit lanes do."""
    top = (x >> 2).astype(np.int16)
    total = top.like(0)
    for bit in range(8, 15):
        row = ((top & (1 << bit) - 1) >> 14 - bit) + (1 << 2 * bit - 15)
        total += row & (top << 15 - bit >> 15)
    return total.view(np.uint16).astype(np.int32)


def _interpolate(table: str, position: Value) -> tuple[Value, Value]:
    """The function in units of 2^-24, and the 16 bits below those. In two parts, every term fits int32."""
    whole, rest, slope, curve = look_up(np.array(segments()[table], np.int32), position >> 17)
    x = position & 0x1FFFF
    low = rest + slope * (x & 255) + curve * _square(x)
    middle = slope * (x >> 8) + (low >> 8)
    return whole + (middle >> 8), (middle & 255) << 8 | low & 255


def _in_float64(table: str, position: Value) -> Value:
    whole, rest = _interpolate(table, position)
    return whole.astype(np.float64) * 2.0**-24 + rest.astype(np.float64) * 2.0**-40


def _cut(x: Value) -> Value:
    return round_significand(x, FP32.fraction_bits, "truncate").astype(np.float32)


def _exponent(x: Value) -> Value:
    return (x.bits >> 23 & 255) - 127


def ex2(x: Value) -> Value:
    t = (minimum(abs(x), 200.0) * 2.0**23).astype(np.int32)
    t = where(x.bits < 0, where((t & _FRACTION).equals(0), -t, ~t), t)
    significand = _interpolate("ex2", t & _FRACTION)[0] >> 1
    power = t >> 23
    result = (significand + (power + 126 << 23)).view(np.float32)
    return or_nan(x.is_nan(), where(power < FP32.emin, 0.0, where(power > FP32.emax, np.inf, result)))


def lg2(x: Value) -> Value:
    fraction = (_in_float64("lg2", x.bits & _FRACTION) * 2.0**36).floor() * 2.0**-36
    value = _exponent(x).astype(np.float64) + fraction
    result = _cut(where(value < 0, value + 2.0**-36, value))  # the unit negates by inverting the bits
    result = where(x.equals(1), 0.0, where(x.is_finite(), result, x))
    return or_nan(~(x > -LEAST_NORMAL), where(abs(x) < LEAST_NORMAL, -np.inf, result))


def rcp(x: Value) -> Value:
    size = _in_float64("rcp", (x.bits & _FRACTION) << 1) * power_of_two(-_exponent(x), FP64)
    result = where(abs(x) < LEAST_NORMAL, np.inf, _cut(where(size < LEAST_NORMAL, 0.0, size)))
    return or_nan(x.is_nan(), result.with_sign_of(x))


def _root(table: str, x: Value, direction: int, of_zero: float, of_infinity: float) -> Value:
    position = x.bits & 0xFFFFFF ^ 1 << 23  # odd exponents have the second half of the table
    size = where(position.equals(0), 1.0, _in_float64(table, position))
    result = where(x.is_finite(), _cut(size * power_of_two((_exponent(x) >> 1) * direction, FP64)), of_infinity)
    return or_nan(~(x > -LEAST_NORMAL), where(abs(x) < LEAST_NORMAL, x.like(of_zero).with_sign_of(x), result))


def rsqrt(x: Value) -> Value:
    return _root("rsqrt", x, -1, np.inf, 0)


def sqrt(x: Value) -> Value:
    return _root("sqrt", x, 1, 0, np.inf)


def _wave(turns: Value, quadrants_ahead: int) -> Value:
    size = minimum(abs(turns), 2.0**23)
    t = ((size - size.floor()) * 2.0**25).astype(np.int32) + (quadrants_ahead << 23)
    result = _cut(_in_float64("sin", (t ^ t << 8 >> 31) & _FRACTION))
    return where((t & 1 << 24) > 0, -result, result)


def sin(turns: Value) -> Value:
    result = _wave(turns, 0)
    return or_nan(~turns.is_finite(), where(turns.bits < 0, -result, result))


def cos(turns: Value) -> Value:
    return or_nan(~turns.is_finite(), _wave(turns, 1))


def in_turns(radians: Value) -> Value:
    """The product, rounded toward zero, that the compiler puts before sin and cos."""
    return _cut(radians.astype(np.float64) * float(np.float32(0.5 / np.pi)))
