"""How kernels, threads and ops learn that they are being recorded. `_replay` does the recording."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol

import numpy as np
from numpy.typing import DTypeLike

from tiletwin._arrays import Array

_Parameters = ParamSpec("_Parameters")


class Listener(Protocol):
    def traced(self, values: Sequence[object]) -> Array | None: ...

    def kernel(self, kernel: Any, arrays: Sequence[Array]) -> None: ...

    def tasks(self, tasks: Sequence[Callable[[], None]], threads: int) -> None: ...

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Array: ...


recorder: ContextVar[Listener | None] = ContextVar("recorder", default=None)


def traced(*values: object) -> Any:
    """The first of these whose values a recording hides, or else None. It suits NumPy's `like=`."""
    listener = recorder.get()
    return listener and listener.traced(values)


def strided(memory: Array, shape: Sequence[int], dtype: DTypeLike, offset: int, strides: Sequence[int]) -> Array:
    """`numpy.ndarray` on a buffer of bytes, which a recording can follow."""
    if (hidden := traced(memory)) is not None:
        view: Array = hidden.viewed(np.ndarray(shape, dtype, hidden.blank, offset, strides))
        return view
    return np.ndarray(shape, dtype, memory, offset, strides)


def as_one_step(function: Callable[_Parameters, Array]) -> Callable[_Parameters, Array]:
    """Mark a pure function that must see its arrays' values. A replay then calls it, in Python.

    It must accept zeros, and its result's shape and type must not depend on the values.
    """

    @functools.wraps(function)
    def step(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> Array:
        listener = recorder.get()
        return listener.call(function, arguments, keywords) if listener else function(*arguments, **keywords)

    return step
