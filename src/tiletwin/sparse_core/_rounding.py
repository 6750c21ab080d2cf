"""Rounds the core's operands, products and sums as a device's matrix unit does. The arithmetic is `matmul`'s own."""

from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices import lookup
from tiletwin._devices.settings import split_pair
from tiletwin._errors import DeviceError, InputError, NotModelledError
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import FP32, find_format
from tiletwin._ops.catalogue import resolve
from tiletwin._ops.definitions.matmul import matmul
from tiletwin.sparse_core._workload import ThreadBlock, Workload


class DeviceRounding:
    """A skipped product keeps its place in the unit's block as a zero, so the bits are those of the dense product."""

    def __init__(self, device: lookup.DeviceLike, given: Workload, *dtypes: np.dtype[Any]) -> None:
        asked = lookup.device(device)
        if not asked.settings.get("dtype") and not all(dtype.itemsize <= 2 and dtype.kind in "fV" for dtype in dtypes):
            asked = asked.replace(dtype="fp16")  # the core's values have 16 bits
        shapes = (given.batches, given.m, given.k), (given.batches, given.k, given.n)
        shaped = (np.broadcast_to(np.zeros((), dtype), shape) for dtype, shape in zip(dtypes, shapes, strict=True))
        self.device, self._given = resolve("matmul", *shaped, device=asked), given
        self._settings: Any = self.device.settings
        refusal = NotModelledError(
            f"The core holds plain floats of at most 32 bits, with no scales, so it cannot round as {self.device}."
        )
        try:
            self._formats = [find_format(name) for name in split_pair(str(self._settings["dtype"]))]
        except DeviceError:
            raise refusal from None
        is_scaled = self._settings.get("scale_dtype") or self._settings.get("scaling") not in (None, "none")
        if is_scaled or any(fmt.carrier != FP32.carrier for fmt in self._formats):
            raise refusal

    def held(self, side: int, x: Array) -> Array:
        """An operand as it is encoded. What the cast makes zero is skipped."""
        fmt = self._formats[side]
        mode: Any = self._settings.get("input_rounding") or "nearest"
        values = cast(x, fmt, mode, bool(self._settings.get("saturate")))
        if not np.isfinite(values).all():
            raise InputError(f"{'AB'[side]} holds a value too large for {fmt}. Scale it, or choose a wider dtype.")
        return values

    def multiply(self, block: ThreadBlock) -> Array:
        return np.asarray(matmul(*self._given.given_factors(block), device=self.device, threads=1))

    def error(self, block: ThreadBlock, sums: Array) -> float:
        """Against the operands before their cast. A sum that overflowed is infinitely wrong."""
        a, b = (x.astype(np.float64) for x in self._given.given_factors(block))
        return float(np.nan_to_num(np.abs(sums - a @ b), nan=np.inf, posinf=np.inf).max())
