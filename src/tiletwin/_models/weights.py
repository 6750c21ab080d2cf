"""A model's weights in the forms that the device reads."""

from collections.abc import Callable, Hashable
from typing import Any

from tiletwin._arrays import Array
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._ops.definitions.matmul import prepare
from tiletwin._ops.matmul.prepared import Prepared


class TransposedWeight:
    """A prepared right operand, as `linear` takes its weight."""

    def __init__(self, prepared: Prepared) -> None:
        self.T, self.shape, self.dtype = prepared, prepared.shape[::-1], prepared.dtype


class WeightForms:
    """Those of one piece of memory. Each is made once, and kept until the frontend sees a write and calls `clear`."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, Any] = {}

    def clear(self) -> None:
        self._forms.clear()

    def values(self, view: Hashable, read: Callable[[], Array]) -> Array:
        found: Array | None = self._forms.get(view)
        return self._forms.setdefault(view, read()) if found is None else found

    def right_operand(self, unit: Arithmetic, view: Hashable, read: Callable[[], Array]) -> Array | Prepared:
        """For a matmul. Saving its inputs needs the operand as it was given, and so may a schedule from a file."""
        if unit.saves_inputs or (unit.ledger.schedules and not unit.device._preset):
            return read()
        key = view, unit.spelling
        found: Prepared | None = self._forms.get(key)
        return found or self._forms.setdefault(key, prepare(read(), unit.device, threads=unit.threads))
