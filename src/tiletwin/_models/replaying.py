"""Replays a framework's small ops one by one. Calls that are alike share a recording, whatever their site."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._models.weights import TransposedWeight
from tiletwin._ops.execution import Execution
from tiletwin._ops.matmul.prepared import LaidOut, Prepared
from tiletwin._ops.matmul.tiling import FEW_ROWS
from tiletwin._ops.stages import is_observed
from tiletwin._replay import Replayed
from tiletwin._units.panels import Packed

_MOST_ELEMENTS = 2**15
"""Of an operand that is no prepared weight. Python's share of a larger op is slight."""
_PLAIN_CALLS = 8
"""A recording costs about as many."""


class _Panels(Prepared):
    """A weight that is already laid out for the one device that will ask."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], packed: Packed) -> None:
        self.shape, self.dtype, self._packed = shape, dtype, packed

    def _laid_out(self, device: Device, threads: int) -> LaidOut:
        return LaidOut(self._packed)


@functools.lru_cache(maxsize=1024)
def _shared(compute: Callable[..., Array], device: Device, threads: int, *forms: tuple[Any, ...]) -> Replayed:
    """Each form is an argument's name, its kind, and what the arrays do not tell of it."""
    execution = Execution(device, threads)

    def call(*arrays: Array) -> Array:
        given, arguments = iter(arrays), dict[str, Any]()
        for name, kind, *facts in forms:
            if kind in (Prepared, TransposedWeight):
                weight = _Panels(facts[0], facts[1], Packed(next(given), next(given)))
                arguments[name] = weight if kind is Prepared else TransposedWeight(weight)
            else:
                arguments[name] = next(given) if kind is np.ndarray else facts[0]
        return compute(execution, **arguments)

    return Replayed(call, _PLAIN_CALLS)


def replayed(compute: Callable[..., Array], execution: Execution, arguments: dict[str, Any]) -> Array | None:
    """The op's result, or None if it is no small op. A weight's panels are arguments, so no recording holds them."""
    forms: list[tuple[Hashable, ...]] = []
    arrays: list[Array] = []
    for name, x in arguments.items():
        if isinstance(x, np.ndarray):
            if x.size > _MOST_ELEMENTS:
                return None
            forms.append((name, np.ndarray))
            arrays.append(x)
        elif isinstance(x, Prepared | TransposedWeight):
            weight, kind = (x, Prepared) if isinstance(x, Prepared) else (x.T, TransposedWeight)
            if arrays[0].size > FEW_ROWS * arrays[0].shape[-1]:
                return None
            packed, scales = weight._laid_out(execution.device, execution.threads)
            if scales is not None:
                return None
            forms.append((name, kind, weight.shape, weight.dtype))
            arrays += packed
        else:
            forms.append((name, object, x, repr(x)))  # 0.0, -0.0 and 0 are equal
    return None if is_observed() else _shared(compute, execution.device, execution.threads, *forms)(*arrays)
