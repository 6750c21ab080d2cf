"""How an op tells of its rounding stages, and learns which of them are switched off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers

Observer = Callable[[str, Array, slice | None], None]
"""Called with a stage's name, the values that leave it, and for a step of a matmul its range of k."""

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Watch the ops that run on this thread, which must be given `threads=1`."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextmanager
def starting_at(first: int) -> Iterator[None]:
    """The products that run here are a later part of K."""
    observer = _observer.get()
    if observer is None:
        yield
        return
    with observing(lambda stage, values, k: observer(stage, values, k and slice(first + k.start, first + k.stop))):
        yield


def is_observed() -> bool:
    return _observer.get() is not None


def note(stage: str, values: Array, k: slice | None = None) -> Array:
    if observer := _observer.get():
        observer(stage, values, k)
    return values


def rounding(exact: str | None, stage: str, x: Array, change: Callable[[Array], Array]) -> Array:
    """Run a stage that only converts. If it is exact, the values go on in float64."""
    if exact is None or not covers(exact, stage):
        return note(stage, change(x))
    with np.errstate(invalid="ignore"):
        return note(stage, x.astype(np.float64, order="C"))
