"""Results as plain data for JSON, and as tables."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tiletwin._tables import Block, Table, as_html, as_text


class Record:
    """Base of the dataclasses that the public functions return."""

    def __init_subclass__(cls) -> None:
        if "_tables" in vars(cls):  # a prompt shows repr, and a dataclass leaves one that the class has
            cls.__repr__ = cls.__str__  # type: ignore[assignment,method-assign]

    def _tables(self) -> list[Block]:
        """What `print`, a notebook and the command line show."""
        return [Table(None, self.as_dict().items())]

    def __str__(self) -> str:
        return as_text(self._tables())

    def _repr_html_(self) -> str:
        return as_html(self._tables())

    def as_dict(self) -> dict[str, Any]:
        """The fields as strict JSON data, under the keys that `--json` prints."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {item.name: plain(getattr(self, item.name)) for item in fields if not item.name.startswith("_")}

    @classmethod
    def _from_dict(cls, data: dict[str, Any]) -> Self:
        hints = typing.get_type_hints(cls)
        return cls(**{key: _typed(value, hints[key]) for key, value in data.items()})


def _typed(value: Any, hint: Any) -> Any:
    """Undo `plain`, for a field of this type."""
    choices = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
    kind = choices[0]
    if value is None:
        return None
    if typing.get_origin(kind) is tuple:
        return tuple(_typed(item, typing.get_args(kind)[0]) for item in value)
    if isinstance(kind, type) and issubclass(kind, Record):
        return kind._from_dict(value)
    return float(value) if kind is float else value


def plain(value: object) -> Any:
    """JSON has no infinity or NaN, so they become the strings "inf", "-inf" and "nan". A device is its text."""
    if isinstance(value, Record):
        return value.as_dict()
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
