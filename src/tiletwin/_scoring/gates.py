"""Gates: conditions on a score, such as `pcc>=0.999,max_abs<0.05`."""

from __future__ import annotations

import operator
import re
from typing import TYPE_CHECKING, NamedTuple

from tiletwin._errors import InputError, unknown

if TYPE_CHECKING:
    from tiletwin._scoring.score import Score

_ERRORS = (
    *("max_abs", "max_abs_finite", "mean_error", "gain", "relative_l2", "worst_row_error"),
    *("ulp_p50", "ulp_p90", "ulp_p99", "ulp_max"),
)
METRICS = ("pcc", *_ERRORS, "mismatches", "nonfinite_expected", "nonfinite_actual", "tt_metal_pcc")
_RELATIONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(
    r"(?P<abs>abs\s*\(\s*)?(?P<metric>[a-z][\w-]*)(?(abs)\s*\))\s*"
    r"(?P<relation>>=|<=|==?|>|<)\s*(?P<limit>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)",
    re.ASCII,
)


class Condition(NamedTuple):
    metric: str
    relation: str
    limit: float
    absolute: bool = False

    def is_void(self, score: Score) -> bool:
        """Figures of error cover only the finite positions, so they say nothing for a result that broke elsewhere."""
        return self.metric in _ERRORS and score.unexpected_nonfinite

    def value(self, score: Score) -> float | None:
        value: float | None = None if self.is_void(score) else getattr(score, self.metric)
        return abs(value) if value and self.absolute else value

    def holds(self, score: Score) -> bool:
        value = self.value(score)
        return value is not None and bool(_RELATIONS[self.relation](value, self.limit))

    def __str__(self) -> str:
        return f"{f'abs({self.metric})' if self.absolute else self.metric}{self.relation}{self.limit:.12g}"


def parse_gate(gate: str) -> list[Condition]:
    conditions = []
    for text in re.split(r"[,;]|&&?|\band\b", str(gate).lower()):
        if not text.strip():
            continue
        match = _CONDITION.fullmatch(text.strip())
        if match is None:
            raise InputError(
                f'Cannot read {text.strip()!r} in the gate {gate!r}. A gate looks like "pcc>=0.99,max_abs<0.1", '
                "with a decimal point, and needs quotes in a shell."
            )
        metric, relation = match["metric"].replace("-", "_"), "==" if match["relation"] == "=" else match["relation"]
        if metric not in METRICS:
            raise InputError(unknown("metric", match["metric"], METRICS))
        conditions.append(Condition(metric, relation, float(match["limit"]), bool(match["abs"])))
    if not conditions:
        raise InputError('The gate is empty. A gate looks like "pcc>=0.99".')
    return conditions
