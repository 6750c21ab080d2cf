"""`tiletwin.plan`."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._errors import InputError
from tiletwin._files.atomic import replacing
from tiletwin._records import Record
from tiletwin._tables import Block, Table, duration
from tiletwin._timing.calibration import CalibrationLike, load
from tiletwin._timing.estimate import shares
from tiletwin._timing.planning.request import read_space
from tiletwin._timing.planning.search import Plan, PlanSearch, Replanning, Trace, change

_MOST_PLANS = 100
_TRACE_VERSION = 1


@dataclass(frozen=True)
class RankedPlan(Plan):
    tie: bool
    """It is closer to the best than the model's error."""


def _phase_table(plans: Mapping[str, Plan], marks: Mapping[str, str]) -> Table:
    names = dict.fromkeys(name for found in plans.values() for name in found.phases)
    # One plan may have a phase that another lacks, so the layers' phases are brought together again.
    layers = list(dict.fromkeys(name.rpartition(":")[0] for name in names))
    rows = [
        (name, *(f"{found.phases.get(name, 0):,.0f}" for found in plans.values()), marks.get(name, ""))
        for name in sorted(names, key=lambda name: layers.index(name.rpartition(":")[0]))
    ]
    return Table(("phase", *plans, ""), rows)


def _compared(best: Plan, traces: Sequence[Trace]) -> dict[str, Plan]:
    """The first and last of the traced plans that can run, or the best and the only one."""
    priced = [(f"traced {number}", trace.priced) for number, trace in enumerate(traces, 1) if trace.priced]
    return dict([priced[0], priced[-1]] if len(priced) > 1 else [("best", best), *priced])


def _differences(plans: Sequence[Plan]) -> dict[str, float]:
    first, last = plans[0].phases, plans[-1].phases
    changes = {name: last.get(name, 0) - first.get(name, 0) for name in first | last}
    return {name: cycles for name, cycles in sorted(changes.items(), key=lambda x: -abs(x[1])) if abs(cycles) >= 0.5}


def _change_tables(changed: Replanning) -> list[Block]:
    old, new = changed.old_choice, changed.new_choice
    if old.plan == new.plan:
        return ["Both calibrations choose the same plan."]
    fields = [
        ("old choice", old.plan),
        ("new choice", new.plan),
        ("predicted gain", f"{changed.predicted_gain:.1%} under the new calibration" + ", a tie" * changed.tie),
        ("predicted loss", f"{changed.loss_if_old_is_right:.1%} if the old calibration is the right one"),
    ]
    marks = dict.fromkeys(changed.slower_phases, "regression")
    return [Table(None, fields), _phase_table({"old choice": old, "new choice": new}, marks)]


