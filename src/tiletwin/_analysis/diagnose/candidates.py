"""Chooses which settings to try on a few outputs. Their product is too large, so those that cannot be near are left."""

from collections.abc import Hashable, Iterable

import numpy as np

from tiletwin._analysis.diagnose.sample import Sample, trimmed_mean
from tiletwin._analysis.variants import difference, variants
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.presets import preset_names
from tiletwin._devices.settings import Change, crossed, each
from tiletwin._formats.tile_formats import TileFormat
from tiletwin._ops.family import family_of

MOST_SCHEDULES = 2000
_MOST_PRODUCTS = 2**33
_OTHER_BASES = 2


def traces(device: Device) -> Hashable:
    """The settings whose mark a dump bears in whatever order it was summed."""
    return tuple(getattr(device, key) or None for key in family_of(device).diagnosing.TRACEABLE)


def by_traces(devices: Iterable[Device]) -> dict[Hashable, list[Device]]:
    groups: dict[Hashable, list[Device]] = {}
    for device in devices:
        groups.setdefault(traces(device), []).append(device)
    return groups


def kinds_of(schedules: list[Change]) -> list[list[Change]]:
    """Schedules that differ only in their counts lose about as much as each other."""
    kinds: dict[Hashable, list[Change]] = {}
    for change in schedules:
        kind = frozenset((key, x if isinstance(x, str | bool) else 0) for key, x in change.items() if x is not None)
        kinds.setdefault(kind, []).append(change)
    return list(kinds.values())


class Candidates:
    """`tried` holds the devices that were run on `small`."""

    def __init__(self, small: Sample, asked: Device, believed: Device, formats: list[TileFormat]) -> None:
        self.small, self.call, self.asked, self.believed = small, small.whole, asked, believed
        self.family = family_of(believed).diagnosing
        self.tried: dict[Device, None] = {believed: None}
        self.budget = min(max(_MOST_PRODUCTS // (small.observed.size * self.call.geometry.cost), 32), MOST_SCHEDULES)
        names, own = [fmt.name for fmt in formats], believed.settings["out_dtype"]
        narrowest = [name for name in names if name != "fp32"][:2] or names  # the values leave few formats open
        keeps_own = own in narrowest or not names or small.dump.printing is not None
        self.outputs = each("out_dtype", dict.fromkeys([own] * keeps_own + narrowest))

    def _try(self, base: Device, changes: list[Change]) -> list[Device]:
        found = self.small.prefetch(list(variants(self.small.call, base, changes)))
        self.tried |= dict.fromkeys(found)
        return found

    def _nearest(self, devices: Iterable[Device]) -> float:
        return min((self.small.fit(device).distance for device in devices), default=np.inf)

    def _has_match(self) -> bool:
        return any(self.small.fit(device).mismatched == 0 for device in self.tried)

    def _may_reach(self, unit: Device, examples: list[Device]) -> bool:
        """Whether schedules like these move the unit's result about as far as the dump lies from it."""
        small, plain = self.small, self.small.fit(unit)
        if any(small.fit(device).mismatched < 0.4 for device in examples):
            return True
        moved = max((trimmed_mean(np.abs(small.result(x) - small.result(unit))) for x in examples), default=0)
        return self._nearest(examples) <= 3 * plain.distance and moved >= plain.distance / 3

    def _try_schedules(self, unit: Device, kinds: list[list[Change]]) -> bool:
        """Whether any kind was worth trying."""
        is_worthwhile = False
        for kind in kinds:
            if self.budget > 0:
                examples = self._try(unit, [kind[0], kind[-1]]) or self._try(unit, kind)
                self.budget -= 2
                if self._may_reach(unit, examples):
                    self.budget -= len(self._try(unit, kind[1:-1]))
                    is_worthwhile = True
        return is_worthwhile

    def _units(self, base: Device) -> list[Device]:
        """Each with the base's own schedule, and with the plain one."""
        _, units, schedules = self.family.suspects(self.call, base)
        self._try(base, crossed([{}, *units], self.outputs))
        return self._try(base, crossed(units, schedules[:1], self.outputs))

    def _schedule(self, base: Device, units: list[Device]) -> None:
        small, (_, changes, schedules) = self.small, self.family.suspects(self.call, base)
        kinds, scheduled = kinds_of(schedules[1:]), list[Device]()
        groups = sorted(by_traces(units).values(), key=lambda x: (self._nearest(x), traces(x[0]) != traces(base)))
        for group in groups:
            is_far = self._nearest(group) > 1.5 * self._nearest(groups[0])
            if is_far and traces(group[0]) != traces(base):
                continue
            fresh: list[Device] = []
            for unit in sorted(group, key=lambda unit: len(difference(base, unit))):
                if not any(np.mean(small.result(unit) == small.result(other)) > 0.75 for other in scheduled):
                    scheduled.append(unit)
                    fresh.append(unit)
            if fresh and not sum(self._try_schedules(unit, kinds) for unit in fresh):
                break
        # Units that nearly agree shared one search, so the best schedules are tried on each.
        for best in sorted(self.tried, key=small.fit)[:3]:
            if small.fit(best).mismatched < 0.5:
                self._try(best, changes)

    def search_this_chip(self) -> None:
        """Schedules are tried with the believed inputs, and with those others that come nearest without one."""
        small, believed = self.small, self.believed
        units = self._units(believed)
        self._schedule(believed, units)
        bases = self._try(believed, crossed(self.family.suspects(self.call, believed).inputs, self.outputs))
        bases += self._try(self.asked, crossed(each("preset", preset_names(believed._family)), self.outputs))
        if self._has_match():
            return
        own = self._try(believed, self.outputs)
        seen, reach = {small.result(device).tobytes() for device in own}, 1.3 * self._nearest(own)
        distinct = {small.result(x).tobytes(): x for x in reversed(bases) if small.fit(x).distance <= reach}
        others = {base: self._units(base) for bits, base in reversed(distinct.items()) if bits not in seen}
        for base in sorted(others, key=lambda base: self._nearest(others[base]))[:_OTHER_BASES]:
            if self._nearest(others[base]) < self._nearest(units) and not self._has_match():
                self._schedule(base, others[base])

    def other_chips(self) -> list[Device]:
        """The family's other chips with the user's settings, the same vendor's first."""
        small, believed = self.small, self.believed
        nearest = min(self._try(believed, self.outputs), key=small.fit, default=believed)
        if not np.abs(small.observed - small.result(nearest)).max() <= np.abs(small.observed).max() / 8:
            return []  # no two chips are so far apart, and each one's kernel takes time to compile
        kept = {key: x for key, x in self.asked.settings.items() if key not in self.family.OF_ONE_CHIP}
        changes = crossed([kept | {"dtype": believed.settings["dtype"]}], self.outputs)
        chips = [
            x._chip
            for x in lookup.architectures()
            if type(x) is type(believed) and x.architecture != believed.architecture
        ]
        chips.sort(key=lambda chip: (chip.vendor != believed._chip.vendor, chip.products[0]))
        return small.prefetch(
            [x for chip in chips for x in variants(self.call, lookup.device(chip.products[0]), changes)]
        )
