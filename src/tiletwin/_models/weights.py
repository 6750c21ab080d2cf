"""A model's weights in the forms that the device reads."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._ops.family import engine_of
from tiletwin._ops.matmul.prepared import LaidOut, Prepared, lay_out, layout_of
from tiletwin._ops.matmul.scales import as_operand
from tiletwin._ops.matmul.scaling import recipe_of

Read = Callable[[], Array]
_Form = TypeVar("_Form")


class TransposedWeight:
    """A prepared right operand, as `linear` takes its weight."""

    def __init__(self, prepared: Prepared) -> None:
        self.T, self.shape, self.dtype = prepared, prepared.shape[::-1], prepared.dtype


class Origin(NamedTuple):
    """Where a right operand's values can be had again, so that no copy of them is kept."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """As the product is to see it. `read` may give the same values in a narrower type."""
    read: Read
    release: Callable[[], None] = lambda: None
    """Called once the device has a converted copy."""


class _Borrowed(Prepared):
    """It is made for one product, since holding on to a framework's memory would keep that from being freed."""

    def __init__(self, origin: Origin, unit: Arithmetic, layouts: dict[Hashable, LaidOut]) -> None:
        self.shape, self.dtype, self.device = origin.shape, origin.dtype, unit.device
        self._origin, self._layouts = origin, layouts

    def _laid_out(self, device: Device, threads: int) -> LaidOut:
        if found := self._layouts.get(layout := layout_of(device)):
            return found
        operand, engine = as_operand(1, self._origin.read(), None), engine_of(device)
        if not recipe_of(device) and (panels := engine.in_place(operand.with_one_batch_axis())):
            engine.admit(1, operand)
            return LaidOut(panels)
        found = self._layouts[layout] = lay_out(operand, device, threads)
        self._origin.release()
        return found


class WeightForms:
    """Those of one piece of memory. Each is made once, and kept until the frontend sees a write and calls `clear`."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, Any] = {}

    def clear(self) -> None:
        self._forms.clear()

    def values(self, view: Hashable, read: Callable[[], _Form]) -> _Form:
        found: _Form | None = self._forms.get(view)
        return self._forms.setdefault(view, read()) if found is None else found

    def right_operand(
        self, unit: Arithmetic, view: Hashable, read: Read, origin: Origin | None = None
    ) -> Array | Prepared:
        """For a matmul. Saving its inputs needs the operand as it was given. `origin` stands in for a costly `read`."""
        if unit.saves_inputs:
            return read()
        key = view, unit.spelling
        if key not in self._forms:
            sample = origin or read()
            self._forms[key] = sample.shape, sample.dtype, {}
        shape, dtype, layouts = self._forms[key]
        return _Borrowed(origin or Origin(shape, dtype, read), unit, layouts)
