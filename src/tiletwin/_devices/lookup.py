"""Turns a name, a text spelling or a file into a device."""

import dataclasses
import functools
import os
import re
from typing import Any, TypeAlias, cast

from tiletwin._devices.base import Device
from tiletwin._devices.names import NameIndex
from tiletwin._devices.settings import parse_list, word
from tiletwin._errors import DeviceError
from tiletwin._plugins import family_names, family_part

DeviceLike: TypeAlias = Device | str | os.PathLike[str]

CUSTOM = "custom"
_NAME_AND_SETTINGS = re.compile(r"(?P<name>.*?)(?::(?P<settings>\s*(?:[\w-]+\s*=.*)?))?", re.DOTALL)


@functools.cache
def architectures() -> tuple[Device, ...]:
    """Each built-in chip with no settings, by vendor."""
    found = (bare for family in family_names() for bare in family_part(family, "catalogue").devices())
    return tuple(sorted(found, key=lambda bare: bare._chip.vendor))


@functools.cache
def _names() -> NameIndex:
    return NameIndex(architectures())


@functools.lru_cache(maxsize=1024)
def _named(name: str) -> Device:
    product, bare = _names().find(name)
    return dataclasses.replace(bare, name=product, _chip=bare._chip.of_product(product))


def _described() -> Any:
    """The catalogue of the family whose chips users can describe."""
    return family_part("matrix", "catalogue")


@functools.lru_cache(maxsize=1024)
def _is_known(name: str) -> bool:
    return name in _names()


def _is_file(name: str) -> bool:
    return name.lower().endswith(".toml") or (not _is_known(name) and os.path.isfile(name))


@functools.lru_cache(maxsize=1024)
def _parts(text: str) -> tuple[str, dict[str, str]]:
    """The name and the settings. Reading them would be a fifth of an estimate's time."""
    match = _NAME_AND_SETTINGS.fullmatch(text.strip())
    assert match
    return match["name"].strip(), parse_list(match["settings"] or "")


@functools.lru_cache(maxsize=1024)
def _built_in(name: str, settings: tuple[tuple[str, str], ...]) -> Device:
    return _named(name).replace(**dict(settings))


def device(name: DeviceLike, /, **settings: object) -> Device:
    """A chip with its settings.

    `name` is a product or an architecture, as people type it or as drivers print it, the text spelling
    `"h100:dtype=bf16,split_k=2"`, the path of a device file, or another device. Keywords override the
    settings that it has. `str()` of the result gives a spelling that this function reads back.
    """
    if isinstance(name, Device):
        return name.replace(**settings)
    if isinstance(name, os.PathLike):
        chip_name, listed = os.fspath(name), dict[str, str]()
    elif isinstance(name, str):
        chip_name, listed = _parts(name)
    else:
        raise DeviceError(f'A device is a name such as "h100", a device file or a record, not {name!r}.')

    if isinstance(name, os.PathLike) or _is_file(chip_name):
        return cast(
            Device, _described().from_file(chip_name, listed | settings, lambda parent: _named(str(parent))._chip)
        )
    if word(chip_name) == CUSTOM:
        return cast(Device, _described().custom(CUSTOM, listed | settings))
    if settings:
        return _named(chip_name).replace(**(listed | settings))
    return _built_in(chip_name, tuple(listed.items()))
