"""Turns operands into what the kernels read: values, scales included, beside their exponents."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.blocks import spread
from tiletwin._formats.cast import cast, cast_lanes, changes_nothing
from tiletwin._formats.catalogue import BF16, FP32, Format, Rounding
from tiletwin._simd import Buffer, CompiledKernel, Emitter, Index, LaneKernel, Pointer, Value, maximum, minimum, where
from tiletwin._units.layout.codes import code_type, decoded, encoded
from tiletwin._units.layout.packer import SOURCES, Packer
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import NON_FINITE_EXPONENT, PANEL, ZERO_EXPONENT, Packed, Side, allocate, doubled, place

_BF16_INFINITY = 0x7F80
_ROWS_AHEAD = 128


def _exponent(x: Value, emin: int, *, is_coarse: bool = False) -> Value:
    """In int16 lanes, from each float32's top half. `is_coarse` says that it is zero only if the whole is."""
    word = x.view(np.uint32)
    size = ((word >> 16) if is_coarse else (word >> 16) | minimum(word & 0xFFFF, 1)).astype(np.int16) & 0x7FFF
    exponent = maximum((size >> BF16.fraction_bits) - FP32.emax, emin)
    return where(size.equals(0), ZERO_EXPONENT, where(size < _BF16_INFINITY, exponent, NON_FINITE_EXPONENT))


class Reading(NamedTuple):
    """How a unit reads one operand."""

    fmt: Format
    flushes: bool
    flush_is_signed: bool
    emin: int | None
    """The least exponent, or None if the unit reads none."""

    @classmethod
    def of(cls, unit: Unit, side: Side) -> Self:
        emin = unit.exponent_format(side).emin if unit.rule.reads_exponents(unit) else None
        return cls(unit.inputs[side], unit.flushes_inputs, unit.flushes_inputs and unit.rule.flush_is_signed, emin)

    def unpack(self, program: Emitter, codes: Pointer, length: Index, values: Pointer, exponents: Pointer) -> None:
        """Rows of a panel."""
        with program.loop(0, length * PANEL, PANEL) as at:
            (codes + _ROWS_AHEAD * PANEL + at).prefetch(PANEL)
            x = decoded((codes + at).load(PANEL), self.fmt)
            (values + at).store(x)
            if self.emin is not None:
                (exponents + at).store(_exponent(x, self.emin, is_coarse=codes.dtype.itemsize < 4))


@dataclass(frozen=True)
class _OperandPacker(Packer):
    reading: Reading
    makes_codes: bool
    cast: tuple[Rounding, bool] | None = None
    """The input cast's rounding and whether it saturates, unless it has been done."""

    def convert(self, codes: Value) -> list[Value]:
        fmt, flushes, flush_is_signed, emin = self.reading
        x = decoded(codes, self.source)
        if self.cast and not changes_nothing(self.source, fmt, self.cast[1]):
            x = cast_lanes(x, fmt, *self.cast)
        elif self.makes_codes and self.source == fmt and not flushes:
            return [codes]
        if flushes:
            x = where(abs(x) < 2.0**fmt.emin, x.like(0).with_sign_of(x) if flush_is_signed else 0.0, x)
        if self.makes_codes:
            return [encoded(x, fmt)]
        if emin is None:
            return [x]
        exponent = _exponent(x, emin)
        return [x, exponent if self.side else doubled(exponent)]


@dataclass(frozen=True)
class _UnpackPanels(CompiledKernel):
    reading: Reading

    def emit(self, program: Emitter, codes: Buffer, values: Buffer, exponents: Buffer) -> None:
        with program.loop(0, codes.shape[0]) as batch, program.loop(0, codes.shape[1]) as panel:
            source, *targets = (x.at(batch, panel) for x in (codes, values, exponents))
            self.reading.unpack(program, source, codes.shape[2], *targets)


@dataclass(frozen=True)
class _Exponents(LaneKernel):
    emin: int

    def compute(self, x: Value) -> Value:
        return _exponent(x, self.emin)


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
    """The type in which an unscaled b takes the least room."""
    fmt, _, flush_is_signed, emin = Reading.of(unit, 1)
    has_every_code = fmt.has_negative_zero or not flush_is_signed
    saves_room = fmt.storage.itemsize < 4 or emin is not None
    is_narrow = has_every_code and saves_room and unit.accumulate.carrier == fmt.carrier == np.float32
    return code_type(fmt) if is_narrow else unit.accumulate.carrier


def widened(unit: Unit, b: Packed) -> Packed:
    """Panels of codes as values and exponents."""
    batches, panels, depth, _ = b.values.shape
    wide = allocate(1, batches, panels * PANEL, depth, np.float32)
    _UnpackPanels.of(Reading.of(unit, 1))(b.values, *wide)
    return wide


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
    ordinary = (exponents > ZERO_EXPONENT) & (exponents < NON_FINITE_EXPONENT)
    if not unit.rule.takes_elements_exponents:
        exponents *= ~ordinary
    added = spread(_exponents(scales, unit.scale.emin), unit.scale_block, values.shape[axis], axis)
    exponents = np.where(ordinary, exponents + added, exponents)
    if np.isnan(scales).any():
        exponents[added == NON_FINITE_EXPONENT] = NON_FINITE_EXPONENT
    with np.errstate(invalid="ignore", under="ignore"):
        values *= spread(scales, unit.scale_block, values.shape[axis], axis)
    return values, exponents
