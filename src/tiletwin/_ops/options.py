"""The types of ops' options. An annotation says how to read one, in Python and on the command line."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from tiletwin._arrays import as_array
from tiletwin._errors import InputError


@dataclass(frozen=True)
class OpOption:
    meaning: str
    read: Callable[[Any, str], Any]
    """Checks a value, given the option's name. What it returns is an array, or can be hashed."""
    from_text: Callable[[str], object] | None = str
    """None for a flag. For an array the text names a file."""
    metavar: str = "X"
    choices: tuple[str, ...] = ()

    @property
    def is_array(self) -> bool:
        return self.read is as_array


def finite(value: object, name: str) -> float:
    if isinstance(value, float) and math.isfinite(value):
        return value
    array = as_array(value, name)
    if array.size != 1 or not np.isfinite(array.astype(np.float64)).all():
        raise InputError(f"{name} must be one finite number, not {value!r}.")
    return float(array.item())


def _truth(value: object, name: str) -> bool:
    if not isinstance(value, int | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _whole(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}.") from None


def _axes(value: object, name: str) -> int | tuple[int, ...]:
    return tuple(_whole(axis, name) for axis in value) if isinstance(value, tuple | list) else _whole(value, name)


def _axes_from_text(text: str) -> int | tuple[int, ...]:
    axes = tuple(map(int, text.split(",")))
    return axes if len(axes) > 1 else axes[0]


def number(meaning: str) -> OpOption:
    return OpOption(meaning, finite, float)


def flag(meaning: str) -> OpOption:
    return OpOption(meaning, _truth, None)


def array(meaning: str) -> OpOption:
    return OpOption(meaning, as_array, metavar="ARRAY")


def choice(meaning: str, *choices: str) -> OpOption:
    def read(value: object, name: str) -> str:
        if (found := str(value).strip().lower()) not in choices:
            raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r}.")
        return found

    return OpOption(meaning, read, metavar="|".join(choices), choices=choices)


Axis = Annotated[int, OpOption("The axis to reduce along.", _whole, _axes_from_text, "N")]
Axes = Annotated[int | tuple[int, ...], OpOption("The axis to reduce along.", _axes, _axes_from_text, "N")]
