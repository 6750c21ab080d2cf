"""The matrix unit's arithmetic in float64 lanes: right for any input, and with a switch for each rounding.

Every value here is a small integer times a power of two, so float64 holds it exactly.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np

from tiletwin._formats.catalogue import FP16, FP32, FP64
from tiletwin._formats.rounding import binade, larger_size, round_significand, scaled_inverse
from tiletwin._simd import Value, minimum, multiply_add, where
from tiletwin._units.tensix.matrix_unit import HIGH_BITS, SOURCE_BITS, MatrixUnit

_Phase = TypeVar("_Phase", int, Value)
_FP16_TO_TOP = (FP32.emax - FP16.emax) << FP32.fraction_bits


class Source(NamedTuple):
    value: Value
    stored: Value
    """The part of the value that its format has room for."""
    top: Value
    """The power of two of its exponent, or 0."""
    slices: tuple[Value, Value]


class LaneTerm(NamedTuple):
    value: Value
    top: Value


def dropped_bits(phase: _Phase) -> _Phase:
    """How far below the first phase's products this one's stand."""
    return (phase & 1) * (HIGH_BITS[0] + 1) + (phase >> 1) * (HIGH_BITS[1] + 1)


def as_word(x: Value) -> Value:
    """Packed operands keep bf16 in two bytes."""
    return (x.astype(np.int32) << 16).view(np.float32) if x.dtype == np.uint16 else x


def decode(x: Value, fp16: bool) -> Value:
    """The number that the unit sees in a word: subnormals are zero, and the top exponent is ordinary."""
    if x.dtype == np.float64:
        return x
    size = abs(x).bits
    if fp16:
        size = where(x.is_finite(), size, size - _FP16_TO_TOP)
    wide = ((size.astype(np.int64) << 29) + ((FP64.emax - FP32.emax) << 52)).view(np.float64)
    signed = (wide.bits | (x.bits.astype(np.int64) & -(2**63))).view(np.float64)
    return where(wide < 2.0 ** (FP16 if fp16 else FP32).emin, 0.0, signed)


def encode(unit: MatrixUnit, dst: Value) -> Value:
    if unit.exact_round:
        return dst
    word = dst.astype(np.float32)
    return (
        where(abs(word) > FP16.largest, word.bits + _FP16_TO_TOP, word.bits).view(np.float32)
        if unit.dst == FP16
        else word
    )


def read(unit: MatrixUnit, x: Value, register: int) -> Source:
    """`register` is 0 for SrcA and 1 for SrcB."""
    value = stored = decode(as_word(x), unit.fp16_sources)
    if x.dtype == np.float64:
        stored = round_significand(value, unit.stored_bits[register], "truncate")
        stored = where((abs(value) >= 2.0**unit.source_emin) & (abs(value) < 2.0**129), stored, 0.0)
    high = round_significand(stored, HIGH_BITS[register], "truncate")
    low = round_significand(stored, unit.multiplied_bits[register], "truncate") - high
    return Source(value, stored, binade(stored), (high, low))


def _raised(unit: MatrixUnit, top: Value, drop: int) -> Value:
    """Even a term of zeros has an exponent, which matters with fp16 sources and an fp32 Dst."""
    return larger_size(top, top.like(2.0 ** max(2 * (unit.source_emin - 1) - drop, unit.dst.emin - 1)))


def phase_top(unit: MatrixUnit, top: Value, phase: int) -> Value:
    drop = dropped_bits(phase)
    return _raised(unit, top * 2.0**-drop, drop)


def aligned(unit: MatrixUnit, part: Value, top: Value) -> Value:
    """Round to the last place of a source datum that stands at `top`."""
    if unit.exact_align:
        return part
    return (part * scaled_inverse(top, SOURCE_BITS)).round_away() * (top * 2.0**-SOURCE_BITS)


def phase_product(a: Source, b: Source, phase: int) -> Value:
    return a.slices[phase & 1] * b.slices[phase >> 1]


def spared(unit: MatrixUnit, a: Source, b: Source) -> Value | None:
    """What the phases leave out of a product, but exact stages keep. A real unit has none."""
    if unit.exact_multiply:
        return a.value * b.value - reduce(Value.__add__, (phase_product(a, b, phase) for phase in unit.phases))
    if a.stored is a.value and b.stored is b.value:
        return None
    return a.value * b.value - a.stored * b.stored


def term(unit: MatrixUnit, total: Value, top: Value, extra: Value | None = None) -> LaneTerm:
    """A term whose exponent is below Dst's range is dropped whole."""
    if not unit.exact_round:
        total = where(top < 2.0**unit.dst.emin, 0.0, total)
    return LaneTerm(total if extra is None else total + extra, top)


def accumulate(unit: MatrixUnit, terms: Sequence[LaneTerm], dst: Value) -> Value:
    if unit.exact_round:
        return reduce(Value.__add__, (x.value for x in terms), dst)
    top = reduce(larger_size, (x.top for x in terms), binade(dst))
    scale = scaled_inverse(top, FP32.fraction_bits)
    values = [multiply_add(x.value, scale, 0.5).floor() for x in terms]
    held = (dst * scale).round_away()
    last_place = top * 2.0**-FP32.fraction_bits
    if unit.dst != FP32:
        step = 2.0 ** (FP32.fraction_bits - SOURCE_BITS)
        values, held = [multiply_add(x, 1 / step, 0.5).floor() for x in values], (held * (1 / step)).round_away()
        last_place *= step
    total = reduce(Value.__add__, values, held)
    if unit.renormalisation_fault:
        total = where(total.equals(-1), -(2.0**27), total)
    result = round_significand(total * last_place, unit.dst.fraction_bits, "nearest_away")
    largest = 2 * FP16.largest if unit.dst == FP16 else 2.0 ** (FP32.emax + 1)
    return where(abs(result) < 2.0**unit.dst.emin, 0.0, minimum(result.like(largest), abs(result)).with_sign_of(result))


def multiply(unit: MatrixUnit, a: Source, b: Source, dst: Value) -> Value:
    """ELWMUL in every phase."""
    if unit.exact_multiply and unit.exact_round:
        return dst + a.value * b.value
    for phase in unit.phases:
        extra = spared(unit, a, b) if phase == 0 else None
        dst = accumulate(
            unit, [term(unit, phase_product(a, b, phase), phase_top(unit, a.top * b.top, phase), extra)], dst
        )
    return dst


def add(unit: MatrixUnit, a: Source, b: Source, sign: int, dst: Value) -> Value:
    """ELWADD or ELWSUB. The smaller operand is rounded at the larger one's last place, even with an fp32 Dst."""
    if unit.exact_align and unit.exact_round:
        return dst + (a.value + b.value * sign)
    top = _raised(unit, larger_size(a.top, b.top), 0)
    total = aligned(unit, a.stored, top) + aligned(unit, b.stored, top) * sign
    extra = None if a.stored is a.value and b.stored is b.value else (a.value - a.stored) + (b.value - b.stored) * sign
    return accumulate(unit, [term(unit, total, top, extra)], dst)
