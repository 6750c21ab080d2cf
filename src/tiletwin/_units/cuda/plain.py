"""NVIDIA's special function unit, MUFU, on one fp32 word in Python integers.

It gives the hashes of an RTX 3060 over every input, and H100 and A100 are reported to agree. Results are cut,
not rounded. Subnormals, in and out, are zeros of their sign. sin and cos take turns, not radians.
"""

import functools
import tomllib
from importlib import resources
from typing import Literal

Special = Literal["ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos"]

NAN = 0x7FFFFFFF
_SIGN, _INFINITY, _ONE, _FRACTION = 0x80000000, 0x7F800000, 0x3F800000, 0x7FFFFF


@functools.cache
def segments() -> dict[str, list[list[int]]]:
    return tomllib.loads(resources.files(__package__).joinpath("segments.toml").read_text("utf-8"))


def _square(x: int) -> int:
    """`x * x / 2^19` from a squarer that lacks its 19 low columns."""
    bits = [i for i in range(17) if x >> i & 1]
    weights = [i + j + (i < j) for i in bits for j in bits if i <= j]
    return sum(1 << weight - 19 for weight in weights if weight >= 19)


def _interpolate(table: str, position: int) -> int:
    """The function in units of 2^-40. The position's low 17 bits lie within a segment."""
    segment, x = divmod(position, 2**17)
    whole, rest, slope, curve = segments()[table][segment]
    return (whole << 16) + rest + slope * x + curve * _square(x)


def _word(sign: int, size: int, exponent: int) -> int:
    """`size * 2^exponent`, cut to 24 bits."""
    field = size.bit_length() + exponent + 126
    if size == 0 or field < 1:
        return sign
    return sign | min(field << 23 | (size << 24 >> size.bit_length()) & _FRACTION, _INFINITY)


def special(function: Special, word: int) -> int:
    sign, size = word & _SIGN, word & ~_SIGN
    exponent, fraction = (size >> 23) - 127, size & _FRACTION
    is_zero, is_infinite = exponent == -127, size == _INFINITY
    if size > _INFINITY:
        return NAN

    def in_fixed_point(bits: int) -> int:
        return (fraction | 1 << 23) << exponent + 127 + bits >> 150

    if function == "ex2":
        t = in_fixed_point(23)
        if sign:
            t = -t - (t & _FRACTION != 0)
        return _word(0, _interpolate("ex2", t & _FRACTION), (t >> 23) - 40)
    if function in ("sin", "cos"):
        quadrant, position = divmod(in_fixed_point(25) + (function == "cos") * 2**23, 2**23)
        sign = (sign if function == "sin" else 0) ^ (_SIGN if quadrant & 2 else 0)
        size = _interpolate("sin", position ^ _FRACTION if quadrant & 1 else position)
        return NAN if is_infinite else _word(sign, size, -40)
    if is_zero:
        return {"lg2": _SIGN | _INFINITY, "sqrt": sign}.get(function, sign | _INFINITY)
    if function == "rcp":
        return sign if is_infinite else _word(sign, _interpolate("rcp", fraction << 1), -exponent - 40)
    if sign:
        return NAN
    if is_infinite:
        return 0 if function == "rsqrt" else _INFINITY
    if function == "lg2":
        value = (exponent << 36) + (_interpolate("lg2", fraction) >> 4)
        return 0 if size == _ONE else _word(_SIGN, ~value, -36) if value < 0 else _word(0, value, -36)
    half, position = exponent >> 1, (exponent & 1) << 23 | fraction
    if function == "sqrt":
        return _word(0, _interpolate("sqrt", position), half - 40)
    return _word(0, _interpolate("rsqrt", position) if position else 2**40, -half - 40)
