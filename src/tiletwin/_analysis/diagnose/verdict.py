"""`tiletwin.diagnose`: is a card's output rounding, or a bug?"""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tiletwin._analysis.diagnose import patterns
from tiletwin._analysis.diagnose.beyond_rounding import Judge
from tiletwin._analysis.diagnose.location import Fault, locate
from tiletwin._analysis.diagnose.reproduce import reproduce
from tiletwin._analysis.diagnose.settings_search import Findings, Sample, SettingsSearch
from tiletwin._analysis.problem import Problem, read_problem
from tiletwin._analysis.variants import difference, worded
from tiletwin._arrays import Array, as_array
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._formats.cast import widen
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import compare
from tiletwin._scoring.score import Score

Verdict = Literal["exact", "other_settings", "rounding", "fault"]

# The share of the squared error that a known pattern must account for: to be named, and to prove a fault alone.
NAMED = 0.6
PROVEN = 0.85


@dataclass(frozen=True)
class Diagnosis(Record):
    verdict: Verdict
    device: Device
    """The one that gives the same bits, or else the closest."""
    matches: tuple[Device, ...]
    """Every device that matches, fewest changes first. For a large op, all but the first are checked on a sample."""
    fault: Fault | None
    summary: str
    score: Score
    """The dump against the prediction of `device`."""
    _arrays: tuple[Array, Array] = field(repr=False, compare=False)


def _sample_of_wrong(problem: Problem, observed: Array, wrong: Array) -> Sample:
    batch = int(wrong.sum((1, 2)).argmax())
    rows, columns = (np.flatnonzero(wrong[batch].any(axis)) for axis in (1, 0))
    return Sample(problem, observed, problem.window([batch], rows[:32], columns[:64]))


def _pattern(problem: Problem, observed: Array, findings: Findings, believed: Device, wrong: Array) -> patterns.Match:
    is_local = 0 < np.count_nonzero(wrong) < wrong.size / 3
    sample = _sample_of_wrong(problem, observed, wrong) if is_local else findings.sample
    devices = list(dict.fromkeys([findings.closest, believed]))
    found = [patterns.Match(0, "", "")]
    if wrong.any():
        found += patterns.layouts(observed, findings.prediction, wrong)
    if problem.kind == "matmul":
        counted = sample.window.of(wrong) | (not is_local)
        found += (match for device in devices for match in patterns.k_blocks(sample, device, counted))
    elif problem.kind != "elementwise":
        found += patterns.reductions(sample, devices)
    return max(found, key=lambda match: match.explained)


def _fault(problem: Problem, observed: Array, findings: Findings, believed: Device) -> Fault | None:
    judge = Judge(problem, observed, findings)
    wrong = judge.wrong()
    if wrong.any() and not np.isfinite(observed[wrong]).any():
        fault = locate(problem, wrong, "non-finite values", None)
        return locate(problem, wrong, "scattered non-finite values", None) if fault.extent == "scattered" else fault
    if wrong.any() and not observed[wrong].any():
        return locate(problem, wrong, "zeros", None)
    match = _pattern(problem, observed, findings, believed, wrong)
    if problem.kind == "matmul" and match.explained < PROVEN:
        match = reproduce(problem, observed, judge, believed) or match
    if not wrong.any():
        return locate(problem, judge.differs, match.pattern, match.detail) if match.explained >= PROVEN else None
    if match.explained >= NAMED:
        return locate(problem, wrong, match.pattern, match.detail)
    return locate(problem, wrong, None, None)


def _summary(verdict: Verdict, believed: Device, findings: Findings, fault: Fault | None, score: Score) -> str:
    change = worded(difference(believed, findings.closest))
    others = len(findings.matches) - 1
    alike = f" {others} other setting{'s give' if others > 1 else ' gives'} the same bits." if others > 0 else ""
    if verdict == "exact":
        return f"Every bit is as predicted.{alike}"
    if verdict == "other_settings":
        return f"Every bit matches with {change}.{alike}"
    nearest = f" The closest settings have {change}." if change else ""
    if fault is None:
        return (
            f"No settings give these bits ({score.mismatches:,} of {score.elements:,} differ), but the error is "
            f"within what plausible settings and orders of summation give.{nearest}"
        )
    detail = f" ({fault.detail})" if fault.detail else ""
    pattern = f" It looks like: {fault.pattern}{detail}." if fault.pattern else ""
    return (
        f"Rounding cannot explain {fault.count:,} of {score.elements:,} elements, in {fault.where}.{pattern}{nearest}"
    )


def diagnose(
    op: str,
    *operands: object,
    observed: object,
    device: DeviceLike,
    progress: Progress | None = None,
    **keywords: Any,
) -> Diagnosis:
    """Judge a card's output, `observed`, given the op's inputs and the device that is believed to have run it.

    Other keywords are the op's own. With `client`, a Dask client, the search and a matmul's predictions run there.
    """
    problem, asked = read_problem(op, operands, device, keywords)
    believed, dump = problem.resolve(asked), as_array(observed, "observed")
    if dump.squeeze().shape != tuple(length for length in problem.result_shape if length != 1):
        raise InputError(f"observed has shape {dump.shape}, but the result has shape {problem.result_shape}.")
    with np.errstate(all="ignore"):
        values = widen(dump).reshape(problem.shape)
        findings = SettingsSearch(problem, values, believed, progress).run()
        fault = None if findings.matches else _fault(problem, values, findings, believed)

    verdict: Verdict = "fault" if fault else "rounding"
    if findings.matches:
        verdict = "exact" if findings.closest == believed else "other_settings"
    score = compare(findings.prediction.reshape(problem.result_shape), values.reshape(problem.result_shape))
    summary = _summary(verdict, believed, findings, fault, score)
    return Diagnosis(
        verdict, findings.closest, tuple(findings.matches), fault, summary, score, (findings.prediction, values)
    )
