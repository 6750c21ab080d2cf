"""Searches the settings for those that give a dump's bits: on a few outputs first, and on all of them last."""

import math
from dataclasses import dataclass, field

import numpy as np

from tiletwin._analysis.diagnose.candidates import Candidates, by_traces, traces
from tiletwin._analysis.diagnose.dump import Dump
from tiletwin._analysis.diagnose.sample import Sample, result_or_nan, wide_window
from tiletwin._analysis.variants import difference, variants
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.catalogue import FP64
from tiletwin._formats.tile_formats import SharedExponent, TileFormat
from tiletwin._ops.op_call import OpCall, Window
from tiletwin._parallel import Progress
from tiletwin._scoring.compare import last_place

MOST_CONFIRMATIONS = 4
_QUICK_PRODUCTS = 2**30
_SPARE_BITS = 4
"""A match that luck would give less than once in 16 searches counts."""


@dataclass(frozen=True)
class Findings:
    closest: Device
    prediction: Array
    """Of the closest, for every output."""
    sample: Sample
    format: TileFormat
    """The narrowest that holds the dump."""
    matches: list[Device] = field(default_factory=list)
    """Those that give every bit, fewest changes first."""
    is_decisive: bool = False
    """Whether the dump has enough telling bits for the first match to be more than luck."""
    plausible: list[Device] = field(default_factory=list)
    """Without a match: other ways to sum the closest's products, whose errors are most like the dump's."""
    coarser: Device | None = None
    """A device with a coarser input format, if the dump bears its mark."""


def _around(call: OpCall, wrong: Array) -> Window:
    """A small window on some of the positions that are wrong."""
    positions = np.flatnonzero(wrong)
    chosen = positions[np.linspace(0, len(positions) - 1, 1 if call.geometry.whole == "mn" else 3).astype(int)]
    return call.window(*np.unravel_index(chosen, wrong.shape))


