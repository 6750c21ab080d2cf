"""A file of the schedules that a card's library was found to use, by shape."""

import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.settings import Setting, count
from tiletwin._errors import InputError, TiletwinError
from tiletwin._files.atomic import replacing
from tiletwin._files.table import read_text
from tiletwin._ops.geometry import Geometry
from tiletwin._ops.op_call import read_call
from tiletwin._timing.estimate import product_extents

FORMAT_VERSION = 1
_LARGEST_FILE = 2**22
_OF_THE_CALL = ("preset", "dtype", "out_dtype", "exact")


class ProductKind(NamedTuple):
    """All that a library is taken to choose its kernel by."""

    device: str
    dtype: str
    batch: int
    m: int
    k: int
    n: int

    @classmethod
    def of(cls, geometry: Geometry, resolved: Device) -> "ProductKind":
        return cls(resolved.name, str(resolved.settings["dtype"]), *product_extents(geometry))


Schedules = dict[ProductKind, dict[str, Setting]]


def schedule_of(resolved: Device) -> dict[str, Setting]:
    return {key: value for key, value in resolved.settings.items() if key not in _OF_THE_CALL}


def _entry(table: dict[str, Any]) -> tuple[ProductKind, dict[str, Setting]]:
    given: dict[str, Any] = {"batch": 1} | table
    if missing := [key for key in ProductKind._fields if key not in given]:
        raise InputError(f"It lacks {', '.join(missing)}.")
    name, extents = given.pop("device"), [count(given.pop(key)) for key in ProductKind._fields[2:]]
    device = lookup.device(name, **given)
    return ProductKind(device.name, str(device.settings["dtype"]), *extents), schedule_of(device)


def read_schedules(path: Path) -> Schedules:
    try:
        contents = tomllib.loads(read_text(path, _LARGEST_FILE))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    version, tables = contents.pop("format_version", FORMAT_VERSION), contents.pop("schedule", [])
    if str(version) != str(FORMAT_VERSION):
        raise InputError(f"{path} has format_version {version}, and this tiletwin reads {FORMAT_VERSION}. Upgrade it.")
    if contents or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} is not a file of schedules, which holds only [[schedule]] tables.")
    found: Schedules = {}
    for number, table in enumerate(tables, 1):
        try:
            kind, settings = _entry(table)
        except TiletwinError as error:
            raise InputError(f"{path}, schedule {number}: {error}") from None
        if found.setdefault(kind, settings) != settings:
            raise InputError(f"{path}, schedule {number}: An earlier one gives this product other settings.")
    return found


def add_schedules(path: Path, new: Schedules) -> None:
    kept = (read_schedules(path) if path.exists() else {}) | new
    tables = (tomli_w.dumps(kind._asdict() | settings) for kind, settings in kept.items())
    with replacing(path) as stream:
        stream.write("\n[[schedule]]\n".join([f"format_version = {FORMAT_VERSION}\n", *tables]).encode())


def keep_schedule(
    path: str | os.PathLike[str], op: str, *operands: object, device: lookup.DeviceLike, **keywords: Any
) -> None:
    """Record in the TOML file at `path` that a card runs products of this shape and format as `device` does.

    `op` is "matmul" or "linear", and `device` is usually a diagnosis's. The file's other shapes stay.
    `tiletwin.torch.emulate(..., schedules=path)` then uses them all.
    """
    call, asked = read_call(op, operands, device, keywords)
    if not call.geometry.factors:
        raise InputError(f"Only matrix products have schedules, and {op} is not one.")
    resolved = call.resolve(asked)
    add_schedules(Path(path), {ProductKind.of(call.geometry, resolved): schedule_of(resolved)})
