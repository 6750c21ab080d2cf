"""What a comparison reports."""

import math
from dataclasses import dataclass

from tiletwin._records import Record
from tiletwin._scoring.gates import parse_gate
from tiletwin._scoring.wording import score_rows
from tiletwin._tables import Block, Table


@dataclass(frozen=True)
class Element(Record):
    """One position, and the two values there."""

    index: tuple[int, ...]
    expected: float
    actual: float


@dataclass(frozen=True)
class Score(Record):
    """How far `actual` is from `expected`. A figure that is undefined is None.

    The figures from `max_abs_finite` to `ulp_max`, and `gain`, cover the positions where both sides are finite.
    """

    pcc: float | None
    """Pearson's correlation. It is undefined when a side is non-finite or constant."""
    max_abs: float
    """The largest error. It is infinite if a non-finite value stands against a different one."""
    max_abs_finite: float | None
    mean_error: float | None
    """The mean of `actual - expected`."""
    relative_l2: float | None
    worst_row_error: float | None
    """The largest, over the rows, of `max|actual - expected| / max|expected|`."""
    worst_row: tuple[int, ...] | None
    ulp_p50: float | None
    ulp_p90: float | None
    ulp_p99: float | None
    ulp_max: float | None
    ulp_format: str
    """The format whose last place, at the expected value, is the unit of the ULP figures."""
    mismatches: int
    """Positions whose bit patterns differ. -0 differs from +0, and any NaN equals any other."""
    elements: int
    worst: tuple[Element, ...]
    nonfinite_expected: int
    nonfinite_actual: int
    first_nonfinite: Element | None
    """The first non-finite pair that disagrees, or else the first that agrees."""
    pcc_undefined: str | None
    """Why there is no `pcc`."""
    tt_metal_pcc: float | None
    """What tt-metal's `comp_pcc` reports, which reads NaN and infinity as 0."""
    gain: float | None = None
    """How much too large `actual` is: the g for which `(1 + g) * expected` fits it best."""
    envelope: tuple[tuple[float, ...], ...] = ()
    """The pairs of `|expected|` and `|actual - expected|` that decide a gate on `atol` and `rtol`."""

    @property
    def unexpected_nonfinite(self) -> bool:
        """Whether a NaN or an infinity, on either side, stands against a different value."""
        return self.first_nonfinite is not None and self.max_abs == math.inf

    def _tables(self) -> list[Block]:
        return [Table(None, score_rows(self))]

    def passes(self, gate: str) -> bool:
        """Whether every condition holds, as in `"pcc>=0.999,abs(gain)<1e-4"` or `"atol=1e-3,rtol=1e-2"`.

        An undefined figure fails, and an unexpected non-finite value fails every condition on an error.
        """
        return all(condition.holds(self) for condition in parse_gate(gate))
