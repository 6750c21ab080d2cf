"""The filter as a whole: when it is worth trying, and its passes in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numba.core import codegen, config

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import BF16, Format, Rounding
from tiletwin._units.matrix.filter.bound import DEEPEST, Bound
from tiletwin._units.matrix.filter.estimate import WHOLE_LINE, Estimate, NextRounding
from tiletwin._units.matrix.filter.redo import redo
from tiletwin._units.matrix.kernels.multiply import multiply
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, Packed

# Below these the norms and the second layout cost more than the filter saves.
_LEAST_ROWS = 33
_LEAST_DEPTH = 128
_LEAST_WORK = 2**21
_LANES = 32 if "+avx512f" in (config.CPU_FEATURES or codegen.get_host_cpu_features()) else 16
_WIDEST = 0.1
"""With a bound of about this much of the result's last place, half of the outputs are undecided."""


@dataclass(frozen=True)
class Filter:
    """For one unit, whose sums are next rounded to one format."""

    unit: Unit
    estimate: Estimate
    most_totals: float

    @classmethod
    def of(cls, unit: Unit, fmt: Format, rounding: Rounding) -> Self | None:
        if (bound := Bound.of(unit)) is None or fmt.is_integer:
            return None
        worthwhile = _WIDEST * 2.0 ** -max(fmt.fraction_bits, BF16.fraction_bits) / bound.of_totals
        return cls(unit, Estimate(bound, NextRounding(fmt, rounding), _LANES), min(worthwhile, bound.most_totals))

    def suits(self, a: Packed, b: Packed, slices: int = 1) -> bool:
        batches, rows, depth = a.values.shape
        return (
            rows >= _LEAST_ROWS
            and _LEAST_DEPTH <= depth <= DEEPEST
            and depth // self.unit.block + slices + 1 <= self.most_totals
            and batches * rows * depth * b.values.shape[1] * PANEL >= _LEAST_WORK
            and a.values.dtype == b.values.dtype == np.float32
        )

    def sums(self, a: Packed, b: Packed, slices: Sequence[slice], c: Array | None, addend: Array | None) -> Array:
        """Numbers that, with `addend` added in float32, round as the unit's own sums do.

        Those are of each slice of k apart, with `c` starting the first, added in order in float32.
        """
        shape = (*a.values.shape[:2], b.values.shape[1] * PANEL)

        def start(number: int) -> Array:
            return np.zeros(shape, np.float32) if c is None or number else np.array(c, np.float32, order="C")

        added = np.broadcast_to(np.zeros(shape[2], np.float32), shape) if addend is None else addend
        cuts = np.array([*(span.start for span in slices), slices[-1].stop], np.intp)
        sums, undecided = start(0), np.full((*shape[:2], shape[2] // PANEL), WHOLE_LINE, np.uint32)
        self.estimate(a.values, b.values, cuts, added, sums, undecided, np.empty(shape[1], np.float32))
        for number, span in enumerate(slices):
            part = start(number) if number else sums
            redo(self.unit, a.along_k(span), b.along_k(span), undecided, part)
            if number:
                sums += part

        lines = undecided == WHOLE_LINE
        for number, span in enumerate(slices if lines.any() else ()):
            part = start(number)
            multiply(self.unit, a.along_k(span), b.along_k(span), part, lines)
            sums.reshape(*lines.shape, PANEL)[lines] = (sums + part if number else part).reshape(-1, PANEL)[
                lines.ravel()
            ]
        return sums
