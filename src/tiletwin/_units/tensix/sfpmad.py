"""SFPMAD in int32 lanes. plain.py states the rule."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tiletwin._simd import Emitter, Value, Variable, fma, maximum, minimum, multiply_add, where
from tiletwin._units.tensix.convert import EXPONENT_FIELD, SIGN_BIT

FRACTION = 0x7FFFFF
Form = Literal["general", "add", "multiply"]
"""What is known of the operands: in an addition `b` is 1 or -1, and in a multiplication `c` is zero."""


def exponent_of(word: Value) -> Value:
    return word >> 23 & 255


def _significand(word: Value) -> Value:
    return where(exponent_of(word) > 0, word & FRACTION | 1 << 23, 0)


def _lost(value: Value, shift: Value) -> Value:
    return (value >> shift << shift < value).astype(np.int32)


def _aligned(value: Value, gap: Value, sign: Value) -> Value:
    shift = minimum(gap, 31)
    kept = value >> shift
    kept |= minimum(kept, _lost(value, shift))  # the sticky bit is set only if something remains
    return where(sign < 0, -kept, kept)


def _rounded(total: Value, top: Value, wormhole: bool) -> Value:
    """The magnitude of `total * 2^(top - 153)`, or 0 if it underflows."""
    size = abs(total)
    # Without the bit below the leading one, the conversion cannot round up into the next binade.
    shift = ((size & ~(size >> 1)).astype(np.float32).bits >> 23) - (127 + 26)
    exponent = top + shift
    if not wormhole:
        shift += (exponent <= 0).astype(np.int32)
    right = maximum(shift, 0)
    sticky = size & minimum(right, 1) if wormhole else _lost(size, right)
    size = size << minimum(right - shift, 31) >> right | sticky
    magnitude = (maximum(exponent, 0) << 23) + (size >> 3 & FRACTION)
    magnitude += ((size & 7) + (magnitude & 1) > 4).astype(np.int32)
    vanishes = total.equals(0) | (magnitude >> 23).equals(0)
    if wormhole:
        vanishes |= exponent < 0
    return where(vanishes, 0, where(exponent >= 255, EXPONENT_FIELD, magnitude))


def sfpmad(a: Value, b: Value, c: Value, wormhole: bool) -> Value:
    """`a * b + c` on fp32 words held as int32."""
    ea, eb, ec = map(exponent_of, (a, b, c))
    sign, ep = (a ^ b) & SIGN_BIT, ea + eb - 127
    wide = _significand(a).view(np.uint32).astype(np.int64) * _significand(b).view(np.uint32).astype(np.int64)
    product = (wide >> 20).astype(np.int32) | minimum(wide.astype(np.int32) & 0xFFFFF, 1)
    vanishes = product.equals(0) | (ep < 0)
    capped = where(vanishes, 0, minimum(ep, 255))
    top = maximum(capped, ec)
    total = _aligned(where(vanishes, 0, product), top - capped, sign) + _aligned(_significand(c) << 3, top - ec, c)
    magnitude = _rounded(total, top, wormhole)
    if wormhole:
        result = where(magnitude > 0, magnitude | total & SIGN_BIT, 0)
    else:
        result = magnitude | where(total.equals(0), sign & c, total) & SIGN_BIT

    factor = maximum(a & ~SIGN_BIT, b & ~SIGN_BIT)
    infinite, overflows = factor >= EXPONENT_FIELD, ep >= 255
    opposed = (c ^ sign).equals(EXPONENT_FIELD | SIGN_BIT) & (infinite | overflows if wormhole else infinite)
    invalid = (factor > EXPONENT_FIELD) | (infinite & product.equals(0)) | opposed
    nan = where(invalid, sign, c & SIGN_BIT) | 0x7F800001 | magnitude & FRACTION if wormhole else a.like(0x7FC00000)
    result = where(ec.equals(255), c, where(infinite | overflows, sign | EXPONENT_FIELD, result))
    return where(invalid | (c & ~SIGN_BIT > EXPONENT_FIELD), nan, result)


def _agrees_with_fma(a: Value, b: Value, c: Value, fused: Value, form: Form) -> Value:
    """Lanes in which SFPMAD gives what IEEE's fused multiply-add does.

    SFPMAD keeps two bits and a sticky one below the last place of the larger part. That is enough to round
    correctly if only one part loses bits, and the sum does not cancel. No lane near the range's ends passes.
    """
    size = abs(fused)
    moderate = (size >= 2.0**-90) & (size < 2.0**127)
    if form == "add":
        return moderate
    normal_factors = minimum(abs(a).bits, abs(b).bits) >= 1 << 23
    if form == "multiply":
        return moderate & normal_factors
    product = a * b
    addend_leads = (abs(product) < abs(c)) & (size + size >= abs(c))
    # A sum that grows could shift twice, and Wormhole then forgets a bit.
    product_is_exact = fma(a, b, -product).equals(0) & (size <= maximum(abs(product), abs(c)))
    return moderate & (normal_factors | product.equals(0)) & (addend_leads | product_is_exact)


def quick_sfpmad(a: Value, b: Value, c: Value, wormhole: bool, form: Form = "general") -> Value:
    """The same bits as `sfpmad`, which only runs if a lane needs it."""
    x, y, z = (word.view(np.float32) for word in (a, b, c))
    fused = x * y if form == "multiply" else multiply_add(x, y, z) if form == "add" else fma(x, y, z)
    result = Variable(fused.bits)
    with Emitter(a.builder).when((~_agrees_with_fma(x, y, z, fused, form)).any()):
        result.value = sfpmad(a, b, c, wormhole)
    return result.value
