"""`tiletwin.tune`: the cheapest setting that passes a gate."""

import hashlib
import importlib
import math
import os
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from tiletwin._analysis.explain.attribution import largest_cause
from tiletwin._analysis.variants import variants
from tiletwin._cluster import Workers
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._devices.settings import word
from tiletwin._errors import InputError, NotModelledError
from tiletwin._files.journal import resumable_map
from tiletwin._ops.family import family_of
from tiletwin._ops.op_call import OpCall, read_call
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import compare
from tiletwin._scoring.gates import parse_gate
from tiletwin._scoring.score import Score
from tiletwin._scoring.wording import BRIEF, brief, gate_outcome
from tiletwin._tables import Block, Table
from tiletwin._timing.estimate import Estimate, estimate, product_extents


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

    @property
    def _effort(self) -> float:
        return family_of(self.device).tuning.effort(self.device)


@dataclass(frozen=True)
class Tuning(Record):
    """What `tiletwin.tune` finds: every setting's accuracy and cost, and the cheapest that passes as code."""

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

    def _frontier(self) -> list[Option]:
        """The settings that are more accurate than every cheaper one, and the chosen one."""
        kept, least = [], math.inf
        for option in self.options:
            error = math.inf if option.score.pcc is None else option.score.relative_l2 or 0
            if error < least or option.device == self.closest:
                kept.append(option)
            least = min(least, error)
        return kept

    def _tables(self, every: bool = False) -> list[Block]:
        shown = self.options if every else self._frontier()
        keys = dict.fromkeys(key for option in self.options for key in option.device.settings)
        varied = [key for key in keys if len({option.device.settings.get(key) for option in self.options}) > 1]
        rows = [
            (
                *(word(x) if isinstance(x := option.device.settings.get(key, "-"), bool) else x for key in varied),
                "-" if option.seconds is None else f"{option.seconds * 1e6:,.1f}",
                *brief(option.score),
                "best" if option.device == self.best else "passes" if option.passes else "fails",
            )
            for option in shown
        ]
        remarks = []
        if hidden := len(self.options) - len(shown):
            remarks.append(f"{hidden} more are no more accurate than a cheaper one; --all lists them.")
        if any(option.sampled for option in self.options):
            remarks.append("The op is large, so scores are for a sample of its outputs. The best was checked on all.")
        table = Table((*varied, "time, us", *BRIEF, "gate"), rows)
        return [table, "\n".join(remarks), self.summary, Table(None, self.closest._rows()), self.code]


def _candidates(call: OpCall, device: Device) -> list[Device]:
    """The settings that the user has made stay as they are."""
    changes = family_of(device).tuning.choices(call, device)
    return list(variants(call, device, (change | device.settings for change in changes))) or [call.resolve(device)]


def _price(call: OpCall, device: Device) -> Estimate | None:
    if not call.geometry.factors:
        return None
    batch, m, k, n = product_extents(call.geometry)
    try:
        return estimate("matmul", batch=batch, m=m, k=k, n=n, device=device)
    except NotModelledError:
        return None


def _score(call: OpCall, device: Device) -> Score:
    return compare(call.reference, call.run(device))


def _passes(score: Score, gate: str) -> bool:
    """Some gates, such as one on tt_metal_pcc, are blind to an overflow."""
    return score.passes(gate) and not score.unexpected_nonfinite


def _digest(call: OpCall) -> str:
    digest = hashlib.sha256(call.op.name.encode())
    for key, value in sorted(call.arguments.items()):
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


def _summary(call: OpCall, gate: str, chosen: Option, options: list[Option]) -> str:
    if not chosen.passes:
        outcome = gate_outcome(chosen.score, gate).removeprefix("FAILED: ")
        if chosen.score.unexpected_nonfinite:
            outcome = "the gate, since a non-finite value stands against a different one"
        return (
            f"None of the {len(options)} settings passes. The closest misses {outcome}, "
            f"and is limited by {largest_cause(call, chosen.device)}."
        )
    passing = sum(option.passes for option in options)
    if chosen.seconds is None:
        cost = "No cost model covers it, so settings are ordered by their bytes and passes of the unit."
    else:
        cost = f"The cheapest has a predicted time of {chosen.seconds * 1e6:,.1f} us."
        if chosen.outside:
            cost += f" That goes beyond the measurements: {'; '.join(chosen.outside)}."
    return f"{passing} of {len(options)} settings pass {gate}. {cost}"


