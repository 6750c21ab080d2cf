"""Turns operands into what the kernels read: values, scales included, beside their exponents."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.blocks import spread
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import FP32
from tiletwin._simd import LaneKernel, Value, maximum, where
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import NON_FINITE_EXPONENT, ZERO_EXPONENT, Packed, Side, doubled, place


@dataclass(frozen=True)
class _Exponents(LaneKernel):
    emin: int

    def compute(self, x: Value) -> Value:
        exponent = maximum((abs(x).bits >> FP32.fraction_bits) - FP32.emax, self.emin)
        return where(x.equals(0), ZERO_EXPONENT, where(x.is_finite(), exponent, NON_FINITE_EXPONENT))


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


def pack(unit: Unit, side: Side, values: Array, scales: Array | None, target: Packed) -> None:
    """Fill `target` from contiguous values in the unit's format: (batch, row, k) or (batch, k, column).

    `values` is overwritten. k is a whole number of instructions.
    """
    unit.require_known_operands(values)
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
