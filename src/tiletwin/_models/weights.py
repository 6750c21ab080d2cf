"""A model's weights in the forms that the device reads."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tiletwin._arrays import Array
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._ops.definitions.matmul import prepare
from tiletwin._ops.matmul.engine import Engine
from tiletwin._ops.matmul.prepared import Prepared
from tiletwin._ops.matmul.scales import as_operand
from tiletwin._ops.matmul.tiling import pack_b
from tiletwin._units.panels import Packed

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

    def __init__(self, origin: Origin, unit: Arithmetic, layouts: dict[Hashable, Packed]) -> None:
        self.shape, self.dtype, self.device = origin.shape, origin.dtype, unit.device
        self._origin, self._layouts = origin, layouts

    def _packed_for(self, engine: Engine, threads: int) -> Packed:
        if packed := self._layouts.get(engine.layout):
            return packed
        operand = engine.admit(1, as_operand(1, self._origin.read(), None)).with_one_batch_axis()
        if packed := engine.in_place(operand):
            return packed
        packed = self._layouts[engine.layout] = pack_b(engine, operand, threads)
        self._origin.release()
        return packed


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
        if unit.device.settings.get("scaling"):
            if unit.ledger.schedules and not unit.device._preset:  # it could not be laid out for another device
                return read()
            return self.values(key, lambda: prepare(read(), unit.device, threads=unit.threads))
        if key not in self._forms:
            sample = origin or read()
            self._forms[key] = sample.shape, sample.dtype, {}
        shape, dtype, layouts = self._forms[key]
        return _Borrowed(origin or Origin(shape, dtype, read), unit, layouts)
