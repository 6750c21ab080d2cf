"""Range checks that cost one instruction inside a loop."""

from collections.abc import Callable
from functools import reduce
from operator import or_

import numpy as np

from tiletwin._simd.emitter import Emitter, Variable
from tiletwin._simd.values import Value, maximum, minimum


class Guard:
    """Gathers the assumptions of a quick form while its loop runs, to be checked once at the end."""

    def __init__(self, program: Emitter) -> None:
        self._before_loop = program.bookmark()
        self._failures: list[Callable[[], Value]] = [lambda: program.constant(False, np.bool_)]

    def at_most(self, x: Value, limit: int) -> None:
        extreme = self._track(x, limit, maximum)
        self._failures.append(lambda: (extreme.value > limit).any())

    def at_least(self, x: Value, limit: int) -> None:
        extreme = self._track(x, limit, minimum)
        self._failures.append(lambda: (extreme.value < limit).any())

    def failed(self) -> Value:
        return reduce(or_, (failure() for failure in self._failures))

    def _track(self, x: Value, limit: int, pick: Callable[[Value, Value], Value]) -> Variable:
        with self._before_loop():
            extreme = Variable(x.like(limit))
        extreme.value = pick(extreme.value, x)
        return extreme
