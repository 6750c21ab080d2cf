"""ATen's vector ops, passed to a library's kernels with their own shapes, and with Python's numbers as numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiletwin._formats.catalogue import format_of
from tiletwin.torch import _vectors
from tiletwin.torch._unit import RejectedError, Tensor, TensorSite, array, tensor


def _with_an_axis(x: Tensor, dtype: Any) -> Tensor:
    x = x if x.dtype is dtype else x.to(dtype)
    return x if x.ndim else x[None]


def _operands(*given: Tensor | float) -> list[Any]:
    dtype = torch.result_type(*given[:2])
    for x in given[2:]:
        dtype = torch.result_type(torch.empty(1, dtype=dtype, device="meta"), x)
    return [array(_with_an_axis(x, dtype)) if isinstance(x, torch.Tensor) else float(x) for x in given]


def _sum_or_difference(op: str) -> Callable[..., Tensor]:
    def run(unit: TensorSite, a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
        first, second = _operands(b, a) if op == "rsub" else _operands(a, b)
        if alpha == 1:
            return tensor(unit.arithmetic.run(op.removeprefix("r"), first, second))
        if not unit.is_native:
            return _vectors.sum_or_difference(op)(unit, a, b, alpha)
        return tensor(unit.arithmetic.run("fma", second, float(alpha if op == "add" else -alpha), first))

    return run


def _mul(unit: TensorSite, a: Tensor, b: Tensor) -> Tensor:
    return tensor(unit.arithmetic.run("mul", *_operands(a, b)))


def _div(unit: TensorSite, a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode:
        raise RejectedError("a division that rounds to whole numbers is not modelled")
    first, second = _operands(a, b)
    if isinstance(first, float):  # Python's `number / x` arrives as a reciprocal and a product, and this is not that
        first = array(torch.full((1,), first, dtype=torch.result_type(b, 1.0)))
    return tensor(unit.arithmetic.run("div", first, second))


def _power(unit: TensorSite, x: Tensor, exponent: Tensor | float) -> Tensor:
    if not unit.is_native:
        return _vectors.power(unit, x, exponent)
    return tensor(unit.arithmetic.run("pow", *_operands(x, exponent)))


def _addcmul(unit: TensorSite, c: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    if value != 1:
        raise RejectedError("only value=1 is modelled")
    return tensor(unit.arithmetic.run("fma", *_operands(a, b, c)))


def _cast(x: Tensor, dtype: Any) -> Tensor:
    if dtype and not dtype.is_floating_point:
        raise RejectedError("a sum in whole numbers has no rounding to predict")
    return _with_an_axis(x, dtype or x.dtype)


def _pool(op: str) -> Callable[..., Tensor]:
    def run(unit: TensorSite, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False, dtype: Any = None) -> Tensor:
        site, is_widened = unit.arithmetic, unit.is_native and dtype == torch.float32 and x.element_size() == 2
        x = _cast(x, None if is_widened else dtype)
        # The order of a sum follows the tensor's order in memory.
        order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
        axes = tuple(sorted(order.index(axis % x.ndim) for axis in dim or range(x.ndim)))
        values = array(x).transpose(order)
        if is_widened:
            site = site.on(site.device, site.vectors.replace(dtype=format_of(values.dtype), out_dtype="fp32"))
        totals = site.run(op, values, axis=axes if len(axes) > 1 else axes[0])
        shape = [1 if axis in axes else length for axis, length in enumerate(values.shape)]
        return tensor(totals.reshape(shape).transpose([order.index(axis) for axis in range(x.ndim)]))

    return run


def _along_axis(op: str) -> Callable[..., Tensor]:
    def run(unit: TensorSite, x: Tensor, dim: int, half_to_float: object = None, *, dtype: Any = None) -> Tensor:
        return tensor(unit.arithmetic.run(op, array(_cast(x, dtype)), axis=dim))

    return run


def _safe_softmax(unit: TensorSite, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _along_axis("softmax")(unit, x, dim, dtype=dtype).masked_fill(x.isneginf().all(dim, keepdim=True), 0)


LIBRARY_OPS: dict[str, Callable[..., Tensor]] = {
    **{name: _sum_or_difference(name) for name in ("add", "sub", "rsub")},
    "mul": _mul,
    "div": _div,
    "pow": _power,
    "sum": _pool("sum"),
    "mean": _pool("mean"),
    "amax": _pool("max"),
    **{name: _along_axis(name) for name in ("softmax", "log_softmax")},
    "safe_softmax": _safe_softmax,
}
NATIVE_OPS: dict[str, Callable[..., Tensor]] = {"addcmul": _addcmul, "cumsum": _along_axis("cumsum")}
