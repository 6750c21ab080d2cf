"""Where two runs of a model first part, on two devices or at two batch sizes, and why."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.listing import describe
from tiletwin._devices.settings import word
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import Site
from tiletwin._models.trace import HashedRows, OpTrace, TracedOp
from tiletwin._records import Record

_CAVEATS_SHOWN = 6
_TELLING_WIDTH = 16
"""A row so long does not equal another op's by chance."""
_UNSET = "unset"
_PRODUCTS = ("matmul", "linear", "attention")


@dataclass(frozen=True)
class FirstOp(Record):
    """The first op whose bits differ."""

    op: str
    name: str
    """Its place in the model, which selects it for `overrides` and `save`."""
    rows: int
    rows_differing: int
    same_inputs: bool
    settings: dict[str, tuple[str, str]]
    """The resolved settings and the unit's parameters that differ: the device's, then the baseline's."""
    why: str


@dataclass(frozen=True)
class Divergence(Record):
    """How two emulated runs differ, op by op. It speaks of this input alone."""

    verdict: Literal["differ", "assumed", "agree"]
    """`assumed`: the bits agree, but only as far as `caveats` hold."""
    first_op: FirstOp | None
    outputs_differ: bool
    """A later rounding may undo a difference."""
    ops_compared: int
    """Up to the first that differs."""
    caveats: list[str]
    """What was assumed or not modelled for those ops. On a card, any of them may differ."""

    def _summary(self) -> str:
        if first := self.first_op:
            undone = "" if self.outputs_differ else " The outputs are the same."
            return f"The bits first differ at {first.op} in {first.name or 'the model'}.{undone}"
        if self.verdict == "differ":
            return "The outputs differ, although every op that could be compared agrees."
        if self.verdict == "assumed":
            return "The bits agree only under assumptions. This does not show that they agree on a card."
        return "The bits agree on this input, and nothing was assumed."

    def _fields(self, most_caveats: int = _CAVEATS_SHOWN) -> list[tuple[str, object]]:
        fields: list[tuple[str, object]] = [("bits", self._summary()), ("ops compared", self.ops_compared)]
        if first := self.first_op:
            fields += [("rows that differ", f"{first.rows_differing} of {first.rows}"), ("why", first.why)]
        fields += [("caveat", caveat) for caveat in self.caveats[:most_caveats]]
        if (more := len(self.caveats) - most_caveats) > 0:
            fields.append(("caveat", f"and {more} more"))
        return fields


def _parameters(name: str, device: Device) -> dict[str, str]:
    """Its settings, and for a product those of its unit, as `tiletwin devices` lists them."""
    unit = [mode["arithmetic"] for mode in describe(device)["modes"][:1] if name in _PRODUCTS]
    values = dict(re.findall(r"(\w+)=([^,]+)", "".join(unit))) | device.settings
    return {key: word(x) if isinstance(x, bool) else str(x) for key, x in values.items()}


def _differences(ours: dict[str, Device], theirs: dict[str, Device]) -> dict[str, tuple[str, str]]:
    found = {} if ours.keys() == theirs.keys() else {"steps": ("+".join(ours) or "none", "+".join(theirs) or "none")}
    shared = [(name, name) for name in ours if name in theirs] or list(zip(ours, theirs, strict=False))[:1]
    for our_name, their_name in shared:
        a, b = _parameters(our_name, ours[our_name]), _parameters(their_name, theirs[their_name])
        for key in a | b:
            if a.get(key) != b.get(key):
                found.setdefault(key, (a.get(key, _UNSET), b.get(key, _UNSET)))
    return found


def _launch_differences(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, tuple[str, str]]:
    pairs = {key: (ours.get(key, _UNSET), theirs.get(key, _UNSET)) for key in ours | theirs}
    found = {key: (a, b) for key, (a, b) in pairs.items() if a != b}
    return {"kernel": found["kernel"]} if "kernel" in found else found  # two kernels' parameters do not correspond


