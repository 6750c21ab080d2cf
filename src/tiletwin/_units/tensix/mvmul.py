"""MVMUL and GAPOOL along the whole of K, for rows of scalars against panels of lanes.

The quick form rests on one trick. A group's products are rounded to the last place of its largest one, so its
sum starts from a constant whose own last place is that one, and each fused multiply-add then does the rounding.
The scalars are first made larger by 2^-13, which moves a 12-bit product off a tie, away from zero, and no further.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import FP16, FP32
from tiletwin._formats.rounding import larger_size, power_of_two
from tiletwin._formats.tile_formats import FACE, TILE
from tiletwin._simd import (
    Buffer,
    CompiledKernel,
    Emitter,
    Guard,
    Index,
    Pointer,
    Value,
    Variable,
    maximum,
    minimum,
    multiply_add,
    where,
)
from tiletwin._units.panels import NON_FINITE_EXPONENT, PANEL, ZERO_EXPONENT, ZERO_PRODUCTS, across_panel, doubled
from tiletwin._units.tensix import general, quick
from tiletwin._units.tensix.matrix_unit import GROUP, SOURCE_BITS, MatrixUnit
from tiletwin._units.tensix.quick import LARGEST, LEAST_GROUP, LEAST_OPERAND, OFF_THE_TIE, ZERO_GROUP

STRETCH = 2 * TILE


@dataclass(frozen=True)
class Schedule:
    unit: MatrixUnit
    scalars_are_srca: bool = False
    step: int = TILE
    """Values of K that each phase covers before the next phase starts: a tile for MVMUL, a face for GAPOOL."""

    @property
    def registers(self) -> tuple[int, int]:
        """Which source register the scalars go to, and which the lanes."""
        return (0, 1) if self.scalars_are_srca else (1, 0)


class _Staged:
    """A stretch of one operand, cut into its two slices, beside its exponents."""

    def __init__(self, program: Emitter, unit: MatrixUnit, register: int, width: int) -> None:
        self.unit, self.register, self.width = unit, register, width
        self.slices = program.scratch(np.float32, 2 * STRETCH * width)
        self.exponents = program.scratch(np.int16 if width > 1 else np.int32, STRETCH * width)

    def fill(self, source: Pointer, offset: Index, lanes: int) -> None:
        unit, stored = self.unit, (source + offset).load(lanes)
        x = general.as_word(stored)
        size = stored & 0x7FFF if stored.dtype == np.uint16 else abs(x).bits
        exponent = (size >> (7 if stored.dtype == np.uint16 else FP32.fraction_bits)).astype(np.int16) - FP32.emax
        is_zero = size.equals(0)
        if unit.fp16_sources:
            is_zero = exponent < FP16.emin
            x = where(is_zero, 0.0, x)
        in_range = (exponent - LEAST_OPERAND).view(np.uint16) <= LARGEST - LEAST_OPERAND
        exponent = where(is_zero, ZERO_EXPONENT, where(in_range, exponent, NON_FINITE_EXPONENT))
        (self.exponents + offset).store(doubled(exponent) if self.width == 1 else exponent)

        needs_low = any(phase >> self.register & 1 for phase in unit.phases)
        for number, part in enumerate(quick.slices(unit, x, self.register)[: 1 + needs_low]):
            (self.slices + number * STRETCH * self.width + offset).store(
                part * OFF_THE_TIE if self.width == 1 else part
            )

    def slice(self, phase: Index, k: Index) -> Pointer:
        return self.slices + ((phase >> self.register & 1) * STRETCH + k) * self.width

    def exponent(self, k: Index) -> Value:
        return across_panel(self.exponents + k) if self.width == 1 else (self.exponents + k * PANEL).load(PANEL)


class _Quick:
    def __init__(self, program: Emitter, schedule: Schedule) -> None:
        self.program, self.unit, self.step = program, schedule.unit, schedule.step
        self.scalars = _Staged(program, self.unit, schedule.registers[0], 1)
        self.lanes = _Staged(program, self.unit, schedule.registers[1], PANEL)
        self.tops = program.scratch(np.float32, STRETCH // GROUP * PANEL)

    def run(self, row: Pointer, length: Value, slot: Pointer) -> Value:
        """Advance the accumulators in `slot` if the guard allows. Returns whether work remains."""
        program, unit = self.program, self.unit
        with program.loop(0, length, FACE) as k:
            self.scalars.fill(row, k, FACE)
        guard = Guard(program)
        with program.loop(0, length, GROUP) as k:
            (self.tops + k * (PANEL // GROUP)).store(self._group_top(k, guard))
        dst = slot.load(PANEL)
        least = max(ZERO_GROUP, unit.dst.emin)
        out_of_range = ~(abs(dst) <= 2.0**LARGEST) | ((abs(dst) < 2.0**least) & (abs(dst) > 0))
        remains = Variable(guard.failed() | out_of_range.any())
        with program.when(~remains.value, likely=True):
            faces, phases = self.step // FACE, len(unit.phases)
            odd = Guard(program)

            def instruction(dst: Value, number: Value) -> Value:
                phase = number // faces % phases + unit.phases.start
                return self._mvmul(dst, (number // (faces * phases) * faces + number % faces) * FACE, phase, odd)

            dst = program.fold(dst, 0, length // FACE * phases, 1, instruction)
            remains.value = odd.failed()
            with program.when(~remains.value, likely=True):
                slot.store(dst)
        return remains.value

    def _group_top(self, k: Value, guard: Guard) -> Value:
        exponent = reduce(maximum, (self.scalars.exponent(k + i) + self.lanes.exponent(k + i) for i in range(GROUP)))
        guard.at_most(exponent, LARGEST)
        # Seen as unsigned, the zeros' exponents wrap round to large numbers and pass.
        guard.at_least((exponent - ZERO_PRODUCTS).view(np.uint16), LEAST_GROUP - ZERO_PRODUCTS)
        return power_of_two(maximum(exponent, max(2 * (self.unit.source_emin - 1), ZERO_GROUP)), FP32)

    def _mvmul(self, dst: Value, k: Value, phase: Value, guard: Guard) -> Value:
        scalars, lanes = self.scalars.slice(phase, k), self.lanes.slice(phase, k)
        drop = general.dropped_bits(phase)
        terms = []
        for first in (0, GROUP):
            top = (self.tops + (k + first) * (PANEL // GROUP)).load(PANEL)
            if self.unit.phases != range(1):
                top *= power_of_two(-drop, FP32)
            total = start = top * (1.5 * 2.0 ** (FP32.fraction_bits - SOURCE_BITS))
            for i in range(first, first + GROUP):
                total = multiply_add((scalars + i).load(), (lanes + i * PANEL).load(PANEL), total)
            total -= start
            terms.append(
                general.LaneTerm(where(top < 2.0**FP16.emin, 0.0, total) if self.unit.dst == FP16 else total, top)
            )
        return quick.accumulate(self.unit, terms, dst, guard)


def _general_step(program: Emitter, schedule: Schedule, row: Pointer, panel: Pointer, dst: Value) -> Value:
    """`schedule.step` values of K, in every phase."""
    unit, lanes = schedule.unit, dst.lanes
    phases, groups = unit.phases, schedule.step // GROUP

    def sources(k: Value) -> tuple[general.Source, general.Source]:
        pair = [(row + k).load(), (panel + k * PANEL).load(lanes)][:: 1 if schedule.scalars_are_srca else -1]
        return general.read(unit, pair[0], 0), general.read(unit, pair[1], 1)

    def product(k: Value, part: str) -> Value:
        a, b = sources(k)
        return getattr(a, part) * getattr(b, part)  # type: ignore[no-any-return]

    if unit.exact_multiply and unit.exact_align and unit.exact_round:
        return program.fold(dst, 0, schedule.step, 1, lambda total, k: total + product(k, "value"))

    totals, tops = (program.scratch(np.float64, len(phases) * groups * lanes) for _ in range(2))
    with program.loop(0, groups) as group:
        first = group * GROUP
        top = program.fold(dst.like(0), first, first + GROUP, 1, lambda x, k: larger_size(x, product(k, "top")))
        phase_tops = [general.phase_top(unit, top, phase) for phase in phases]
        sums, extra = [Variable(dst.like(0)) for _ in phases], Variable(dst.like(0))
        with program.loop(first, first + GROUP) as k:
            a, b = sources(k)
            for phase, total, phase_top in zip(phases, sums, phase_tops, strict=True):
                total.value += general.aligned(unit, general.phase_product(a, b, phase), phase_top)
            if (spared := general.spared(unit, a, b)) is not None:
                extra.value += spared
        for number, (total, phase_top) in enumerate(zip(sums, phase_tops, strict=True)):
            term = general.term(unit, total.value, phase_top, None if number else extra.value)
            (totals + (group + number * groups) * lanes).store(term.value)
            (tops + (group + number * groups) * lanes).store(term.top)

    def instruction(dst: Value, number: Value) -> Value:
        places = [(number + i) * lanes for i in range(2)]
        return general.accumulate(
            unit, [general.LaneTerm((totals + i).load(lanes), (tops + i).load(lanes)) for i in places], dst
        )

    return program.fold(dst, 0, len(phases) * groups, 2, instruction)


@dataclass(frozen=True)
class _Mvmul(CompiledKernel):
    schedule: Schedule

    def emit(self, program: Emitter, a: Buffer, b: Buffer, acc: Buffer) -> None:
        is_quick = self.schedule.unit.is_real and np.float64 not in (a.start.dtype, b.start.dtype, acc.start.dtype)
        form = _Quick(program, self.schedule) if is_quick else None
        batches, rows, depth = a.shape
        with (
            program.loop(0, batches) as batch,
            program.loop(0, b.shape[1]) as panel,
            program.loop(0, depth, STRETCH) as start,
        ):
            length = minimum(depth - start, STRETCH)
            lanes = b.at(batch, panel) + start * PANEL
            if form:
                with program.loop(0, length * PANEL, PANEL) as offset:
                    form.lanes.fill(lanes, offset, PANEL)
                    (lanes + STRETCH * PANEL + offset).prefetch(PANEL)  # with few rows, memory would be waited for
            with program.loop(0, rows) as row:
                scalars, slot = a.at(batch, row) + start, acc.at(batch, row) + panel * PANEL
                # Rows lie too far apart for the processor to foresee the next one.
                (a.at(batch, row + 1) + start).prefetch(STRETCH)
                (acc.at(batch, row + 1) + panel * PANEL).prefetch(PANEL)
                remains = form.run(scalars, length, slot) if form else program.constant(True, np.bool_)
                with program.when(remains, likely=not form):
                    self._general(program, scalars, lanes, length, slot)

    def _general(self, program: Emitter, row: Pointer, panel: Pointer, length: Value, slot: Pointer) -> None:
        schedule, lanes = self.schedule, 8
        with program.loop(0, PANEL, lanes) as column:

            def step(dst: Value, k: Value) -> Value:
                return _general_step(program, schedule, row + k, panel + k * PANEL + column, dst)

            dst = general.decode((slot + column).load(lanes), schedule.unit.dst == FP16)
            dst = general.encode(schedule.unit, program.fold(dst, 0, length, schedule.step, step))
            (slot + column).store(dst.astype(slot.dtype))


def multiply(schedule: Schedule, a: Array, b: Array, acc: Array) -> None:
    """Add (batch, row, k) times (batch, panel, k, PANEL) into Dst, `acc`, of shape (batch, row, panel * PANEL)."""
    batches, rows, depth = a.shape
    assert b.shape == (batches, acc.shape[2] // PANEL, depth, PANEL)
    assert acc.shape[:2] == (batches, rows)
    assert depth % schedule.step == 0
    _Mvmul.of(schedule)(a, b, acc)
