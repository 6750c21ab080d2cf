"""Functions of one operand. Where a device has no model of one, it is the true function, rounded once, and labelled."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numba
import numpy as np

from tiletwin._arrays import Array
from tiletwin._ops.execution import Execution
from tiletwin._ops.op import OpFunction, op
from tiletwin._ops.options import choice, number
from tiletwin._ops.vector.core import Core
from tiletwin._ops.vector.drivers import Elementwise, elementwise
from tiletwin._simd import cached_on_disk


def function(formula: Callable[..., Any], **more: Any) -> OpFunction:
    name = formula.__name__

    def compute(execution: Execution, x: Array, **options: object) -> Array:
        def piece(core: Core, x: Array) -> Array:
            return core.output(core.function(name, core.load(x, "first", "input.x", for_function=True), **options))

        return elementwise(execution, piece, x)

    return op(Elementwise, compute, "function", stages={f"function.{name}": f"the {name}"}, **more)(formula)


@cached_on_disk
@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _error_function(flat: Array, complement: bool) -> Array:
    """In place. NumPy has none."""
    for i in range(flat.size):
        flat[i] = math.erfc(flat[i]) if complement else math.erf(flat[i])
    return flat


@function
def exp(x: Array) -> Any:
    """`e^x`."""
    return np.exp(x)


@function
def exp2(x: Array) -> Any:
    """`2^x`."""
    return np.exp2(x)


@function
def log(x: Array) -> Any:
    """The natural logarithm."""
    return np.log(x)


@function
def square(x: Array) -> Any:
    """`x * x`."""
    return np.square(x)


@function
def sqrt(x: Array) -> Any:
    """The square root."""
    return np.sqrt(x)


@function
def reciprocal(x: Array) -> Any:
    """`1 / x`."""
    return 1 / x


@function
def rsqrt(x: Array) -> Any:
    """`1 / sqrt(x)`."""
    return 1 / np.sqrt(x)


@function
def sin(x: Array) -> Any:
    """The sine of an angle in radians."""
    return np.sin(x)


@function
def cos(x: Array) -> Any:
    """The cosine of an angle in radians."""
    return np.cos(x)


@function
def tanh(x: Array) -> Any:
    """The hyperbolic tangent."""
    return np.tanh(x)


@function
def erf(x: Array) -> Any:
    """The error function."""
    return _error_function(x.flatten(), False).reshape(x.shape)


@function
def sigmoid(x: Array) -> Any:
    """`1 / (1 + e^-x)`."""
    return 1 / (1 + np.exp(-x))


@function
def silu(x: Array) -> Any:
    """`x * sigmoid(x)`."""
    return x / (1 + np.exp(-x))


@partial(function, leeway=lambda roundoff, x, **_: roundoff * (x < 0))  # log(1 + e^x) rounds its sum near 1
def softplus(
    x: Array,
    *,
    beta: Annotated[float | None, number("The sharpness. The default is 1.")] = None,
    threshold: Annotated[float | None, number("Where `beta * x` is above this, the result is x.")] = None,
) -> Any:
    """`log(1 + e^(beta * x)) / beta`."""
    factor = 1 if beta is None else beta
    return np.where(x * factor > (np.inf if threshold is None else threshold), x, np.logaddexp(x * factor, 0) / factor)


@function
def relu(x: Array) -> Any:
    """`max(x, 0)`."""
    return np.maximum(x, 0)


@partial(function, leeway=lambda roundoff, x, **_: roundoff * np.maximum(-x, 0))  # 1 + erf cancels
def gelu(
    x: Array, *, approximate: Annotated[str, choice("Which gelu: by erf, or by tanh.", "none", "tanh")] = "none"
) -> Any:
    """`x` times the normal distribution's share below `x`, as in PyTorch."""
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which loses nothing to cancellation
        return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * (_error_function(np.ravel(-x / math.sqrt(2)), True).reshape(x.shape) / 2)


def _converted(core: Core, x: Array) -> Array:
    return core.output(core.load(x, "first", "input.x", for_function=True))


@op(Elementwise, lambda execution, x: elementwise(execution, _converted, x))
def typecast(x: Array) -> Any:
    """`x`, taken from the format `dtype` to `out_dtype` by the device itself."""
    return x
