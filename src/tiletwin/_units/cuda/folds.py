"""Sums and running moments of rows, in any `Order`. Each lane of the kernel is a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._parallel import ceil_div
from tiletwin._recording import traced
from tiletwin._simd import Buffer, CompiledKernel, Emitter, Value, columns, fma, joined, minimum
from tiletwin._units.cuda.orders import Order

Statistic = Literal["sum", "squares", "moments", "divided_moments"]
_State = Sequence[Value]
_ROWS = 8


class _Accumulator(NamedTuple):
    fields: int
    take: Callable[[_State, Value], _State]
    merge: Callable[[_State, _State], _State]


def _add(lower: _State, upper: _State) -> _State:
    return [lower[0] + upper[0]]


def _welford(state: _State, x: Value, divides: bool) -> _State:
    mean, spread, count = state
    count, distance = count + 1, x - mean
    mean = mean + distance / count if divides else fma(distance, count.like(1) / count, mean)
    return mean, fma(distance, x - mean, spread), count


def _merge_weighted(lower: _State, upper: _State) -> _State:
    count, distance = lower[2] + upper[2], lower[0] - upper[0]
    inverse = count.like(1) / count
    share = lower[2] * inverse
    mean = fma(upper[2] * inverse, upper[0], share * lower[0])
    return mean, fma(distance * distance * upper[2], share, lower[1] + upper[1]), count


def _merge_divided(lower: _State, upper: _State) -> _State:
    count, distance = lower[2] + upper[2], upper[0] - lower[0]
    share = upper[2] / count
    return fma(distance, share, lower[0]), fma(distance * distance * lower[2], share, lower[1] + upper[1]), count


_ACCUMULATORS = {
    "sum": _Accumulator(1, lambda state, x: [state[0] + x], _add),
    "squares": _Accumulator(1, lambda state, x: [fma(x, x, state[0])], _add),
    "moments": _Accumulator(3, lambda state, x: _welford(state, x, False), _merge_weighted),
    "divided_moments": _Accumulator(3, lambda state, x: _welford(state, x, True), _merge_divided),
}


@dataclass(frozen=True)
class _Fold(CompiledKernel):
    statistic: Statistic

    def emit(self, program: Emitter, x: Buffer, takers: Buffer, merges: Buffer, work: Buffer, out: Buffer) -> None:
        rule = _ACCUMULATORS[self.statistic]
        rows, length = x.shape

        def read(slot: Value) -> _State:
            start = work.start + slot.astype(np.intp) * (rule.fields * _ROWS)
            return [(start + field * _ROWS).load(_ROWS) for field in range(rule.fields)]

        def write(slot: Value, state: _State) -> None:
            for field, value in enumerate(state):
                (work.start + (slot.astype(np.intp) * rule.fields + field) * _ROWS).store(value)

        def take(item: Value, value: Value) -> None:
            slot = (takers.start + item).load()
            write(slot, rule.take(read(slot), value))

        with program.loop(0, rows, _ROWS) as first:
            with program.loop(0, work.shape[0]) as slot:
                write(slot, [program.constant(0, work.start.dtype, _ROWS)] * rule.fields)
            starts = [x.at(minimum(first + row, rows - 1)) for row in range(_ROWS)]
            with program.loop(0, length & -4, 4) as item:
                for place, column in enumerate(columns([(start + item).load(4) for start in starts])):
                    take(item + place, column)
            with program.loop(length & -4, length) as item:
                take(item, joined([(start + item).load() for start in starts]))
            with program.loop(0, merges.shape[0]) as index:
                lower, upper = (merges.at(index, side).load() for side in (0, 1))
                write(lower, rule.merge(read(lower), read(upper)))
            with program.loop(0, out.shape[0]) as slot:
                for field, value in enumerate(read(slot)):
                    (out.at(slot, field) + first).store(value)


def fold(statistic: Statistic, x: Array, order: Order, kept: int = 1) -> Array:
    """The first `kept` accumulators of each row of x, in x's float type, as (accumulator, field, row).

    Moments are Welford's: the mean, the sum of squared distances from it, and the count.
    """
    rows, length = x.shape
    assert length == len(order.takers)
    assert kept <= order.accumulators
    x = x if x.strides[1] == x.itemsize else x.copy()
    fields, like = _ACCUMULATORS[statistic].fields, traced(x)
    out = np.empty((kept, fields, ceil_div(rows, _ROWS) * _ROWS), x.dtype, like=like)
    work = np.empty((order.accumulators, fields, _ROWS), x.dtype, like=like)
    _Fold.of(statistic)(x, order.takers, order.merges, work, out)
    return out[..., :rows]