@dataclass(frozen=True)
class Planning(Record):
    """The best plans of a workload, with what became of any that were traced. Every time is predicted."""

    device: Device
    error: float | None
    """The mean error on the timed programs of this format. None if too few were timed to tell."""
    budget: int
    notes: tuple[str, ...]
    plans: tuple[RankedPlan, ...]
    """Best first. Each has `plan`, `cycles`, `seconds`, `peak_bytes`, `phases` and `tie`."""
    searched: dict[str, int]
    trace: Trace | None
    """The last of `traces`."""
    change: Replanning | None
    traces: tuple[Trace, ...]
    differences: dict[str, float]
    """Cycles by phase that the last traced plan takes more than the first, or than the best if it is the only one."""

    def _tables(self) -> list[Block]:
        best, rows = self.plans[0], []
        for number, found in enumerate(self.plans, 1):
            behind = f"{found.cycles / best.cycles - 1:+.1%}" + " tie" * found.tie
            costs = (f"{found.cycles:,.0f}", duration(found.seconds), f"{found.peak_bytes:,}")
            rows.append((number, found.plan, *costs, behind * (number > 1)))
        error = "not known, since too few programs of this format were timed"
        if self.error is not None:
            error = f"{self.error:.1%} on the timed programs of this format. Closer plans are a tie."
        fields = [
            ("error", error),
            ("budget", f"{self.budget:,} bytes"),
            ("searched", ", ".join(f"{count:,} {name}" for name, count in self.searched.items())),
            *[("note", note) for note in self.notes],
        ]
        blocks: list[Block] = [
            Table(("", "plan", "predicted cycles", "time", "peak bytes", "against the best"), rows),
            _phase_table({f"plan {number}": found for number, found in enumerate(self.plans, 1)}, {}),
            Table(None, fields),
        ]
        for number, trace in enumerate(self.traces, 1):
            name = f"Traced plan {number}" if len(self.traces) > 1 else "The traced plan"
            if trace.priced:
                name += f" ({trace.priced.plan}, {trace.priced.cycles:,.0f} cycles)"
            blocks.append(f"{name} is {trace.fate}: {trace.reason}.")
            blocks += [shares("its phases", trace.priced.phases)] if trace.priced else []
        if self.differences:
            marks = {name: f"differs by {cycles:+,.0f}" for name, cycles in self.differences.items()}
            blocks.append(_phase_table(_compared(best, self.traces), marks))
        return blocks + (_change_tables(self.change) if self.change else [])

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Save the phases of the shown and traced plans, a track each, as JSON that Perfetto opens."""
        tracks: dict[str, Plan] = {f"plan {number}": found for number, found in enumerate(self.plans, 1)}
        tracks |= {f"traced {number}": trace.priced for number, trace in enumerate(self.traces, 1) if trace.priced}
        events: list[dict[str, Any]] = []
        for thread, (name, found) in enumerate(tracks.items(), 1):
            place, start, elapsed = {"pid": 1, "tid": thread}, 0, 0.0
            events.append({"ph": "M", "name": "thread_name", "args": {"name": f"{name}: {found.plan}"}, **place})
            for phase, cycles in found.phases.items():
                elapsed += cycles  # whole cycles, since Perfetto drops a slice that overlaps the one before
                events.append({"ph": "X", "name": phase, "ts": start, "dur": round(elapsed) - start, **place})
                start = round(elapsed)
        about = {"version": _TRACE_VERSION, "time": "1 us is 1 cycle"}
        with replacing(Path(path)) as stream:
            stream.write(json.dumps({"traceEvents": events, "otherData": about}).encode())


def plan(
    workload: str,
    *,
    device: lookup.DeviceLike,
    top: int = 5,
    trace: str | Sequence[str] | None = None,
    calibration: CalibrationLike = None,
    against: CalibrationLike = None,
    **keywords: object,
) -> Planning:
    """Search the plans of a GEMM or an MLP, and give the `top` quickest. `device` is ipu21, n150 or p150.

    `workload` is `gemm` or `mlp`, which take `m`, `k` and `n`, or `siglip`. All take `batch` and `budget`, the bytes of
    one tile or core. `trace` is a plan, or several, to price and compare. `calibration` is a file from
    `tiletwin.audit`, and `against` an older one, or "shipped", whose choice is compared with it.
    """
    if type(top) is not int or not 1 <= top <= _MOST_PLANS:
        raise InputError(f"top must be from 1 to {_MOST_PLANS}, not {top!r}.")
    chosen = lookup.device(device)

    def searched(source: CalibrationLike) -> PlanSearch[Any]:
        return PlanSearch(read_space(workload, chosen, keywords, load(source)), top)

    search = searched(calibration)
    traces = tuple(map(search.trace, [trace] if isinstance(trace, str) else trace or ()))
    return Planning(
        device=chosen,
        error=search.space.error,
        budget=search.space.budget,
        notes=search.space.notes,
        plans=tuple(RankedPlan(**vars(found), tie=search.ties_with_best(found)) for found in search.plans),
        searched=dict(search.counts),
        trace=traces[-1] if traces else None,
        change=change(searched(None if str(against) == "shipped" else against), search) if against else None,
        traces=traces,
        differences=_differences(list(_compared(search.plans[0], traces).values())),
    )
