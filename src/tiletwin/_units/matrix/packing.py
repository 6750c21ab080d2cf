"""Turns operands into what the kernels read: values, scales included, beside their exponents."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.blocks import spread
from tiletwin._formats.cast import cast, cast_lanes, changes_nothing
from tiletwin._formats.catalogue import BF16, FP32, Format, Rounding
from tiletwin._simd import Emitter, LaneKernel, Value, where
from tiletwin._units.layout.codes import HALVES, code_type, decoded, encoded, nearest_code
from tiletwin._units.layout.in_place import as_panels
from tiletwin._units.layout.packer import SOURCES, Packer
from tiletwin._units.matrix.reading import Reading, exponent_of, scaled_exponent
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import ZERO_EXPONENT, Packed, Side, doubled, place


@dataclass(frozen=True)
class _OperandPacker(Packer):
    reading: Reading
    makes_codes: bool
    cast: tuple[Rounding, bool] | None = None
    """The input cast's rounding and whether it saturates, unless it has been done."""

    def convert(self, program: Emitter, codes: Value) -> list[Value]:
        fmt, flushes, flush_is_signed, emin, *_ = self.reading
        x = decoded(codes, self.source)
        if self.cast and not changes_nothing(self.source, fmt, self.cast[1]):
            if self.makes_codes and self.cast == ("nearest", False) and fmt in (BF16, *HALVES):
                return [self._flushed(nearest_code(x, fmt))]
            x = cast_lanes(x, fmt, *self.cast)
        elif self.makes_codes and self.source == fmt and not flushes:
            return [codes]
        if flushes:
            x = where(abs(x) < 2.0**fmt.emin, x.like(0).with_sign_of(x) if flush_is_signed else 0.0, x)
        if self.makes_codes:
            return [encoded(x, fmt)]
        if emin is None:
            return [x]
        exponent = exponent_of(x, emin)
        return [x, exponent if self.side else doubled(exponent)]

    def _flushed(self, codes: Value) -> Value:
        fmt, flushes, flush_is_signed, *_ = self.reading
        if not flushes:
            return codes
        sign = 1 << (8 * codes.dtype.itemsize - 1)
        is_tiny = (codes & (sign - (1 << fmt.fraction_bits))).equals(0)
        return where(is_tiny, codes & (sign if flush_is_signed else 0), codes)


@dataclass(frozen=True)
class _Exponents(LaneKernel):
    emin: int

    def compute(self, x: Value) -> Value:
        return exponent_of(x, self.emin)


@dataclass(frozen=True)
class _ScaledExponents(LaneKernel):
    takes_own: bool

    def compute(self, own: Value, added: Value) -> Value:
        return scaled_exponent(own, added, self.takes_own)


@dataclass(frozen=True)
class _ScaledCodes(LaneKernel):
    fmt: Format

    def compute(self, x: Value, scale: Value) -> Value:
        return encoded(x, self.fmt).astype(np.uint16) | scale.astype(np.uint16) << 8


@dataclass(frozen=True)
class _Doubled(LaneKernel):
    def compute(self, x: Value) -> Value:
        return doubled(x)


def _exponents(values: Array, emin: int) -> Array:
    return _Exponents.of(emin).apply(np.int16, values)


def packed_type(unit: Unit, side: Side, scales: Array | None) -> np.dtype[Any]:
    if scales is not None and (scales > FP32.largest / unit.inputs[side].largest).any():
        return np.dtype(np.float64)  # scaled values past float32's range; small ones always fit
    return unit.accumulate.carrier


def narrow_type(unit: Unit) -> np.dtype[Any]:
    """The type in which b takes the least room."""
    fmt, _, flush_is_signed, emin, scale, _ = Reading.of(unit, 1)
    has_every_code = fmt.has_negative_zero or not flush_is_signed
    saves_room = fmt.storage.itemsize < 4 or emin is not None
    is_narrow = has_every_code and saves_room and unit.accumulate.carrier == fmt.carrier == np.float32
    if scale:
        fits = is_narrow and fmt.storage.itemsize == 1 and emin is not None
        return np.dtype(np.uint16) if fits else unit.accumulate.carrier
    return code_type(fmt) if is_narrow else unit.accumulate.carrier


def in_place(unit: Unit, b: Array) -> Packed | None:
    """`b` itself as panels of codes, if the unit reads it unchanged."""
    is_unchanged = narrow_type(unit).kind == "u" and not unit.flushes_inputs
    return as_panels(b, unit.inputs[1], unit.k) if is_unchanged else None


def casts_as_it_packs(unit: Unit, side: Side, dtype: np.dtype[Any]) -> bool:
    """Whether `cast_and_pack` will do. It refuses no value, and pads with +0."""
    is_plain = unit.accumulate.carrier == np.float32 and unit.inputs[side].has_nan and not unit.rule.is_partly_known
    return is_plain and dtype in SOURCES and math.copysign(1, unit.rule.padding) > 0


def cast_and_pack(unit: Unit, side: Side, x: Array, rounding: Rounding, saturate: bool, target: Packed) -> None:
    _OperandPacker.fill(side, x, target, Reading.of(unit, side), target.holds_codes, (rounding, saturate))


def pack(unit: Unit, side: Side, values: Array, scales: Array | None, target: Packed) -> None:
    """Fill `target` from contiguous values in the unit's format: (batch, row, k) or (batch, k, column).

    `values` is overwritten. k is a whole number of instructions.
    """
    unit.require_known_operands(values)
    if scales is None and values.dtype == np.float32 and target.values.dtype != np.float64:
        _OperandPacker.fill(side, values, target, Reading.of(unit, side), target.holds_codes)
        return
    if unit.flushes_inputs:
        is_tiny = np.abs(values) < 2.0 ** unit.inputs[side].emin
        values[is_tiny] = np.copysign(0, values[is_tiny]) if unit.rule.flush_is_signed else 0
    if scales is not None and target.holds_codes:
        assert unit.scale
        assert unit.scale_block
        scale_codes = spread(
            np.abs(scales).astype(unit.scale.storage).view(np.uint8), unit.scale_block, values.shape[1], 1
        )
        place(side, _ScaledCodes.of(unit.inputs[side]).apply(np.uint16, values, scale_codes), target.values, 0)
        return
    if unit.rule.reads_exponents(unit):
        words = values if values.dtype == np.float32 else cast(values, FP32, "truncate")  # after an exact cast
        exponents = _exponents(words, unit.exponent_format(side).emin)
        if scales is not None:
            values, exponents = _apply_scales(unit, side, values.astype(target.values.dtype), exponents, scales)
        place(side, exponents if side else _Doubled.of().apply(np.int32, exponents), target.exponents, ZERO_EXPONENT)
    place(side, values, target.values, 0)


def _apply_scales(unit: Unit, side: Side, values: Array, exponents: Array, scales: Array) -> tuple[Array, Array]:
    assert unit.scale
    assert unit.scale_block
    axis = 1 if side else 2
    scales = np.ascontiguousarray(np.abs(scales), np.float32)
    added = spread(_exponents(scales, unit.scale.emin), unit.scale_block, values.shape[axis], axis)
    exponents = _ScaledExponents.of(unit.rule.takes_elements_exponents).apply(np.int16, exponents, added)
    with np.errstate(invalid="ignore", under="ignore"):
        values *= spread(scales, unit.scale_block, values.shape[axis], axis)
    return values, exponents
