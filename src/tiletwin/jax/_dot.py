"""`dot_general` in terms of a device's matmul."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax, numpy as jnp

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.presets import preset_names
from tiletwin._devices.settings import Change
from tiletwin._errors import NotModelledError

_PRESET = "jax"
_ALGORITHMS: dict[str, Change] = {
    "F16_F16_F16": {"dtype": "fp16", "accumulate": "fp16"},
    "F16_F16_F32": {"dtype": "fp16"},
    "BF16_BF16_F32": {"dtype": "bf16"},
    "TF32_TF32_F32": {"dtype": "tf32"},
    "F32_F32_F32": {"dtype": "fp32"},
    "F64_F64_F64": {"dtype": "fp64"},
    "ANY_F8_ANY_F8_F32": {},
    "ANY_F8_ANY_F8_F32_FAST_ACCUM": {"use_fast_accum": True},
    "DEFAULT": {},
}


def with_library(device: Device, precision: Any) -> Device:
    """A device with a `dtype` or a preset of its own is a what-if, and takes every product as it is."""
    if device.settings.keys() & {"dtype", "preset"} or _PRESET not in preset_names(device._family):
        return device
    if precision is None or isinstance(precision, tuple):
        finest = max(precision or [lax.Precision.DEFAULT], key=lambda level: level.value)
        flags: Change = {"matmul_precision": finest.name}
    elif (name := getattr(precision, "name", "")) in _ALGORITHMS:
        flags = _ALGORITHMS[name]
    else:
        raise NotModelledError(f"the algorithm {name or precision} is not modelled")
    return device.replace(**{"preset": _PRESET, **flags, **device.settings})


def operand_types(a: np.dtype[Any], b: np.dtype[Any], result: np.dtype[Any]) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """XLA converts the operands to one type, unless both have a byte each."""
    if jnp.issubdtype(result, jnp.floating) and all(jnp.issubdtype(x, jnp.floating) for x in (a, b)):
        if a == b or a.itemsize == b.itemsize == 1:
            return a, b
        wider = np.dtype(np.float32) if a.itemsize == b.itemsize else max(a, b, key=lambda x: x.itemsize)
        return wider, wider
    if a == b == np.int8 and result == np.int32:
        return a, b
    raise NotModelledError(f"a product of {a} and {b} into {result} is not modelled")


class Contraction(NamedTuple):
    """JAX's dimension numbers. The result has the batch axes, then a's others, then b's."""

    summed: tuple[Sequence[int], Sequence[int]]
    batch: tuple[Sequence[int], Sequence[int]]

    def matrices(self, side: int, x: Array) -> Array:
        """As (batch, m, k) or (batch, k, n). K runs over the summed axes in their given order."""
        batch, summed = self.batch[side], self.summed[side]
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        groups = (batch, summed, free) if side else (batch, free, summed)
        ordered = x.transpose([axis for group in groups for axis in group])
        return ordered.reshape([math.prod(x.shape[axis] for axis in group) for group in groups])
