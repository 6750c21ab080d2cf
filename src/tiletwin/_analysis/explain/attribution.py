"""`tiletwin.explain`: where an op's error comes from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from tiletwin._analysis.explain.trace import TraceStep, stages_of, trace
from tiletwin._analysis.variants import difference, variants, worded
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import covers, every_stage
from tiletwin._devices.lookup import DeviceLike
from tiletwin._devices.scaling import ADVICE
from tiletwin._devices.settings import Change
from tiletwin._ops.family import family_of
from tiletwin._ops.op_call import OpCall, read_call
from tiletwin._ops.overflow import misfit
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import compare, gain, norm
from tiletwin._scoring.score import Score
from tiletwin._scoring.wording import BRIEF, brief, figure, score_rows
from tiletwin._tables import Block, Table


@dataclass(frozen=True)
class Stage(Record):
    """Errors are relative L2 against the float64 reference."""

    name: str
    meaning: str
    alone: float
    """With only this stage active."""
    without: float
    """With only this stage made exact."""
    bias: float
    """The mean signed error with only this stage active."""
    share: float
    """The square of `alone` over the square of the whole error. Independent stages' shares add up to 1."""
    gain: float = 0.0
    """How much too large the result is, as a fraction of itself, with only this stage active."""


@dataclass(frozen=True)
class WhatIf(Record):
    name: str
    meaning: str
    on_card: bool
    """False for a counterfactual."""
    device: Device
    score: Score

    @property
    def _kind(self) -> str:
        return "possible on the card" if self.on_card else "counterfactual"


@dataclass(frozen=True)
class Explanation(Record):
    """What `tiletwin.explain` finds: each stage's part in the error, and the setting that shrinks the largest."""

    op: str
    device: Device
    score: Score
    """The prediction against the reference."""
    sampled: bool
    """Whether every figure is for a sample of the outputs, because the op is large."""
    stages: tuple[Stage, ...]
    """Largest first."""
    interacting: bool
    """Whether the stages hide or reinforce one another, so that the shares do not add up."""
    what_ifs: tuple[WhatIf, ...]
    remedy: Device | None
    """The device with the setting that most shrinks the largest stage."""
    floor: float
    """The least error that any setting, short of fp64, was found to give."""
    summary: str
    trace: tuple[TraceStep, ...]
    _arrays: tuple[Array, Array] = field(repr=False, compare=False)

    def _remarks(self) -> list[str]:
        total = sum(stage.share for stage in self.stages)
        interacting = f"The stages interact: they hide or reinforce one another, so their shares add up to {total:.0%}."
        sampled = f"These figures are for a sample of {self.score.elements:,} outputs."
        return [interacting] * self.interacting + [sampled] * self.sampled

    def _tables(self) -> list[Block]:
        stages = [
            (
                x.name,
                f"{x.alone:.2e}",
                f"{x.without:.2e}",
                f"{x.bias:+.1e}",
                f"{x.gain:+.1e}",
                f"{x.share:.0%}",
                x.meaning,
            )
            for x in self.stages
        ]
        blocks: list[Block] = [
            Table(
                None,
                [*self.device._rows(), *takewhile(lambda row: not row[0].startswith("ULP"), score_rows(self.score))],
            ),
            "Relative L2 error with only each stage active (alone), and with only that one exact (without):",
            Table(("stage", "alone", "without", "bias", "gain", "share", "meaning"), stages),
        ]
        if self.what_ifs:
            rows = [(x.meaning, *brief(x.score), figure(x.score.worst_row_error), x._kind) for x in self.what_ifs]
            blocks.append(Table(("what if", *BRIEF, "worst row", "kind"), rows))
        if self.trace:
            blocks.append(Table(None, [row for step in self.trace for row in step._rows()]))
        return [*blocks, "\n".join([*self._remarks(), self.summary])]


class _Meter:
    def __init__(self, call: OpCall, device: Device) -> None:
        self.call = call
        self.stages = [stage for stage in stages_of(call, device) if not covers(device.settings.get("exact"), stage)]
        self.counted = np.isfinite(call.reference)

    def meaning(self, stage: str) -> str:
        return self.call.op.stages.get(stage) or every_stage()[stage]

    def errors(self, device: Device) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray((self.call.run(device) - self.call.reference)[self.counted])

    def size(self, errors: Array) -> float:
        """A stage that turns a finite result into a non-finite one has made an infinite error."""
        if not np.isfinite(errors).all():
            return math.inf
        return norm(errors) / (norm(self.call.reference[self.counted]) or 1)

    def error(self, device: Device) -> float:
        return self.size(self.errors(device))

    def only(self, device: Device, stage: str) -> Device:
        return device.replace(exact=[name for name in every_stage() if name != stage])

    def stage(self, device: Device, name: str, whole: float) -> Stage:
        errors = self.errors(self.only(device, name))
        alone = self.size(errors)
        if alone < 1e-14 < whole:  # the reference's own rounding
            alone, errors = 0.0, np.zeros_like(errors)
        already = str(device.settings.get("exact", name)).split("+")
        with np.errstate(invalid="ignore"):
            bias = float(errors.mean()) if errors.size else 0.0
        share = 1.0 if alone == whole == math.inf else (alone / whole) ** 2 if whole else 0.0
        slope = math.nan if alone == math.inf else gain(errors, self.call.reference[self.counted]) or 0.0
        without = self.error(device.replace(exact=[*already, name]))
        return Stage(name, self.meaning(name), alone, without, bias, share, slope)


