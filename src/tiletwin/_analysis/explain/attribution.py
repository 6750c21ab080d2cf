"""`tiletwin.explain`: where an op's error comes from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tiletwin._analysis.explain.trace import TraceStep, stages_of, trace
from tiletwin._analysis.problem import Problem, read_problem
from tiletwin._analysis.remedies import finest, remedies, what_ifs
from tiletwin._analysis.variants import Change, difference, variants, worded
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import STAGES, covers
from tiletwin._devices.lookup import DeviceLike
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import compare, norm
from tiletwin._scoring.score import Score

MOST_OUTPUTS = 2**19
MOST_PRODUCTS = 2**27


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


@dataclass(frozen=True)
class WhatIf(Record):
    name: str
    meaning: str
    on_card: bool
    """False for a counterfactual."""
    device: Device
    score: Score


@dataclass(frozen=True)
class Explanation(Record):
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


def affordable_part(problem: Problem) -> Problem:
    """The whole problem, or a seeded sample of it if that is large."""
    outputs = max(MOST_PRODUCTS // problem.depth if problem.kind == "matmul" else MOST_OUTPUTS, 16)
    if problem.kind in ("row", "column"):
        outputs = max(16 * MOST_OUTPUTS // problem.depth, 16)
    outputs = min(outputs, MOST_OUTPUTS)
    if math.prod(problem.shape) <= outputs:
        return problem
    wanted = max(math.isqrt(outputs), outputs // (problem.shape[0] * problem.shape[1]))
    columns = problem.shape[2] if problem.kind == "program" else min(problem.shape[2], wanted)
    return problem.part(problem.sample(max(outputs // columns, 1), columns + 15))


class _Meter:
    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem = problem
        self.stages = [stage for stage in stages_of(problem, device) if not covers(device.settings.get("exact"), stage)]
        self.counted = np.isfinite(problem.reference)

    def errors(self, device: Device) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray((self.problem.run(device) - self.problem.reference)[self.counted])

    def size(self, errors: Array) -> float:
        """A stage that turns a finite result into a non-finite one has made an infinite error."""
        if not np.isfinite(errors).all():
            return math.inf
        return norm(errors) / (norm(self.problem.reference[self.counted]) or 1)

    def error(self, device: Device) -> float:
        return self.size(self.errors(device))

    def only(self, device: Device, stage: str) -> Device:
        return device.replace(exact=[name for name in STAGES if name != stage])

    def stage(self, device: Device, name: str, whole: float) -> Stage:
        errors = self.errors(self.only(device, name))
        alone = self.size(errors)
        if alone < 1e-14 < whole:  # the reference's own rounding
            alone, errors = 0.0, np.zeros(1)
        already = str(device.settings.get("exact", name)).split("+")
        with np.errstate(invalid="ignore"):
            bias = float(errors.mean()) if errors.size else 0.0
        share = 1.0 if alone == whole == math.inf else (alone / whole) ** 2 if whole else 0.0
        return Stage(name, STAGES[name], alone, self.error(device.replace(exact=[*already, name])), bias, share)


def largest_cause(problem: Problem, device: Device) -> str:
    meter = _Meter(problem, device)
    name = max(meter.stages, key=lambda stage: meter.error(meter.only(device, stage)), default="output")
    return f"{STAGES[name]} ({name})"


def _remedy(meter: _Meter, device: Device, stage: Stage) -> tuple[Device, float] | None:
    """The mildest change that does about as much for this stage as any does."""
    tried = [
        (variant, meter.error(meter.only(variant, stage.name)))
        for variant in variants(meter.problem, device, remedies(device, stage.name))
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

    Operands and keywords are the op's own. `element` is the index of one output to trace step by step.
    """
    whole_problem, asked = read_problem(op, operands, device, keywords)
    chosen = whole_problem.resolve(asked)
    steps = () if element is None else trace(whole_problem, chosen, element)
    problem = affordable_part(whole_problem)
    meter = _Meter(problem, chosen)
    prediction, whole = problem.run(chosen), meter.error(chosen)
    stages = []
    for name in meter.stages:
        stages.append(meter.stage(chosen, name, whole))
        if progress:
            progress(len(stages) / (len(meter.stages) + 3))
    stages.sort(key=lambda stage: -stage.alone)

    def scored(result: Array) -> Score:
        shape = problem.result_shape if problem is whole_problem else problem.shape
        return compare(problem.reference.reshape(shape), result.reshape(shape))

    trials = [
        WhatIf(trial.name, trial.meaning, trial.on_card, variant, scored(problem.run(variant)))
        for trial in what_ifs(chosen, meter.stages)
        for variant in variants(problem, chosen, [trial.change])
        if variant != chosen
    ]
    cause = stages[0] if stages else None
    remedy, left = (cause and _remedy(meter, chosen, cause)) or (None, whole)
    after = meter.error(remedy) if remedy else whole
    others = (trial.device for trial in trials if trial.on_card)
    floor = min(whole, after, *map(meter.error, (*variants(problem, chosen, finest(chosen)), *others)))
    return Explanation(
        op=problem.op.name,
        device=chosen,
        score=scored(prediction),
        sampled=problem is not whole_problem,
        stages=tuple(stages),
        interacting=whole > 0 and not 0.75 <= sum(stage.share for stage in stages) <= 1.25,
        what_ifs=tuple(trials),
        remedy=remedy,
        floor=floor,
        summary=_sentence(whole, cause, difference(chosen, remedy) if remedy else {}, left, after, floor),
        trace=steps,
        _arrays=(problem.reference, prediction),
    )
