"""The three ways between formats, each with its own ties: the host's conversion, the unpacker and the packer."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._formats.cast import cast, widen
from tiletwin._formats.catalogue import BF16, FP16, FP32, TF32, Format, Rounding
from tiletwin._formats.rounding import round_significand, round_to_format
from tiletwin._formats.tile_formats import FACE, SharedExponent, TileFormat
from tiletwin._simd import Buffer, CompiledKernel, Emitter, LaneKernel, Value, minimum, where

EXPONENT_FIELD = 0x7F800000
SIGN_BIT = -(2**31)

Route = Literal["host", "pack", "pack_precise"]


def words(x: Array) -> Array:
    """`x` as contiguous float32, with its NaN payloads kept. The result may be `x` itself."""
    if x.dtype is FP32.storage and x.flags.carray:
        return x
    if x.dtype is BF16.storage:
        return x.astype(FP32.storage, "C")
    if x.dtype == np.float16:  # a processor's conversion would set the quiet bit
        half = np.ascontiguousarray(x).view(np.uint16).astype(np.uint32)
        top_exponent = ((half & 0x8000) << 16 | (half & 0x3FF) << 13 | EXPONENT_FIELD).view(np.float32)
        with np.errstate(invalid="ignore"):
            return np.ascontiguousarray(np.where(np.isfinite(x), x.astype(np.float32), top_exponent))
    wide = widen(x)
    return wide if wide.dtype == np.float32 else cast(wide, FP32)


def _has_no_exponent(x: Value) -> Value:
    return (x.bits & EXPONENT_FIELD).equals(0)


def _nan_as_infinity(x: Value) -> Value:
    return where(x.is_nan(), x.like(np.inf).with_sign_of(x), x)


def round_away_and_flush(x: Value, fraction_bits: int) -> Value:
    """The packer's rounding. A result without an exponent is +0."""
    rounded = round_significand(_nan_as_infinity(x), fraction_bits, "nearest_away")
    return where(_has_no_exponent(rounded), 0.0, rounded)


def host_cast(x: Value, fmt: Format, rounding: Rounding) -> Value:
    kept = round_significand(x, fmt.fraction_bits, "truncate")
    nan = where(kept.is_nan(), kept.bits, kept.bits | 1 << 22).view(np.float32)
    return where(x.is_nan(), nan, round_to_format(x, fmt, rounding, saturate=False))


@dataclass(frozen=True)
class _HostCast(LaneKernel):
    fmt: Format
    rounding: Rounding

    def compute(self, x: Value) -> Value:
        return host_cast(x, self.fmt, self.rounding)


@dataclass(frozen=True)
class _Unpack(LaneKernel):
    fmt: Format

    def compute(self, x: Value) -> Value:
        cut = round_significand(x, self.fmt.fraction_bits, "truncate")
        return where(_has_no_exponent(x), (x.bits & SIGN_BIT).view(np.float32), cut) if self.fmt == BF16 else cut


@dataclass(frozen=True)
class _Pack(LaneKernel):
    fmt: Format

    def compute(self, x: Value) -> Value:
        return round_away_and_flush(x, self.fmt.fraction_bits)


def packers_sum(held: Value, packed: Value, fmt: Format) -> Value:
    def flushed(x: Value) -> Value:
        return where(_has_no_exponent(x), (x.bits & SIGN_BIT).view(np.float32), x)

    total = flushed(flushed(held) + flushed(packed))
    # float32 has over twice bf16's bits, so rounding the sum in it first is harmless.
    return where(total.is_nan(), np.nan, round_significand(total, fmt.fraction_bits, "nearest"))


@dataclass(frozen=True)
class _AddInMemory(LaneKernel):
    fmt: Format

    def compute(self, held: Value, packed: Value) -> Value:
        return packers_sum(held, packed, self.fmt)


