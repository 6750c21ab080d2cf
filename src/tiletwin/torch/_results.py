"""Gives the device's values the shapes, dtypes and layouts that PyTorch's own results would have."""

import functools
from typing import Any, NamedTuple

import torch

from tiletwin.torch._unit import Tensor

_WITH_STATISTICS = torch.ops.aten.native_layer_norm, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
"""The CPU's backward pass needs the CPU's own."""


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: object


class _Constant(NamedTuple):
    kind: type
    """It tells 1 from 1.0 and True, which give other dtypes."""
    value: object


def _described(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return _Layout(x.shape, x.stride(), x.dtype)
    return tuple(map(_described, x)) if isinstance(x, list | tuple) else _Constant(type(x), x)


def _blank(x: Any) -> Any:
    if isinstance(x, _Layout):
        return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta")
    return x.value if isinstance(x, _Constant) else list(map(_blank, x))


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor = None, bias: Tensor = None, out_dtype: object = None) -> Tensor:
    """The real op also takes fp16 and fp32, but its meta kernel only bf16. Strides keep their bytes, for its checks."""
    dtype = a.dtype
    if dtype == b.dtype and dtype in (torch.float16, torch.float32) and out_dtype in (None, dtype):
        strides = ([step if step == 1 else step * dtype.itemsize // 2 for step in x.stride()] for x in (a, b))
        a, b = (x.new_empty_strided(x.shape, next(strides), dtype=torch.bfloat16) for x in (a, b))
        out_dtype = None
    return torch._grouped_mm(a, b, offs, bias, out_dtype).to(dtype)


@functools.lru_cache(maxsize=4096)
def _on_blanks(func: Any, args: Any, keys: tuple[str, ...], values: Any) -> Any:
    func = _grouped_mm if func is torch.ops.aten._grouped_mm.default else func
    return func(*_blank(args), **dict(zip(keys, _blank(values), strict=True)))


def blank_results(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op on tensors without data, which also checks the call."""
    if func.overloadpacket in _WITH_STATISTICS:
        return func(*args, **kwargs)
    return _on_blanks(func, _described(args), tuple(kwargs), tuple(map(_described, kwargs.values())))


def filled(blank: Any, values: Any, target: Tensor = None, *, on_meta: bool = False) -> Any:
    """The values in `target` or in a new tensor. Where there are none, a real result stays."""
    if isinstance(values, tuple):
        return tuple(filled(*pair, on_meta=on_meta) for pair in zip(blank, values, strict=True))
    if values is None:
        return None if blank is None or blank.is_meta else blank
    shape = blank.shape
    if target is None:
        target = torch.empty_strided(shape, blank.stride(), dtype=blank.dtype, device="meta" if on_meta else "cpu")
    elif target.shape != shape:
        target.resize_(shape)
    return target.copy_(values if values.shape == shape else values.reshape(shape))
