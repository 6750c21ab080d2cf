"""Chooses one format for each kind of layer with few runs of the model. It knows nothing of models or devices."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

Picks = tuple[int, ...]
"""For each kind, the number of its format."""
_MOST_PLANS = 256
_SECOND_CHANCES = 2
_MUCH = 3
_ALIKE = 1.5
_SLIGHT = 0.01
_WORTHWHILE = 1.002
"""The cost models cannot tell times apart that are closer than this ratio, so the finer format is kept."""


class Outcome(NamedTuple):
    error: float
    """One that roughly adds up over the kinds, as a small KL divergence does."""
    passes: bool


class _Mixture(NamedTuple):
    cost: float
    error: float
    picks: Picks


class FormatSearch:
    """`costs` are by kind and then format, and infinite where a kind cannot take one. Finer formats come first.

    Errors are measured for each format on every kind at once, and for each kind alone in one coarse format. Their
    products predict any mixture's. The predictions only say what to run next: `run` decides what passes.
    """

    def __init__(self, costs: Sequence[Sequence[float]], run: Callable[[Picks], Outcome]) -> None:
        self._costs, self._run = costs, run
        self._kinds, self._formats = range(len(costs)), range(len(costs[0]))
        self._seen: dict[Picks, Outcome] = {}
        self._noise: dict[int, float] = {}

    @property
    def likely_runs(self) -> int:
        return len(self._formats) + 2 * len(self._kinds) + _MOST_PLANS.bit_length()

    def _try(self, picks: Picks) -> Outcome:
        if picks not in self._seen:
            error, passes = self._run(picks)
            self._seen[picks] = Outcome(max(error, 0) if math.isfinite(error) else math.inf, passes)
        return self._seen[picks]

    def _cost(self, picks: Picks) -> float:
        return sum(self._costs[kind][pick] for kind, pick in enumerate(picks))

    def _best(self) -> Picks | None:
        return min((picks for picks, x in self._seen.items() if x.passes), key=self._cost, default=None)

    def _everywhere(self, pick: int) -> Picks:
        """A kind that cannot take the format gets the finest that it can."""
        return tuple(next(x for x in (pick, *self._formats) if costs[x] < math.inf) for costs in self._costs)

    def _is_quicker(self, kind: int, pick: int, than: int) -> bool:
        return self._costs[kind][pick] * _WORTHWHILE < self._costs[kind][than]

    def _slight_error(self) -> float:
        """One that does not count beside that of the mildest format that fails."""
        failed = [x for pick, x in self._noise.items() if x < math.inf and not self._try(self._everywhere(pick)).passes]
        return _SLIGHT * min(failed, default=0)

    def _measure_formats(self) -> None:
        """From the quickest up. Past one that passes, a much finer one is enough: it buys room on a touchy kind."""
        for pick in sorted(self._formats, key=lambda x: self._cost(self._everywhere(x))):
            best, least = self._best(), min(self._noise.values(), default=math.inf)
            has_finer = best and least <= max(self._seen[best].error / _MUCH, self._slight_error())
            if not (best and has_finer) or any(self._is_quicker(kind, pick, best[kind]) for kind in self._kinds):
                self._noise[pick] = self._try(self._everywhere(pick)).error

    def _shares(self, fine: int) -> list[float]:
        """Each kind's part of the error, in the mildest format that makes several times the error of `fine`."""
        base, floor = self._everywhere(fine), self._noise[fine]
        telling = max(_MUCH * floor, self._slight_error())
        coarse = [pick for pick, noise in self._noise.items() if telling < noise < math.inf]
        if not coarse:
            return [1 / len(self._kinds)] * len(self._kinds)
        probe = self._everywhere(min(coarse, key=self._noise.__getitem__))
        added = [0.0] * len(self._kinds)
        for kind in self._kinds:  # one that no format makes quicker keeps `fine`, so its part is not worth a run
            if any(self._is_quicker(kind, pick, base[kind]) for pick in self._noise):
                added[kind] = self._try(_with(base, kind, probe[kind])).error - floor
        whole = self._seen[probe].error - floor
        return [min(max(x / whole, 0.01 / len(added)), 1) for x in added]  # noise can make a part negative

    def _plans(self, shares: list[float]) -> list[_Mixture]:
        """The mixtures that no other is predicted to beat in both cost and error, the quickest first."""
        plans = [_Mixture(0, 0, ())]
        for costs, share in zip(self._costs, shares, strict=True):
            longer = sorted(
                _Mixture(plan.cost + costs[pick], plan.error + share * min(noise, 1e9), (*plan.picks, pick))
                for plan in plans
                for pick, noise in self._noise.items()
                if costs[pick] < math.inf
            )
            plans = longer[:1]
            for plan in longer:
                if plan.error < plans[-1].error:
                    plans.append(plan)
            plans = plans[:: len(plans) // _MOST_PLANS + 1]
        return plans

    def _bisect(self, plans: list[_Mixture]) -> None:
        def quicker() -> list[_Mixture]:
            limit = self._cost(self._best() or ())
            return [plan for plan in plans if plan.cost * _WORTHWHILE < limit and plan.picks not in self._seen]

        left = quicker()
        while left:
            middle = len(left) // 2
            left = left[:middle] if self._try(left[middle].picks).passes else left[middle + 1 :]
        for _ in range(_SECOND_CHANCES):  # the predictions are rough, so a failure does not rule out its neighbours
            for plan in quicker()[-1:]:
                self._try(plan.picks)

    def _quicken(self, best: Picks) -> None:
        """Each kind, the dearest first, steps to its most accurate quicker format for as long as the gate holds."""
        for kind in sorted(self._kinds, key=lambda kind: -self._costs[kind][best[kind]]):
            for pick in sorted(self._noise, key=self._noise.__getitem__):
                if self._is_quicker(kind, pick, best[kind]):
                    if not self._try(_with(best, kind, pick)).passes:
                        break
                    best = _with(best, kind, pick)

    def run(self) -> None:
        least = [min(costs) * _WORTHWHILE for costs in self._costs]
        quickest = tuple(next(x for x in self._formats if self._costs[kind][x] <= least[kind]) for kind in self._kinds)
        if self._try(quickest).passes:
            return
        self._measure_formats()
        if self._best() is None:
            return  # the finest format fails on every kind at once
        # A bf16 model's own rounding hides the differences between the formats that are at least as fine.
        floor = max(_ALIKE * min(self._noise.values()), self._slight_error())
        alike = [pick for pick, noise in self._noise.items() if noise <= floor]
        fine = min(alike, key=lambda pick: self._cost(self._everywhere(pick)))
        self._bisect(self._plans(self._shares(fine)))
        self._quicken(self._best() or ())


def _with(picks: Picks, kind: int, pick: int) -> Picks:
    return (*picks[:kind], pick, *picks[kind + 1 :])
