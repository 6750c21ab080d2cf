"""One site's arithmetic on tensors."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch

from tiletwin._arrays import Array, as_array
from tiletwin._formats.cast import widen
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._models.weights import WeightForms
from tiletwin._ops.matmul.prepared import Prepared

Tensor = Any
Weights = MutableMapping[Any, WeightForms]
"""By the storage that holds a parameter."""


class RejectedError(Exception):
    """This form of an op is not modelled. It runs on the CPU, and the report gives the reason."""


def array(x: Tensor | float) -> Array:
    """Whole numbers take float32, so that they do not select the device's fp64."""
    if not isinstance(x, torch.Tensor):
        return np.asarray(x, np.float32)
    return as_array(x if x.is_floating_point() else x.float(), "A tensor")


def tensor(x: Array) -> Tensor:
    return torch.from_numpy(widen(np.asarray(x)))


class TorchArithmetic(Arithmetic):
    def softmax(self, x: Array) -> Array:
        """Where the device leaves softmax to PyTorch, it leaves attention's too."""
        return super().softmax(x) if self.takes_vector_ops else array(tensor(x).softmax(-1))


class TensorSite:
    def __init__(self, arithmetic: Arithmetic, weights: Weights) -> None:
        self.arithmetic, self._weights = arithmetic, weights

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """The device's own result, before it is cast to the tensors' dtype."""
        return tensor(self.arithmetic.matmul(array(a), self._right_operand(b)))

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
