"""Turns a name, a text spelling or a file into a device."""

import functools
import os
import re
from pathlib import Path
from typing import TypeAlias

from tiletwin._devices.base import Chip, Device
from tiletwin._devices.settings import parse_list, spell, split_pair, word
from tiletwin._errors import DeviceError, unknown
from tiletwin._families.ipu.device import IPU21, IpuDevice
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.files import RULE_KEYS, read_device_file, read_modes
from tiletwin._families.matrix.modes import MatrixChip
from tiletwin._families.tensix.device import BLACKHOLE, WORMHOLE, TensixChip, TensixDevice

DeviceLike: TypeAlias = Device | str | os.PathLike[str]

CUSTOM = "custom"
_OTHER_CHIPS = {chip.name: chip for chip in (WORMHOLE, BLACKHOLE, IPU21)}
ARCHITECTURES = (
    *("volta", "turing", "ampere", "ada", "hopper", "blackwell", "rtx-blackwell"),
    *("cdna1", "cdna2", "cdna3"),
    *_OTHER_CHIPS,
)
_NAME_AND_SETTINGS = re.compile(r"(?P<name>.*?)(?::(?P<settings>\s*(?:[\w-]+\s*=.*)?))?", re.DOTALL)


@functools.cache
def built_in_chip(architecture: str) -> Chip:
    if architecture in _OTHER_CHIPS:
        return _OTHER_CHIPS[architecture]
    return read_device_file(
        Path(__file__).parents[1] / "_families/matrix/chips" / f"{architecture}.toml", _parent_chip
    )[0]


def _squeezed(name: object) -> str:
    return re.sub(r"^(nvidia|amd|tenstorrent)|[\s_-]", "", word(name))


@functools.cache
def _names() -> dict[str, tuple[str, Chip]]:
    chips = map(built_in_chip, ARCHITECTURES)
    return {_squeezed(name): (name, chip) for chip in chips for name in (chip.name, *chip.products)}


def _named_chip(name: object) -> tuple[str, Chip]:
    found = _names().get(_squeezed(name))
    if found is None:
        message = unknown("device", name, (known for known, _ in _names().values()))
        raise DeviceError(f"{message} Settings follow a colon, as in h100:dtype=bf16.")
    return found


def _parent_chip(name: object) -> Chip:
    # The built-in chips extend one another by architecture, before the table of names exists.
    return built_in_chip(word(name)) if word(name) in ARCHITECTURES else _named_chip(name)[1]


def _bare(name: str, chip: Chip) -> Device:
    if isinstance(chip, MatrixChip):
        return MatrixDevice(name, chip)
    return TensixDevice(name, chip) if isinstance(chip, TensixChip) else IpuDevice(name, chip)


def _custom(settings: dict[str, object]) -> Device:
    """A one-mode chip, described by the keys of a device file's `[[mode]]` among the settings."""
    unit = {key: settings.pop(key) for key in sorted(settings) if key in RULE_KEYS or key in ("rule", "k")}
    unit = {key: value for key, value in unit.items() if value is not None}
    if not settings.get("dtype"):
        raise DeviceError("A custom device needs a dtype and a rule, as in custom:dtype=fp16,block=8,align_bits=24.")
    dtype = settings["dtype"]
    inputs = list(
        dtype if isinstance(dtype, tuple | list) else split_pair(dtype) if isinstance(dtype, str) else [dtype]
    )
    shared = {
        key: settings[key] for key in ("accumulate", "c_dtype", "scale_dtype", "scale_block") if settings.get(key)
    }
    modes = tuple(read_modes(unit | shared | {"inputs": inputs, "mixed": True}, "the device's own settings"))
    chip = MatrixChip(CUSTOM, "", (), modes, nan="quiet")
    return MatrixDevice(CUSTOM, chip, _definition=word(spell(unit))).replace(**settings)


def _is_file(name: str) -> bool:
    return name.lower().endswith(".toml") or (_squeezed(name) not in _names() and os.path.isfile(name))


@functools.lru_cache(maxsize=1024)
def _built_in(name: str, settings: tuple[tuple[str, str], ...]) -> Device:
    return _bare(*_named_chip(name)).replace(**dict(settings))


def device(name: DeviceLike, /, **settings: object) -> Device:
    """A chip with its settings.

    `name` is a product or an architecture in any letter case, the text spelling
    `"h100:dtype=bf16,split_k=2"`, the path of a device file, or another device. Keywords override the
    settings that it has. `str()` of the result gives a spelling that this function reads back.
    """
    if isinstance(name, Device):
        return name.replace(**settings)
    if isinstance(name, os.PathLike):
        chip_name, listed = os.fspath(name), {}
    elif isinstance(name, str):
        match = _NAME_AND_SETTINGS.fullmatch(name.strip())
        assert match
        chip_name, listed = match["name"].strip(), parse_list(match["settings"] or "")
    else:
        raise DeviceError(f'A device is a name such as "h100", a device file or a record, not {name!r}.')

    if isinstance(name, os.PathLike) or _is_file(chip_name):
        chip, from_file = read_device_file(Path(chip_name), _parent_chip)
        return _bare(chip_name, chip).replace(**(from_file | listed | settings))
    if word(chip_name) == CUSTOM:
        return _custom({**listed, **settings})
    if settings:
        return _bare(*_named_chip(chip_name)).replace(**(listed | settings))
    return _built_in(chip_name, tuple(listed.items()))
