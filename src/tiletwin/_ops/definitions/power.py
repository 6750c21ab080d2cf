"""`tiletwin.pow`."""

from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._ops.op import op
from tiletwin._ops.vector.core import Core
from tiletwin._ops.vector.drivers import Elementwise, elementwise


def _raised(core: Core, a: Array, b: Array) -> Array:
    a, b = core.load(a, "first", "input.a", for_function=True), core.load(b, "second", "input.b", for_function=True)
    return core.output(core.function("pow", a, b=b))


@op(
    Elementwise,
    lambda execution, a, b: elementwise(execution, _raised, a, b),
    "function",
    stages={"function.pow": "the power"},
    takes_numbers=True,
)
def pow(a: Array, b: Array) -> Any:
    """`a ** b`, with broadcasting."""
    return np.power(a, b)
