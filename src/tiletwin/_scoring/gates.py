"""Gates: conditions on a score, such as `pcc>=0.999,max_abs<0.05`."""

from __future__ import annotations

import operator
import re
from typing import TYPE_CHECKING, NamedTuple

from tiletwin._errors import InputError, unknown
from tiletwin._scoring.envelope import atol_needed

if TYPE_CHECKING:
    from tiletwin._scoring.score import Score

_CLOSENESS = ("atol", "rtol")
_ERRORS = (
    *("max_abs", "max_abs_finite", "mean_error", "gain", "relative_l2", "worst_row_error"),
    *("ulp_p50", "ulp_p90", "ulp_p99", "ulp_max"),
    *_CLOSENESS,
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
    rtol: float = 0
    """For `atol`, with which it makes one condition: `|actual - expected| <= atol + rtol * |expected|`."""

    def is_void(self, score: Score) -> bool:
        """Figures of error cover only the finite positions, so they say nothing for a result that broke elsewhere."""
        return self.metric in _ERRORS and score.unexpected_nonfinite

    def value(self, score: Score) -> float | None:
        if self.is_void(score):
            return None
        value = atol_needed(score.envelope, self.rtol) if self.metric == "atol" else getattr(score, self.metric)
        return abs(value) if value and self.absolute else value

    def holds(self, score: Score) -> bool:
        return self.admits(self.value(score))

    def admits(self, value: float | None) -> bool:
        return value is not None and bool(_RELATIONS[self.relation](value, self.limit))

    def __str__(self) -> str:
        if self.metric == "atol":
            return f"atol={self.limit:.12g}, rtol={self.rtol:.12g}"
        return f"{f'abs({self.metric})' if self.absolute else self.metric}{self.relation}{self.limit:.12g}"


def _with_closeness_joined(conditions: list[Condition]) -> list[Condition]:
    """Whichever of `atol` and `rtol` is left out is 0."""
    parts = [x for x in conditions if x.metric in _CLOSENESS]
    limits = {x.metric: x.limit for x in parts if x.relation in ("==", "<=", "<") and x.limit >= 0}
    if len(limits) < len(parts):
        raise InputError('atol and rtol are each given once, and are not negative, as in "atol=1e-3,rtol=1e-2".')
    joined = [Condition("atol", "<=", limits.get("atol", 0), rtol=limits.get("rtol", 0))] if parts else []
    return [x for x in conditions if x not in parts] + joined


def parse_gate(
    gate: str, metrics: tuple[str, ...] = METRICS, example: str = "pcc>=0.99,max_abs<0.1"
) -> list[Condition]:
    conditions = []
    for text in re.split(r"[,;]|&&?|\band\b", str(gate).lower()):
        if not text.strip():
            continue
        match = _CONDITION.fullmatch(text.strip())
        if match is None:
            raise InputError(
                f'Cannot read {text.strip()!r} in the gate {gate!r}. A gate looks like "{example}", '
                "with a decimal point, and needs quotes in a shell."
            )
        metric, relation = match["metric"].replace("-", "_"), "==" if match["relation"] == "=" else match["relation"]
        if metric not in metrics:
            raise InputError(unknown("metric", match["metric"], metrics))
        conditions.append(Condition(metric, relation, float(match["limit"]), bool(match["abs"])))
    if not conditions:
        raise InputError(f'The gate is empty. A gate looks like "{example.partition(",")[0]}".')
    return _with_closeness_joined(conditions)
