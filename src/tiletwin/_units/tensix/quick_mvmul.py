"""One step of K for a band of rows, in float32 lanes.

A group's products are rounded to the last place of its largest one. So its sum starts from a constant whose own last
place is that one, and each fused multiply-add then does the rounding. The scalars are first made larger by 2^-13,
which moves a 12-bit product off a tie, away from zero, and no further.

Terms do not depend on Dst, so all of a step's are made first, and the phases share loads and constants. Adding them
to Dst is one long chain for each row, so several rows take turns. Every phase's terms are scaled up to the first
phase's top, and Dst with them.

A row that is out of range is tried again with everything divided by a power of two. That serves infinities, which
the unit takes for 2^128.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from tiletwin._formats.catalogue import BF16, FP16, FP32
from tiletwin._formats.rounding import binade, larger_size, power_of_two
from tiletwin._formats.tile_formats import FACE
from tiletwin._simd import Emitter, Guard, Index, Pointer, Value, Variable, fma, maximum, minimum, multiply_add, where
from tiletwin._units.panels import PANEL
from tiletwin._units.tensix import quick
from tiletwin._units.tensix.general import dropped_bits
from tiletwin._units.tensix.matrix_unit import GROUP, Schedule
from tiletwin._units.tensix.staging import BIAS, SUM_SHIFT, Lanes, Scalars, halves, load_half, paired, store_half

BAND = 64
"""Rows that share the staging of a panel."""
STAGED_SCALARS = 4096
"""Scalars that are staged at a time, and then meet every panel."""
_FEW_ROWS = 2
"""With no more than these, cutting the lanes for each row is quicker than storing their slices."""
_TURNS = 4
"""Rows whose additions to Dst take turns."""

# The exponents within which everything stays inside float32's normal range. A group of zeros stands at
# _ZERO_GROUP, below the least Dst that groups from _LEAST_GROUP up can leave, so it rounds nothing.
_LARGEST = 88
_LEAST_GROUP = -68
_ZERO_GROUP = -103
_SHIFT = 48
"""How far the second try moves products and Dst down. Each operand takes half."""

# A sum starts from 1.25 times its group's top, which is 1.25 * 2^23 of its last places. Stretching it by 2^-23 then
# raises it by one place and a quarter.
_START = 1.25
_STRETCH = 1 + 2.0**-FP32.fraction_bits

_ByRow = Callable[[Value], Pointer]


def _folded(x: Value, pick: Callable[[Value, Value], Value]) -> Value:
    """The extremes of a panel's lanes in 32 bytes, which are far quicker to test."""
    while x.lanes * x.dtype.itemsize > 32:
        x = pick(*halves(x))
    return x


