"""A score in words, for the terminal, reports and failed assertions alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tiletwin._scoring.gates import Condition, parse_gate

if TYPE_CHECKING:
    from tiletwin._scoring.score import Element, Score


def figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4g}"


def correlation(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.9f}"


BRIEF = ("PCC", "max abs", "relative L2")


def brief(score: Score) -> tuple[str, str, str]:
    """The figures under `BRIEF`, for one row of a table."""
    return correlation(score.pcc), figure(score.max_abs), figure(score.relative_l2)


def _narrowest(value: float) -> np.float32 | np.float64:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return single if float(single) == value or np.isnan(value) else np.float64(value)


def hex_word(value: float) -> str:
    """A value's fp32 word, or its fp64 word if it needs that."""
    number = _narrowest(value)
    return f"0x{int(number.view(f'u{number.itemsize}')):0{2 * number.itemsize}X}"


def with_bits(value: float) -> str:
    return f"{_narrowest(value)!s} ({hex_word(value)})"


def _pair(element: Element) -> str:
    return f"{list(element.index)}: expected {with_bits(element.expected)}, actual {with_bits(element.actual)}"


def score_rows(score: Score) -> list[tuple[str, str]]:
    pcc = correlation(score.pcc)
    if score.pcc is None:
        pcc += f" ({score.pcc_undefined}); tt-metal's comp_pcc: {correlation(score.tt_metal_pcc)}"
    max_abs = figure(score.max_abs)
    if score.max_abs_finite not in (None, score.max_abs):
        max_abs += f" ({figure(score.max_abs_finite)} where both are finite)"
    ulps = {"p50": score.ulp_p50, "p90": score.ulp_p90, "p99": score.ulp_p99, "max": score.ulp_max}
    rows = [
        ("PCC", pcc),
        ("max abs error", max_abs),
        ("mean signed error", figure(score.mean_error)),
        ("gain", figure(score.gain)),
        ("relative L2", figure(score.relative_l2)),
        (
            "worst row",
            figure(score.worst_row_error) + (f" at {list(score.worst_row)}" if score.worst_row else ""),
        ),
        (f"ULPs of {score.ulp_format}", ", ".join(f"{name} {figure(value)}" for name, value in ulps.items())),
        ("differing bits", f"{score.mismatches:,} of {score.elements:,} elements"),
        ("non-finite", f"{score.nonfinite_expected:,} expected, {score.nonfinite_actual:,} actual"),
    ]
    if score.first_nonfinite:
        rows.append(("first non-finite", _pair(score.first_nonfinite)))
    return rows + [("" if rank else "worst elements", _pair(x)) for rank, x in enumerate(score.worst)]


def _why_failed(condition: Condition, score: Score) -> str:
    if condition.is_void(score):
        return "a non-finite value stands against a different one"
    value = condition.value(score)
    if condition.metric == "atol":
        return f"it needs atol={value:.10g}"
    return "it is undefined" if value is None else f"it is {value:.10g}"


def gate_outcome(score: Score, gate: str) -> str:
    failed = [condition for condition in parse_gate(gate) if not condition.holds(score)]
    if not failed:
        return f"passed: {', '.join(map(str, parse_gate(gate)))}"
    return "FAILED: " + ", ".join(f"{condition} ({_why_failed(condition, score)})" for condition in failed)
