"""A fingerprint of every op of a run, from which two runs' first difference is found."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._models.overrides import Site
from tiletwin._parallel import spans

_BAND = 1 << 16
"""Elements that are hashed at a time, so that the temporaries stay in the cache."""


@functools.lru_cache(maxsize=8)
def _odd_numbers(log_count: int) -> Array:
    """A longer list starts with every shorter one."""
    return np.random.PCG64(0).random_raw(1 << log_count) | np.uint64(1)


def _factors(count: int) -> Array:
    return _odd_numbers(max(count.bit_length(), 16))[:count]


def row_hashes(x: Array) -> Array:
    """64 bits for each row along the last axis. They ignore the dtype, a NaN's payload, and zeros at a row's end."""
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
    hashes = np.empty(len(rows), np.uint64)
    for band in spans(len(rows), max(_BAND // rows.shape[1], 1)):
        values = rows[band].astype(np.float64)
        values[np.isnan(values)] = np.nan
        bits = values.view(np.uint64)
        bits ^= bits >> np.uint64(37)  # a narrow value fills only the top bits, which a product would push out
        hashes[band] = bits @ _factors(rows.shape[1])
    return hashes


class HashedRows(NamedTuple):
    width: int | None
    """None if zeros may have been added at the end."""
    hashes: Array


class TracedOp(NamedTuple):
    site: Site
    operands: list[HashedRows]
    result: HashedRows
    devices: dict[str, Device] | None
    """The resolved device of each of our ops that it ran. None on the CPU."""
    approximate_on: str | None
    """The device's name, if the op is not modelled to the bit there."""
    launch: dict[str, str]
    """What a frontend's own model of a library chose."""
    assumed: list[str]
    """By that model."""


class OpTrace:
    """A watcher. A batch may be laid out in any way, so unless `same_shapes`, rows are known by their values alone."""

    def __init__(self, same_shapes: bool) -> None:
        self.ops: list[TracedOp] = []
        self._same_shapes = same_shapes
        self._devices: dict[str, Device] = {}
        self._approximate_on: str | None = None
        self._launch: tuple[dict[str, str], list[str]] = {}, []

    def resolved(self, name: str, device: Device) -> None:
        self._devices.setdefault(name, device)

    def approximated(self, device: Device) -> None:
        self._approximate_on = device.name

    def launched(self, choices: Mapping[str, object], assumed: Collection[str]) -> None:
        self._launch = {key: str(x) for key, x in choices.items()}, sorted(assumed)

    def saw(self, site: Site, operands: Sequence[object], result: Array) -> None:
        self.add(site, operands, result)

    def _rows(self, x: Array, is_padded: bool = False) -> HashedRows:
        hashes = row_hashes(x)
        if self._same_shapes:
            hashes += np.arange(len(hashes), dtype=np.uint64)
        return HashedRows(None if is_padded else x.shape[-1] if x.ndim else 1, hashes)

    def add(
        self, site: Site, operands: Sequence[object], result: Array, *, on_cpu: bool = False, is_padded: bool = False
    ) -> None:
        devices, self._devices = self._devices, {}
        approximate_on, self._approximate_on = self._approximate_on, None
        launch, self._launch = self._launch, ({}, [])
        if not result.size:
            return
        arrays = [x for x in operands if isinstance(x, np.ndarray) and x.size]
        inputs, output = [self._rows(x) for x in arrays], self._rows(result, is_padded)
        # One narrow number is too likely to be another row's too, so a reduction's is tied to its input.
        if output.width == 1 and arrays and arrays[0].shape[:-1] == result.shape[:-1]:
            np.add(output.hashes, inputs[0].hashes * np.uint64(3), out=output.hashes)
        self.ops.append(TracedOp(site, inputs, output, None if on_cpu else devices, approximate_on, *launch))