def largest_cause(call: OpCall, device: Device) -> str:
    meter = _Meter(call, device)
    name = max(meter.stages, key=lambda stage: meter.error(meter.only(device, stage)), default="output")
    return f"{meter.meaning(name)} ({name})"


def _remedy(meter: _Meter, device: Device, stage: Stage) -> tuple[Device, float] | None:
    """The mildest change that does about as much for this stage as any does."""
    tried = [
        (variant, meter.error(meter.only(variant, stage.name)))
        for variant in variants(meter.call, device, family_of(device).explaining.remedies(device, stage.name))
    ]
    helpful = [(variant, error) for variant, error in tried if error < 0.7 * stage.alone]
    enough = max(1.5 * min((error for _, error in helpful), default=0), min(stage.alone, 1) / 30)
    return next(((variant, error) for variant, error in helpful if error <= enough), None)


def _sentence(whole: float, cause: Stage | None, change: Change, left: float, after: float, floor: float) -> str:
    if cause is None or whole == 0:
        return "The result equals the float64 reference, so no stage has rounded."
    size = "it overflows" if cause.alone == math.inf else f"{cause.alone:.2g} on its own, of {whole:.2g} in all"
    effect = "removes" if left < min(cause.alone, 1) / 30 else "reduces"
    cure = f"{worded(change)} {effect} it, leaving {after:.2g}" if change else "no setting removes it"
    return (
        f"The largest cause is {cause.meaning} ({cause.name}: {size}); {cure}, "
        f"and no setting takes the relative error below {floor:.2g}."
    )


def explain(
    op: str,
    *operands: object,
    device: DeviceLike,
    element: Sequence[int] | None = None,
    progress: Progress | None = None,
    **keywords: Any,
) -> Explanation:
    """Measure each rounding stage of an op: alone, and with only itself made exact.

    `op` is a name such as "matmul". `operands` and `keywords` are as for its function: its options, `threads`,
    and settings of `device`. `element` is the index of one output to trace step by step, and `progress` is called with
    the fraction done. A large op is measured on a seeded sample of its outputs.
    """
    whole_call, asked = read_call(op, operands, device, keywords)
    chosen = whole_call.resolve(asked)
    steps = () if element is None else trace(whole_call, chosen, element)
    call = whole_call.affordable_part()
    meter, advice = _Meter(call, chosen), family_of(chosen).explaining
    prediction, whole = call.run(chosen), meter.error(chosen)
    stages = []
    for name in meter.stages:
        stages.append(meter.stage(chosen, name, whole))
        if progress:
            progress(len(stages) / (len(meter.stages) + 3))
    stages.sort(key=lambda stage: -stage.alone)

    def scored(result: Array) -> Score:
        shape = call.result_shape if call is whole_call else call.shape
        return compare(call.reference.reshape(shape), result.reshape(shape))

    trials = [
        WhatIf(trial.name, trial.meaning, trial.on_card, variant, scored(call.run(variant)))
        for trial in advice.what_ifs(chosen, meter.stages)
        for variant in variants(call, chosen, [trial.change])
        if variant != chosen
    ]
    cause = stages[0] if stages else None
    remedy, left = (cause and _remedy(meter, chosen, cause)) or (None, whole)
    after = meter.error(remedy) if remedy else whole
    others = (trial.device for trial in trials if trial.on_card)
    floor = min(whole, after, *map(meter.error, (*variants(call, chosen, advice.finest(chosen)), *others)))
    summary = _sentence(whole, cause, difference(chosen, remedy) if remedy else {}, left, after, floor)
    if beyond := misfit(whole_call.geometry, chosen):
        summary += f" Without a scale, {beyond}. {ADVICE}"
    return Explanation(
        op=call.op.name,
        device=chosen,
        score=scored(prediction),
        sampled=call is not whole_call,
        stages=tuple(stages),
        interacting=whole > 0 and not 0.75 <= sum(stage.share for stage in stages) <= 1.25,
        what_ifs=tuple(trials),
        remedy=remedy,
        floor=floor,
        summary=summary,
        trace=steps,
        _arrays=(call.reference, prediction),
    )
