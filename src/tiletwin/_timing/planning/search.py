"""Finds the best plans of a space, says what became of any other, and compares two calibrations."""

import bisect
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from operator import itemgetter
from typing import Generic

from tiletwin._errors import InputError
from tiletwin._records import Record
from tiletwin._timing.model import Parts
from tiletwin._timing.planning.space import Choice, Rejected, Space

_JOIN = "+"


@dataclass(frozen=True)
class Plan(Record):
    plan: str
    cycles: float
    seconds: float
    peak_bytes: int
    phases: Parts


@dataclass(frozen=True)
class Trace(Record):
    """`fate` is best, shown, outranked, pruned, dominated, over budget or invalid."""

    fate: str
    reason: str
    priced: Plan | None


@dataclass(frozen=True)
class Replanning(Record):
    """Each calibration's choice, priced by the new one."""

    old_choice: Plan
    new_choice: Plan
    predicted_gain: float
    tie: bool
    slower_phases: tuple[str, ...]
    loss_if_old_is_right: float


def parse_plan(space: Space[Choice], text: str) -> list[Choice]:
    parts = text.split(_JOIN)
    if len(parts) != len(space.layers):
        raise InputError(f"Expected the plans of {len(space.layers)} layer(s), joined by {_JOIN}, not {text!r}.")
    return [space.parse(index, part.strip()) for index, part in enumerate(parts)]


def price_plan(space: Space[Choice], choices: Sequence[Choice]) -> Plan:
    phases: Parts = {}
    peak = 0
    for index, (layer, choice) in enumerate(zip(space.layers, choices, strict=True)):
        try:
            parts, held = space.price(index, choice, space.link(choices[-1]))
        except Rejected as reason:
            raise Rejected(f"{layer.name}: {reason}") from None
        prefix = f"{layer.name}: " * (len(choices) > 1)
        phases |= {prefix + name: cycles for name, cycles in parts.items() if cycles}
        peak = max(peak, held)
    cycles = sum(phases.values())
    return Plan(_JOIN.join(map(str, choices)), cycles, cycles / space.hertz, peak, phases)


class PlanSearch(Generic[Choice]):
    """Branch and bound. Each layer keeps its best choices for each link, and the best plans are among their pairs."""

    def __init__(self, space: Space[Choice], keep: int) -> None:
        self.space, self.keep = space, keep
        self.counts: Counter[str] = Counter()
        self._cutoffs: dict[tuple[int, str], float] = {}
        chains = [
            chain
            for link in space.links
            for chain in product(*(self._search_layer(index, link) for index in range(len(space.layers))))
        ]
        if not chains:
            raise InputError(
                f"No plan fits in {space.budget:,} bytes a tile or core. Give it more, or plan a smaller workload."
            )
        chains.sort(key=lambda chain: sum(cycles for cycles, _, _ in chain))
        self.choices = [[choice for _, _, choice in chain] for chain in chains[:keep]]
        self.plans = [price_plan(space, choices) for choices in self.choices]

    def _search_layer(self, index: int, link: str) -> list[tuple[float, int, Choice]]:
        kept: list[tuple[float, int, Choice]] = []
        cutoff = math.inf
        branches = sorted(self.space.branches(index, link), key=itemgetter(0))
        for number, (floor, choices) in enumerate(branches):
            if floor > cutoff:
                self.counts["branches pruned"] += len(branches) - number
                break
            for choice in choices:
                try:
                    parts, peak = self.space.price(index, choice, link)
                except Rejected:
                    self.counts["invalid"] += 1
                    continue
                self.counts["over budget" if peak > self.space.budget else "priced"] += 1
                if peak <= self.space.budget:
                    bisect.insort(kept, (sum(parts.values()), peak, choice), key=itemgetter(0, 1))
                    del kept[self.keep :]
                    cutoff = kept[-1][0] if len(kept) == self.keep else cutoff
        self._cutoffs[index, link] = cutoff
        return kept

    def ties_with_best(self, plan: Plan) -> bool:
        return plan.cycles <= self.plans[0].cycles * (1 + (self.space.error or 0))

    def trace(self, text: str) -> Trace:
        space, choices = self.space, parse_plan(self.space, text)
        try:
            plan = price_plan(space, choices)
        except Rejected as reason:
            return Trace("invalid", str(reason), None)
        if plan.peak_bytes > space.budget:
            return Trace("over budget", f"it needs {plan.peak_bytes:,} bytes, and the budget is {space.budget:,}", plan)
        best = self.plans[0]
        if plan.plan == best.plan:
            return Trace("best", "no plan is predicted to be quicker", plan)
        behind = f"predicted {plan.cycles / best.cycles - 1:.1%} slower than the best"
        behind += ", which is a tie" * self.ties_with_best(plan)
        if plan.plan in (shown := [other.plan for other in self.plans]):
            return Trace("shown", f"it is number {shown.index(plan.plan) + 1}, {behind}", plan)

        link = space.link(choices[-1])
        for index, (layer, choice) in enumerate(zip(space.layers, choices, strict=True)):
            floor, cutoff = space.floor(index, choice), self._cutoffs[index, link]
            if (searched := space.canonical(index, choice)) != choice:
                return Trace("dominated", f"{layer.name}: {searched} does the same work with less; {behind}", plan)
            limit = f"the layer's {self.keep} best take {cutoff:,.0f} at most; {behind}"
            if floor > cutoff:
                return Trace("pruned", f"{layer.name}: its grid takes {floor:,.0f} cycles at least, and {limit}", plan)
            if (cycles := sum(space.price(index, choice, link)[0].values())) > cutoff:
                return Trace("outranked", f"{layer.name}: it takes {cycles:,.0f} cycles, and {limit}", plan)
        return Trace(
            "outranked", f"its layers were kept, but {self.keep} plans are as quick or quicker; {behind}", plan
        )


def change(old: PlanSearch[Choice], new: PlanSearch[Choice]) -> Replanning:
    before, after = price_plan(new.space, parse_plan(new.space, old.plans[0].plan)), new.plans[0]
    doubted = price_plan(old.space, parse_plan(old.space, after.plan))
    return Replanning(
        old_choice=before,
        new_choice=after,
        predicted_gain=1 - after.cycles / before.cycles,
        tie=new.ties_with_best(before),
        slower_phases=tuple(name for name, cycles in after.phases.items() if cycles > before.phases.get(name, 0) + 0.5),
        loss_if_old_is_right=doubted.cycles / old.plans[0].cycles - 1,
    )
