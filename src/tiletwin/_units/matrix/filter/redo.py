"""The second pass: the unit's own arithmetic for scattered outputs.

The direct kernel puts neighbouring columns in its lanes. Here each output's products lie along the lanes instead, and
a tree of shuffles turns their sums back into one lane for each output, where the rule's quick form takes over.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._simd import (
    Buffer,
    CompiledKernel,
    Emitter,
    Guard,
    Pointer,
    Value,
    Variable,
    columns,
    joined,
    maximum,
    minimum,
    picked,
    where,
)
from tiletwin._units.matrix.filter.bound import LINE
from tiletwin._units.matrix.filter.estimate import WHOLE_LINE
from tiletwin._units.matrix.kernels.multiply import is_past_quick
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, Packed, aligned_empty

_LANES = 16
"""Outputs under one tree, and blocks in a stretch of k."""
_SHARING = 4
"""Outputs that share their loads from a row of a. Each row's list is padded to a multiple."""
_TOGETHER = 32
"""Outputs that take each block together, so that the wait for one's scale is filled with the others' work."""
_PANELS = 8
"""A stretch of so many stays in the second-level cache."""
_SKEW = 16
"""Keeps columns from lying a power of two apart."""


class _Work(NamedTuple):
    """A stretch of the operands laid along k, and the list of outputs. Exponents lie by (place in block, block)."""

    a_exponents: Buffer
    b: Buffer
    b_exponents: Buffer
    rows: Buffer
    columns: Buffer
    sums: Buffer


