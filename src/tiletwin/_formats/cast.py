"""Rounds whole arrays to a format."""

from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._formats.catalogue import FP32, TF32, Format, Rounding, format_of
from tiletwin._formats.rounding import round_significand, round_to_format
from tiletwin._simd import LaneKernel, Value


def cast_lanes(x: Value, fmt: Format, rounding: Rounding, saturate: bool) -> Value:
    if (fmt, rounding, saturate) == (TF32, "truncate", False):
        # The units ignore the low bits of the word, even those that make it a NaN.
        return round_significand(x, TF32.fraction_bits, "truncate")
    return round_to_format(x, fmt, rounding, saturate)


def changes_nothing(source: Format, fmt: Format, saturate: bool) -> bool:
    return fmt.holds(source) and fmt.has_infinity and not saturate


@dataclass(frozen=True)
class _Cast(LaneKernel):
    fmt: Format
    rounding: Rounding
    saturate: bool

    def compute(self, x: Value) -> Value:
        return cast_lanes(x, self.fmt, self.rounding, self.saturate)


def widen(x: Array) -> Array:
    """`x` as contiguous float32, or as float64 if it needs that. The result may be `x` itself."""
    carrier = format_of(x.dtype).carrier
    if x.dtype.itemsize == 1 and x.dtype.kind not in "biu":  # a table is several times faster than astype
        with np.errstate(invalid="ignore"):
            return np.take(np.arange(256, dtype=np.uint8).view(x.dtype).astype(carrier), x.view(np.uint8))
    return x.astype(carrier, order="C", copy=not x.flags.aligned)


def cast(x: Array, fmt: Format, rounding: Rounding = "nearest", saturate: bool = False) -> Array:
    """Round `x` once to `fmt`. The result is a new contiguous array of `fmt.carrier`.

    Subnormals and the sign of zero are kept where the format has them. Overflow follows `round_to_format`.
    """
    source = widen(x)
    if fmt == TF32 and source.dtype != np.float32:
        source = cast(source, FP32)  # a tf32 operand reaches the card as an fp32 word
    if not fmt.has_nan and np.isnan(source).any():
        raise InputError(f"The data holds NaN, which {fmt} cannot represent.")
    if fmt.carrier == np.float64 or changes_nothing(format_of(x.dtype), fmt, saturate):
        return source.astype(fmt.carrier, copy=np.may_share_memory(source, x))
    return _Cast.of(fmt, rounding, saturate).apply(np.float32, source)