@dataclass(frozen=True)
class _Encode(CompiledKernel):
    fmt: SharedExponent
    route: Route
    dst: Format

    def emit(self, program: Emitter, source: Buffer, exponents: Buffer, codes: Buffer) -> None:
        bits = self.fmt.magnitude_bits
        with program.loop(0, exponents.shape[0]) as block:
            x = self._first_stage((source.start + block * FACE).load(FACE)).bits
            exponent = (x & EXPONENT_FIELD) >> FP32.fraction_bits
            shared = exponent.largest()
            significand = where(exponent.equals(0), 0, x & 0x7FFFFF | 1 << 23)
            aligned = significand >> minimum(shared - exponent, 31)
            if self.route == "host":  # the bits that alignment loses are gone before the tie is judged
                cut = 24 - bits
                size = minimum((aligned + ((1 << cut - 1) - 1) + (aligned >> cut & 1)) >> cut, 2**bits - 1)
            else:
                size = minimum((aligned + (1 << 16)) >> 17, 127) >> (7 - bits)
            (exponents.start + block).store(shared.astype(np.uint8))
            (codes.start + block * FACE).store(where((x < 0) & (size > 0), size | 1 << bits, size).astype(np.uint8))

    def _first_stage(self, x: Value) -> Value:
        if self.route == "host":
            return x
        if self.route == "pack":
            return round_away_and_flush(x if self.dst == FP32 else where(_has_no_exponent(x), 0.0, x), 6)
        return round_significand(x, 7, "truncate") if self.dst == FP32 else round_away_and_flush(x, 7)


@dataclass(frozen=True)
class _Decode(CompiledKernel):
    fmt: SharedExponent

    def emit(self, program: Emitter, exponents: Buffer, codes: Buffer, target: Buffer) -> None:
        bits = self.fmt.magnitude_bits
        with program.loop(0, exponents.shape[0]) as block:
            code = (codes.start + block * FACE).load(FACE).astype(np.int32)
            size, sign = code & (2**bits - 1), code >> bits << 31
            shift = (exponents.start + block).load().astype(np.int32) - (FP32.emax + bits - 1)
            magnitude = (size.astype(np.float32).bits + (shift << FP32.fraction_bits)) & ~SIGN_BIT  # it may wrap
            word = where(size > 0, magnitude, where(sign < 0, sign.like(EXPONENT_FIELD), 0))
            (target.start + block * FACE).store((word | sign).view(np.float32))


def encode(x: Array, fmt: SharedExponent, route: Route, dst: Format = FP32) -> tuple[Array, Array]:
    """Exponent bytes and codes for blocks of 16 along the last axis, which is padded with zeros."""
    values = padded(np.atleast_1d(words(x)), -1, FACE)
    exponents = np.empty((*values.shape[:-1], values.shape[-1] // FACE), np.uint8)
    codes = np.empty(values.shape, np.uint8)
    _Encode(fmt, route, dst)(values.reshape(-1), exponents.reshape(-1), codes.reshape(-1))
    return exponents, codes


def decode(exponents: Array, codes: Array, fmt: SharedExponent) -> Array:
    """The bf16 values that the unpacker makes of blocks. A negative zero code gives -inf's pattern."""
    values = np.empty(codes.shape, np.float32)
    _Decode(fmt)(exponents.ravel(), codes.ravel(), values.reshape(-1))
    return values


def _through_blocks(x: Array, fmt: SharedExponent, route: Route, dst: Format = FP32) -> Array:
    return decode(*encode(x, fmt, route, dst), fmt)[..., : x.shape[-1] if x.ndim else 1].reshape(x.shape)


def from_host(x: Array, fmt: TileFormat, rounding: Rounding = "nearest") -> Array:
    """The values that reach memory. Ties go to even."""
    if isinstance(fmt, SharedExponent):
        return _through_blocks(x, fmt, "host")
    if fmt == FP32 or (x.dtype == fmt.storage and fmt != TF32):
        return words(x)
    return _HostCast.of(fmt, rounding).apply(np.float32, words(x))


def unpack(x: Array, source: Format) -> Array:
    """Float32 in memory, truncated to Tf32 or bf16."""
    return _Unpack.of(source).apply(np.float32, words(x))


def pack(x: Array, dst: Format, fmt: TileFormat, precise: bool = False) -> Array:
    """The values that the packer stores. Ties go away from zero. Tf32 stands for the SFPU's rounding to it."""
    if isinstance(fmt, SharedExponent):
        return _through_blocks(x, fmt, "pack_precise" if precise else "pack", dst)
    if fmt == FP16:  # only an fp16 Dst is packed so, and then nothing changes
        return x if x.dtype == np.float32 else from_host(x, fmt)
    return words(x) if fmt == FP32 else _Pack.of(fmt).apply(np.float32, words(x))


def add_in_memory(held: Array, packed: Array, fmt: Format) -> Array:
    """`packer_l1_acc`: an IEEE addition to nearest even, without subnormals."""
    return _AddInMemory(fmt).apply(np.float32, held, packed)
