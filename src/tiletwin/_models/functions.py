"""The functions of one operand that models use, in terms of what a device has."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tiletwin._arrays import Array
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._ops.catalogue import every_op
from tiletwin._ops.vector.core import true_function


def _gelu_tanh(unit: Arithmetic, x: Array) -> Array:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which loses nothing to cancellation."""
    slope = 2 * math.sqrt(2 / math.pi)
    return unit.mul(x, unit.run("sigmoid", unit.mul(x, unit.add(unit.mul(unit.mul(x, x), 0.044715 * slope), slope))))


def _hard_sigmoid(unit: Arithmetic, x: Array) -> Array:
    return np.asarray(np.clip(unit.mul(unit.add(x, 3), 1 / 6), 0, 1))


COMPOSED: dict[str, Callable[[Arithmetic, Array], Array]] = {
    "sqr": lambda unit, x: unit.mul(x, x),
    "cube": lambda unit, x: unit.mul(unit.mul(x, x), x),
    "gelu": _gelu_tanh,
    "gelu_quick": lambda unit, x: unit.mul(x, unit.run("sigmoid", unit.mul(x, 1.702))),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda unit, x: unit.mul(x, _hard_sigmoid(unit, x)),
}
ROUNDING_NOTHING: dict[str, Callable[[Array], Array]] = {
    "same": np.positive,
    "abs": np.abs,
    "neg": np.negative,
    "sgn": np.sign,
    "step": lambda x: (x > 0).astype(np.float32),
    "relu": lambda x: np.maximum(x, 0),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": lambda x: np.trunc(x.astype(np.float64) + np.copysign(0.5, x)),
    "trunc": np.trunc,
}
ROUNDED_ONCE: dict[str, Callable[[Array], Array]] = {
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "expm1": np.expm1,
    "gelu_erf": partial(true_function, "gelu"),
    **{name: partial(true_function, name) for name in ("tanh", "softplus", "sqrt", "log", "sin", "cos")},
}
"""Without a library's kernel, each of these is the true function of the stored value."""
_AS_OPS: dict[str, tuple[str, dict[str, str]]] = {
    "gelu": ("gelu", {"approximate": "tanh"}),
    "gelu_erf": ("gelu", {}),
    "sqr": ("square", {}),
}
_OPS = [name for name, op in every_op().items() if op.steps == {"function"}]
FUNCTIONS = tuple(dict.fromkeys((*_OPS, *COMPOSED, *ROUNDING_NOTHING, *ROUNDED_ONCE)))


def apply(unit: Arithmetic, name: str, x: Array) -> Array:
    op, options = _AS_OPS.get(name, (name, {}))
    if op in _OPS and unit.has_kernel(op, x, **options):
        return unit.run(op, x, **options)
    if name in COMPOSED:
        if unit.is_library:
            unit.mark_approximate("it is made of other ops here, and is one kernel on the card")
        return COMPOSED[name](unit, x)
    if name in ROUNDING_NOTHING:
        return np.asarray(ROUNDING_NOTHING[name](unit.stored(x)))
    if name not in ROUNDED_ONCE:
        return unit.run(op, x)
    unit.mark_approximate()
    with np.errstate(all="ignore"):
        return unit.stored(np.asarray(ROUNDED_ONCE[name](unit.stored(x).astype(np.float64))))


def divide(unit: Arithmetic, a: Array, b: Array) -> Array:
    return unit.run("div", a, b) if unit.has_kernel("div", a, b) else unit.mul(a, unit.run("reciprocal", b))
