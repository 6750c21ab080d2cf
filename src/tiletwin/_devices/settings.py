"""Reads a setting's value, typed or as text, into its one canonical form: a string, integer or boolean."""

import re
from collections.abc import Callable, Iterable
from dataclasses import field
from itertools import product
from typing import Any

from tiletwin._errors import DeviceError, unknown

Setting = str | int | bool
Reader = Callable[[object], Setting]
Change = dict[str, Any]
"""Settings to replace. None restores a default."""

EITHER = (False, True)
LARGEST_COUNT = 2**31 - 1
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def setting(read: Reader, meaning: str) -> Any:
    """A field of a device record. None leaves the choice to the chip's default."""
    return field(default=None, metadata={"read": read, "meaning": meaning})


def word(value: object) -> str:
    return str(value).strip().lower()


def flag(value: object) -> bool:
    if word(value) not in _TRUTH:
        raise DeviceError(f"Expected true or false, not {value!r}.")
    return _TRUTH[word(value)]


def integer(value: object) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,10}(\.0*)?", word(value)):
        raise DeviceError(f"Expected a whole number of at most 10 digits, not {value!r}.")
    return int(float(word(value)))


def count(value: object) -> int:
    number = integer(value)
    if not 1 <= number <= LARGEST_COUNT:
        raise DeviceError(f"Expected a number from 1 to {LARGEST_COUNT}, not {number}.")
    return number


def one_of(*choices: str) -> Callable[[object], str]:
    """Accepts any letter case, and an enumeration's member such as `ttnn.MathFidelity.HiFi2`."""
    by_spelling = {choice.lower(): choice for choice in choices}

    def read(value: object) -> str:
        found = by_spelling.get(word(value)) or by_spelling.get(word(value).rpartition(".")[2])
        if found is None:
            raise DeviceError(unknown("value", value, choices))
        return found

    return read


def some_of(value: object, kind: str, choices: list[str]) -> str:
    """A collection of names, or text that joins them with +."""
    names = {word(name) for name in (value if isinstance(value, tuple | list | set) else str(value).split("+"))}
    for name in names - set(choices) or ([] if names else [value]):
        raise DeviceError(unknown(kind, name, choices))
    return "+".join(sorted(names))


def pair_of(read: Callable[[object], str]) -> Callable[[object], str]:
    """One value for both operands, or one for each: a tuple, or text such as `e4m3/e5m2`."""

    def read_pair(value: object) -> str:
        parts = value.split("/") if isinstance(value, str) else value if isinstance(value, tuple | list) else [value]
        if len(parts) not in (1, 2):
            raise DeviceError(f"Expected one format or a pair such as e4m3/e5m2, not {value!r}.")
        return join_pair(read(parts[0]), read(parts[-1]))

    return read_pair


def join_pair(a: object, b: object) -> str:
    return str(a) if a == b else f"{a}/{b}"


def split_pair(text: str) -> tuple[str, str]:
    a, _, b = text.partition("/")
    return a, b or a


def spell(settings: dict[str, Any]) -> str:
    return ",".join(f"{key}={word(value) if isinstance(value, bool) else value}" for key, value in settings.items())


def parse_list(text: str) -> dict[str, str]:
    """Read `key=value,key=value`."""
    settings: dict[str, str] = {}
    for item in filter(str.strip, re.split("[,;]", text)):
        key, equals, value = item.partition("=")
        if not (equals and key.strip() and value.strip()):
            raise DeviceError(
                f"Cannot read {item.strip()!r}. Settings are written key=value and separated by commas, "
                "and a pair of formats as e4m3/e5m2."
            )
        key = word(key).replace("-", "_")
        if settings.setdefault(key, value.strip()) != value.strip():
            raise DeviceError(f"{key} is given twice, as {settings[key]} and as {value.strip()}.")
    return settings


def each(key: str, values: Iterable[object]) -> list[Change]:
    return [{key: value} for value in values]


def crossed(*axes: Iterable[Change]) -> list[Change]:
    return [{key: value for change in changes for key, value in change.items()} for changes in product(*axes)]
