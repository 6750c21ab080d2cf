"""Searches the settings for those that give a dump's bits: on a few outputs first, and on all of them last."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from tiletwin._analysis.diagnose.dump_formats import formats_holding
from tiletwin._analysis.variants import difference, variants
from tiletwin._arrays import Array
from tiletwin._cluster import Workers
from tiletwin._devices.base import Device
from tiletwin._devices.settings import Change, crossed, each
from tiletwin._errors import TiletwinError
from tiletwin._ops.family import family_of
from tiletwin._ops.op_call import OpCall, Window
from tiletwin._parallel import Progress, spans
from tiletwin._scoring.compare import differing

MOST_CONFIRMATIONS = 4
DEVICES_PER_JOB = 32


class Fit(NamedTuple):
    """Better fits sort first."""

    mismatched: float
    distance: float


def _results(call: OpCall, devices: list[Device]) -> list[Array]:
    results = []
    for device in devices:
        try:
            results.append(call.run(device))
        except TiletwinError:  # such as NaN in a format that has none
            results.append(np.full(call.shape, np.nan))
    return results


class Sample:
    """A window of the call beside the dump's values there."""

    def __init__(self, call: OpCall, observed: Array, window: Window) -> None:
        self.window, self.call, self.observed = window, call.part(window), window.of(observed)
        self.results: dict[Device, Array] = {}
        self._fits: dict[bytes, Fit] = {}
        self._workers = Workers(self.call, call.client)

    def result(self, device: Device) -> Array:
        if device not in self.results:
            self.results[device] = _results(self.call, [device])[0]
        return self.results[device]

    def prefetch(self, devices: list[Device]) -> list[Device]:
        """On a cluster, run all of these at once. Here they are run when they are needed."""
        if self._workers.client is not None:
            new = [device for device in devices if device not in self.results]
            groups = [new[span] for span in spans(len(new), DEVICES_PER_JOB)]
            self.results |= zip(new, chain.from_iterable(self._workers.map(_results, groups)), strict=True)
        return devices

    def fit(self, device: Device) -> Fit:
        result = self.result(device)
        if (bits := result.tobytes()) not in self._fits:  # many devices give the same ones
            self._fits[bits] = self._fit_of(result)
        return self._fits[bits]

    def _fit_of(self, result: Array) -> Fit:
        wrong = differing(self.observed, result)
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.where(wrong, np.abs(self.observed - result), 0), nan=np.inf, posinf=np.inf)
            kept = np.sort(gaps, None)[: max(3 * gaps.size // 4, 1)]  # a fault may lie in the rest
            return Fit(float(wrong.mean()), float(kept.mean()))


@dataclass(frozen=True)
class Findings:
    closest: Device
    prediction: Array
    """Of the closest, for every output."""
    matches: list[Device]
    """Those that give every bit, fewest changes first."""
    plausible: list[Device]
    """Those that were tried with the believed input format, and could have left a dump of this precision."""
    sample: Sample


def _around(call: OpCall, wrong: Array) -> Window:
    """A small window on some of the positions that are wrong."""
    positions = np.flatnonzero(wrong)
    chosen = positions[np.linspace(0, len(positions) - 1, 3).astype(int)]
    return call.window(*np.unravel_index(chosen, wrong.shape))


class SettingsSearch:
    def __init__(self, call: OpCall, observed: Array, believed: Device, progress: Progress | None) -> None:
        self.call, self.observed, self.believed, self.progress = call, observed, believed, progress
        self.family = family_of(believed).diagnosing
        self.wide = Sample(call, observed, call.sample(32, 128 if call.depth <= 2**14 else 16))
        self.formats = formats_holding(self.wide.observed, believed)
        self._latest: tuple[Device, Array] | None = None

    def _predict(self, device: Device) -> Array:
        if self._latest is None or self._latest[0] != device:
            self._latest = device, self.call.run(device, self.progress)
        return self._latest[1]

    def _changes(self, device: Device) -> int:
        return len(difference(self.believed, device))

    def _output_changes(self) -> list[Change]:
        """The dump's own values leave few formats open."""
        names = [fmt.name for fmt in self.formats]
        narrowest = [name for name in names if name != "fp32"][:2] or names
        believed = self.believed.settings["out_dtype"]
        return each("out_dtype", dict.fromkeys([believed] * (believed in narrowest or not names) + narrowest))

    def _candidates(self, small: Sample) -> list[Device]:
        """Every schedule is tried with the believed inputs, and with those others that come nearest without one."""
        believed, outputs = self.believed, self._output_changes()

        def tried(base: Device, *axes: list[Change]) -> list[Device]:
            return small.prefetch(list(variants(small.call, base, crossed(*axes, outputs))))

        def every_schedule(base: Device) -> list[Device]:
            return tried(base, *self.family.suspects(self.call, base)[1:])

        found = [believed, *tried(believed), *every_schedule(believed)]
        bases = tried(believed, self.family.suspects(self.call, believed).inputs)
        to_beat = 1.5 * min(small.fit(device).distance for device in found)
        found += bases
        if all(small.fit(device).mismatched for device in found):
            distances = {}
            for base in bases:
                if not np.array_equal(small.result(base), small.result(believed)):
                    unscheduled = [base, *tried(base, self.family.suspects(self.call, base).units)]
                    found += unscheduled
                    distances[base] = min(small.fit(device).distance for device in unscheduled)
            for base in sorted(distances, key=lambda base: (distances[base], self._changes(base)))[:4]:
                if 0 < distances[base] <= to_beat:
                    found += every_schedule(base)
        return sorted(dict.fromkeys(found), key=self._changes)

    def _equally_good(self, matches: list[Device]) -> list[Device]:
        """The first has been confirmed. The rest are too where that is quick, and otherwise on a sample."""
        first, *rest = (device for device in matches if self.wide.fit(device).mismatched == 0)
        if len(rest) * self.observed.size * self.call.geometry.cost <= 2**32:
            rest = [device for device in rest if not differing(self.observed, self.call.run(device)).any()]
        return [first, *rest]

    def run(self) -> Findings:
        call, believed, wide = self.call, self.believed, self.wide
        window = call.sample(3, 32, seed=1)
        # Where the believed device is nearly right, only the outputs that it gets wrong tell settings apart.
        if wide.fit(believed).mismatched < 0.25 and (wrong := differing(self.observed, self._predict(believed))).any():
            window = _around(call, wrong)
        small = Sample(call, self.observed, window)
        candidates = self._candidates(small)
        matches = [device for device in candidates if small.fit(device).mismatched == 0]
        for _ in range(MOST_CONFIRMATIONS):
            while matches and wide.fit(matches[0]).mismatched:
                matches = matches[1:]
            if not matches:
                break
            wrong = differing(self.observed, self._predict(matches[0]))
            if not wrong.any():
                return Findings(matches[0], self._predict(matches[0]), self._equally_good(matches), [], wide)
            telling = Sample(call, self.observed, _around(call, wrong))
            matches = [device for device in matches if telling.fit(device).mismatched == 0]

        plausible = [device for device in candidates if self._is_plausible(device)]
        closest = self._closest(candidates, plausible, small)
        return Findings(closest, self._predict(closest), [], self._extremes(plausible, small), wide)

    def _is_plausible(self, device: Device) -> bool:
        """A 16-bit accumulator cannot leave wider results, and a coarser input format is no mere setting."""
        settings = device.settings
        if self.family.has_narrow_sums(device) and all(fmt.name == "fp32" for fmt in self.formats):
            return device == self.believed
        coarse_spill = (
            str(settings.get("partial_dtype")).startswith("bfp") and settings["partial_dtype"] != settings["out_dtype"]
        )
        return device == self.believed or (settings["dtype"] == self.believed.settings["dtype"] and not coarse_spill)

    def _closest(self, candidates: list[Device], plausible: list[Device], small: Sample) -> Device:
        """The believed device keeps its place unless another is clearly nearer."""
        wide, believed = self.wide, self.believed
        by_bits = min(sorted(candidates, key=small.fit)[:12], key=lambda x: (wide.fit(x).mismatched, self._changes(x)))
        if wide.fit(by_bits).mismatched < 0.5 * wide.fit(believed).mismatched:
            return by_bits
        shortlist = sorted(plausible, key=lambda device: small.fit(device).distance)[:12]
        by_value = min(shortlist, key=lambda device: (wide.fit(device).distance, self._changes(device)))
        return by_value if wide.fit(by_value).distance < 0.7 * wide.fit(believed).distance else believed

    def _extremes(self, plausible: list[Device], small: Sample) -> list[Device]:
        def error(device: Device) -> float:
            with np.errstate(all="ignore"):
                return float(np.nan_to_num(np.abs(small.result(device) - small.call.reference)).mean())

        return [self.believed, *sorted(plausible, key=error)[-3:]]
