"""`tiletwin.tolerance`."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tiletwin._analysis.diagnose.dump import Dump
from tiletwin._analysis.diagnose.sample import Sample, wide_window
from tiletwin._analysis.tolerance.planted import caught_and_missed
from tiletwin._analysis.tolerance.schedules import schedules_of
from tiletwin._analysis.variants import difference, worded
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._formats.catalogue import BF16, find_format, is_format
from tiletwin._ops.op_call import OpCall, read_call
from tiletwin._ops.options import finite
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import differing
from tiletwin._scoring.envelope import Envelope, atol_needed, envelope
from tiletwin._scoring.wording import figure
from tiletwin._tables import Block, Table

_ORDERS = ("reversed", "shuffled")


@dataclass(frozen=True)
class ScheduleNeed(Record):
    """One way to run the op, and the `atol` that it needs beside the chosen `rtol`, with no margin."""

    device: Device
    name: str
    """The card, and how this differs from what was declared for it."""
    atol: float


@dataclass(frozen=True)
class Tolerance(Record):
    """What `tiletwin.tolerance` finds: `|actual - reference| <= atol + rtol * |reference|` for every sound result."""

    rtol: float
    atol: float
    margin: float
    """Both are this many times what the sound schedules need, rounded up to two digits."""
    gate: str
    """The same as a gate."""
    set_by: ScheduleNeed
    schedules: tuple[ScheduleNeed, ...]
    """The sound ones that were run on every output, the neediest first."""
    left_out: tuple[ScheduleNeed, ...]
    """The mildest of each kind that is too lossy. Their figures are from a sample."""
    caught: tuple[str, ...]
    missed: tuple[str, ...]
    """Planted bugs that fail the tolerance on a sample, and those that pass it."""
    summary: str

    def _tables(self) -> list[Block]:
        rows = [(x.name, figure(x.atol), "sets it" if x == self.set_by else "") for x in self.schedules]
        rows += [(x.name, figure(x.atol), "left out as too lossy") for x in self.left_out]
        bugs = [
            f"{words}: {'; '.join(x)}." for words, x in (("It catches", self.caught), ("It misses", self.missed)) if x
        ]
        return [Table(("schedule", "atol needed", ""), rows), *bugs, self.summary]


class _Run(NamedTuple):
    device: Device
    name: str
    envelope: Envelope | None
    """None if it has a non-finite value that the reference has not."""

    def need(self, rtol: float) -> ScheduleNeed:
        return ScheduleNeed(
            self.device, self.name, math.inf if self.envelope is None else atol_needed(self.envelope, rtol)
        )


def _measured(declared: Device, device: Device, exact: Array, result: Array, order: str | None = None) -> _Run:
    change, counted = worded(difference(declared, device)), np.isfinite(exact) & np.isfinite(result)
    name = f"{declared.name} " + (f"with its sums {order}" if order else f"with {change}" if change else "as declared")
    if (differing(exact, result) & ~counted).any():
        return _Run(device, name, None)
    return _Run(device, name, envelope(np.abs(exact[counted]), np.abs(result[counted] - exact[counted])))


def _sound_runs(call: OpCall, declared: Device, devices: list[Device]) -> Iterator[_Run]:
    for device in devices:
        yield _measured(declared, device, call.reference, call.run(device))
    for seed, order in enumerate(_ORDERS if call.reduces else ()):
        yield _measured(declared, declared, call.reference, call.reordered(declared, seed), order)


def _best_rtol(runs: list[_Run], sizes: Array) -> float:
    """That which leaves the typical output the least room. None is less than the results' own rounding."""
    names = (str(run.device.settings["out_dtype"]) for run in runs)
    least = max(2.0 ** -((find_format(x) if is_format(x) else BF16).fraction_bits + 1) for x in names)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]

    def room(rtol: float) -> float:
        return float(np.log(max(run.need(rtol).atol for run in runs) + rtol * sizes).sum())

    return float(min(least * np.exp2(np.arange(0, max(-math.log2(least) - 2, 0.5), 0.25)), key=room))


def _rounded_up(x: float) -> float:
    step = 10.0 ** (math.floor(math.log10(x)) - 1) if x else 1
    return float(f"{math.ceil(x / step) * step:.2g}")


def tolerance(
    op: str,
    *operands: object,
    devices: DeviceLike | Iterable[DeviceLike],
    margin: float = 2,
    lossy: bool = False,
    progress: Progress | None = None,
    **keywords: Any,
) -> Tolerance:
    """The tightest `rtol` and `atol`, against `tiletwin.reference`, that every sound schedule on these cards passes.

    `op` is a name such as "matmul". `operands` and `keywords` are as for its function: its options, `threads`, and
    settings for each of `devices`. Both figures are multiplied by `margin`, which covers other orders and other draws
    of such inputs. Schedules that lose far more than the declared device, such as those with 16-bit partial sums, are
    left out unless `lossy` is true. `progress` is called with the fraction done.
    """
    cards = list(devices) if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    if not cards:
        raise InputError('Name at least one device, as in devices=["a100", "mi300x"].')
    if (margin := finite(margin, "margin")) < 1:
        raise InputError(f"margin must be at least 1, not {margin:g}.")
    runs: list[_Run] = []
    left_out: list[_Run] = []
    with np.errstate(all="ignore"):
        calls = [read_call(op, operands, card, dict(keywords)) for card in cards]
        call = calls[0][0]
        sample = Sample(call, Dump(call.reference, None), wide_window(call))
        for number, (_, asked) in enumerate(calls):
            declared = call.resolve(asked)
            found = schedules_of(sample, declared, lossy)
            own, *others = _sound_runs(call, declared, found.sound)
            if own.envelope is None:
                raise InputError(f"{declared} gives non-finite values, unlike the reference. No tolerance passes.")
            runs += [own, *(run for run in others if run.envelope is not None)]
            left_out += [run for run in others if run.envelope is None]
            left_out += (_measured(declared, x, sample.call.reference, sample.result(x)) for x in found.lossy)
            if progress:
                progress((number + 1) / len(calls))
        least = _best_rtol(runs, np.abs(sample.call.reference))
        ranked = sorted(runs, key=lambda run: (-run.need(least).atol, -run.need(0).atol))
        needs = [run.need(least) for run in ranked]
        rtol, atol = _rounded_up(least * margin), _rounded_up(needs[0].atol * margin)
        caught, missed = caught_and_missed(sample, atol, rtol)

    summary = f"rtol={rtol:g}, atol={atol:g}: a margin of {margin:g} times what is needed by {needs[0].name}."
    for name, source in {x.device.name: x.device.evidence for x in needs if x.device.evidence.approximate}.items():
        summary += f" On {name} this op's kernel is only approximated ({source.source}), so the card may need more."
    return Tolerance(
        rtol=rtol,
        atol=atol,
        margin=margin,
        gate=f"atol={atol:g},rtol={rtol:g}",
        set_by=needs[0],
        schedules=tuple(needs),
        left_out=tuple(run.need(least) for run in left_out),
        caught=caught,
        missed=missed,
        summary=summary,
    )
