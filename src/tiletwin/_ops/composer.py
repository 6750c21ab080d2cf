"""Runs many small ops on one device, for an op or a model that is made of others."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.catalogue import FP32, FP64, Format
from tiletwin._ops.catalogue import every_op, find_op
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import family_of
from tiletwin._ops.matmul.prepared import Prepared

_Plan = tuple[Callable[..., Array], Execution]
_MOST_PLANS = 256


def _as_array(b: Array | float, a: Array) -> Array:
    return b if isinstance(b, np.ndarray) else np.array([b], np.float64 if a.itemsize == 8 else np.float32)


class Composer:
    """`device` names the matmuls' formats. Arguments are trusted, since checking would outlast a small op."""

    def __init__(self, device: Device, threads: int) -> None:
        self.device, self.threads = device, threads
        self.hosting = family_of(device).hosting
        self.vectors = self.hosting.between_matmuls(device)
        self._plans: dict[Hashable, _Plan] = {}

    def _plan(self, name: str, arguments: dict[str, Any], product: Format | None = None) -> _Plan:
        """`product` is the format of the matmul's result, if this op follows one within a kernel."""
        key = name, product, *arguments, *[(x.dtype, x.shape) if hasattr(x, "dtype") else x for x in arguments.values()]
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            op = find_op(name)
            device = self.device if "product" in op.steps else self.vectors
            chosen = op.resolve(self.hosting.after_product(self.device, product) if product else device, arguments)
            plan = self._plans[key] = op.stages_on(chosen), Execution(chosen, self.threads)
        return plan

    def _arguments(self, name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        op = every_op()[name]
        given = (*zip(op.operands, operands, strict=False), *options.items())
        return op.defaults | {key: value for key, value in given if value is not None}

    def ran(self, name: str, device: Device, arguments: dict[str, Any]) -> None:
        """Told of each op that `run` is about to compute, with its resolved device."""

    def run(self, name: str, *operands: Any, **options: Any) -> Array:
        arguments = self._arguments(name, operands, options)
        compute, execution = self._plan(name, arguments)
        self.ran(name, execution.device, arguments)
        return self._computed(compute, execution, arguments)

    def _computed(self, compute: Callable[..., Array], execution: Execution, arguments: dict[str, Any]) -> Array:
        return compute(execution, **arguments)

    def has_kernel(self, name: str, *operands: Any, **options: Any) -> bool:
        """Whether the device's library has a kernel of its own for this call."""
        if not self.device._preset:
            return False
        compute, _ = self._plan(name, self._arguments(name, operands, options))
        return compute is not find_op(name).compute

    def matmul(self, a: Array, b: Array | Prepared) -> Array:
        return self.run("matmul", a, b)

    def softmax(self, x: Array) -> Array:
        """Of a matmul's result."""
        return self.follow("softmax", x)

    def add(self, a: Array, b: Array | float) -> Array:
        return self.run("add", a, _as_array(b, a))

    def mul(self, a: Array, b: Array | float) -> Array:
        return self.run("mul", a, _as_array(b, a))

    def scaled(self, x: Array, factor: float) -> Array:
        return x if factor == 1 else self.mul(x, factor)

    def follow(self, name: str, product: Array, other: Array | float | None = None) -> Array:
        """An op on a matmul's result, as the same kernel does it before it stores anything."""
        operands = (product,) if other is None else (product, _as_array(other, product))
        arguments = self._arguments(name, operands, {})
        compute, execution = self._plan(name, arguments, FP64 if any(x.itemsize == 8 for x in operands) else FP32)
        return compute(execution, **arguments)
