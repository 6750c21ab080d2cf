"""How kernels and threads learn that an op is being recorded. `_replay` does the recording."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol

from tiletwin._arrays import Array

_Parameters = ParamSpec("_Parameters")


class Listener(Protocol):
    def kernel(self, kernel: Any, arrays: Sequence[Array]) -> None: ...

    def tasks(self, tasks: Sequence[Callable[[], None]]) -> None: ...

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any: ...


recorder: ContextVar[Listener | None] = ContextVar("recorder", default=None)


def as_one_step(function: Callable[_Parameters, Array]) -> Callable[_Parameters, Array]:
    """Mark a pure function that must see its arrays' values. A replay calls it, where it could not record it."""

    @functools.wraps(function)
    def step(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> Array:
        listener = recorder.get()
        return listener.call(function, *arguments, **keywords) if listener else function(*arguments, **keywords)

    return step
