"""One site's arithmetic on tensors."""

from collections.abc import Hashable, MutableMapping
from typing import Any

import numpy as np
import torch

from tiletwin._arrays import Array, as_array
from tiletwin._formats.cast import widen
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._ops.matmul.call import Prepared

Tensor = Any
Weights = MutableMapping[Any, dict[Hashable, Prepared]]
"""Parameters as the device reads them, by the storage that holds their originals."""


class RejectedError(Exception):
    """This form of an op is not modelled. It runs on the CPU, and the report gives the reason."""


def array(x: Tensor | float) -> Array:
    """Whole numbers take float32, so that they do not select the device's fp64."""
    if not isinstance(x, torch.Tensor):
        return np.asarray(x, np.float32)
    return as_array(x if x.is_floating_point() else x.float(), "A tensor")


def tensor(x: Array) -> Tensor:
    return torch.from_numpy(widen(np.asarray(x)))


class TensorSite:
    def __init__(self, arithmetic: Arithmetic, weights: Weights) -> None:
        self.arithmetic, self._weights = arithmetic, weights

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """The device's own result, before it is cast to the tensors' dtype."""
        return tensor(self.arithmetic.matmul(array(a), self._right_operand(b)))

    def _right_operand(self, b: Tensor) -> Array | Prepared:
        owner = b if b._base is None else b._base
        if not isinstance(owner, torch.nn.Parameter) or not self.arithmetic.can_prepare:
            return array(b)
        forms = self._weights.setdefault(b.untyped_storage(), {})
        key = b.storage_offset(), b.shape, b.stride(), b.dtype, self.arithmetic.device
        if key not in forms:
            forms[key] = self.arithmetic.prepare(array(b))
        return forms[key]

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """A step after a matmul. A GPU takes it in the precision of the product."""
        return tensor(self.arithmetic.add(array(a), array(b))) if self.arithmetic.ledger.is_tensix else a + b

    def scaled(self, a: Tensor, factor: Tensor | float) -> Tensor:
        if not isinstance(factor, torch.Tensor) and factor == 1:
            return a
        return tensor(self.arithmetic.mul(array(a), array(factor))) if self.arithmetic.ledger.is_tensix else a * factor
