"""MVMUL and GAPOOL along the whole of K, for rows of scalars against panels of lanes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import FP16
from tiletwin._formats.rounding import larger_size
from tiletwin._simd import Buffer, CompiledKernel, Emitter, Pointer, Value, Variable, minimum
from tiletwin._units.panels import PANEL
from tiletwin._units.tensix import general
from tiletwin._units.tensix.matrix_unit import GROUP, Schedule
from tiletwin._units.tensix.quick_mvmul import BAND, STAGED_SCALARS, QuickMvmul
from tiletwin._units.tensix.staging import paired, unpaired

__all__ = ["Schedule", "multiply"]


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
        form = QuickMvmul(program, self.schedule) if is_quick else None
        (batches, rows, depth), step = a.shape, self.schedule.step

        def reorder(slot: Pointer, order: Callable[[Value], Value]) -> None:
            if form:  # which keeps Dst in an order of its own
                slot.store(order(slot.load(PANEL)))

        def reorder_band(batch: Value, first: Value, count: Value, order: Callable[[Value], Value]) -> None:
            with program.loop(first, first + count) as row, program.loop(0, b.shape[1]) as panel:
                reorder(acc.at(batch, row) + panel * PANEL, order)

        def band_step(batch: Value, first: Value, count: Value, panel: Value, k: Value, staged: Value) -> None:
            lanes = b.at(batch, panel) + k * PANEL

            def scalars(row: Value) -> Pointer:
                return a.at(batch, first + row) + k

            def slot(row: Value) -> Pointer:
                return acc.at(batch, first + row) + panel * PANEL

            left = form.run(count, staged, scalars, lanes, slot) if form else count
            with program.loop(0, left) as number:
                row = form.waiting_row(number) if form else number
                reorder(slot(row), unpaired)
                self._general(program, scalars(row), lanes, slot(row))
                reorder(slot(row), paired)

        with program.loop(0, batches) as batch, program.loop(0, rows, BAND) as first:
            count = minimum(rows - first, BAND)
            stretch = count.like(STAGED_SCALARS // step) // count * step
            reorder_band(batch, first, count, paired)
            with program.loop(0, depth, stretch) as start:
                along_k = partial(program.loop, start, minimum(start + stretch, depth), step)
                if form:
                    with program.loop(0, count) as row, along_k() as k:
                        form.scalars.fill((k - start) // step * count + row, a.at(batch, first + row) + k)
                with program.loop(0, b.shape[1]) as panel, along_k() as k:
                    band_step(batch, first, count, panel, k, (k - start) // step * count)
            reorder_band(batch, first, count, unpaired)

    def _general(self, program: Emitter, row: Pointer, panel: Pointer, slot: Pointer) -> None:
        unit, lanes = self.schedule.unit, 8
        with program.loop(0, PANEL, lanes) as column:
            dst = general.decode((slot + column).load(lanes), unit.dst == FP16)
            dst = _general_step(program, self.schedule, row, panel + column, dst)
            (slot + column).store(general.encode(unit, dst).astype(slot.dtype))


def multiply(schedule: Schedule, a: Array, b: Array, acc: Array) -> None:
    """Add (batch, row, k) times (batch, panel, k, PANEL) into Dst, `acc`, of shape (batch, row, panel * PANEL)."""
    batches, rows, depth = a.shape
    assert b.shape == (batches, acc.shape[2] // PANEL, depth, PANEL)
    assert acc.shape[:2] == (batches, rows)
    assert depth % schedule.step == 0
    _Mvmul.of(schedule)(a, b, acc)