def _why(ours: TracedOp, theirs: TracedOp, settings: dict[str, tuple[str, str]], across_batches: bool) -> str:
    """For an op whose inputs agree."""
    if ours.devices is None and theirs.devices is None:
        return "It ran on this CPU both times, whose kernel goes by the shapes. That says nothing about the card."
    if ours.devices is None or theirs.devices is None:
        return f"The {'device' if ours.devices is None else 'baseline'} leaves it to the CPU, and the other does not."
    devices = [*ours.devices.values(), *theirs.devices.values()]
    chips = list(dict.fromkeys(device.architecture for device in devices))
    if len({type(device) for device in devices}) > 1:  # two families share few settings
        settings = {"chip": (chips[0], chips[-1])} | {key: pair for key, pair in settings.items() if _UNSET not in pair}
    if settings:
        listed = "; ".join(f"{key} {a} against {b}" for key, (a, b) in settings.items())
        return f"The same inputs meet other arithmetic: {listed}."
    if len(chips) > 1:
        return f"The inputs and the settings are the same, but {' and '.join(chips)} compute it differently."
    if not across_batches:
        return "The inputs are the same, but the two devices compute it differently."
    if any(device.settings.get("scaling") == "tensor" for device in devices):
        return "With scaling=tensor, one scale serves the whole batch, so each row's rounding depends on the others."
    return "The inputs and the settings are the same, so a row's result depends on the call's shape or its other rows."


def _first_op(
    ours: TracedOp, theirs: TracedOp, differs: Array, same_inputs: bool, unmatched: str, across_batches: bool
) -> FirstOp:
    settings = _differences(ours.devices, theirs.devices) if ours.devices and theirs.devices else {}
    settings = _launch_differences(ours.launch, theirs.launch) | settings
    if same_inputs:
        why = _why(ours, theirs, settings, across_batches)
        if names := list(dict.fromkeys(filter(None, (ours.approximate_on, theirs.approximate_on)))):
            why += f" The op is approximate on {' and '.join(names)}, so a card need not differ here."
    elif unmatched:
        why = f"Its inputs differ already. They may come from {unmatched}."
    else:
        why = "Its inputs differ already, so the runs store a value differently, or prepare it off the device."
    return FirstOp(ours.site.op, ours.site.name, len(differs), int(differs.sum()), same_inputs, settings, why)


def _size(operands: list[HashedRows]) -> int:
    return sum(len(rows.hashes) * (rows.width or 1) for rows in operands)


def _caveats(op: TracedOp, across_batches: bool) -> Iterable[str]:
    if op.devices is None:
        yield f"{op.site.op} ran on the CPU, and not as on a card"
        return
    yield from (f"assumed: {choice}" for choice in op.assumed)
    if op.approximate_on:
        yield f"{op.site.op} is approximate on {op.approximate_on}"
    for name, device in op.devices.items():
        yield from (f"assumed: {choice}" for choice in device.evidence.assumed)
        if across_batches and name in _PRODUCTS and not (device._preset or op.launch):
            yield "assumed: with no preset a product has one schedule at every batch size, which no library promises"


def _known(parts: Iterable[HashedRows]) -> dict[int | None, Array]:
    by_width = defaultdict(list)
    for part in parts:
        by_width[part.width].append(part.hashes)
    return {width: np.concatenate(hashes) for width, hashes in by_width.items()}


def _unknown(rows: HashedRows, known: dict[int | None, Array]) -> Array:
    """Rows of a width that the other run never has lie along the batch, and cannot be compared."""
    return np.isin(rows.hashes, known.get(rows.width, rows.hashes), invert=True)


