"""Arithmetic, reciprocals and roots."""

from __future__ import annotations

import numpy as np

from tiletwin._simd import Value, minimum, where
from tiletwin._units.tensix.convert import EXPONENT_FIELD, SIGN_BIT
from tiletwin._units.tensix.sfpmad import FRACTION, exponent_of
from tiletwin._units.tensix.sfpu.instructions import (
    NAN,
    ONE,
    Sfpu,
    approximate_reciprocal,
    halved,
    magnitude,
    negated,
    to_bf16,
    to_bf16_even,
    with_exponent,
    with_sign_of,
    word,
)

_RECIPROCAL_START = (0.3232325017452240, 1.4545459747314453, 2.1212124824523926)
_RECIPROCAL_START_FOR_BF16 = (0.32133400440216064, 1.4514148235321045, 2.1200883388519287)


def _to_even(sfpu: Sfpu, x: Value) -> Value:
    return x if sfpu.fp32_dst else to_bf16_even(x)


def add(sfpu: Sfpu, a: Value, b: Value) -> Value:
    return _to_even(sfpu, sfpu.add(a, b))


def sub(sfpu: Sfpu, a: Value, b: Value) -> Value:
    return _to_even(sfpu, sfpu.mad(b, -1, a))


def mul(sfpu: Sfpu, a: Value, b: Value) -> Value:
    product = sfpu.mad(a, b)
    return product if sfpu.fp32_dst else where(a.equals(0) | b.equals(0), 0, to_bf16_even(product))


def div(sfpu: Sfpu, a: Value, b: Value, inverse: Value | None = None) -> Value:
    """For a 16-bit Dst, `inverse` is b's `inline_reciprocal`."""
    if inverse is None:
        return _div_fp32(sfpu, a, b)
    by_zero = where(a.equals(0), NAN, a & SIGN_BIT | EXPONENT_FIELD)
    return to_bf16_even(where(b.equals(0), by_zero, sfpu.mad(a, inverse)))


def _div_fp32(sfpu: Sfpu, a: Value, b: Value) -> Value:
    """The significands are divided, with one correction, and the exponent goes back in two halves."""
    top, bottom = with_exponent(a, 127), with_exponent(b, 127)
    inverse = refined_reciprocal(sfpu, bottom, 1)
    quotient = sfpu.mad(top, inverse)
    quotient = sfpu.mad(sfpu.mad(quotient, negated(bottom), top), inverse, quotient)
    exponent = exponent_of(a) - exponent_of(b) + 127 + exponent_of(quotient)
    half = exponent >> 1
    result = sfpu.mad(with_exponent(quotient, half), with_exponent(a.like(ONE), exponent - half))

    scale, by_nan = b & ~FRACTION ^ EXPONENT_FIELD, magnitude(b) > EXPONENT_FIELD
    special = where(by_nan, b if sfpu.wormhole else NAN, sfpu.mad(a, scale))
    is_normal = ((exponent_of(a) - 1).view(np.uint32) < 254) & ((exponent_of(b) - 1).view(np.uint32) < 254)
    return where(is_normal, result, special)


def square(sfpu: Sfpu, x: Value) -> Value:
    return sfpu.for_dst(sfpu.mad(x, x))


def ttnn_square(sfpu: Sfpu, x: Value) -> Value:
    return _to_even(sfpu, sfpu.mad(x, x))


def relu(sfpu: Sfpu, x: Value) -> Value:
    return where(x < 0, 0, x)


def narrow(sfpu: Sfpu, x: Value) -> Value:
    """typecast's way from Float32 to bf16."""
    return to_bf16_even(x)


def reciprocal(sfpu: Sfpu, x: Value) -> Value:
    """As `ttnn_reciprocal`, but Wormhole's approximate way and Blackhole's bf16 one stop at the first estimate."""
    if sfpu.herrera_reciprocal:
        return sfpu.for_dst(herrera_reciprocal(sfpu, x))
    if sfpu.wormhole:
        return _wormhole_reciprocal(sfpu, x, 0) if sfpu.approximate else ttnn_reciprocal(sfpu, x)
    return ttnn_reciprocal(sfpu, x) if sfpu.fp32_dst else approximate_reciprocal(x)


