"""One pass from an array, as it lies in memory, to its packed form."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16, FP32, Format
from tiletwin._simd import Buffer, CompiledKernel, Emitter, Pointer, Value, columns, minimum, where
from tiletwin._units.layout.codes import code_type
from tiletwin._units.layout.in_place import run_of, store_turned
from tiletwin._units.panels import PANEL, Packed, Side

SOURCES = {fmt.storage: fmt for fmt in (FP32, BF16, FP16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)}
"""The types of array that a packer reads."""
_CODE_TYPES = {dtype: code_type(fmt) for dtype, fmt in SOURCES.items()}
_LINE_BYTES = 64
_LINE_WORDS = _LINE_BYTES // 4
_ROWS_TOGETHER = 4
"""Rows of b that are read side by side, so that each panel is written in runs."""
_LINES_AHEAD = 3
_TURNED_ROWS = 4096
"""So much of a panel stays in the cache while it is filled, a few columns at a time."""

_Put = Callable[[Value, Value, Value], None]


def _load(program: Emitter, start: Pointer, count: Value, lanes: int) -> Value:
    """As many as `count` elements, and then zeros."""
    spare, is_whole = program.scratch(start.dtype, lanes), count >= lanes
    with program.when(~is_whole, likely=False):
        spare.store(program.constant(0, start.dtype, lanes))
        with program.loop(0, count) as lane:
            (spare + lane).store((start + lane).load())
    return start.or_else(is_whole, spare).load(lanes)


def _store(program: Emitter, start: Pointer, count: Value, x: Value) -> None:
    """The first `count` lanes."""
    spare, is_whole = program.scratch(x.dtype, x.lanes), count >= x.lanes
    start.or_else(is_whole, spare).store(x)
    with program.when(~is_whole, likely=False), program.loop(0, count) as lane:
        (start + lane).store((spare + lane).load())


@dataclass(frozen=True)
class Packer(CompiledKernel):
    """A unit's subclass says what becomes of each value."""

    side: Side
    source: Format
    is_turned: bool
    """Whether the source's neighbours in memory lie along its middle axis, as those of a transposed matrix do."""

    def convert(self, program: Emitter, codes: Value) -> list[Value]:
        """The packed values for these codes of the source, and then their exponents if the unit reads any."""
        raise NotImplementedError

    @classmethod
    def fill(cls, side: Side, x: Array, target: Packed, *fields: Hashable) -> None:
        """Pack (batch, row, k) or (batch, k, column), with zeros up to the target's size. `fields` are a subclass's."""
        is_turned = x.strides[2] != x.itemsize and x.shape[2] > 1
        if (is_turned and x.strides[1] != x.itemsize) or not x.flags.aligned:
            x, is_turned = x.copy(), False
        cls.of(side, SOURCES[x.dtype], is_turned, *fields)(x.view(_CODE_TYPES[x.dtype]), *target)

    def emit(self, program: Emitter, source: Buffer, *targets: Buffer) -> None:
        shape = targets[0].shape
        height, width = (shape[2], shape[1] * PANEL) if self.side else shape[1:]
        with program.loop(0, shape[0]) as batch:

            def put(row: Value, column: Value, codes: Value) -> None:
                for target, x in zip(targets, self.convert(program, codes), strict=False):
                    if self.side:
                        (target.at(batch, column // PANEL) + row * PANEL).store(x)
                    else:
                        _store(program, target.at(batch, row) + column, width - column, x)

            matrix = Buffer(source.at(batch), source.shape[1:], source.byte_strides[1:])
            if not self.is_turned:
                self._read_straight(program, matrix, height, width, put)
            elif self.side and targets[0].start.dtype.itemsize < 4:
                self._narrow_and_turn(
                    program, matrix, Buffer(targets[0].at(batch), shape[1:], targets[0].byte_strides[1:])
                )
            else:
                self._read_turned(program, matrix, height, width, put)

    def _narrow_and_turn(self, program: Emitter, matrix: Buffer, target: Buffer) -> None:
        """Codes are turned in fewer steps than their sources would be."""
        (panels, height, _), dtype = target.shape, target.start.dtype
        run = run_of(dtype)
        spare, edge = program.scratch(dtype, run * PANEL), program.scratch(matrix.start.dtype, run * run // 2)
        with (
            program.loop(0, panels) as panel,
            program.loop(0, height, _TURNED_ROWS) as first,
            program.loop(0, PANEL, run // 2) as left,
            program.loop(first, minimum(first + _TURNED_ROWS, height), run) as top,
        ):
            column = panel * PANEL + left
            is_inside = (column + run // 2 <= matrix.shape[1]) & (top + run <= matrix.shape[0])
            with program.when(~is_inside, likely=False), program.loop(0, run // 2) as lane:
                count = where(column + lane < matrix.shape[1], matrix.shape[0] - top, 0)
                (edge + lane * run).store(_load(program, matrix.at(0, column + lane) + top, count, run))
            start = (matrix.at(0, column) + top).or_else(is_inside, edge)
            step = where(is_inside, matrix.byte_strides[1] // edge.dtype.itemsize, run)
            lines = [self.convert(program, (start + step * i).load(run))[0] for i in range(run // 2)]
            rows, is_whole = target.at(panel) + top * PANEL + left, top + run <= height
            store_turned(lines, rows.or_else(is_whole, spare))
            with program.when(~is_whole, likely=False), program.loop(0, height - top) as row:
                (rows + row * PANEL).store((spare + row * PANEL).load(run // 2))

    def _read_straight(self, program: Emitter, matrix: Buffer, height: Value, width: Value, put: _Put) -> None:
        together = _ROWS_TOGETHER if self.side else 1
        with (
            program.loop(0, height, together) as top,
            program.loop(0, width, PANEL) as column,
            program.loop(top, minimum(top + together, height)) as row,
        ):
            if self.side:
                (matrix.at(row + together) + column).prefetch(PANEL)
            count = where(row < matrix.shape[0], matrix.shape[1] - column, 0)
            put(row, column, _load(program, matrix.at(row) + column, count, PANEL))

    def _read_turned(self, program: Emitter, matrix: Buffer, height: Value, width: Value, put: _Put) -> None:
        """One cache line of each of 32 columns at a time. It is transposed as 32-bit words, whatever they hold."""
        dtype = matrix.start.dtype
        line, in_word = _LINE_BYTES // dtype.itemsize, 4 // dtype.itemsize
        lines, words = (program.scratch(np.uint32, PANEL * _LINE_WORDS) for _ in range(2))
        with program.loop(0, width, PANEL) as column, program.loop(0, height, line) as top:
            # Columns are often a power of two apart, and would drive each other out of the cache if read in place.
            with program.loop(0, PANEL) as lane:
                start = matrix.at(0, column + lane) + top
                (start + _LINES_AHEAD * line).prefetch(line)
                count = where(column + lane < matrix.shape[1], matrix.shape[0] - top, 0)
                (lines + lane * _LINE_WORDS).store(_load(program, start, count, line).regrouped(np.uint32))
            with program.loop(0, _LINE_WORDS, 4) as first, program.loop(0, PANEL, 16) as half:
                quads = [(lines + (half + lane) * _LINE_WORDS + first).load(4) for lane in range(16)]
                for number, across in enumerate(columns(quads)):
                    (words + (first + number) * PANEL + half).store(across)
            with program.loop(0, minimum(height - top, line)) as row:
                shift = (row % in_word * (8 * dtype.itemsize)).astype(np.uint32)
                put(top + row, column, ((words + row // in_word * PANEL).load(PANEL) >> shift).astype(dtype))
