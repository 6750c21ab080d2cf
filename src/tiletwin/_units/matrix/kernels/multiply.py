"""The loops around a rule: batches, panels, stretches of k, and rows."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._simd import Buffer, CompiledKernel, Emitter, Guard, Pointer, Value, Variable, minimum, where
from tiletwin._units.layout.in_place import panel_rows
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, QUICK_TOP, Operands, Step
from tiletwin._units.matrix.reading import Reading
from tiletwin._units.matrix.rules.fma import FmaStep
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, Packed

# This much of a panel stays in the first-level cache while the rows pass over it. It is also the work that
# is done again, in the general form, when a quick form's guard fails.
STRETCH = 128


def _step(program: Emitter, unit: Unit) -> Step:
    if unit.exact_round and (unit.exact_align or not unit.aligns):
        return FmaStep(program, unit)
    return unit.rule.step(program, unit)


@dataclass(frozen=True)
class _Multiply(CompiledKernel):
    unit: Unit

    def emit(
        self,
        program: Emitter,
        a: Buffer,
        a_exponents: Buffer,
        b: Buffer,
        b_exponents: Buffer,
        acc: Buffer,
        *wanted: Buffer,
    ) -> None:
        step = _step(program, self.unit)
        stretch = max(STRETCH // step.length, 1) * step.length
        is_real = not (self.unit.exact_align or self.unit.exact_round)
        has_codes = b.start.dtype.kind == "u"
        is_quick = step.has_quick_form and is_real and np.float64 not in (a.start.dtype, b.start.dtype)
        batches, rows, depth = a.shape
        with (
            program.loop(0, batches) as batch,
            program.loop(0, b.shape[1]) as panel,
            program.loop(0, depth, stretch) as start,
        ):
            length = minimum(depth - start, stretch)
            lanes = [x.at(batch, panel) + start * PANEL for x in (b, b_exponents)]
            if has_codes:
                codes = panel_rows(program, b, batch, panel, start, length, stretch)
                lanes = [program.scratch(dtype, stretch * PANEL) for dtype in (np.float32, np.int16)]
                Reading.of(self.unit, 1).unpack(program, codes, length, *lanes)
            with (
                program.loop(0, rows) as row,
                program.when(wanted[0].at(batch, row, panel).load() > 0) if wanted else nullcontext(),
            ):
                operands = Operands(a.at(batch, row) + start, a_exponents.at(batch, row) + start, *lanes)
                # Rows lie too far apart for the processor to foresee the next one.
                (a.at(batch, row + 1) + start).prefetch(stretch)
                (a_exponents.at(batch, row + 1) + start).prefetch(stretch)
                (acc.at(batch, row + 1) + panel * PANEL).prefetch(PANEL)
                slot = acc.at(batch, row) + panel * PANEL
                if is_quick:
                    with program.when(_try_quick(program, step, operands, length, slot), likely=False):
                        _run_general(program, step, operands, length, slot)
                else:
                    _run_general(program, step, operands, length, slot)


def is_past_quick(acc: Value) -> Value:
    size = abs(acc)
    return (size > 2.0**QUICK_TOP) | ((size < 2.0**QUICK_BOTTOM) & (size > 0))


def _try_quick(program: Emitter, step: Step, operands: Operands, length: Value, slot: Pointer) -> Value:
    """Run the quick form and store its result if that is valid. Returns whether work remains."""
    before = slot.load(PANEL)
    remains = Variable(program.constant(False, np.bool_))
    with program.when((~before.is_nan()).any(), likely=True):  # a masked row soon is all NaN, and stays so
        # Finite products cannot change a non-finite accumulator, so those lanes can sit this out.
        start = where(before.is_finite(), before, 0.0)
        out_of_range = is_past_quick(start).any()
        guard = Guard(program)
        after = program.fold(start, 0, length, step.length, lambda acc, k: step.quick(operands.after(k), acc, guard))
        remains.value = out_of_range | guard.failed()
        with program.when(~remains.value, likely=True):
            before = slot.load(PANEL)  # loading it again frees its registers for the loop
            slot.store(where(before.is_finite(), after, before))
    return remains.value


def _run_general(program: Emitter, step: Step, operands: Operands, length: Value, slot: Pointer) -> None:
    before = slot.load(PANEL)
    slot.store(program.fold(before, 0, length, step.length, lambda acc, k: step.general(operands.after(k), acc)))


def multiply(unit: Unit, a: Packed, b: Packed, acc: Array, wanted: Array | None = None) -> None:
    """Chain instructions along k, from and into `acc`, of shape (batch, row, panel * PANEL).

    `wanted`, of shape (batch, row, panel), picks the parts to do.
    """
    batches, rows, depth = a.values.shape
    assert b.values.shape == (batches, acc.shape[2] // PANEL, depth, PANEL)
    assert acc.shape[:2] == (batches, rows)
    assert depth % unit.k == 0
    _Multiply.of(unit)(*a, *b, acc, *(() if wanted is None else (wanted.view(np.uint8),)))