class QuickMvmul:
    def __init__(self, program: Emitter, schedule: Schedule) -> None:
        self.program, self.unit = program, schedule.unit
        self.groups, self.faces = schedule.step // GROUP, schedule.step // FACE
        self.can_shift = not self.unit.fp16_sources
        self.spare = STAGED_SCALARS // schedule.step
        """The place for shifted scalars."""
        self.scalars, self.lanes = Scalars(program, schedule, self.spare + 1), Lanes(program, schedule)
        self.waiting = program.scratch(np.intp, BAND)
        self.starts, self.ends = (program.scratch(np.float32, self.groups * PANEL) for _ in range(2))
        # For each member of the rows that take turns:
        self.members = program.scratch(np.intp, _TURNS)
        self.held = program.scratch(np.float32, _TURNS * PANEL)
        self.tops = program.scratch(np.float32, _TURNS * self.faces * PANEL)
        self.terms = program.scratch(np.float32, _TURNS * len(self.unit.phases) * self.groups * PANEL)

    def waiting_row(self, number: Value) -> Value:
        return (self.waiting + number).load()

    def run(self, rows: Value, staged: Value, scalars: _ByRow, lanes: Pointer, slot: _ByRow) -> Value:
        """Advance Dst for each row that the guard allows, and return how many are left waiting.

        The rows' scalars have been staged, from the place `staged` on. Dst is in paired order.
        """
        program, left, can_shift = self.program, Variable(rows), self.can_shift
        with program.loop(0, rows) as row:
            (self.waiting + row).store(row)
        self.lanes.fill_exponents(lanes)
        with program.when(rows > _FEW_ROWS):
            self.lanes.fill_slices(lanes)

        def defer(row: Value) -> None:  # the list shrinks, so this overwrites only what has been read
            (self.waiting + left.value).store(row)
            left.value += 1

        with program.loop(0, 1 + can_shift) as attempt, program.when(left.value > 0):
            is_shifted = (attempt > 0) & can_shift
            with program.when(is_shifted, likely=False):
                self.lanes.fill_exponents(lanes, _SHIFT // 2)
                self.lanes.fill_slices(lanes, _SHIFT // 2)
            count, left.value = left.value, rows.like(0)
            with program.loop(0, count, _TURNS) as first:
                members = Variable(rows.like(0))
                with program.loop(first, minimum(first + _TURNS, count)) as number:
                    row, member = self.waiting_row(number), members.value
                    with program.when(is_shifted, likely=False):
                        self.scalars.fill(self.spare, scalars(row), _SHIFT // 2)
                    place = where(is_shifted, self.spare, staged + row)
                    fails = self._find_tops(member, place) | self._hold(member, slot(row), is_shifted)
                    with program.when(fails, likely=False):
                        defer(row)
                    with program.when(~fails, likely=True):
                        has_slices = is_shifted | (rows > _FEW_ROWS)
                        with program.when(has_slices):
                            self._make_terms(member, place)
                        with program.when(~has_slices):
                            self._make_terms_as_read(member, place, lanes)
                        (self.members + member).store(row)
                        members.value += 1
                fails = self._add_terms(members.value, is_shifted)
                with program.loop(0, members.value) as member:
                    row = (self.members + member).load()
                    with program.when(fails, likely=False):
                        defer(row)
                    with program.when(~fails, likely=True):
                        self._release(member, slot(row), is_shifted)
        return left.value

    def _top(self, member: Value, face: Index) -> Pointer:
        return self.tops + (face * _TURNS + member) * PANEL

    def _term(self, member: Value, phase: Index, group: Index) -> Pointer:
        return self.terms + (((phase - self.unit.phases.start) * self.groups + group) * _TURNS + member) * PANEL

    def _find_tops(self, member: Value, place: Value) -> Value:
        """Each face's top, and the constants that its groups' sums start from. Returns whether any is out of range."""
        program, zeros = self.program, max(2 * (self.unit.source_emin - 1), _ZERO_GROUP)
        guard = Guard(program)
        with program.loop(0, self.faces) as face:
            tops = []
            for group in (2 * face, 2 * face + 1):
                pairs = zip(self.scalars.group_exponents(place, group), self.lanes.group_exponents(group), strict=True)
                exponent = reduce(maximum, (x + y for x, y in pairs))
                guard.at_most(exponent, _LARGEST + BIAS)
                guard.at_least(exponent.view(np.uint16), _LEAST_GROUP + BIAS)  # those of zeros are negative, and pass
                tops.append(maximum(exponent, zeros + BIAS) << BF16.fraction_bits)
                start = paired(tops[-1] | int((_START - 1) * 2**BF16.fraction_bits))
                (self.starts + group * PANEL).store(start)
                # For a 16-bit Dst the sum is stretched, and one place more is taken away. That leaves a quarter over.
                end = start.bits + ((SUM_SHIFT << FP32.fraction_bits) + (self.unit.dst != FP32))
                (self.ends + group * PANEL).store(end.view(np.float32))
            self._top(member, face).store(paired(maximum(*tops)))
        return guard.failed()

    def _make_terms(self, member: Value, place: Value) -> None:
        """The phases that use one slice of the lanes share its loads, and their sums just fill AVX2's registers."""
        for number in sorted(set(map(self.lanes.slice_of, self.unit.phases))):
            phases = [phase for phase in self.unit.phases if self.lanes.slice_of(phase) == number]
            with self.program.loop(0, self.groups) as group:
                starts = dict.fromkeys(phases, (self.starts + group * PANEL).load(PANEL))
                for phase, total in self._sums(place, group, starts, self.lanes.stored).items():
                    term = self._as_term(total, 0, (self.ends + group * PANEL).load(PANEL), phase)
                    self._term(member, phase, group).store(term)

    def _make_terms_as_read(self, member: Value, place: Value, source: Pointer) -> None:
        """Here all the phases share the cutting of the lanes, so there are registers for half a panel."""
        drops = {phase: self.lanes.drop(self.lanes.slice_of(phase)) for phase in self.unit.phases}
        with self.program.loop(0, 2) as half, self.program.loop(0, self.groups) as group:
            # Memory would be waited for.
            (source + (4 * self.groups + half * self.groups + group) * (GROUP * PANEL // 2)).prefetch(
                GROUP * PANEL // 2
            )
            start = load_half(self.starts + group * PANEL, half)
            starts = {phase: quick.shifted_down(start, drop) for phase, drop in drops.items()}
            for phase, total in self._sums(place, group, starts, partial(self.lanes.cut_half, source, half)).items():
                term = self._as_term(total, drops[phase], load_half(self.ends + group * PANEL, half), phase)
                store_half(self._term(member, phase, group), half, term)

    def _sums(
        self, place: Value, group: Value, starts: dict[int, Value], lanes: Callable[[Value, int], Sequence[Value]]
    ) -> dict[int, Value]:
        """Add a group's products to each phase's start. `lanes` gives the slices at one k of a group."""
        totals = dict(starts)
        for k in range(GROUP):
            slices = lanes(group, k)
            for phase, total in totals.items():
                scalar = self.scalars.slice(place, phase, group, k)
                totals[phase] = multiply_add(scalar, slices[self.lanes.slice_of(phase)], total)
        return totals

    def _as_term(self, total: Value, drop: int, end: Value, phase: int) -> Value:
        """Scale a sum back up, and take away the constant that it started from."""
        scale = 2.0 ** (SUM_SHIFT + drop)
        if self.unit.dst == FP32:
            return multiply_add(total, scale, -end)
        term = fma(total, scale * _STRETCH, -end)
        if self.unit.dst == FP16:  # which drops a term whose top is below its range
            return where(end < 2.0 ** (FP16.emin + dropped_bits(phase) + SUM_SHIFT), 0.0, term)
        return term

    def _hold(self, member: Value, slot: Pointer, is_shifted: Value) -> Value:
        """Take up one row's Dst. Returns whether it is out of range."""
        dst = Variable(slot.load(PANEL))
        (slot + PANEL).prefetch(PANEL)
        size, bias = abs(dst.value).view(np.uint32), is_shifted.astype(np.uint32) * _SHIFT + FP32.emax
        least, largest = ((bias + x) << FP32.fraction_bits for x in (max(_ZERO_GROUP, self.unit.dst.emin), _LARGEST))
        with self.program.when(is_shifted, likely=False):
            dst.value = where(size.equals(0), 0.0, quick.shifted_down(dst.value, _SHIFT))
        (self.held + member * PANEL).store(dst.value * 2.0 ** dropped_bits(self.unit.phases[0]))
        return ((_folded(size, maximum) > largest) | (_folded(size - 1, minimum) < least - 1)).any()  # zero wraps round

    def _release(self, member: Value, slot: Pointer, is_shifted: Value) -> None:
        """A Dst that is saturated overflows here, to the bits of infinity, as it should."""
        exponent = is_shifted.astype(np.int32) * _SHIFT - dropped_bits(self.unit.phases[-1])
        slot.store((self.held + member * PANEL).load(PANEL) * power_of_two(exponent, FP32))

    def _add_terms(self, members: Value, is_shifted: Value) -> Value:
        """Run the step's instructions on the held rows. Returns whether any needs the general form."""
        program, phases = self.program, self.unit.phases
        guard = Guard(program)
        for saturates in (False, True)[: 1 + self.can_shift]:
            with (
                program.when(is_shifted.equals(saturates), likely=not saturates),
                program.loop(phases.start, phases.stop) as phase,
                program.loop(0, members) as member,
            ):
                held, drop = self.held + member * PANEL, dropped_bits(phase)
                dst, limit = held.load(PANEL), power_of_two(drop + (FP32.emax + 1 - _SHIFT), FP32)
                if len(phases) > 1:
                    dst *= power_of_two(drop - dropped_bits(maximum(phase - 1, phases.start)), FP32)
                for face in range(self.faces):
                    first, second = (self._term(member, phase, 2 * face + i).load(PANEL) for i in range(2))
                    top = larger_size(self._top(member, face).load(PANEL), binade(dst))
                    dst = self._sum((first, second), dst, top, drop, guard)
                    dst = maximum(minimum(dst, limit), -limit) if saturates else dst
                held.store(dst)
        return guard.failed()

    def _sum(self, terms: tuple[Value, Value], dst: Value, top: Value, drop: Value, guard: Guard) -> Value:
        unit = self.unit
        if unit.dst == FP32:
            total = quick.sum_in_fp32(terms, dst, top)
            if unit.renormalisation_fault:
                guard.at_most(total.view(np.uint32), 2**32 - 2)  # that is, not -1
            return quick.round_to_fp32(total) * (top * 2.0**-FP32.fraction_bits)
        result = quick.add_to_16_bits(unit, terms, dst, top)
        if unit.dst == FP16:
            size = abs(result) * power_of_two(-drop, FP32)
            guard.at_most(size.bits, int(np.float32(FP16.largest).view(np.int32)))
            return where(size < 2.0**FP16.emin, 0.0, result)
        return result
