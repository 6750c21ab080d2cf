"""ATen's softmax, norms, sums and elementwise ops in terms of tiletwin's."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tiletwin._arrays import Array
from tiletwin._models import functions
from tiletwin.torch._unit import RejectedError, Tensor, TensorSite, array, tensor


def _pair(a: Tensor, b: Tensor) -> tuple[Array, Array]:
    """A number is stored in the format of the tensor that it meets."""
    dtype = torch.result_type(a, b)
    return array(torch.as_tensor(a, dtype=dtype)), array(torch.as_tensor(b, dtype=dtype))


def sum_or_difference(op: str) -> Callable[..., Tensor]:
    def run(unit: TensorSite, a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
        first, second = _pair(b, a) if op == "rsub" else _pair(a, b)
        return tensor(unit.arithmetic.run(op.removeprefix("r"), first, unit.arithmetic.scaled(second, alpha)))

    return run


def mul(unit: TensorSite, a: Tensor, b: Tensor) -> Tensor:
    return tensor(unit.arithmetic.mul(*_pair(a, b)))


def div(unit: TensorSite, a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode:
        raise RejectedError("a division that rounds to whole numbers is not modelled")
    if not isinstance(b, torch.Tensor):
        return mul(unit, a, torch.tensor(b, dtype=torch.float64).reciprocal().item())
    return tensor(functions.divide(unit.arithmetic, *_pair(a, b)))


def function(name: str) -> Callable[[TensorSite, Tensor], Tensor]:
    return lambda unit, x: tensor(functions.apply(unit.arithmetic, name, array(x)))


def gelu(unit: TensorSite, x: Tensor, approximate: str = "none") -> Tensor:
    return function("gelu" if approximate == "tanh" else "gelu_erf")(unit, x)


def power(unit: TensorSite, x: Tensor, exponent: Tensor | float) -> Tensor:
    names = {1: "same", 2: "sqr", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    if isinstance(exponent, torch.Tensor) or exponent not in names:
        raise RejectedError(f"only the powers {', '.join(map(str, names))} are modelled")
    return function(names[exponent])(unit, x)


def _along(x: Tensor, axes: Sequence[int]) -> tuple[Array, list[int]]:
    """x with these axes joined into its last, and their numbers."""
    axes = sorted(axis % x.ndim for axis in axes or range(x.ndim))
    return array(x.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))), axes


def pool(op: str) -> Callable[..., Tensor]:
    def run(
        unit: TensorSite, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False, dtype: object = None
    ) -> Tensor:
        rows, _ = _along(torch.atleast_1d(x), dim)
        if op == "amax":
            return tensor(unit.arithmetic.run("row_max", rows))
        return tensor(unit.arithmetic.run("row_sum", rows, scaler=1 / rows.shape[-1] if op == "mean" else 1.0))

    return run


def softmax(unit: TensorSite, x: Tensor, dim: int, half_to_float: object = None) -> Tensor:
    rows, _ = _along(torch.atleast_1d(x), [dim])
    return tensor(unit.arithmetic.run("softmax", rows)).movedim(-1, dim)


def safe_softmax(unit: TensorSite, x: Tensor, dim: int, dtype: object = None) -> Tensor:
    return softmax(unit, x, dim).masked_fill(x.isneginf().all(dim, keepdim=True), 0)


def _norm(unit: TensorSite, op: str, x: Tensor, shape: Sequence[int], weights: Sequence[Tensor], eps: float) -> Tensor:
    rows = array(x).reshape(-1, math.prod(shape))
    flat = [None if weight is None else np.ravel(array(weight)) for weight in weights]
    return tensor(unit.arithmetic.run(op, rows, *flat, eps=eps))


def layer_norm(
    unit: TensorSite, x: Tensor, shape: Sequence[int], gamma: Tensor, beta: Tensor, eps: float
) -> tuple[Tensor, ...]:
    """The mean and the deviation are left to the CPU, which takes the backward pass."""
    return _norm(unit, "layer_norm", x, shape, (gamma, beta), eps), None, None


def rms_norm(
    unit: TensorSite, input: Tensor, normalized_shape: Sequence[int], weight: Tensor = None, eps: float | None = None
) -> Tensor:
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _norm(unit, "rms_norm", input, normalized_shape, [weight], eps)
