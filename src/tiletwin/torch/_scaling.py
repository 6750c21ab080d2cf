"""Gives each product of a model the part in a `scaling` recipe that torchao and Transformer Engine give it."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tiletwin._devices.scaling import outside_scaling
from tiletwin._models.arithmetic import Arithmetic
from tiletwin.torch._unit import Tensor, TensorSite

_PLAIN = ("mm", "mv", "addmm", "addmv", "_addmm_activation", "_grouped_mm")
_BATCHED = ("bmm", "baddbmm", "addbmm")


def _factors(op: str, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return args[1:3] if "add" in op else args[:2]


class ScaledProducts:
    """ATen's backward pass does not say which operand is the gradient, but the other was seen in the forward one."""

    def __init__(self) -> None:
        self._sides: MutableMapping[Any, int] = WeakIdKeyDictionary()
        """By storage, where it stood in a forward product."""

    def site_for(self, unit: TensorSite, args: tuple[Any, ...]) -> TensorSite:
        """For a product on a device that scales."""
        site, (op, _, kind) = unit.arithmetic, unit.arithmetic.site
        if not (op in _PLAIN or (op in _BATCHED and "Attention" not in kind)):
            if op in _BATCHED or op.startswith(("attention", "convolution")):
                name = "attention" if op in _BATCHED else op.removesuffix("_backward")
                site.ledger.assumed.add(f"{name} keeps its tensors' formats, since libraries scale only linear layers")
            return unit.on(site.derived("unscaled", outside_scaling))
        storages = [x.untyped_storage() for x in _factors(op, args)]
        if not site.site.name.endswith("backward"):
            for side, storage in enumerate(storages):
                self._sides[storage] = side
            return unit
        left, right = (self._sides.get(storage) for storage in storages)
        if right is None and left is None:  # the forward pass ran elsewhere, so take it for a Linear's
            weight = _factors(op, args)[1]
            right = int(isinstance(weight if weight._base is None else weight._base, torch.nn.Parameter))
        return unit.on(_backward(site, gradient=int(right is None), meets_weight=right == 1))


def _backward(site: Arithmetic, gradient: int, meets_weight: bool) -> Arithmetic:
    return site.derived((gradient, meets_weight), lambda x: site.hosting.for_gradient(x, gradient, meets_weight))