def _counterpart(op: TracedOp, differs: Array, position: int, others: list[TracedOp]) -> TracedOp:
    """Of a site's calls in the other run, the one with most of the differing rows' inputs, and then the nearest."""
    inputs = [rows.hashes[differs] if len(rows.hashes) == len(differs) else rows.hashes for rows in op.operands]

    def likeness(index: int) -> tuple[int, int]:
        pairs = zip(inputs, others[index].operands, strict=False)
        return sum(int(np.isin(ours, theirs.hashes).sum()) for ours, theirs in pairs), -abs(index - position)

    return others[max(range(len(others)), key=likeness)]


class DivergenceSearch:
    """Takes the traces of one input after another, until it has found an op that differs."""

    def __init__(self, across_batches: bool) -> None:
        self.first_op: FirstOp | None = None
        self._across_batches, self._compared, self.outputs_differ = across_batches, 0, False
        self._caveats: dict[str, None] = {}

    def traces(self) -> tuple[OpTrace, OpTrace]:
        return OpTrace(not self._across_batches), OpTrace(not self._across_batches)

    def note(self, caveats: Iterable[str]) -> None:
        self._caveats.update(dict.fromkeys(caveats))

    def add(self, part: OpTrace, whole: OpTrace, *, part_is_baseline: bool) -> None:
        """If the runs agree, each row that `part` computed is among those of `whole` at the same site."""
        others: defaultdict[Site, list[TracedOp]] = defaultdict(list)
        for op in whole.ops:
            others[op.site].append(op)
        results = {site: _known(op.result for op in ops) for site, ops in others.items()}
        calls: defaultdict[Site, int] = defaultdict(int)
        unmatched, has_summary = "", False
        for op in part.ops:
            if not calls[op.site]:
                self.note(x for other in others[op.site] for x in _caveats(other, self._across_batches))
            calls[op.site] += 1
            self.note(_caveats(op, self._across_batches))
            place = f"{op.site.op} in {op.site.name or 'the model'}"
            if op.result.width not in results.get(op.site, ()):
                unmatched = f"{place}, which could not be lined up"
                self.note([f"{op.site.op} could not be lined up with the other run's ops"])
                continue
            differs = _unknown(op.result, results[op.site])
            if differs.any() and (op.result.width or 0) >= _TELLING_WIDTH:
                # GGML names some ops after the one before, which a graph for other tokens may lack.
                differs &= _unknown(op.result, _known(x.result for x in whole.ops if x.site.op == op.site.op))
            if not differs.any():
                self._compared += 1
                continue
            other = _counterpart(op, differs, calls[op.site] - 1, others[op.site])
            inputs = _known(rows for call in others[op.site] for rows in call.operands)
            same_inputs = not any(_unknown(rows, inputs).any() for rows in op.operands)
            # A loss or a count of the whole batch has to differ. It matters only once it reaches a sample's own rows.
            is_of_batch = self._across_batches and len(other.result.hashes) == len(differs)
            if is_of_batch and _size(other.operands) > _size(op.operands):
                unmatched, has_summary = f"{place}, which takes in the whole batch", True
            elif not (is_of_batch and has_summary and not same_inputs):
                ours, theirs = (other, op) if part_is_baseline else (op, other)
                self._compared += 1
                self.first_op = _first_op(ours, theirs, differs, same_inputs, unmatched, self._across_batches)
                return

    def result(self, *ledgers: Ledger) -> Divergence:
        for ledger in () if self.first_op else ledgers:  # a frontend's own doubts are in no device's evidence
            self.note(f"assumed: {choice}" for choice in sorted(ledger.assumed))
            self.note(f"{op} is approximate on {ledger.device.name}" for op in sorted(ledger.approximate))
        if not self._compared:
            self.note(["no op ran on both devices"])
        caveats = sorted(self._caveats, key=lambda caveat: not caveat.startswith("assumed"))
        differs = bool(self.first_op) or self.outputs_differ
        verdict: Literal["differ", "assumed", "agree"] = "differ" if differs else "assumed" if caveats else "agree"
        return Divergence(verdict, self.first_op, self.outputs_differ, self._compared, caveats)