def _across_lanes(vectors: Sequence[Value]) -> Value:
    """One lane for each of 16 vectors, or for each half of 8. The cheapest shuffles come where there are the most."""
    half = _LANES // 2
    if len(vectors) == _LANES:
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [_folded(x, y, 2 * half, range(half)) for x, y in pairs]
    for span, pattern in ((4, (0, 4, 1, 5)), (4, (0, 1, 4, 5)), (8, range(4))):
        vectors = [_folded(x, y, span, pattern) for x, y in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _folded(x: Value, y: Value, span: int, pattern: Sequence[int]) -> Value:
    """In each span of lanes, add the halves of x and those of y. `pattern` says where the lower halves go."""
    if len(pattern) < span:
        pattern = [*pattern, *(at + span for at in pattern)]
    lower = [first + at % span + at // span * _LANES for first in range(0, _LANES, span) for at in pattern]
    return picked(x, y, lower) + picked(x, y, (at + span // 2 for at in lower))


@dataclass(frozen=True)
class _Redo(CompiledKernel):
    unit: Unit

    def emit(
        self,
        program: Emitter,
        a: Buffer,
        a_exponents: Buffer,
        b: Buffer,
        b_exponents: Buffer,
        undecided: Buffer,
        acc: Buffer,
        *spare: Buffer,
    ) -> None:
        work, block = _Work(*spare), self.unit.block
        batches, rows, depth = a.shape
        with program.loop(0, batches) as batch, program.loop(0, b.shape[1], _PANELS) as first:
            panels = minimum(b.shape[1] - first, _PANELS)
            masks = Buffer(undecided.at(batch) + first, (rows, panels), undecided.byte_strides[1:])
            count = _list_outputs(program, masks, work)

            @contextmanager
            def each_output() -> Iterator[tuple[Value, Pointer, Pointer]]:
                with program.loop(0, count) as at:
                    row, column = work.rows.at(at // _SHARING).load(), work.columns.at(at).load()
                    yield at, acc.at(batch, row) + (first * PANEL + column), masks.at(row, column // PANEL)

            with each_output() as (at, slot, _):
                work.sums.at(at).store(slot.load())
            with program.when(count > 0), program.loop(0, depth, _LANES * block) as start:
                blocks = minimum((depth - start) // block, _LANES)
                with program.loop(0, rows) as row:
                    (a_exponents.at(batch, row + 2) + start).prefetch(_LANES * block)
                    self._turn_row(program, a_exponents.at(batch, row) + start, blocks, work.a_exponents.at(row))
                with program.loop(0, panels) as panel:
                    values, exponents = (x.at(batch, first + panel) + start * PANEL for x in (b, b_exponents))
                    self._turn_panel(program, values, exponents, blocks, panel * PANEL, work)
                left = Buffer(a.at(batch) + start, a.shape[1:], a.byte_strides[1:])
                with program.loop(0, count, _TOGETHER) as at:
                    self._advance(program, left, work, at, blocks)
            with each_output() as (at, slot, mask):
                slot.store(total := work.sums.at(at).load())
                with program.when(total.is_nan(), likely=False):
                    mask.store(mask.load().like(WHOLE_LINE))

    def _block_starts(self, blocks: Value) -> list[Value]:
        """In a short stretch, the last block stands in for those that are missing."""
        return [minimum(blocks - 1, number) * self.unit.block for number in range(_LANES)]

    def _turn_row(self, program: Emitter, doubled: Pointer, blocks: Value, target: Pointer) -> None:
        starts = self._block_starts(blocks)
        with program.loop(0, self.unit.block, 4) as place:
            for i, words in enumerate(columns([(doubled + (start + place)).load(4) for start in starts])):
                (target + (place + i) * _LANES).store(words.astype(np.int16))

    def _turn_panel(
        self, program: Emitter, values: Pointer, exponents: Pointer, blocks: Value, first: Value, work: _Work
    ) -> None:
        with program.loop(0, blocks * self.unit.block, LINE) as k, program.loop(0, PANEL, 4) as column:
            for i, line in enumerate(columns([(values + ((k + j) * PANEL + column)).load(4) for j in range(LINE)])):
                (work.b.at(first + column + i) + k).store(line)
        starts = self._block_starts(blocks)
        with program.loop(0, self.unit.block) as place, program.loop(0, PANEL, 8) as column:
            pairs = [(exponents + ((start + place) * PANEL + column)).load(8).regrouped(np.int32) for start in starts]
            for i, words in enumerate(columns(pairs)):
                for j, half in enumerate((words, words >> 16)):
                    (work.b_exponents.at(first + column + 2 * i + j) + place * _LANES).store(half.astype(np.int16))

    def _largest_exponents(self, program: Emitter, work: _Work, first: Value) -> Pointer:
        """By (pair of blocks, output), with the pair in the halves of a word."""
        by_output = program.scratch(np.int32, _TOGETHER * _LANES // 2)
        by_block = program.scratch(np.int32, _TOGETHER * _LANES // 2)
        with program.loop(0, _TOGETHER, _SHARING) as at:
            row = work.a_exponents.at(work.rows.at((first + at) // _SHARING).load())
            for i in range(_SHARING):
                column = work.b_exponents.at(work.columns.at(first + at + i).load())
                places = range(0, self.unit.block * _LANES, _LANES)
                largest = reduce(maximum, ((row + k).load(_LANES) + (column + k).load(_LANES) for k in places))
                (by_output + (at + i) * (_LANES // 2)).store(largest.regrouped(np.int32))
        with program.loop(0, _TOGETHER, _LANES) as at, program.loop(0, _LANES // 2, 4) as pair:
            quads = [(by_output + ((at + i) * (_LANES // 2) + pair)).load(4) for i in range(_LANES)]
            for i, words in enumerate(columns(quads)):
                (by_block + ((pair + i) * _TOGETHER + at)).store(words)
        return by_block

    def _advance(self, program: Emitter, a: Buffer, work: _Work, first: Value, blocks: Value) -> None:
        """Take some outputs through a stretch. If the quick form fails them, they are NaN from then on."""
        step, exponents = self.unit.rule.step(program, self.unit), self._largest_exponents(program, work, first)
        scales, units = program.scratch(np.float32, _TOGETHER), program.scratch(np.int32, _TOGETHER)
        rows, offsets = program.scratch(np.intp, _TOGETHER // _SHARING), program.scratch(np.intp, _TOGETHER)
        count = _TOGETHER // _SHARING
        rows.store(work.rows.at(first // _SHARING).load(count) * (a.byte_strides[0] // 4))
        offsets.store(work.columns.at(first).load(_TOGETHER) * (work.b.byte_strides[0] // 4))

        def run_block(c: Value, number: Value) -> Value:
            def add_products(part: range, scale: Value, start: Value) -> Value:
                scales.store(scale)
                k = number * self.unit.block + part.start
                with program.loop(0, _TOGETHER, _LANES) as at:
                    lines = [(a.start + k) + (rows + (at // _SHARING + i // _SHARING)).load() for i in range(_LANES)]
                    sides = [(x, (work.b.start + k) + (offsets + (at + i)).load()) for i, x in enumerate(lines)]
                    (units + at).store(_truncated_sums(sides, len(part), scales + at))
                return start + units.load(_TOGETHER).frozen()

            pairs = (exponents + number // 2 * _TOGETHER).load(_TOGETHER)
            exponent = (pairs >> (number % 2 * 16).astype(np.int32)).astype(np.int16)
            return step.quick_block(exponent, add_products, c, guard)

        before = work.sums.at(first).load(_TOGETHER)
        has_failed = (before.is_nan() | is_past_quick(before)).any()
        guard = Guard(program)
        after = program.fold(before, 0, blocks, 1, run_block)
        work.sums.at(first).store(where(has_failed | guard.failed(), np.nan, after))


def _truncated_sums(operands: Sequence[tuple[Pointer, Pointer]], count: int, scales: Pointer) -> Value:
    """For each of 16 pairs of lines, the sum of its first `count` products, each scaled and truncated."""
    lanes = LINE if count % _LANES else _LANES  # two outputs may share a vector
    groups = [range(first, _LANES, lanes) for first in range(lanes)]

    def terms(i: int, k: int) -> Value:
        a, b = operands[i]
        return ((a + k).load(lanes) * (b + k).load(lanes) * (scales + i).load()).astype(np.int32)

    vectors = [
        reduce(Value.__add__, (joined([terms(i, k) for i in group]) for k in range(0, count, lanes)))
        for group in groups
    ]
    return _across_lanes(vectors)


def _list_outputs(program: Emitter, masks: Buffer, work: _Work) -> Value:
    """List them row by row, and return how many there are. Padding repeats the last one."""
    rows, panels = masks.shape
    count = Variable(rows.like(0))

    def append(row: Value, column: Value) -> None:
        work.rows.at(count.value // _SHARING).store(row)
        work.columns.at(count.value).store(column)
        count.value += 1

    def pad(multiple: int) -> None:
        with program.loop(0, (0 - count.value) & (multiple - 1)):
            last = count.value - 1
            append(work.rows.at(last // _SHARING).load(), work.columns.at(last).load())

    with program.loop(0, rows) as row:
        with program.loop(0, panels) as panel:
            mask = masks.at(row, panel).load()
            left = Variable(where(mask.equals(WHOLE_LINE), 0, mask))
            with program.loop(0, left.value.count_ones().astype(np.intp)):
                append(row, panel * PANEL + left.value.trailing_zeros().astype(np.intp))
                left.value &= left.value - 1
        pad(_SHARING)
    pad(_TOGETHER)
    return count.value


def redo(unit: Unit, undecided: Array, a: Packed, b: Packed, acc: Array) -> None:
    """Chain instructions from and into the outputs of `acc` that `undecided` has a bit for.

    Lines marked as whole are left alone, and a line that is beyond the quick form is marked so.
    """
    rows, stretch = a.values.shape[1], _LANES * unit.block
    width = min(b.values.shape[1], _PANELS) * PANEL
    most = rows * width + _TOGETHER
    _Redo.of(unit)(
        *a,
        *b,
        undecided,
        acc,
        aligned_empty((rows, stretch), np.int16),
        aligned_empty((width, stretch + _SKEW), np.float32),
        aligned_empty((width, stretch + 2 * _SKEW), np.int16),
        np.empty(most // _SHARING, np.intp),
        np.empty(most, np.intp),
        np.empty(most, np.float32),
    )
