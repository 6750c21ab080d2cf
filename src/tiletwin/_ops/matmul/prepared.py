"""A right-hand operand that is cast and laid out once."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._ops.family import engine_of
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._ops.matmul.scaling import recipe_of
from tiletwin._ops.matmul.tiling import pack_b
from tiletwin._units.panels import Packed


class LaidOut(NamedTuple):
    panels: Packed
    scales: Array | None = None
    """Those of the setting `scaling`, for the sums."""


def layout_of(device: Device) -> Hashable:
    return engine_of(device).layout, recipe_of(device)


def lay_out(operand: Matrices, device: Device, threads: int) -> LaidOut:
    engine, scales = engine_of(device), None
    if recipe := recipe_of(device):
        fitted = recipe.fitted(1, operand.values)
        operand, scales = Matrices(fitted.values), fitted.with_one_batch_axis().scales
    return LaidOut(pack_b(engine, engine.admit(1, operand).with_one_batch_axis(), threads), scales)


class Prepared:
    """A right-hand operand that has been cast and laid out for one device. Make one with `tiletwin.prepare`."""

    def __init__(self, values: Array, operand: Matrices, asked: Device, chosen: Device, threads: int) -> None:
        self.shape, self.dtype, self._asked = values.shape, values.dtype, asked
        self.device = asked.replace(dtype=chosen.settings["dtype"]) if asked._preset else chosen
        """The device, with the formats that the operand was cast for."""
        # A library chooses its kernel by the other operand's shape too, and another kernel may need another layout.
        self._original = operand.map(np.copy) if asked._preset else None
        self._layouts = {layout_of(chosen): lay_out(operand, chosen, threads)}

    def _laid_out(self, device: Device, threads: int) -> LaidOut:
        if (layout := layout_of(device)) not in self._layouts:
            assert self._original
            self._layouts[layout] = lay_out(self._original, device, threads)
        return self._layouts[layout]

    def __repr__(self) -> str:
        return f"<tiletwin.Prepared {self.shape} for {self.device}>"
