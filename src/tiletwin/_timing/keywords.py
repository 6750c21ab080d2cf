"""Reads the keywords of an estimate, which come typed from Python and as text from files and the command line."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from tiletwin._devices.base import Device, readers
from tiletwin._devices.settings import count, word
from tiletwin._errors import DeviceError, InputError, unknown

T = TypeVar("T")
D = TypeVar("D", bound=Device)

LABELS = frozenset(("row", "family", "latest", "context", "source"))
"""Columns that describe a measurement and have no bearing on its cost."""
_BYTE_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "kib": 2**10, "mib": 2**20}


def listed(value: object) -> list[Any]:
    """A sequence, or its text: `8x8` or `L1/DRAM/L1`."""
    return (
        list(value) if isinstance(value, tuple | list) else re.split(r"\s*[x/,\N{MULTIPLICATION SIGN}]\s*", word(value))
    )


def extent(value: object) -> int:
    return value if type(value) is int and 0 < value < 2**31 else count(value)


def read_bytes(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]+)?)\s*([a-z]*)", word(value))
    if not match or match[2] not in _BYTE_UNITS:
        raise DeviceError(f"Expected bytes, such as 400000 or 400KiB, not {value!r}.")
    return extent(int(float(match[1]) * _BYTE_UNITS[match[2]]))


@functools.lru_cache(maxsize=1024)
def _replaced(device: Device, settings: tuple[tuple[str, object], ...]) -> Device:
    return device.replace(**dict(settings))


class Keywords:
    """Hands out each keyword once, so that whatever is left over is one that the kernel does not take."""

    def __init__(self, kernel: str, given: Mapping[str, object]) -> None:
        self.kernel = kernel
        # An empty cell may arrive as None, "" or NaN.
        self.left = {
            key: value
            for key, value in given.items()
            if not (value is None or (isinstance(value, str | float) and (value == "" or value != value)))
        }
        self.known: list[str] = []

    def take(self, read: Callable[[Any], T], *names: str) -> T | None:
        """The value under any of the names of one keyword."""
        self.known += names
        found = None
        for name in names:
            if name in self.left:
                try:
                    value = read(self.left.pop(name))
                except DeviceError as error:
                    raise InputError(f"{name}: {error}") from None
                if found not in (None, value):
                    raise InputError(f"{' and '.join(names)} mean the same, but {found} and {value} differ.")
                found = value
        return found

    def need(self, *names: str) -> int:
        found = self.take(extent, *names)
        if found is None:
            raise InputError(f"{self.kernel} needs {' or '.join(names)}.")
        return found

    def applied_to(self, device: D) -> D:
        """The device under the keywords that are its own settings."""
        known = readers(type(device))
        self.known += known
        given = [(key, self.left.pop(key)) for key in list(self.left) if key in known]
        settings = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in given)
        return cast(D, _replaced(device, settings)) if settings else device

    def refuse_rest(self) -> None:
        for key in sorted(self.left.keys() - LABELS):
            raise InputError(unknown(f"{self.kernel} keyword", key, self.known))
