"""Vector ops as IEEE arithmetic between a cast of the inputs and a cast of the result."""

from typing import Literal

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.settings import split_pair
from tiletwin._families.matrix.device import MatrixDevice, addend_format, element_format
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import FP32, FP64, find_format
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.stages import note, rounding
from tiletwin._ops.vector.core import Core, Operation, Role, true_function
from tiletwin._recording import as_one_step
from tiletwin._units.ieee.lanes import fused_multiply_add, tree_sum

_OPERATIONS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


class IeeeCore(Core):
    def __init__(self, device: MatrixDevice) -> None:
        assert device.dtype
        self.device, self.exact = device, device.exact
        self.inputs = [element_format(name) for name in split_pair(device.dtype)]
        self.arithmetic = FP64 if FP64 in self.inputs else FP32
        self.out_format = find_format(device.out_dtype)
        self.result_type = (FP64 if covers(self.exact, "output") else self.out_format).carrier

    def _precision(self, stage: str) -> np.dtype[np.generic]:
        return (FP64 if covers(self.exact, stage) else self.arithmetic).carrier

    def store(self, x: Array, role: Role, stage: str) -> Array:
        if role in ("constant", "bias"):
            own = addend_format(self.device) if role == "bias" else self.arithmetic
            return rounding(self.exact, stage, x, lambda x: cast(x, own))
        fmt, mode = self.inputs[role != "first"], self.device.input_rounding or "nearest"
        return rounding(self.exact, stage, x, lambda x: cast(x, fmt, mode, bool(self.device.saturate)))

    @as_one_step
    def binary(self, operation: Operation | Literal["div"], a: Array, b: Array, step: str | None = None) -> Array:
        stage = f"accumulate.{step or 'round'}"
        with np.errstate(all="ignore"):
            precision = self._precision(stage)
            result = _OPERATIONS[operation](a, b, dtype=np.result_type(a, b, precision))
            return note(stage, result.astype(precision, copy=False))

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        precision = self._precision("accumulate.round")
        with np.errstate(all="ignore"):
            result = fused_multiply_add(a, b, c, np.result_type(a, b, c, precision))
            return note("accumulate.round", result.astype(precision, copy=False))

    def divide(self, a: Array, b: Array) -> Array:
        return self.binary("div", a, b)

    @as_one_step
    def function(self, name: str, x: Array, **options: object) -> Array:
        stage = f"function.{name}"
        with np.errstate(over="ignore"):
            return note(stage, true_function(name, x, **options).astype(self._precision(stage), copy=False))

    @as_one_step
    def sum(self, x: Array, axis: int, scaler: Array, extra: Array | None = None) -> Array:
        precision = self._precision("accumulate.sum")
        with np.errstate(all="ignore"):
            lines, lanes = np.ascontiguousarray(np.moveaxis(x, axis, -1), precision), self.device.sum_lanes
            # NumPy adds a contiguous axis pairwise, in an order that depends on its length alone.
            total = np.expand_dims(tree_sum(lines, lanes) if lanes else lines.sum(-1), axis)
            if extra is not None:
                total += (extra * TILE).astype(precision)
            return note("accumulate.sum", (total * scaler).astype(precision))

    @as_one_step
    def max(self, x: Array, axis: int) -> Array:
        return np.asarray(x.max(axis, keepdims=True))

    def output(self, x: Array) -> Array:
        mode, saturate = self.device.output_rounding or "nearest", bool(self.device.saturate)
        return rounding(self.exact, "output", x, lambda x: cast(x, self.out_format, mode, saturate))
