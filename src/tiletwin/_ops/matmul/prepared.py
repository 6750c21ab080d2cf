"""A right-hand operand that is cast and laid out once."""

from collections.abc import Hashable

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._ops.family import engine_of
from tiletwin._ops.matmul.engine import Engine, Matrices
from tiletwin._ops.matmul.scaling import recipe_of
from tiletwin._ops.matmul.tiling import pack_b
from tiletwin._units.panels import Packed


class Prepared:
    """A right-hand operand that has been cast and laid out for one device. Make one with `tiletwin.prepare`."""

    def __init__(self, values: Array, operand: Matrices, asked: Device, chosen: Device, threads: int) -> None:
        self.shape, self.dtype, self._asked = values.shape, values.dtype, asked
        self.device = asked.replace(dtype=chosen.settings["dtype"]) if asked._preset else chosen
        """The device, with the formats that the operand was cast for."""
        self._scales: Array | None = None
        if recipe := recipe_of(chosen):
            fitted = recipe.fitted(1, operand.values)
            operand, self._scales = Matrices(fitted.values), fitted.with_one_batch_axis().scales
        # A library chooses its kernel by the other operand's shape too, and another kernel may need another layout.
        self._original = operand.map(np.copy) if asked._preset else None
        self._layouts: dict[Hashable, Packed] = {}
        self._lay_out(engine_of(chosen), operand, threads)

    def _lay_out(self, engine: Engine, operand: Matrices, threads: int) -> None:
        self._layouts[engine.layout] = pack_b(engine, engine.admit(1, operand).with_one_batch_axis(), threads)

    def _packed_for(self, engine: Engine, threads: int) -> Matrices | Packed:
        if engine.layout not in self._layouts:
            assert self._original
            self._lay_out(engine, self._original, threads)
        return self._layouts[engine.layout]

    def __repr__(self) -> str:
        return f"<tiletwin.Prepared {self.shape} for {self.device}>"