class SettingsSearch:
    def __init__(self, call: OpCall, dump: Dump, asked: Device, progress: Progress | None) -> None:
        self.call, self.dump, self.asked, self.believed, self.progress = (
            call,
            dump,
            asked,
            call.resolve(asked),
            progress,
        )
        self.wide = Sample(call, dump, wide_window(call))
        self.formats = self.wide.dump.formats(self.believed)
        self.format = [*self.formats, FP64][0]
        self._latest: tuple[Device, Array] | None = None

    def _predict(self, device: Device) -> Array:
        if self._latest is None or self._latest[0] != device:
            self._latest = device, self.call.run(device, self.progress)
        return self._latest[1]

    def _changes(self, device: Device) -> int:
        return len(difference(self.believed, device))

    def _is_quick(self, runs: int) -> bool:
        return runs * self.dump.values.size * self.call.geometry.cost <= _QUICK_PRODUCTS

    def _confirmed(self, candidates: list[Device], small: Sample) -> list[Device]:
        """The first is checked on every output. The rest are too where that is quick, and otherwise on a sample."""
        matches = [device for device in candidates if small.fit(device).mismatched == 0]
        for _ in range(MOST_CONFIRMATIONS):
            while matches and (wrong := self.wide.dump.differs(self.wide.result(matches[0]))).any():
                telling = Sample(self.wide.call, self.wide.dump, _around(self.wide.call, wrong))
                matches = [device for device in matches[1:] if telling.fit(device).mismatched == 0]
            if not matches:
                break
            if not (wrong := self.dump.differs(self._predict(matches[0]))).any():
                rest = [device for device in matches[1:] if self.wide.fit(device).mismatched == 0]
                if self._is_quick(len(rest)) and self.wide.observed.size < wrong.size:
                    rest = [device for device in rest if not self.dump.differs(self.call.run(device)).any()]
                return [matches[0], *rest]
            telling = Sample(self.call, self.dump, _around(self.call, wrong))
            matches = [device for device in matches[1:] if telling.fit(device).mismatched == 0]
        return []

    def _bits_against(self, dump: Dump, result: Array) -> float:
        """How unlikely it is that a result like this one lands on the dump by chance. Equal outputs count once."""
        wrong = dump.differs(result)
        observed, other = np.unique([dump.values[wrong][:4096], result[wrong][:4096]], axis=1)
        if isinstance(self.format, SharedExponent):
            return float(observed.size)
        step = np.maximum(last_place(observed, self.format), dump.printing.step(observed) if dump.printing else 0)
        return float(np.log2(1 + np.nan_to_num(np.abs(observed - other) / step, nan=1).clip(1, 255)).sum())

    def _is_decisive(self, matches: list[Device], tried: int) -> bool:
        """Each change must be needed by enough outputs that one of so many trials would not fit them by luck."""
        match, wide, needed = matches[0], self.wide, math.log2(tried) + _SPARE_BITS
        if match == self.believed:
            return len(matches) <= max(tried / 2, 8) and np.unique(wide.observed).size >= 4
        undone = [{key: self.believed.settings.get(key)} for key in difference(self.believed, match)]
        for rival in (self.believed, *variants(self.call, match, undone)):
            bits = self._bits_against(wide.dump, wide.result(rival))
            if bits < needed and self._is_quick(1):
                bits = self._bits_against(self.dump, result_or_nan(self.call, rival))
            elif bits < needed:
                bits *= self.dump.values.size / wide.observed.size
            if 0 < bits < needed:
                return False
        return True

    def run(self) -> Findings:
        call, believed, wide = self.call, self.believed, self.wide
        window = call.sample(max(32 // call.shape[2], 3), 32, seed=1)
        # Where the believed device is nearly right, only the outputs that it gets wrong tell settings apart.
        if wide.fit(believed).mismatched < 0.25 and (wrong := self.dump.differs(self._predict(believed))).any():
            window = _around(call, wrong)
        small = Sample(call, self.dump, window)
        candidates = Candidates(small, self.asked, believed, self.formats)
        candidates.search_this_chip()
        tried = sorted(candidates.tried, key=self._changes)
        if matches := self._confirmed(tried, small) or self._confirmed(candidates.other_chips(), small):
            is_decisive = self._is_decisive(matches, len(tried))
            return Findings(matches[0], self._predict(matches[0]), wide, self.format, matches, is_decisive)

        closest, coarser = self._closest(tried, small)
        plausible = self._plausible(tried, closest, small)
        return Findings(closest, self._predict(closest), wide, self.format, plausible=plausible, coarser=coarser)

    def _closest(self, tried: list[Device], small: Sample) -> tuple[Device, Device | None]:
        """The believed device keeps its place unless another is clearly nearer. Then comes any coarser one that is."""
        wide, believed = self.wide, self.believed
        by_bits = min(sorted(tried, key=small.fit)[:12], key=lambda x: (wide.fit(x).mismatched, self._changes(x)))
        if wide.fit(by_bits).mismatched < 0.5 * wide.fit(believed).mismatched:
            return by_bits, None
        if wide.fit(believed).mismatched < 0.25:
            return believed, None

        def nearest(group: list[Device]) -> list[Device]:
            return [*sorted(group, key=lambda device: small.fit(device).distance)[:3], *group[:2]]

        groups = {key: nearest(group) for key, group in by_traces(tried).items()}
        own = groups.pop(traces(believed))
        others = sorted(groups.values(), key=lambda group: small.fit(group[0]).distance)[:5]
        # A lower fidelity also shrinks the result, as many faults do. Only its own pattern of errors speaks for it.
        scores = [0.95 * min(map(wide.distance_but_for_gain, own))]
        scores += [min(map(wide.distance_but_for_gain, group)) for group in others]
        group = [own, *others][int(np.argmin(scores))]
        reach = 1.6 * min(wide.fit(device).distance for device in group)
        found = min((x for x in group if not wide.fit(x).distance > reach), key=self._changes)
        errors = [wide.error(wide.result(device)) for device in (found, believed)]
        is_coarser = found.settings["dtype"] != believed.settings["dtype"] and errors[0] > 2 * errors[1]
        return (believed, found) if is_coarser else (found, None)

    def _plausible(self, tried: list[Device], closest: Device, small: Sample) -> list[Device]:
        """Partial sums in a block format are no mere order of summation, unless the result has that format too."""
        by_bits = {
            small.result(device).tobytes(): device
            for device in reversed(tried)
            if traces(device) == traces(closest)
            for partial in [str(device.settings.get("partial_dtype"))]
            if not partial.startswith("bfp") or partial == device.settings["out_dtype"]
        }
        errors = {device: small.error(small.result(device)) for device in by_bits.values()}
        seen = small.error(small.observed)
        alike = sorted(errors, key=lambda device: abs(errors[device] - seen))[:4]
        return list(dict.fromkeys([*alike, *sorted(errors, key=errors.__getitem__)[-2:]]))
