"""Vector ops on NVIDIA and AMD: IEEE arithmetic between a cast of the inputs and a cast of the result."""

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.settings import split_pair
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import FP32, FP64, find_format
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.stages import note, rounding
from tiletwin._ops.vector.core import Core, Operation, Role, true_function

_OPERATIONS = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


class IeeeCore(Core):
    def __init__(self, device: MatrixDevice) -> None:
        assert device.dtype
        self.device, self.exact = device, device.exact
        self.inputs = [find_format(name) for name in split_pair(device.dtype)]
        self.arithmetic = FP64 if FP64 in self.inputs else FP32
        self.out_format = find_format(device.out_dtype)
        self.result_type = (FP64 if covers(self.exact, "output") else self.out_format).carrier

    def _precision(self, stage: str) -> np.dtype[np.generic]:
        return (FP64 if covers(self.exact, stage) else self.arithmetic).carrier

    def store(self, x: Array, role: Role, stage: str) -> Array:
        if role == "constant":
            return rounding(self.exact, stage, x, lambda x: cast(x, self.arithmetic))
        fmt, mode = self.inputs[role != "first"], self.device.input_rounding or "nearest"
        return rounding(self.exact, stage, x, lambda x: cast(x, fmt, mode, bool(self.device.saturate)))

    def binary(self, operation: Operation, a: Array, b: Array, step: str | None = None) -> Array:
        stage = f"accumulate.{step or 'round'}"
        with np.errstate(all="ignore"):
            precision = self._precision(stage)
            result = _OPERATIONS[operation](a, b, dtype=np.result_type(a, b, precision))
            return note(stage, result.astype(precision, copy=False))

    def function(self, name: str, x: Array) -> Array:
        stage = f"function.{name}"
        with np.errstate(over="ignore"):
            return note(stage, true_function(name, x).astype(self._precision(stage), copy=False))

    def sum(self, x: Array, axis: int, scaler: Array, extra: Array | None = None) -> Array:
        precision = self._precision("accumulate.sum")
        with np.errstate(all="ignore"):
            # NumPy adds a contiguous axis pairwise, in an order that depends on its length alone.
            total = np.expand_dims(np.ascontiguousarray(np.moveaxis(x, axis, -1), precision).sum(-1), axis)
            if extra is not None:
                total += (extra * TILE).astype(precision)
            return note("accumulate.sum", (total * scaler).astype(precision))

    def max(self, x: Array, axis: int) -> Array:
        return np.asarray(x.max(axis, keepdims=True))

    def output(self, x: Array) -> Array:
        return rounding(
            self.exact, "output", x, lambda x: cast(x, self.out_format, saturate=bool(self.device.saturate))
        )
