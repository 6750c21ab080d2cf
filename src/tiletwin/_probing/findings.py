"""Puts the 17 probes to a target, holds them against a device, and lays them out."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from tiletwin._devices.base import Device
from tiletwin._errors import TiletwinError
from tiletwin._formats.catalogue import FP16
from tiletwin._formats.tile_formats import FACE
from tiletwin._probing import questions
from tiletwin._probing.dots import BlackBox, UnrecordedError, filled, same_value
from tiletwin._probing.outcome import UnitFit
from tiletwin._probing.published import PUBLISHED
from tiletwin._probing.suite import GROUPS, Finding, run_probes
from tiletwin._probing.targets.base import Target, emulation
from tiletwin._probing.targets.devices import emulated, formats_of, gpu_device, unit_of
from tiletwin._tables import Block, Table
from tiletwin._units.matrix.unit import Unit

_VERDICTS = {True: "same", False: "DIFFERS", None: "-"}


def _published(model: Device) -> dict[str, list[float]]:
    """Only for the card's usual mode, with no further settings."""
    dtype = formats_of(model).dtype
    if not (table := PUBLISHED.get((model.architecture, dtype))):
        return {}
    usual = gpu_device(model.architecture, dtype=dtype)
    return table if (model.settings, unit_of(model)) == (usual.settings, unit_of(usual)) else {}


def has_published_results(model: Device) -> bool:
    return bool(_published(model))


def _run(target: Target, box: BlackBox, unit: Unit | None, is_fitted: bool) -> list[Finding]:
    narrow = box if box.formats.accumulate == FP16 else None
    if narrow is None and target.with_fp16_results:
        try:
            narrow = BlackBox(target.with_fp16_results(), replace(box.formats, accumulate=FP16))
        except TiletwinError:  # the target has no such mode
            narrow = None
    return list(run_probes(box, narrow, unit, is_fitted))


def _against(observed: Finding, modelled: Finding, published: Sequence[float]) -> Finding:
    """Sums that a probe adds after the published ones are the model's."""
    if not (expected := (*published, *modelled.results[len(published) :])):
        return observed
    finding = replace(observed, expected=expected, expected_from="published" if published else "model")
    if not observed.results:
        return finding
    pairs = zip(observed.examples, modelled.examples, strict=True)
    examples = tuple(replace(ours, model=theirs.target) for ours, theirs in pairs)
    return replace(finding, examples=examples, matches=all(map(same_value, observed.results, expected)))


def findings_of(target: Target, box: BlackBox, fit: UnitFit, model: Device | None) -> tuple[tuple[Finding, ...], str]:
    """The findings, and what they ran on. With a model, the inputs are those that suit its unit."""
    unit, ran_on = unit_of(model) if model else fit.unit, "target"
    try:
        observed = _run(target, box, unit, is_fitted=not model)
    except UnrecordedError:
        if fit.counter_example:
            return (), "device"
        observed, ran_on = _run(target, BlackBox(emulation(fit.device), box.formats), unit, not model), "device"
    if not model:
        return tuple(observed), ran_on
    own, published = emulated(model), _published(model)
    modelled = _run(own, BlackBox(own.multiply, own.formats), unit, is_fitted=False)
    return tuple(_against(x, y, published.get(x.probe, ())) for x, y in zip(observed, modelled, strict=True)), ran_on


def further_differences(box: BlackBox, model: Device) -> tuple[int, int]:
    """How many random sums differ from the model's, and of how many. The 17 probes miss much, such as fidelity.

    The sums have no c and fit one face or tile, so that every target can be held to them.
    """
    longest = min(FACE, box.step) if box.step > 1 else FACE
    dots = [dot for dot in questions.for_checking(box.formats, 0) if not dot.c and len(dot.a) <= longest]
    theirs = BlackBox(emulation(model), box.formats).ask([filled(dot, box.step) for dot in dots])
    return len(dots) - sum(map(same_value, box.ask(dots), theirs)), len(dots)


def _number(x: float) -> str:
    """As 5, 2^-22 or 1+2^-23 where it can be, and otherwise as a hexadecimal float."""
    if not math.isfinite(x):
        return str(x)
    whole = round(x)
    fraction, exponent = math.frexp(x - whole)
    if abs(whole) >= 1000 or abs(fraction) not in (0, 0.5):
        return re.sub(r"\.?0*p", "p", x.hex())
    rest = f"{'-' if fraction < 0 else '+'}2^{exponent - 1}" if fraction else ""
    return f"{whole}{rest}" if whole or not rest else rest.removeprefix("+")


def _numbers(values: Sequence[float], in_full: bool = False) -> str:
    return ", ".join(map(_number, values if in_full else dict.fromkeys(values))) or "-"


def _row(finding: Finding, is_compared: bool) -> list[str]:
    name, differs = f"  {finding.probe} {finding.title}", finding.matches is False
    observed = _numbers(finding.results, differs)
    if not is_compared:
        return [name, observed, finding.finding]
    expected = _numbers(finding.expected, differs)
    return [name, expected, finding.expected_from or "-", observed, _VERDICTS[finding.matches], finding.finding]


def probe_blocks(findings: Sequence[Finding], model: Device | None, notes: Sequence[str]) -> list[Block]:
    if not findings:
        return ["The recording lacks the 17 probes' sums. A new kit has them."]
    header = ("probe", *("expected", "from") * bool(model), "observed", *("verdict",) * bool(model), "finding")
    rows = []
    for group, title in GROUPS.items():
        rows.append([f"{group}. {title}", *[""] * (len(header) - 1)])
        rows += [_row(finding, bool(model)) for finding in findings if finding.probe.startswith(group)]
    if model:
        counts = {verdict: sum(finding.matches is verdict for finding in findings) for verdict in _VERDICTS}
        summary = f"Against {model}: {counts[True]} the same, {counts[False]} different, {counts[None]} not run."
        notes = [summary, *notes]
    return [Table(header, rows), "\n".join(notes)]
