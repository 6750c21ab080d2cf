"""What the cost models of every card have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tiletwin._arrays import Array

Parameters = Mapping[str, float]
Parts = dict[str, float]
"""Cycles by cause. They add up to the whole time."""


@dataclass(frozen=True, eq=False)
class CostModel:
    """A formula for the cycles of one kind of kernel. Its parameters are all positive."""

    name: str
    price: Callable[[Any, Parameters], Parts]
    start: Parameters
    """Where a fit begins, and where a parameter stays if no row bears on it."""
    documented: tuple[str, ...] = ()
    """The parameters whose start is a published count for the newest kernel."""
    noise: float = 0.002
    """The relative error that a fit regards as scatter."""
    schedule: Callable[[Any, Parameters], dict[str, object]] | None = None
    """Choices that the formula makes for itself, such as a tile."""
    price_many: Callable[[Array, Parameters], Array] | None = None
    """Whole times for a table of shapes, where pricing them one by one would make a fit slow."""

    def totals(self, shapes: Sequence[Any]) -> Callable[[Parameters], Array]:
        if price_many := self.price_many:
            table = np.array(shapes, np.float64)
            return lambda parameters: price_many(table, parameters)
        return lambda parameters: np.array([sum(self.price(shape, parameters).values()) for shape in shapes])


class Job(NamedTuple):
    """One call of a kernel, checked and ready to be priced under any parameters."""

    card: str
    model: CostModel
    edition: str | None
    """The kernel revision or the timer. None is the card's default."""
    shape: Any
    hertz: float
    extents: dict[str, int]
    """Compared with the range that was measured."""
    traits: tuple[str, ...]
    """Paths and settings, each of which was either measured or not."""
    settings: dict[str, object]
    notes: tuple[str, ...] = ()
    unexplained: bool = False
    """The card is known to depart from the formula here, so such rows must not steer a fit."""
    stand_in: str | None = None
    """The timed card whose parameters serve until this one has its own."""


def formula(
    name: str, price: Callable[[Any, Parameters], Parts], shape: Any, start: Parameters, noise: float = 0.02
) -> CostModel:
    """A model whose `price` works alike on the numbers of one `shape` and on the columns of many."""

    def price_many(table: Array, parameters: Parameters) -> Array:
        return np.asarray(sum(price(shape._make(table.T), parameters).values()))

    return CostModel(name, price, {key: float(x) for key, x in start.items()}, noise=noise, price_many=price_many)


def ceil_div(count: int, group: int) -> int:
    return -(-count // group)


def overlapped(cycles: Parts, sharpness: float) -> Parts:
    """Resources that work at once: the slowest counts in full, and the rest for what it fails to hide."""
    limit = max(cycles, key=cycles.__getitem__)
    longest = cycles[limit]
    weights = {name: (value / longest) ** sharpness for name, value in cycles.items()}
    others = sum(weights.values()) - 1
    exposed = longest * ((1 + others) ** (1 / sharpness) - 1) / others if others > 0 else 0.0
    return {name: longest if name == limit else exposed * weight for name, weight in weights.items()}


def overlapped_pair(first: Any, second: Any, sharpness: float) -> tuple[Any, Any]:
    """`overlapped` for two resources, as numbers or as columns."""
    longer = np.maximum(first, second)
    whole = longer * (1 + (np.minimum(first, second) / longer) ** sharpness) ** (1 / sharpness)
    shown = np.where(first >= second, first, whole - second)
    return shown, whole - shown


def percent(error: float | None) -> str:
    return "not known" if error is None else f"{error:.1%}"
