"""The ops that one site of a model runs, on the device that it was given."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tiletwin import programs
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.settings import split_pair
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import Site
from tiletwin._ops.catalogue import OPS
from tiletwin._ops.matmul.call import Prepared, matmul, prepare
from tiletwin._ops.vector.core import Core
from tiletwin._ops.vector.drivers import PIECE, core_of, elementwise_piece, resolve_vector, row_function

_BINARY = ("add", "sub", "mul", "silu_mul")
_PROGRAMS = {"softmax": programs.SOFTMAX, "rms_norm": programs.RMS_NORM, "layer_norm": programs.LAYER_NORM}


@functools.lru_cache(maxsize=1024)
def vector_device(device: Device) -> Device:
    """A device's `dtype` names its matmul's operands. This is the device for the ops between matmuls."""
    if not isinstance(device, TensixDevice):
        return device.replace(**dict.fromkeys(device.settings.keys() - {"exact"}) | {"dtype": "fp32"})
    if device.dtype is None:
        return device
    is_wide = split_pair(device.dtype)[0] in ("fp32", "tf32", "fp16")
    out_dtype = device.out_dtype if device.out_dtype in ("bf16", "fp32") else None
    return device.replace(dtype="fp32" if is_wide else "bf16", out_dtype=out_dtype)


def is_bf16(device: Device) -> bool:
    """Whether a vector device's results are kept in bf16."""
    settings = device.settings
    return settings.get("out_dtype", settings.get("dtype")) == "bf16" and not covers(device.exact, "output")  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def _core(op: str, device: Device, *dtypes: np.dtype[Any]) -> Core:
    return core_of(resolve_vector(op, [np.empty(0, dtype) for dtype in dtypes], device))


@functools.lru_cache(maxsize=1024)
def _row_function(
    op: str, device: Device, dtype: np.dtype[Any], width: int, *parameters: tuple[str, float]
) -> Callable[[Array], Array]:
    return row_function(op, _PROGRAMS[op], _core(op, device, dtype), width, dict(parameters))


def _as_array(b: Array | float, a: Array) -> Array:
    return b if isinstance(b, np.ndarray) else np.array([b], np.float64 if a.itemsize == 8 else np.float32)


class Arithmetic:
    def __init__(self, ledger: Ledger, site: Site, device: Device) -> None:
        self.ledger, self.site, self.device = ledger, site, device
        self.vectors = vector_device(device)
        self.is_bf16 = is_bf16(self.vectors)
        self._has_dtype = "dtype" in device.settings
        self._saves = ledger.wants_inputs(site)
        is_ttnn = device.settings.get("preset") == "ttnn"
        self._is_approximate = not ledger.is_tensix or is_ttnn
        # Saving needs b as it was given. So does ttnn, if b may be Float32: its reading then depends on a's shape.
        self.can_prepare = not self._saves and not (is_ttnn and "32" in str(device.settings.get("dtype", "fp32")))

    def mark_approximate(self) -> None:
        self.ledger.approximate.add(self.site.op)

    def prepare(self, b: Array) -> Prepared:
        return prepare(b, self.device, threads=self.ledger.threads)

    def matmul(self, a: Array, b: Array | Prepared) -> Array:
        if isinstance(b, Prepared):
            result, priced = b._after(a, self.ledger.threads), b.device
        else:
            if self._saves:
                self.ledger.save(self.site, "matmul", (a, b), self.device)
            result = matmul(a, b, device=self.device, threads=self.ledger.threads)
            priced = self.device if self._has_dtype else OPS["matmul"].resolve(a, b, device=self.device)
        columns = b.shape[-1] if len(b.shape) > 1 else 1
        self.ledger.matmuls[priced, result.size // columns, a.shape[-1], columns] += 1  # a batch counts as more rows
        return result

    def run(self, op: str, *operands: Any, **parameters: float) -> Array:
        """One of the library's vector ops. For a small one, the checks and planning would outlast the arithmetic."""
        if self._is_approximate:
            self.mark_approximate()
        if self._saves:
            self.ledger.save(self.site, op, operands, self.vectors, parameters.get("eps"))
        x = operands[0]
        if op in _BINARY and np.broadcast(*operands).size <= PIECE:
            return elementwise_piece(_core(op, self.vectors, x.dtype, operands[1].dtype), op, *operands)
        if op in _PROGRAMS and len(operands) == 1 and x.size <= PIECE:
            function = _row_function(op, self.vectors, x.dtype, x.shape[-1], *parameters.items())
            return function(x.reshape(-1, x.shape[-1])).reshape(x.shape)
        result: Array = OPS[op].run(*operands, **parameters, device=self.vectors, threads=self.ledger.threads)
        return result

    def add(self, a: Array, b: Array | float) -> Array:
        return self.run("add", a, _as_array(b, a))

    def mul(self, a: Array, b: Array | float) -> Array:
        return self.run("mul", a, _as_array(b, a))

    def scaled(self, x: Array, factor: float) -> Array:
        return x if factor == 1 else self.mul(x, factor)

    def stored(self, x: Array) -> Array:
        """As memory holds it between two ops."""
        return cast(x, BF16) if self.is_bf16 else x
