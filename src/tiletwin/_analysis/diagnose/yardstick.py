"""What sound kernels give on a sample, against which the dump's error is weighed."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiletwin._analysis.diagnose.dump import significant_bits
from tiletwin._analysis.diagnose.sample import Sample
from tiletwin._analysis.diagnose.sensitivity import Precision, scales
from tiletwin._analysis.diagnose.settings_search import Findings
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._errors import TiletwinError
from tiletwin._formats.catalogue import FP32

ALL_BUT_INPUTS = "multiply+accumulate+spill+function+output"


class SoundResults(NamedTuple):
    centres: list[Array]
    """What a dump may follow: the reference, the same on the cast inputs, and the believed and closest devices."""
    own: list[Array]
    """Those devices' results in other orders."""
    lossy: list[Array]
    """Other plausible settings' results in another order."""


def _reordered(sample: Sample, device: Device, seed: int) -> Array:
    try:
        return sample.call.reordered(device, seed)
    except TiletwinError:
        return sample.result(device)


def sound_results(sample: Sample, believed: Device, findings: Findings) -> SoundResults:
    devices, reference = list(dict.fromkeys([believed, findings.closest])), sample.call.reference
    cast = sample.result(findings.closest.replace(exact=ALL_BUT_INPUTS))
    centres = [reference, np.where(np.isfinite(cast), cast, reference), *map(sample.result, devices)]
    own = [_reordered(sample, device, seed) for device in devices for seed in range(2)]
    lossy = [_reordered(sample, device, 1) for device in findings.plausible if device not in devices]
    if not sample.dump.printing and (bits := significant_bits(sample.observed)).size:
        # Sums of 16-bit values end in zeros, so they cannot have left a dump that does not.
        lossy = [x for x in lossy if (its := significant_bits(x)).size and its.mean() >= bits.mean() - 3]
    return SoundResults(centres, own, lossy)


def rms(x: Array) -> float:
    return float(np.sqrt(np.square(x).mean())) if x.size else 0.0


class Yardstick:
    """Errors are weighted so that each output's noise is about the same. Sizes are their root mean squares."""

    def __init__(self, sample: Sample, precision: Precision, sound: SoundResults, counted: Array | bool = True) -> None:
        self.sample, self.precision, self.sound = sample, precision, sound
        self.reference, _, predicted, *_ = sound.centres
        self.scale = scales(sample.call, self.reference)
        self.resolution = precision.last_place(np.fmax(np.abs(self.reference), np.abs(sound.centres[-1])))
        self.resolution += precision.leeway(sample.call)
        self.counted = np.asarray(
            counted & np.isfinite([sample.observed, self.scale, *sound.centres, *sound.own]).all(0)
        )
        self.count, own_error = int(self.counted.sum()), np.abs(predicted - self.reference)
        relative = (own_error / self.scale)[self.counted & (self.scale > 0) & (self.reference != 0)]
        self.level = max(1.5 * float(np.median(relative)) if relative.size else 0, precision.stored / 4)
        noise = np.maximum(self.noise(self.scale, self.resolution), own_error / 3)
        self.weights = np.where(self.counted, 1 / noise, 0)
        self.results = [sample.observed, *sound.own, *(x for x in sound.lossy if np.isfinite(x[self.counted]).all())]

    def noise(self, scale: Array, resolution: Array) -> Array:
        """About what the believed device has in each output."""
        return np.asarray(np.hypot(self.level * scale, 0.3 * resolution) + 2.0**FP32.emin)

    def within(self, counted: Array) -> "Yardstick":
        return Yardstick(self.sample, self.precision, self.sound, self.counted & counted)

    def weighted(self, x: Array) -> Array:
        return np.asarray(np.where(self.counted, x, 0) * self.weights)

    def size(self, x: Array) -> float:
        return rms(self.weighted(x)[self.counted])

    def mean_square(self, x: Array, y: Array) -> Array:
        """Of the products of weighted arrays, over the sample's three axes."""
        return np.asarray(np.einsum("...bmn,...bmn", x, y) / max(self.count, 1))

    def errors_of(self, result: Array) -> Array:
        """From each centre."""
        return self.weighted(result - np.array(self.sound.centres, np.float64))

    @cached_property
    def errors(self) -> Array:
        return self.errors_of(self.sample.observed)

    def unexplained(self, errors: Array) -> float:
        """The least that a sound kernel leaves. It may have any part of a device's own bias."""
        squares = list(self.mean_square(errors, errors))
        for own in errors[1] - errors[2:]:
            if (size := self.mean_square(own, own)) > 0:
                left = errors[1] - np.clip(self.mean_square(errors[1], own) / size, 0, 1) * own
                squares.append(self.mean_square(left, left))
        return float(np.sqrt(min(squares)))

    @cached_property
    def excess(self) -> float:
        return self.unexplained(self.errors)

    @cached_property
    def rivals(self) -> list[tuple[Array, float]]:
        """For each sound result, what `errors` and `excess` are for the dump."""
        return [(errors, self.unexplained(errors)) for errors in map(self.errors_of, self.results[1:])]

    @cached_property
    def lines(self) -> int:
        """How many independent errors there are, since a line of a norm shares its factor."""
        axis = {"n": 2, "mn": 2, "m": 1}.get(self.sample.call.geometry.whole)
        return max(np.unique(self.sample.observed).size if axis is None else int(self.counted.any(axis).sum()), 1)

    @cached_property
    def least_structure(self) -> float:
        """The bias of a kernel that truncates its result or its sums, or rounds a factor that a whole line shares."""
        precision, shared = self.precision, 0.0
        if "buffer" in self.sample.call.op.steps:
            shared = precision.stored * (0.5 + 2 / np.sqrt(self.lines))
        terms = 0.55 * self.resolution, shared * np.abs(self.reference), precision.summed * self.scale
        return float(np.linalg.norm([self.size(x) for x in terms]))

    @cached_property
    def usual(self) -> float:
        """The most that the believed and closest devices leave, or any kernel that works in the same formats."""
        own = [self.size(x - self.reference) for x in (*self.sound.centres[2:], *self.sound.own)]
        anywhere = self.size(0.7 * self.resolution + max(self.precision.stored / 3, self.precision.summed) * self.scale)
        return float(max(1.4 * max(own), anywhere) * (1 + 2 / np.sqrt(self.lines)))

    def is_too_noisy(self) -> bool:
        spread = 1.6 * (1 + 3 / np.sqrt(self.lines))
        is_like_a_rival = any(excess / 2 / spread <= self.excess <= excess * spread for _, excess in self.rivals)
        return self.excess > self.usual and not is_like_a_rival

    def rivals_reach(self, left_by: Callable[[Array], float], left: float) -> float:
        """The most of a structure that a sound result has, among those with no more noise than the dump."""
        pairs = ((excess, left_by(errors)) for errors, excess in self.rivals)
        return max((np.sqrt(max(excess**2 - its**2, 0)) for excess, its in pairs if its <= 2 * left), default=0)
