"""Prunes a layer's weights, by magnitude or to 2:4."""

import contextlib
from collections.abc import Mapping
from fnmatch import fnmatchcase

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin.sparse_core._two_four import prune_2_4

Pruning = float | str | None
"""The share of a layer's weights to remove, "2:4", or None."""
TWO_FOUR = "2:4"


def _method(value: object) -> Pruning:
    text = str(value).strip().lower()
    if text in ("none", TWO_FOUR):
        return None if text == "none" else TWO_FOUR
    with contextlib.suppress(ValueError):
        number = text.removeprefix("magnitude:")
        share = float(number[:-1]) / 100 if number.endswith("%") else float(number)
        if 0 <= share <= 1:
            return share or None
    raise InputError(
        f"Pruning is 2:4, none, or the share of weights to remove by magnitude, as 0.8 or 80%, not {value!r}."
    )


def is_within(name: str, pattern: str) -> bool:
    """A pattern covers the modules that it matches, and all inside them."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


class PruningPlan:
    """A method for each pattern of modules' names. The last pattern that matches counts."""

    def __init__(self, prune: Pruning | Mapping[str, Pruning], modules: list[str]) -> None:
        given = prune if isinstance(prune, Mapping) else {"*": prune}
        self.methods = {str(pattern): _method(method) for pattern, method in given.items()}
        for pattern in self.methods:
            if not any(is_within(name, pattern) for name in modules):
                raise InputError(f"No module matches {pattern!r}. Their names are like {', '.join(modules[-3:])}.")

    def method(self, name: str) -> Pruning:
        return next((method for pattern, method in reversed(self.methods.items()) if is_within(name, pattern)), None)


def kept(weights: Array, method: float | str, axis: int) -> Array:
    """Which weights stay. 2:4 groups run along `axis`. Of equal magnitudes, the earlier stays."""
    if method == TWO_FOUR:
        along = np.moveaxis(weights, axis, -1)
        rows = prune_2_4(along.reshape(-1, along.shape[-1])).dense()
        return np.asarray(np.moveaxis((rows != 0).reshape(along.shape), -1, axis))
    sizes, removed = np.abs(weights).ravel(), round(float(method) * weights.size)
    if not removed:
        return np.ones(weights.shape, bool)
    threshold = np.partition(sizes, removed - 1)[removed - 1]
    mask = sizes > threshold
    mask[np.flatnonzero(sizes == threshold)[: weights.size - removed - np.count_nonzero(mask)]] = True
    return np.asarray(mask.reshape(weights.shape))
