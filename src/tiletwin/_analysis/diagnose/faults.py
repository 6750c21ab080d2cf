"""Decides whether a dump that no settings give has a fault, and if so where it is and what it looks like."""

import numpy as np

from tiletwin._analysis.diagnose.beyond_rounding import RoundingLimits
from tiletwin._analysis.diagnose.dump import Dump
from tiletwin._analysis.diagnose.layouts import layouts
from tiletwin._analysis.diagnose.location import Fault, locate
from tiletwin._analysis.diagnose.reproduce import reproduce
from tiletwin._analysis.diagnose.sample import Sample
from tiletwin._analysis.diagnose.sensitivity import Precision
from tiletwin._analysis.diagnose.settings_search import Findings
from tiletwin._analysis.diagnose.structure import NO_MATCH, PROVEN, Match, Structure
from tiletwin._analysis.diagnose.yardstick import Yardstick, sound_results
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.tile_formats import FACE
from tiletwin._ops.op_call import OpCall

NAMED = 0.6
"""The share of the squared error that a pattern must account for, to name a fault that it does not prove."""


def _sample_of_wrong(call: OpCall, dump: Dump, wrong: Array) -> Sample:
    batch = int(wrong.sum((1, 2)).argmax())
    rows, columns = (np.flatnonzero(wrong[batch].any(axis)) for axis in (1, 0))
    return Sample(call, dump, call.window([batch], rows[:32], columns[:64]))


def _blank(call: OpCall, values: Array, wrong: Array) -> Fault | None:
    if not np.isfinite(values).any():
        fault = locate(call, wrong, "non-finite values", None)
        return locate(call, wrong, "scattered non-finite values", None) if fault.extent == "scattered" else fault
    return None if values.any() else locate(call, wrong, "zeros", None)


def find_fault(call: OpCall, dump: Dump, findings: Findings, believed: Device) -> Fault | None:
    precision, devices = (
        Precision(call, dump, findings.format, believed),
        [*dict.fromkeys([findings.closest, believed])],
    )

    def measured(sample: Sample, counted: Array | bool = True) -> Yardstick:
        return Yardstick(sample, precision, sound_results(sample, believed, findings), counted)

    yardstick = measured(findings.sample)
    limits = RoundingLimits(call, dump, findings, yardstick)
    wrong = limits.wrong()
    if wrong.any() and (fault := _blank(call, dump.values[wrong], wrong)):
        return fault
    place = locate(call, wrong, None, None) if wrong.any() else None

    # Only a few outputs of a small, even fault may be beyond rounding, so the whole is looked at first.
    match = Structure(yardstick, devices, is_local=False).best() if yardstick.count else NO_MATCH
    is_even = match.is_proof and match.is_widespread and (not place or match.explained >= PROVEN)
    is_local = not is_even and place is not None and place.extent not in ("everywhere", "scattered")
    is_proven = bool(place or match.is_proof or findings.coarser or yardstick.is_too_noisy())
    found = [NO_MATCH if is_local and match.is_vague else match]
    if place and place.count >= FACE:
        found += layouts(dump.values, findings.prediction, wrong)
        if place.extent != "everywhere" and not is_even:
            sample = _sample_of_wrong(call, dump, wrong)
            found.append(Structure(measured(sample, sample.window.of(wrong)), devices, is_local=True).best())
    if findings.coarser:
        found.append(Match(NAMED, "coarser inputs", f"dtype={findings.coarser.settings['dtype']}", True))
    match = max(found, key=lambda match: match.explained)
    if call.geometry.factors and not is_local and match.explained < 0.85:
        match = reproduce(dump, findings.sample, believed) or match
    if not (is_proven or match.is_proof):
        return None
    is_named = match.explained >= NAMED or (match.is_proof and not is_local)
    wrong = limits.differs if is_even or not place else wrong
    return locate(call, wrong, *(match[1:3] if is_named else (None, None)))
