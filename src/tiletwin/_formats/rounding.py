"""Rounding inside kernels: the one home of the vector rule that casts and accumulators share."""

import math

import numpy as np

from tiletwin._formats.catalogue import FP32, FP64, Format, Rounding
from tiletwin._simd import Value, maximum, where


def _to_odd_integer(x: Value) -> Value:
    return where(x.trunc().equals(x), x, ((abs(x) * 0.5).floor() * 2.0 + 1.0).with_sign_of(x))


TO_INTEGER = {
    "nearest": Value.round_even,
    "nearest_away": Value.round_away,
    "truncate": Value.trunc,
    "down": Value.floor,
    "up": Value.ceil,
    "odd": _to_odd_integer,
}


def lane_format(x: Value) -> Format:
    return FP32 if x.dtype == np.float32 else FP64


def power_of_two(exponent: Value, fmt: Format) -> Value:
    """`2^exponent` in fp32 or fp64 lanes, for integer exponents in the normal range."""
    biased = (exponent + fmt.emax).astype(f"i{fmt.storage.itemsize}")
    return (biased << fmt.fraction_bits).view(fmt.storage)


def binade(x: Value) -> Value:
    """`2^floor(log2|x|)` for normal numbers, 0 for smaller ones, and infinity for non-finite ones."""
    return (x.bits & x.like(math.inf).bits).view(x.dtype)


def larger_size(x: Value, y: Value) -> Value:
    """The maximum of two floats without sign bits. They order as their bit patterns do, which is quicker."""
    return maximum(x.bits, y.bits).view(x.dtype)


def scaled_inverse(power: Value, exponent: int) -> Value:
    """`2^exponent / power` for a normal power of two and a normal result, without a division."""
    fmt = lane_format(power)
    return (((2 * fmt.emax + exponent) << fmt.fraction_bits) - power.bits).view(power.dtype)


def round_significand(x: Value, fraction_bits: int, rounding: Rounding) -> Value:
    """Keep the top `fraction_bits` of the lanes' fraction field. A NaN comes out as anything."""
    dropped = lane_format(x).fraction_bits - fraction_bits
    if dropped <= 0:
        return x
    bits, low_bits, half = x.bits, (1 << dropped) - 1, 1 << (dropped - 1)
    negative = bits >> (8 * x.dtype.itemsize - 1)
    match rounding:  # a carry out of the fraction raises the exponent, as it should
        case "nearest":
            bits += ((bits >> dropped) & 1) + (half - 1)
        case "nearest_away":
            bits += half
        case "down":
            bits += negative & low_bits
        case "up":
            bits += ~negative & low_bits
        case "odd":
            bits |= (bits & low_bits) + low_bits
    return (bits & ~low_bits).view(x.dtype)


def round_float(x: Value, fraction_bits: int, emin: int, rounding: Rounding) -> Value:
    """Round with gradual underflow below `2^emin`, and no upper limit but the lanes' own."""
    normal = round_significand(x, fraction_bits, rounding)
    if emin <= lane_format(x).emin:  # the lanes' subnormals are the format's, so the same bits go
        return where(x.is_nan(), x, normal)
    subnormal = TO_INTEGER[rounding](x * 2.0 ** (fraction_bits - emin)) * 2.0 ** (emin - fraction_bits)
    return where(abs(x) >= 2.0**emin, normal, subnormal)


def round_moderate_to_nearest(x: Value, fraction_bits: int, emin: int) -> Value:
    """`round_float` to nearest in half the operations, for `x` far from the lanes' overflow. Zero is +0."""
    # The last bit of a sum with this number is the format's last bit, so the addition does the rounding.
    shifter = larger_size(binade(x), x.like(2.0**emin)) * (1.5 * 2.0 ** (lane_format(x).fraction_bits - fraction_bits))
    return (x + shifter) - shifter


def round_accumulator(x: Value, fmt: Format, rounding: Rounding, fraction_bits: int | None = None) -> Value:
    """Round fp64 lanes into fp32 lanes. In every direction, a result past `fmt`'s range is infinite."""
    kept = fmt.fraction_bits if fraction_bits is None else fraction_bits
    if (fmt, kept, rounding) != (FP32, FP32.fraction_bits, "nearest"):
        x = round_float(x, kept, fmt.emin, rounding)
    if fmt.emax < FP32.emax:
        x = where(abs(x) > fmt.largest, x * math.inf, x)
    return x.astype(np.float32)


def round_to_format(x: Value, fmt: Format, rounding: Rounding, saturate: bool) -> Value:
    """Convert as IEEE 754 does. Without infinities overflow is NaN, and without NaN it saturates."""
    rounded = round_float(x, fmt.fraction_bits, fmt.emin, rounding)
    if fmt.emax == lane_format(x).emax and not saturate:  # a carry has made infinity where one is due
        return rounded
    largest = x.like(fmt.largest).with_sign_of(x)
    if saturate or not fmt.has_nan:
        overflowed = largest
    else:
        overflowed = x * math.inf if fmt.has_infinity else x.like(math.nan)
        toward_zero = {"truncate": x.is_finite(), "odd": x.is_finite(), "down": x > 0, "up": x < 0}.get(rounding)
        if toward_zero is not None:
            overflowed = where(toward_zero & x.is_finite(), largest, overflowed)
    rounded = where(abs(rounded) > fmt.largest, overflowed, rounded)
    return rounded if fmt.has_negative_zero else rounded + 0.0