def _tune_model(model: object, inputs: tuple[object, ...], **keywords: Any) -> Any:
    """The frontends lie above this layer, and are optional, so they are reached by name."""
    is_gguf = isinstance(model, str | os.PathLike) and (os.path.isfile(model) or str(model).lower().endswith(".gguf"))
    return importlib.import_module(f"tiletwin.{'ggml' if is_gguf else 'torch'}").tune(model, *inputs, **keywords)


@overload
def tune(op: str | os.PathLike[str], *, text: str, device: DeviceLike, gate: str, **keywords: Any) -> Any: ...
@overload
def tune(op: str, *operands: object, device: DeviceLike, gate: str, **keywords: Any) -> Tuning: ...
@overload
def tune(op: Any, *operands: object, device: DeviceLike, gate: str, **keywords: Any) -> Any: ...
def tune(
    op: str | Any,
    *operands: object,
    device: DeviceLike,
    gate: str,
    resume: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **keywords: Any,
) -> Any:
    """Measure the accuracy of each of a device's formats, fidelities, accumulators and schedules, and price them.

    `op` is a name such as "matmul". `operands` and `keywords` are as for its function: its options, `threads`,
    and settings, which stay fixed like those that `device` has made. `gate` is such as "pcc>=0.999". `client`
    is a Dask client to run on, and `resume` a file in which finished settings are kept, so that an interrupted run can
    go on. `progress` is called with the fraction done. The result is a `Tuning`.

    `op` may instead be a whole model: a `torch.nn.Module` with its inputs, or a GGUF file or a Hugging Face name with
    `text=`. The gate is then such as "kl<=0.01", and the result is a `ModelTuning`. See `tiletwin.torch.tune`.
    """
    if not isinstance(op, str) or "text" in keywords:
        if resume is not None or keywords.pop("client", None) is not None:
            raise InputError("resume and client are for an op. A whole model is tuned here, in one go.")
        return _tune_model(op, operands, device=device, gate=gate, progress=progress, **keywords)
    parse_gate(gate)
    whole, asked = read_call(op, operands, device, keywords)
    part = whole.affordable_part()
    devices = _candidates(whole, asked)
    workers = Workers(replace(part, threads=1, client=None), whole.client, whole.threads)
    scores = resumable_map(workers, _score, devices, Score, resume, progress, lambda: _digest(part))

    options = []
    for candidate, score in zip(devices, scores, strict=True):
        cost = _price(whole, candidate)
        seconds, outside = (cost.seconds, cost.outside) if cost else (None, ())
        options.append(Option(candidate, score, _passes(score, gate), part is not whole, seconds, outside))
    options.sort(key=lambda x: (x.seconds or math.inf, x._effort, x.score.relative_l2 or 0))
    for index, option in enumerate(options):
        if option.passes and option.sampled:  # a sample can miss the largest error
            score = _score(whole, option.device)
            options[index] = replace(option, score=score, passes=_passes(score, gate), sampled=False)
        if options[index].passes:
            break

    chosen = min(options, key=lambda x: (not x.passes, x.score.unexpected_nonfinite, _shortfall(x.score, gate)))
    best = chosen.device if chosen.passes else None
    summary = _summary(part, gate, chosen, options)
    snippets = family_of(asked).snippets
    lines = snippets.code(whole, chosen.device)
    if caveat := snippets.caveat(whole, chosen.device):
        lines, summary = [f"# Approximate. {caveat}", *lines], f"{summary} The code is approximate. {caveat}"
    return Tuning(whole.op.name, gate, best, chosen.device, tuple(options), "\n".join(lines), summary)
