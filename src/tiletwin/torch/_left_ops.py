"""Ops that are left to the CPU, where its kernel would lose far more than a card's."""

from typing import Any

import torch

from tiletwin.torch._unit import Tensor

_LAYER_NORM_BACKWARD = torch.ops.aten.native_layer_norm_backward.default


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: list[int], *rest: Any) -> tuple[Tensor, ...]:
    """For 16 bits the CPU keeps its mean and its sums over rows that narrow, and CUDA keeps them in float32."""
    _, rstd, weight, bias, wanted = (y.float() if torch.is_tensor(y) else y for y in rest)
    mean = x.float().mean(tuple(range(-len(shape), 0)), keepdim=True)
    found = _LAYER_NORM_BACKWARD(grad.float(), x.float(), shape, mean, rstd, weight, bias, wanted)
    return tuple(y if y is None else y.to(like.dtype) for y, like in zip(found, (x, *rest[2:4]), strict=True))


def as_on_a_card(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With about a card's precision, though not its bits."""
    if func is _LAYER_NORM_BACKWARD and args[1].element_size() == 2:
        return _layer_norm_backward(*args)
    return func(*args, **kwargs)
