"""A window of a call beside the dump's values there, on which many devices can be tried."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from tiletwin._analysis.diagnose.dump import Dump
from tiletwin._arrays import Array
from tiletwin._cluster import Workers
from tiletwin._devices.base import Device
from tiletwin._errors import TiletwinError
from tiletwin._ops.op_call import MOST_PRODUCTS, OpCall, Window
from tiletwin._parallel import spans

DEVICES_PER_JOB = 32
_WIDE_OUTPUTS = 8192


class Fit(NamedTuple):
    """Better fits sort first."""

    mismatched: float
    distance: float


def result_or_nan(call: OpCall, device: Device) -> Array:
    try:
        return call.run(device)
    except TiletwinError:  # such as NaN in a format that has none
        return np.full(call.shape, np.nan)


def _results(call: OpCall, devices: list[Device]) -> list[Array]:
    return [result_or_nan(call, device) for device in devices]


def trimmed_mean(gaps: Array) -> float:
    """Of the smaller three quarters, since a fault may lie in the rest."""
    return float(np.sort(np.where(np.isnan(gaps), np.inf, gaps), None)[: max(3 * gaps.size // 4, 1)].mean())


def wide_window(call: OpCall) -> Window:
    """Enough outputs for statistics."""
    if call.geometry.whole == "n":
        return call.sample(64, 32)
    columns = min(call.shape[2], 128 if call.depth <= 2**14 else 16)
    return call.sample(max(min(_WIDE_OUTPUTS, MOST_PRODUCTS // 8 // call.geometry.cost) // columns, 32), columns + 15)


class Sample:
    def __init__(self, call: OpCall, dump: Dump, window: Window) -> None:
        self.whole, self.window, self.call, self.dump = call, window, call.part(window), dump.part(window)
        self.observed = self.dump.values
        self._results: dict[Device, Array] = {}
        self._fits: dict[bytes, Fit] = {}
        self._workers = Workers(self.call, call.client)

    def result(self, device: Device) -> Array:
        if (found := self._results.get(device)) is None:
            found = self._results[device] = result_or_nan(self.call, device)
        return found

    def prefetch(self, devices: list[Device]) -> list[Device]:
        """On a cluster, run all of these at once. Here they are run when they are needed."""
        if self._workers.client is not None:
            new = [device for device in devices if device not in self._results]
            groups = [new[span] for span in spans(len(new), DEVICES_PER_JOB)]
            self._results |= zip(new, chain.from_iterable(self._workers.map(_results, groups)), strict=True)
        return devices

    def fit(self, device: Device) -> Fit:
        result = self.result(device)
        if (bits := result.tobytes()) not in self._fits:  # many devices give the same ones
            wrong = self.dump.differs(result)
            gaps = np.where(wrong, np.abs(self.observed - result), 0)
            self._fits[bits] = Fit(np.count_nonzero(wrong) / wrong.size, trimmed_mean(gaps))
        return self._fits[bits]

    def error(self, result: Array) -> float:
        return float(np.nan_to_num(np.abs(result - self.call.reference), nan=0, posinf=0).mean())

    def distance_but_for_gain(self, device: Device) -> float:
        """What is left once the device's result has been scaled and shifted to fit the dump."""
        counted = np.isfinite(self.observed - self.result(device))
        if counted.sum() <= counted.size / 2:
            return np.inf
        ours, theirs = (x[counted] - x[counted].mean(dtype=np.float64) for x in (self.result(device), self.observed))
        kept = np.abs(theirs - ours) <= np.quantile(np.abs(theirs - ours), 0.98)
        factor = (ours[kept] @ theirs[kept]) / ((ours[kept] @ ours[kept]) or 1)
        return trimmed_mean(np.abs(theirs - factor * ours - (theirs - factor * ours)[kept].mean()))
