"""A model's arguments, and what they say of its tokens."""

import copy
import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin.torch._layers import Module, is_data
from tiletwin.torch._unit import Tensor, array, tensors_in


def _is_cache(x: object) -> bool:
    """transformers' keys and values, which each pass of the model lengthens."""
    return hasattr(x, "get_seq_length")


class _Copying(TorchFunctionMode):  # type: ignore[misc]
    """Within it, `copy.deepcopy` changes each tensor that it meets, and does not refuse one that has a gradient."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._change(args[0].detach()) if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})


def parameter_names(model: Any) -> list[str]:
    try:
        return list(inspect.signature(model.forward).parameters)
    except ValueError:  # compiled code has no signature
        return []


@dataclass(frozen=True)
class ModelInputs:
    model: Module
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        def changed(x: object) -> object:
            if _is_cache(x):
                with _Copying(change):
                    return copy.deepcopy(x)
            return change(x) if isinstance(x, torch.Tensor) else x

        return type(self)(self.model, *tree_map(changed, (self.args, self.kwargs), is_leaf=_is_cache))

    @property
    def batch(self) -> int:
        first = self.tokens if self.tokens is not None else next(iter(tensors_in(self.args, self.kwargs)), None)
        return len(first) if first is not None and first.ndim else 0

    def first_samples(self, count: int) -> Self:
        """Each tensor whose first axis is as long as the batch is cut."""
        if not isinstance(count, numbers.Integral) or not 0 < count < self.batch:
            raise InputError(f"against_batch must be from 1 to below the input's batch of {self.batch}, not {count!r}.")
        return self.mapped(lambda x: x[:count] if x.ndim and len(x) == self.batch else x)

    @cached_property
    def tokens(self) -> Tensor:
        """Their numbers as (sample, position), or None."""
        x: Any = self.args[0] if self.args else self.kwargs.get("input_ids")
        is_whole = isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64)
        return x if is_whole and x.ndim == 2 and x.numel() else None

    @cached_property
    def is_real(self) -> Tensor:
        """For each token, whether it is not padding. None if neither tokens nor a mask are given."""
        named: dict[str, Any] = dict(zip(parameter_names(self.model), self.args, strict=False))
        mask: Any = (named | self.kwargs).get("attention_mask")
        if (
            isinstance(mask, torch.Tensor)
            and mask.ndim == 2
            and (self.tokens is None or mask.shape == self.tokens.shape)
        ):
            return mask.bool()
        return None if self.tokens is None else torch.ones_like(self.tokens, dtype=torch.bool)

    def as_rows(self, x: Tensor) -> Array:
        """A layer's output as (token, value), without the padding."""
        real = self.is_real
        if real is not None and x.ndim > 2 and x.shape[:2] == real.shape:
            x = x.flatten(2)[real]
        elif real is not None and x.ndim == 2 and len(x) == real.numel():
            x = x[real.flatten()]
        return array(x.flatten(1) if x.ndim > 3 else torch.atleast_2d(x).flatten(0, -2))

    def logits_in(self, output: Any) -> Tensor:
        """None unless the output has scores over the vocabulary for each token."""
        x: Any = getattr(output, "logits", output[0] if isinstance(output, tuple) and output else output)
        fits = self.tokens is not None and is_data(x) and x.shape[:-1] == self.tokens.shape
        return x if fits and self.tokens.max() < x.shape[-1] else None

    def sees_later_tokens(self, logits: Tensor, run: Callable[[Self], Any]) -> bool:
        """Change each sample's last token, and see whether `run`'s logits before it move from these."""
        last = self.is_real & (self.is_real.cumsum(1) == self.is_real.sum(1, keepdim=True))
        changed = torch.where(last, (self.tokens - 1).abs(), self.tokens)
        other = self.logits_in(run(self.mapped(lambda x: changed if x is self.tokens else x)))
        before, after = (x[self.is_real & ~last] for x in (logits, other))
        if not before.numel():
            return False
        # A mixture of experts regroups its rows, which may move a causal model's last bits.
        noise = max(torch.finfo(logits.dtype).eps * 4, 1e-11) * before.nan_to_num(0, 0, 0).abs().max()
        return bool(((before - after).abs() > noise).any())
