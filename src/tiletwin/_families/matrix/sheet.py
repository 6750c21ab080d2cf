"""The `[sheet]` of a device file: a card's rated figures, which the cost models read."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tiletwin._devices.settings import count, word
from tiletwin._errors import DeviceError, unknown

_KINDS = ("bf16", "fp16", "fp8", "fp4", "tf32", "fp32", "fp64")


@dataclass(frozen=True)
class DataSheet:
    """A figure that is not given is 0, and comes from the card that the file extends."""

    sms: int = 0
    clock_ghz: float = 0
    tflops: tuple[tuple[str, float], ...] = ()
    dram_gb_per_s: float = 0
    memory_gb: float = 0
    l2_mb: float = 0
    watts: float = 0
    like: str = ""


SHEET_KEYS = tuple(item.name for item in dataclasses.fields(DataSheet))


def _figure(key: str, value: object) -> float:
    """The limits catch a figure in the wrong unit, such as a clock in MHz."""
    most = 20 if key == "clock_ghz" else 1e6
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-3 <= value <= most:
        raise DeviceError(f"{key} must be a number from 0.001 to {most:,.0f}, not {value!r}.")
    return float(value)


def _rates(value: object) -> tuple[tuple[str, float], ...]:
    if not isinstance(value, Mapping):
        raise DeviceError(f"tflops gives dense rates by format, as in {{ bf16 = 312 }}, not {value!r}.")
    for kind in sorted(set(map(word, value)).difference(_KINDS)):
        raise DeviceError(f"tflops: {unknown('format', kind, _KINDS)}")
    return tuple((word(kind), _figure(kind, rate)) for kind, rate in value.items())


def read_sheet(table: Mapping[str, Any]) -> DataSheet:
    special: dict[str, Any] = {"sms": count, "tflops": _rates, "like": word}
    read: dict[str, Any] = {key: special[key](x) if key in special else _figure(key, x) for key, x in table.items()}
    return DataSheet(**read)
