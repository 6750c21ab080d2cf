"""Operands as the quick form of MVMUL reads them: cut into their two slices, beside their exponents.

A second slice is scaled up to stand where the first one does, so that every phase's sum has the same last place.

A panel's floats stand in *paired order*, the even columns and then the odd ones. Sixteen-bit lanes widen into that
order with a shift or a mask, where the natural order would need a shuffle.
"""

import numpy as np

from tiletwin._formats.catalogue import BF16, FP16, FP32
from tiletwin._formats.tile_formats import FACE
from tiletwin._simd import Emitter, Index, Pointer, Value, joined, picked, where
from tiletwin._units.panels import NON_FINITE_EXPONENT, PANEL, ZERO_EXPONENT, across_panel, doubled
from tiletwin._units.tensix import general, quick
from tiletwin._units.tensix.matrix_unit import GROUP, SOURCE_BITS, MatrixUnit, Schedule

BIAS = FP32.emax + 512
"""The scalars' exponents are raised by this. Only zero products' sums are then negative, and a sum's low nine bits
are its exponent field."""
SUM_SHIFT = FP32.fraction_bits - SOURCE_BITS
"""The scalars are divided by `2^SUM_SHIFT`. The last place of a float32 at a group's top is then the unit's."""
# The exponents within which both slices of an operand are normal numbers in float32.
_LEAST, _LARGEST = -103, 110
_QUARTER = PANEL // 4


def _paired_order(lanes: int) -> list[int]:
    return [*range(0, lanes, 2), *range(1, lanes, 2)]


def paired(x: Value) -> Value:
    """Float32 or bf16 words, as float32 in paired order."""
    if x.dtype == np.float32:
        return picked(x, x, _paired_order(x.lanes))
    pairs = x.regrouped(np.int32)
    return joined([pairs << 16, pairs & -(1 << 16)]).view(np.float32)


def unpaired(x: Value) -> Value:
    return picked(x, x, map(_paired_order(PANEL).index, range(PANEL)))


def halves(x: Value) -> tuple[Value, Value]:
    return picked(x, x, range(x.lanes // 2)), picked(x, x, range(x.lanes // 2, x.lanes))


def load_half(panel: Pointer, half: Value) -> Value:
    """The first or the second half of the columns. Both the panel and the result are in paired order."""
    return joined([(panel + (half + 2 * parity) * _QUARTER).load(_QUARTER) for parity in range(2)])


def store_half(panel: Pointer, half: Value, x: Value) -> None:
    for parity, part in enumerate(halves(x)):
        (panel + (half + 2 * parity) * _QUARTER).store(part)


def _field(stored: Value) -> tuple[Value, Value]:
    """A word without its sign, and its exponent field."""
    size, fmt = (stored & 0x7FFF, BF16) if stored.dtype == np.uint16 else (abs(stored).bits, FP32)
    return size, size >> fmt.fraction_bits


def _is_zero(unit: MatrixUnit, stored: Value) -> Value:
    size, field = _field(stored)
    return field < FP16.emin + FP32.emax if unit.fp16_sources else size.equals(0)


def _exponent(unit: MatrixUnit, stored: Value, shift: int) -> Value:
    """What is out of range gets an exponent that fails the guard."""
    exponent = _field(stored)[1].astype(np.int16) - (FP32.emax + shift)
    in_range = (exponent - _LEAST).view(np.uint16) <= _LARGEST - _LEAST
    return where(_is_zero(unit, stored), ZERO_EXPONENT, where(in_range, exponent, NON_FINITE_EXPONENT))


def _slices(unit: MatrixUnit, x: Value, register: int, shift: int) -> tuple[Value, ...]:
    """Those that some phase uses, of `x / 2^shift`."""
    if shift or unit.fp16_sources:
        x = where(_is_zero(unit, x), 0.0, quick.shifted_down(x, shift))
    return quick.slices(unit, x, register)[: 1 + any(phase >> register & 1 for phase in unit.phases)]


class Scalars:
    """Places for one row's step of K each."""

    def __init__(self, program: Emitter, schedule: Schedule, places: int) -> None:
        self.program, self.unit, self.step, self.register = program, schedule.unit, schedule.step, schedule.registers[0]
        self.slices = program.scratch(np.float32, 2 * places * self.step)
        self.exponents = program.scratch(np.int32, places * self.step)

    def fill(self, place: Index, source: Pointer, shift: int = 0) -> None:
        with self.program.loop(0, self.step, FACE) as k:
            stored = (source + k).load(FACE)
            (self.exponents + place * self.step + k).store(doubled(_exponent(self.unit, stored, shift) + BIAS))
            for number, part in enumerate(_slices(self.unit, general.as_word(stored), self.register, shift)):
                factor = quick.OFF_THE_TIE * 2.0 ** (general.dropped_bits(number << self.register) - SUM_SHIFT)
                (self.slices + (2 * place + number) * self.step + k).store(part * factor)

    def slice(self, place: Value, phase: int, group: Value, k: int) -> Value:
        first = self.slices + 2 * place * self.step + group * GROUP
        return (first + ((phase >> self.register & 1) * self.step + k)).load()

    def group_exponents(self, place: Value, group: Value) -> list[Value]:
        first = self.exponents + place * self.step + group * GROUP
        return [across_panel(first + k) for k in range(GROUP)]


class Lanes:
    """One panel's step of K."""

    def __init__(self, program: Emitter, schedule: Schedule) -> None:
        self.program, self.unit, self.register = program, schedule.unit, schedule.registers[1]
        self.size = schedule.step * PANEL
        self.slices = program.scratch(np.float32, 2 * self.size)
        self.exponents = program.scratch(np.int16, self.size)

    def fill_exponents(self, source: Pointer, shift: int = 0) -> None:
        with self.program.loop(0, self.size, PANEL) as offset:
            (self.exponents + offset).store(_exponent(self.unit, (source + offset).load(PANEL), shift))

    def fill_slices(self, source: Pointer, shift: int = 0) -> None:
        with self.program.loop(0, self.size, PANEL) as offset:
            for number, part in enumerate(
                _slices(self.unit, paired((source + offset).load(PANEL)), self.register, shift)
            ):
                (self.slices + number * self.size + offset).store(part * 2.0 ** self.drop(number))

    def slice_of(self, phase: int) -> int:
        return phase >> self.register & 1

    def drop(self, number: int) -> int:
        return general.dropped_bits(number << self.register)

    def stored(self, group: Value, k: int) -> list[Value]:
        """Both slices, at one k of a group."""
        first = self.slices + group * (GROUP * PANEL)
        return [(first + (number * self.size + k * PANEL)).load(PANEL) for number in range(2)]

    def cut_half(self, source: Pointer, half: Value, group: Value, k: int) -> tuple[Value, ...]:
        """Half of what `stored` would give, straight from the operand and with neither slice scaled."""
        first = source + group * (GROUP * PANEL) + half * (PANEL // 2)
        return _slices(self.unit, paired((first + k * PANEL).load(PANEL // 2)), self.register, 0)

    def group_exponents(self, group: Value) -> list[Value]:
        first = self.exponents + group * (GROUP * PANEL)
        return [(first + k * PANEL).load(PANEL) for k in range(GROUP)]
