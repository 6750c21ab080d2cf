"""`tiletwin.tune`: the cheapest setting that passes a gate."""

import hashlib
import math
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiletwin._analysis.explain.attribution import affordable_part, largest_cause
from tiletwin._analysis.options import candidates, effort, price
from tiletwin._analysis.problem import Problem, read_problem
from tiletwin._analysis.snippets import code_for
from tiletwin._cluster import Workers
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._files.journal import resumable_map
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import compare
from tiletwin._scoring.gates import parse_gate
from tiletwin._scoring.score import Score
from tiletwin._scoring.wording import gate_outcome


@dataclass(frozen=True)
class Option(Record):
    device: Device
    score: Score
    passes: bool
    sampled: bool
    """Whether the score is for a sample of the outputs."""
    seconds: float | None
    """The predicted time, where the card and the op have a cost model."""
    outside: tuple[str, ...]
    """The ways in which that prediction goes beyond the measurements."""


@dataclass(frozen=True)
class Tuning(Record):
    op: str
    gate: str
    best: Device | None
    """The cheapest that passes on every output. None if none does."""
    closest: Device
    """`best`, or else the one that comes nearest to passing."""
    options: tuple[Option, ...]
    """Cheapest first."""
    code: str
    """`closest` as ttnn or PyTorch code."""
    summary: str


def _score(problem: Problem, device: Device) -> Score:
    return compare(problem.reference, problem.run(device))


def _digest(problem: Problem) -> str:
    digest = hashlib.sha256(problem.op.name.encode())
    for key, value in sorted(problem.arguments.items()):
        is_array = isinstance(value, np.ndarray)
        digest.update(f"{key} {(value.dtype, value.shape) if is_array else value}".encode())
        digest.update(value.tobytes() if is_array else b"")
    return digest.hexdigest()


def _shortfall(score: Score, gate: str) -> float:
    """How many times too large the worst of the gate's errors is."""
    ratios = [0.0]
    for condition in parse_gate(gate):
        value, limit = condition.value(score), condition.limit
        if value is None:
            return math.inf
        if not condition.holds(score):
            ideal = 1 if condition.metric.endswith("pcc") else 0
            ratios.append(abs(value - ideal) / (abs(limit - ideal) or 1e-300))
    return max(ratios)


def _summary(problem: Problem, gate: str, chosen: Option, options: list[Option]) -> str:
    if not chosen.passes:
        outcome = gate_outcome(chosen.score, gate).removeprefix("FAILED: ")
        return (
            f"None of the {len(options)} settings passes. The closest misses {outcome}, "
            f"and is limited by {largest_cause(problem, chosen.device)}."
        )
    passing = sum(option.passes for option in options)
    if chosen.seconds is None:
        cost = "No cost model covers it, so settings are ordered by their bytes and passes of the unit."
    else:
        cost = f"The cheapest has a predicted time of {chosen.seconds * 1e6:,.1f} us."
        if chosen.outside:
            cost += f" That goes beyond the measurements: {'; '.join(chosen.outside)}."
    return f"{passing} of {len(options)} settings pass {gate}. {cost}"


def tune(
    op: str,
    *operands: object,
    device: DeviceLike,
    gate: str,
    resume: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **keywords: Any,
) -> Tuning:
    """Measure the accuracy of each of a device's formats, fidelities, accumulators and schedules, and price them.

    Settings that `device` has already made stay fixed. `client` is a Dask client to run on, and `resume` a file in
    which finished settings are kept, so that an interrupted run can go on.
    """
    parse_gate(gate)
    whole, asked = read_problem(op, operands, device, keywords)
    part = affordable_part(whole)
    devices = candidates(whole, asked)
    workers = Workers(replace(part, threads=1, client=None), whole.client, whole.threads)
    scores = resumable_map(workers, _score, devices, Score, resume, progress, lambda: _digest(part))

    options = []
    for candidate, score in zip(devices, scores, strict=True):
        cost = price(whole, candidate)
        seconds, outside = (cost.seconds, cost.outside) if cost else (None, ())
        options.append(Option(candidate, score, score.passes(gate), part is not whole, seconds, outside))
    options.sort(key=lambda x: (x.seconds or math.inf, effort(x.device), x.score.relative_l2 or 0))
    for index, option in enumerate(options):
        if option.passes and option.sampled:  # a sample can miss the largest error
            score = _score(whole, option.device)
            options[index] = replace(option, score=score, passes=score.passes(gate), sampled=False)
        if options[index].passes:
            break

    chosen = min(options, key=lambda option: (not option.passes, _shortfall(option.score, gate)))
    best = chosen.device if chosen.passes else None
    summary = _summary(part, gate, chosen, options)
    return Tuning(whole.op.name, gate, best, chosen.device, tuple(options), code_for(whole, chosen.device), summary)
