"""The first pass: ordinary multiply-adds, and for each output whether they settle its rounding."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiletwin._formats.catalogue import Format, Rounding
from tiletwin._formats.rounding import round_float
from tiletwin._simd import Buffer, CompiledKernel, Emitter, Pointer, Value, Variable, minimum, multiply_add, where
from tiletwin._units.matrix.filter.bound import Bound, is_extreme, magnitude
from tiletwin._units.panels import PANEL

WHOLE_LINE = 2**PANEL - 1
"""The mask of a line, which is one row against one panel, that is left to the direct kernel."""
_ROWS = 6
"""With two vectors each, their sums fill twelve of the sixteen registers."""
_BAND = 8 * _ROWS
_STRETCH = 128

# What a line costs, in redone outputs.
_DIRECT_COST = 23
_ESTIMATE_COST = 6
_STAKE = 48
"""The filter gives up once it has lost this part of what the direct kernel would take."""


class NextRounding(NamedTuple):
    fmt: Format
    rounding: Rounding

    def bits(self, x: Value) -> Value:
        """With no upper limit, so that it is monotone. Overflow is settled from this value alone."""
        return round_float(x, self.fmt.fraction_bits, self.fmt.emin, self.rounding).bits


class _Band(NamedTuple):
    """Scratch memory for some rows against one panel."""

    totals: Pointer
    magnitudes: Pointer
    earlier_slices: Pointer


@dataclass(frozen=True)
class FirstPass(CompiledKernel):
    """`sums` holds c. Decided outputs get their estimate, and the others a bit in `undecided` and keep their c."""

    bound: Bound
    then: NextRounding
    lanes: int
    """Two of the processor's vectors. No result depends on it."""

    def emit(
        self,
        program: Emitter,
        a: Buffer,
        b: Buffer,
        cuts: Buffer,
        addend: Buffer,
        sums: Buffer,
        undecided: Buffer,
        row_norms: Buffer,
    ) -> None:
        batches, rows, depth = a.shape
        panels = b.shape[1]
        band = _Band(*(program.scratch(np.float32, _BAND * PANEL) for _ in _Band._fields))
        column_norms = program.scratch(np.float32, PANEL)
        margin = self.bound.margin(depth // self.bound.block + cuts.shape[0])
        credit = Variable(batches * rows * panels * _DIRECT_COST // _STAKE + 1)
        with program.loop(0, batches) as batch, program.loop(0, panels) as panel, program.when(credit.value > 0):
            left, right = Buffer(a.at(batch), a.shape[1:], a.byte_strides[1:]), b.at(batch, panel)
            with program.when(panel.equals(0)), program.loop(0, rows) as row:
                row_norms.at(row).store(self.bound.row_norm(program, left.at(row), depth))
            with program.loop(0, PANEL, self.lanes) as first:
                (column_norms + first).store(self.bound.column_norms(program, right + first, depth, self.lanes))
            with program.loop(0, rows, _BAND) as top, program.when(credit.value > 0):
                count = minimum(rows - top, _BAND)
                with program.loop(0, _BAND) as row:
                    c = (sums.at(batch, top + minimum(row, count - 1)) + panel * PANEL).load(PANEL)
                    (band.totals + row * PANEL).store(c)
                    (band.magnitudes + row * PANEL).store(where(is_extreme(c), np.nan, magnitude(c)))
                    (band.earlier_slices + row * PANEL).store(c.like(0))
                self._add_slices(program, left, top, count, right, cuts, band)
                with program.loop(0, count) as row:
                    outputs, added = (x.at(batch, top + row) + panel * PANEL for x in (sums, addend))
                    norms = row_norms.at(top + row).load() * column_norms.load(PANEL)
                    radius = ((band.magnitudes + row * PANEL).load(PANEL) * self.bound.of_totals + norms) * margin
                    mask = self._decide((band.earlier_slices + row * PANEL).load(PANEL), radius, added, outputs)
                    cost = minimum(mask.count_ones().astype(np.intp), _DIRECT_COST)
                    undecided.at(batch, top + row, panel).store(where(cost < _DIRECT_COST, mask, WHOLE_LINE))
                    credit.value += _DIRECT_COST - _ESTIMATE_COST - cost

    def _decide(self, estimate: Value, radius: Value, addend: Pointer, outputs: Pointer) -> Value:
        low, high = (self.then.bits(end + addend.load(PANEL)) for end in (estimate - radius, estimate + radius))
        is_decided = low.equals(high)
        outputs.store(where(is_decided, estimate, outputs.load(PANEL)))
        return where(radius.is_nan().any(), WHOLE_LINE, (~is_decided).as_mask())

    def _add_slices(
        self, program: Emitter, a: Buffer, top: Value, count: Value, panel: Pointer, cuts: Buffer, band: _Band
    ) -> None:
        block = self.bound.block
        stretch = max(_STRETCH // block, 1) * block
        with program.loop(0, cuts.shape[0] - 1) as number:
            first, last = cuts.at(number).load(), cuts.at(number + 1).load()
            with program.loop(first, last, stretch) as start, program.loop(0, count, _ROWS) as row:
                # Past the last row it is merely done again.
                lines = [a.at(top + minimum(row + i, count - 1)) + start for i in range(_ROWS)]
                with (
                    program.loop(0, PANEL, self.lanes) as column,
                    program.loop(0, minimum(last - start, stretch), block) as k,
                ):
                    parts = self._block_sums(program, [x + k for x in lines], panel + ((start + k) * PANEL + column))
                    for i, part in enumerate(parts):
                        _accumulate(band.totals, band.magnitudes, (row + i) * PANEL + column, part)
            with program.loop(0, count * PANEL, PANEL) as at:
                total = (band.totals + at).load(PANEL)
                _accumulate(band.earlier_slices, band.magnitudes, at, total)
                (band.totals + at).store(total.like(0))

    def _block_sums(self, program: Emitter, rows: list[Pointer], columns: Pointer) -> list[Value]:
        """Starting afresh keeps the roundings as small as the products, however large the total is."""
        sums = [row.load() * columns.load(self.lanes) for row in rows]
        for k in range(1, self.bound.block):
            right = (columns + k * PANEL).load(self.lanes)
            sums = [multiply_add((row + k).load(), right, total) for row, total in zip(rows, sums, strict=True)]
        return sums


def _accumulate(totals: Pointer, magnitudes: Pointer, at: Value, part: Value) -> None:
    total = (totals + at).load(part.lanes) + part
    (totals + at).store(total)
    (magnitudes + at).store((magnitudes + at).load(part.lanes) + magnitude(total))
