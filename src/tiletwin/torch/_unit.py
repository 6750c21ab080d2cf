"""One site's arithmetic on tensors."""

import copy
import functools
from collections.abc import Callable, MutableMapping
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tiletwin._arrays import Array, as_array
from tiletwin._devices.base import Device
from tiletwin._formats.cast import widen
from tiletwin._formats.catalogue import BF16
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._models.overrides import Site
from tiletwin._models.replaying import replayed
from tiletwin._models.weights import TransposedWeight, WeightForms
from tiletwin._ops.execution import Execution
from tiletwin._ops.matmul.prepared import Prepared

Tensor = Any
Weights = MutableMapping[Any, WeightForms]
"""By the storage that holds a parameter."""
_CONSTANTS = frozenset((int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout))


class RejectedError(Exception):
    """This form of an op is not modelled. It runs on the CPU, and the report gives the reason."""


def array(x: Tensor | float) -> Array:
    """Whole numbers take float32, so that they do not select the device's fp64."""
    if not isinstance(x, torch.Tensor):
        return np.asarray(x, np.float32)
    if x.dtype is torch.bfloat16:  # a model's usual types take the shortest way
        return as_array(x.view(torch.int16).numpy(force=True).view(BF16.storage), "A tensor")
    if x.dtype is torch.float32:
        return as_array(x.numpy(force=True), "A tensor")
    return as_array(x if x.is_floating_point() else x.float(), "A tensor")


def tensor(x: Array) -> Tensor:
    return torch.from_numpy(widen(np.asarray(x)))


@functools.lru_cache(maxsize=256)
def placeholder(dtype: Any, shape: tuple[int, ...]) -> Array:
    """An array for tensors of this type and shape that takes no memory."""
    return np.broadcast_to(array(torch.zeros((), dtype=dtype, device="cpu")), shape)


def tensors_in(*trees: Any) -> list[Tensor]:
    """PyTorch's own walk outlasts a small op, so it is left only what no op's arguments hold."""
    found = []
    for x in trees:
        if isinstance(x, torch.Tensor):
            found.append(x)
        elif (kind := type(x)) is tuple or kind is list or kind is dict:
            found += tensors_in(*(x.values() if kind is dict else x))
        elif kind not in _CONSTANTS:
            found += [leaf for leaf in tree_leaves(x) if isinstance(leaf, torch.Tensor)]
    return found


def is_native(device: Device) -> bool:
    """Whether the card runs PyTorch itself, so that its flags count and every tensor keeps its format."""
    return device.settings.get("preset") == "pytorch"


class TorchArithmetic(Arithmetic):
    def at(self, site: Site) -> Self:
        """Another site on the same device. The two share their plans."""
        other = copy.copy(self)
        other.site, other.saves_inputs, other._variants = site, self.ledger.wants_inputs(site), {}
        return other

    def _computed(self, compute: Callable[..., Array], execution: Execution, arguments: dict[str, Any]) -> Array:
        result = replayed(compute, execution, arguments)
        return compute(execution, **arguments) if result is None else result

    def softmax(self, x: Array) -> Array:
        """Where the device leaves softmax to PyTorch, it leaves attention's too."""
        return super().softmax(x) if self.takes_vector_ops else array(tensor(x).softmax(-1))


class TensorSite:
    def __init__(self, arithmetic: Arithmetic, weights: Weights) -> None:
        self.arithmetic, self._weights = arithmetic, weights
        self.is_native = is_native(arithmetic.device)

    def on(self, arithmetic: Arithmetic) -> Self:
        return type(self)(arithmetic, self._weights)

    def unrounded(self, like: Tensor) -> Self:
        """The site whose products of such tensors stay in the accumulator, for an epilogue to go on with."""
        is_rounded = self.is_native and like.dtype != torch.float64
        return self.on(self.arithmetic.given(out_dtype="fp32")) if is_rounded else self

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """The device's own result, before it is cast to the tensors' dtype."""
        return tensor(self.arithmetic.matmul(array(a), self._right_operand(b)))

    def with_bias(self, a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        right = self._right_operand(b)
        weight = TransposedWeight(right) if isinstance(right, Prepared) else right.T
        return tensor(self.arithmetic.run("linear", array(a), weight, array(bias)))

    def _right_operand(self, b: Tensor) -> Array | Prepared:
        if not isinstance(b if b._base is None else b._base, torch.nn.Parameter):
            return array(b)
        forms = self._weights.setdefault(b.untyped_storage(), WeightForms())
        return forms.right_operand(
            self.arithmetic, (b.storage_offset(), b.shape, b.stride(), b.dtype), lambda: array(b)
        )

    def add(self, product: Tensor, b: Tensor) -> Tensor:
        return tensor(self.arithmetic.follow("add", array(product), array(b)))

    def scaled(self, product: Tensor, factor: Tensor | float) -> Tensor:
        is_number = not isinstance(factor, torch.Tensor)
        if is_number and factor == 1:
            return product
        return tensor(self.arithmetic.follow("mul", array(product), factor if is_number else array(factor)))


class MetaSite(TensorSite):
    """Tensors without data give no bits, but their products take the card's time."""

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        self.arithmetic.price(placeholder(a.dtype, a.shape), placeholder(b.dtype, b.shape))
        return a.float() @ b.float()

    def with_bias(self, a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        return self.matmul(a, b)

    def add(self, product: Tensor, b: Tensor) -> Tensor:
        return product

    def scaled(self, product: Tensor, factor: Tensor | float) -> Tensor:
        return product
