"""A matmul of integers into int32. Nothing is rounded, so the only stage is the unit's own sum."""

from __future__ import annotations

from typing import Any

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._devices.settings import split_pair
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.matrix.device import MatrixDevice, element_format, mode_of
from tiletwin._formats.catalogue import FP32, INT32, Format
from tiletwin._ops.matmul.engine import Engine, Matrices
from tiletwin._units.layout.codes import code_type
from tiletwin._units.matrix.kernels.multiply import multiply
from tiletwin._units.matrix.packing import pack
from tiletwin._units.panels import PANEL, Packed, Side


def _checked(name: str, values: Array, fmt: Format) -> Array:
    """A new contiguous array of the format's carrier."""
    with np.errstate(invalid="ignore"):
        wide = values if values.dtype.kind in "iu" else values.astype(np.result_type(values.dtype, np.float32))
        fits = (wide >= np.float64(fmt.least)) & (wide <= np.float64(fmt.largest))
        if wide.dtype.kind == "f":
            fits &= wide == np.rint(wide)
    if not fits.all():
        raise InputError(
            f"{name} holds {wide[~fits][0]}, but {fmt} takes whole numbers from {fmt.least} to {fmt.largest}. "
            "Quantise the data first."
        )
    return wide.astype(fmt.carrier, order="C")


class IntegerEngine(Engine):
    sum_type = result_type = INT32.storage

    def __init__(self, device: MatrixDevice, *, swapped: bool = False) -> None:
        assert device.dtype
        self.device, self.swapped = device, swapped
        a, b = map(element_format, split_pair(device.dtype)[:: -1 if swapped else 1])
        self.unit = mode_of(device).unit((a, b))
        self.depth_step = self.unit.k
        self.layout = self.unit

    def transposed(self) -> IntegerEngine:
        return IntegerEngine(self.device, swapped=not self.swapped)

    def packed_type(self, side: Side, operand: Matrices) -> np.dtype[Any]:
        return FP32.carrier

    def narrow_type(self, b: Matrices) -> np.dtype[Any]:
        return code_type(self.unit.inputs[1])

    def pack(self, side: Side, piece: Matrices, target: Packed) -> None:
        values = _checked("ab"[side ^ self.swapped], piece.values, self.unit.inputs[side])
        pack(self.unit, side, padded(values, 2 - side, self.unit.k), None, target)

    def run(self, a: Packed, b: Packed, c: Array | None) -> Array:
        shape = (*a.values.shape[:2], b.values.shape[1] * PANEL)
        total = np.zeros(shape, INT32.carrier) if c is None else _checked("c", c, INT32)
        multiply(self.unit, a, b, total)
        if np.isnan(total).any():
            raise NotModelledError(
                f"A partial sum could overflow int32, and it is not known whether {self.device.name} clamps those or "
                "only its output. Without clamp, sums wrap."
            )
        return total.astype(self.result_type)

    def finish(self, sums: Array) -> Array:
        return sums
