"""Numbers as their formats' own bit patterns, in unsigned words with the sign on top."""

import math
from typing import Any

import numpy as np

from tiletwin._formats.catalogue import BF16, E4M3, E5M2, FP16, FP32, UE4M3, UE8M0, Format
from tiletwin._formats.rounding import binade, larger_size, round_significand
from tiletwin._simd import Value, converts_halves, from_halves, minimum, multiply_add, to_halves, where

HALVES = FP16, E5M2, E4M3
"""The formats that shifts alone turn into fp16."""
_SIGN_BIT = -(2**31)
_EXPONENT_FIELD = 0x7F800000


def code_type(fmt: Format) -> np.dtype[Any]:
    return np.dtype(f"u{fmt.storage.itemsize}")


def _bias(fmt: Format) -> int:
    """What turns the format's exponent field into float32's, in float32's place."""
    return (fmt.emin - FP32.emin) << FP32.fraction_bits


def largest_code(fmt: Format) -> int:
    return (int(np.float32(fmt.largest).view(np.int32)) - _bias(fmt)) >> (FP32.fraction_bits - fmt.fraction_bits)


def as_half(code: Value, fmt: Format) -> Value:
    """Codes of one of `HALVES` with their fields where fp16 has them. The exponent keeps its own bias."""
    half = code.bits.astype(np.int16) << (FP16.fraction_bits - fmt.fraction_bits)
    if fmt != E4M3:
        return half
    # Its exponent is a bit shorter, so a copy of the sign has landed in the top one. Only a NaN is to have that set.
    return (half & ~0x4000) | (((half & 0x3FFF) + 0x80) & 0x4000)


def decoded(code: Value, fmt: Format, *, keeps_payloads: bool = False) -> Value:
    """Float32 lanes."""
    width = 8 * code.dtype.itemsize
    if fmt in HALVES and not keeps_payloads and converts_halves():
        x = from_halves(as_half(code, fmt))
        return x if fmt.emin == FP16.emin else x * 2.0 ** (fmt.emin - FP16.emin)
    if fmt.is_integer:
        return code.bits.astype(np.float32) if fmt.least else code.astype(np.float32)
    if fmt.emin == FP32.emin:
        return (code.astype(np.uint32) << (32 - width)).view(np.float32)
    word, sign = code.bits.astype(np.int32), 1 << (width - 1)
    size = word & (sign - 1)
    normal = ((size << (FP32.fraction_bits - fmt.fraction_bits)) + _bias(fmt)).view(np.float32)
    # A subnormal was given a leading one, and half its scale. Undoing that makes it smaller, and a normal no smaller.
    bits = minimum(multiply_add(normal, 2.0, -(2.0**fmt.emin)), normal).bits
    if not fmt.has_negative_zero:
        return where(word.equals(-sign), math.nan, (bits | (word & _SIGN_BIT)).view(np.float32))
    if fmt.has_nan:
        bits |= where(size > largest_code(fmt), size.like(_EXPONENT_FIELD), 0)
    return (bits | (word & _SIGN_BIT)).view(np.float32)


def decoded_scale(code: Value, fmt: Format) -> Value:
    """Float32 lanes from a block scale's byte."""
    if fmt == UE4M3:
        return decoded(code, E4M3)
    assert fmt == UE8M0
    power = (code.astype(np.int32) << FP32.fraction_bits).view(np.float32)
    return where(power.is_finite(), where(power > 0, power, 2.0**fmt.emin), math.nan)


def encoded(x: Value, fmt: Format) -> Value:
    """The codes of float32 lanes that hold values of the format. A NaN may lose its payload."""
    dtype = code_type(fmt)
    width = 8 * dtype.itemsize
    if fmt.is_integer:
        return x.astype(np.int32).astype(dtype)
    if width == 32:
        return x.view(dtype)
    sign = 1 << (width - 1)
    if fmt.emin == FP32.emin:
        return where(x.is_nan(), sign - 1, x.bits >> (32 - width)).astype(dtype)
    least = 2.0**fmt.emin
    bits = where(abs(x) < least, (abs(x) + least).bits - (1 << FP32.fraction_bits), abs(x).bits)
    size = minimum((bits - _bias(fmt)) >> (FP32.fraction_bits - fmt.fraction_bits), largest_code(fmt) + 1)
    code = size | ((x.bits >> 31) & sign)
    return where(x.is_nan(), sign - 1 if fmt.has_negative_zero else sign, code).astype(dtype)


def nearest_bf16(x: Value) -> Value:
    """The code for each float32 lane that is not NaN."""
    return (round_significand(x, BF16.fraction_bits, "nearest").bits >> 16).astype(np.uint16)


def nearest_code(x: Value, fmt: Format) -> Value:
    """`encoded` after a cast to nearest even that does not saturate, in fewer steps. For bf16 and `HALVES`."""
    dtype, dropped = code_type(fmt), FP32.fraction_bits - fmt.fraction_bits
    width, if_nan = 8 * dtype.itemsize, where(x.is_nan(), x.bits.like(-1), 0)
    if fmt == BF16:
        return ((round_significand(x, fmt.fraction_bits, "nearest").bits | if_nan) >> 16).astype(dtype)
    if fmt == FP16 and converts_halves():
        return to_halves(x)
    # As integers, because LLVM turns the floats' minimum into Arm's FMINNM, which lets a signalling NaN through.
    size = minimum(abs(x).bits, x.like(2.0 ** (fmt.emax + 1)).bits).view(np.float32)
    power = larger_size(binade(size), size.like(2.0**fmt.emin)).bits
    # The last place of a sum with this number is the format's, so the sum's low bits are the rounded significand.
    shifter = power + (dropped << FP32.fraction_bits)
    significand = (size + shifter.view(np.float32)).bits - shifter
    code = minimum(significand + ((power - size.like(2.0**fmt.emin).bits) >> dropped), largest_code(fmt) + 1)
    code |= (x.bits >> 31) << (width - 1)
    return (code | if_nan if fmt.has_infinity else code).astype(dtype)
