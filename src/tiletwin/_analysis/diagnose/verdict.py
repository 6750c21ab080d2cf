"""`tiletwin.diagnose`: is a card's output rounding, or a bug?"""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tiletwin._analysis.diagnose import patterns
from tiletwin._analysis.diagnose.beyond_rounding import RoundingLimits
from tiletwin._analysis.diagnose.location import Fault, locate
from tiletwin._analysis.diagnose.reproduce import reproduce
from tiletwin._analysis.diagnose.settings_search import Findings, Sample, SettingsSearch
from tiletwin._analysis.variants import difference, worded
from tiletwin._arrays import Array, as_array
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._formats.cast import widen
from tiletwin._ops.op_call import OpCall, read_call
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import compare
from tiletwin._scoring.score import Score
from tiletwin._scoring.wording import score_rows
from tiletwin._tables import Block, Table

Verdict = Literal["exact", "other_settings", "rounding", "fault"]

# The share of the squared error that a known pattern must account for: to be named, and to prove a fault alone.
NAMED = 0.6
PROVEN = 0.85


@dataclass(frozen=True)
class Diagnosis(Record):
    """What `tiletwin.diagnose` finds. `verdict` is exact, other_settings, rounding or fault."""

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

    def _alike(self) -> list[tuple[str, str]]:
        return [("" if i else "also with", worded(difference(self.device, x))) for i, x in enumerate(self.matches[1:])]

    def _tables(self) -> list[Block]:
        scored = [("scored against", "this device's prediction"), *score_rows(self.score)] * (not self.matches)
        return [Table(None, [("verdict", self.verdict), *self.device._rows(), *self._alike(), *scored]), self.summary]


def _sample_of_wrong(call: OpCall, observed: Array, wrong: Array) -> Sample:
    batch = int(wrong.sum((1, 2)).argmax())
    rows, columns = (np.flatnonzero(wrong[batch].any(axis)) for axis in (1, 0))
    return Sample(call, observed, call.window([batch], rows[:32], columns[:64]))


def _pattern(call: OpCall, observed: Array, findings: Findings, believed: Device, wrong: Array) -> patterns.Match:
    is_local = 0 < np.count_nonzero(wrong) < wrong.size / 3
    sample = _sample_of_wrong(call, observed, wrong) if is_local else findings.sample
    devices = list(dict.fromkeys([findings.closest, believed]))
    found = [patterns.Match(0, "", "")]
    if wrong.any():
        found += patterns.layouts(observed, findings.prediction, wrong)
    if call.geometry.factors:
        counted = sample.window.of(wrong) | (not is_local)
        found += (match for device in devices for match in patterns.k_blocks(sample, device, counted))
    elif call.reduces:
        found += patterns.reductions(sample, devices)
    return max(found, key=lambda match: match.explained)


def _fault(call: OpCall, observed: Array, findings: Findings, believed: Device) -> Fault | None:
    limits = RoundingLimits(call, observed, findings)
    wrong = limits.wrong()
    if wrong.any() and not np.isfinite(observed[wrong]).any():
        fault = locate(call, wrong, "non-finite values", None)
        return locate(call, wrong, "scattered non-finite values", None) if fault.extent == "scattered" else fault
    if wrong.any() and not observed[wrong].any():
        return locate(call, wrong, "zeros", None)
    match = _pattern(call, observed, findings, believed, wrong)
    if call.geometry.factors and match.explained < PROVEN:
        match = reproduce(call, observed, limits, believed) or match
    if not wrong.any():
        return locate(call, limits.differs, match.pattern, match.detail) if match.explained >= PROVEN else None
    if match.explained >= NAMED:
        return locate(call, wrong, match.pattern, match.detail)
    return locate(call, wrong, None, None)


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

    `op` is a name such as "matmul". `operands` and `keywords` are as for its function: its options, `threads`,
    and settings of `device`. With `client`, a Dask client, the search and a matmul's predictions run there. `progress`
    is called with the fraction done.
    """
    call, asked = read_call(op, operands, device, keywords)
    believed, dump = call.resolve(asked), as_array(observed, "observed")
    if dump.squeeze().shape != tuple(length for length in call.result_shape if length != 1):
        raise InputError(f"observed has shape {dump.shape}, but the result has shape {call.result_shape}.")
    with np.errstate(all="ignore"):
        values = widen(dump).reshape(call.shape)
        findings = SettingsSearch(call, values, believed, progress).run()
        fault = None if findings.matches else _fault(call, values, findings, believed)

    verdict: Verdict = "fault" if fault else "rounding"
    if findings.matches:
        verdict = "exact" if findings.closest == believed else "other_settings"
    score = compare(findings.prediction.reshape(call.result_shape), values.reshape(call.result_shape))
    summary = _summary(verdict, believed, findings, fault, score)
    return Diagnosis(
        verdict, findings.closest, tuple(findings.matches), fault, summary, score, (findings.prediction, values)
    )