def ttnn_reciprocal(sfpu: Sfpu, x: Value) -> Value:
    if sfpu.approximate:
        return refined_reciprocal(sfpu, x, 0)
    if sfpu.wormhole:
        return _wormhole_reciprocal(sfpu, x, 2 if sfpu.fp32_dst else 1, for_bf16=not sfpu.fp32_dst)
    y = approximate_reciprocal(x)
    if sfpu.fp32_dst:
        error = sfpu.mad(negated(x), y, 1)
        series = sfpu.mad(sfpu.mad(error, error, error), error, error)
        return sfpu.mad(minimum(series, ONE), y, y)
    y |= 0x8000  # a negative error's top half then carries into bf16's last place
    return y + (sfpu.mad(x, y, -1) >> 16 & 0xFFFF)


def inline_reciprocal(sfpu: Sfpu, x: Value) -> Value:
    """The reciprocal in a division, and of the older attention kernel's sums."""
    return refined_reciprocal(sfpu, x, 0 if sfpu.approximate else 2)


def refined_reciprocal(sfpu: Sfpu, x: Value, steps: int) -> Value:
    """The reciprocal inside other functions, after some of Newton's steps. Wormhole always takes one."""
    if sfpu.wormhole:
        return _wormhole_reciprocal(sfpu, x, max(steps, 1))
    first = y = approximate_reciprocal(x)
    errors = []
    for _ in range(steps):
        errors.append(sfpu.mad(x, y, -2))
        y = sfpu.mad(y, negated(errors[-1]), -0.0)
    return where(errors[0] < 0, y, first) if errors else y  # 0 * inf has left a positive NaN


def _wormhole_reciprocal(sfpu: Sfpu, x: Value, steps: int, for_bf16: bool = False) -> Value:
    negative = x & FRACTION | word(-1)
    y = sfpu.polynomial(negative, _RECIPROCAL_START_FOR_BF16 if for_bf16 else _RECIPROCAL_START)
    for _ in range(steps):
        y = sfpu.mad(y, sfpu.mad(negative, y, 1), y)
    scale = sfpu.mad(~x & ~FRACTION, 0.5)
    return with_sign_of(sfpu.mad(to_bf16(y) if for_bf16 else y, scale), x)


def herrera_reciprocal(sfpu: Sfpu, x: Value) -> Value:
    negative_half = x & FRACTION | word(-0.5)
    r = x.like(word(1.442695))
    for _ in range(3):
        r = sfpu.mad(r, sfpu.mad(negative_half, r, 2))
    exponent = exponent_of(r) - exponent_of(x) + 126
    return with_sign_of(where(exponent < 0, 0, with_exponent(r, exponent)), x)


def _root_steps(sfpu: Sfpu, x: Value) -> tuple[Value, Value, Value]:
    """An estimate `y` of the reciprocal root, `x * y`, and the correction: a factor if approximate, else an error."""
    y = (0x5F0B3892 if sfpu.approximate else 0x5F1110A0) - magnitude(x >> 1)
    if not sfpu.approximate:
        c = sfpu.mad(negated(y), sfpu.mad(x, y))
        y = sfpu.mad(y, sfpu.mad(c, sfpu.add(c, 2.2533049), 2.2825186))
    root = sfpu.mad(x, y)
    return y, root, sfpu.mad(negated(y), root, 1.89099014875 if sfpu.approximate else 1)


def rsqrt(sfpu: Sfpu, x: Value) -> Value:
    y, _, correction = _root_steps(sfpu, x)
    y = sfpu.mad(y, correction) if sfpu.approximate else sfpu.mad(correction, halved(y), y)
    at_an_end = x.equals(EXPONENT_FIELD) | magnitude(x).equals(0)
    return sfpu.for_dst(where(at_an_end, EXPONENT_FIELD - x, where(x < 0, NAN, y)))


def sqrt(sfpu: Sfpu, x: Value) -> Value:
    y, root, correction = _root_steps(sfpu, x)
    if sfpu.approximate:
        y = where(x.equals(EXPONENT_FIELD), root, sfpu.mad(root, correction))
    else:
        y = where(x < EXPONENT_FIELD, sfpu.mad(correction, sfpu.mad(root, 0.5), root), y)
    return sfpu.for_dst(where(magnitude(x).equals(0), x, where(x < 0, NAN, y)))
