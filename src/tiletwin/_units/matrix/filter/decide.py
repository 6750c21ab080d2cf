"""The filter as a whole: when it is worth trying, and its passes in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numba.core import codegen, config

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import BF16, Format, Rounding
from tiletwin._units.matrix.filter.bound import DEEPEST, Bound
from tiletwin._units.matrix.filter.estimate import WHOLE_LINE, FirstPass, NextRounding
from tiletwin._units.matrix.filter.redo import redo
from tiletwin._units.matrix.kernels.multiply import multiply
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, Packed

# Below these, finding out that the filter does not pay would cost too large a part of the whole.
_LEAST_ROWS = 33
_LEAST_DEPTH = 128
_LEAST_LINES = 192
_LEAST_WORK = 2**22
_LANES = 32 if "+avx512f" in (config.CPU_FEATURES or codegen.get_host_cpu_features()) else 16
_WIDEST = 0.1
"""With a bound of about this much of the result's last place, half of the outputs are undecided."""


@dataclass(frozen=True)
class Filter:
    """For one unit, whose sums are next rounded to one format."""

    unit: Unit
    estimate: FirstPass
    most_totals: float

    @classmethod
    def of(cls, unit: Unit, fmt: Format, rounding: Rounding) -> Self | None:
        if (bound := Bound.of(unit)) is None or fmt.is_integer:
            return None
        worthwhile = _WIDEST * 2.0 ** -max(fmt.fraction_bits, BF16.fraction_bits) / bound.of_totals
        return cls(unit, FirstPass(bound, NextRounding(fmt, rounding), _LANES), min(worthwhile, bound.most_totals))

    def suits(self, a: Packed, b: Packed, slices: int = 1) -> bool:
        batches, rows, depth = a.values.shape
        lines = batches * rows * b.values.shape[1]
        return (
            rows >= _LEAST_ROWS
            and lines >= _LEAST_LINES
            and _LEAST_DEPTH <= depth <= DEEPEST
            and depth // self.unit.block + slices + 1 <= self.most_totals
            and lines * depth * PANEL >= _LEAST_WORK
            and a.values.dtype == b.values.dtype == np.float32
        )

    def sums(self, a: Packed, b: Packed, slices: Sequence[slice], c: Array | None, addend: Array | None) -> Array:
        """Numbers that, with `addend` added in float32, round as the unit's own sums do.

        Those are of each slice of k apart, with `c` starting the first, added in order in float32.
        """
        shape = (*a.values.shape[:2], b.values.shape[1] * PANEL)

        def start() -> Array:
            return np.zeros(shape, np.float32) if c is None else np.array(c, np.float32, order="C")

        added = np.broadcast_to(np.zeros(shape[2], np.float32), shape) if addend is None else addend
        cuts = np.array([*(span.start for span in slices), slices[-1].stop], np.intp)
        sums, undecided = start(), np.full((*shape[:2], shape[2] // PANEL), WHOLE_LINE, np.uint32)
        self.estimate(a.values, b.values, cuts, added, sums, undecided, np.empty(shape[1], np.float32))

        def add_up(total: Array, run: Callable[[Packed, Packed, Array], None]) -> Array:
            for number, span in enumerate(slices):
                part = np.zeros(shape, np.float32) if number else total
                run(a.along_k(span), b.along_k(span), part)
                if number:
                    total += part
            return total

        if undecided.min() == WHOLE_LINE:
            return add_up(start(), partial(multiply, self.unit))
        add_up(sums, partial(redo, self.unit, undecided))
        if (lines := undecided == WHOLE_LINE).any():
            direct = add_up(start(), partial(multiply, self.unit, wanted=lines))
            np.copyto(sums.reshape(-1, PANEL), direct.reshape(-1, PANEL), where=lines.reshape(-1, 1))
        return sums
