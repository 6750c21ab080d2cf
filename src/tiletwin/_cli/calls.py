"""Reads an op's call from the command line, and words the device that it runs on."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._errors import InputError
from tiletwin._files.sources import load_all
from tiletwin._files.spec import parse_spec
from tiletwin._ops.catalogue import find_op
from tiletwin._ops.op import Op


class CommandCall(NamedTuple):
    op: Op
    arguments: dict[str, Any]
    device: Device
    """As the user gave it, with its defaults still open."""
    sources: dict[str, str]
    """The file or recipe behind each array."""

    @property
    def files(self) -> list[Path]:
        return [Path(self.device.name), *(parse_spec(source).path for source in self.sources.values())]


def _from_text(op: Op, key: str, text: str | bool) -> object:
    spelling, option = f"--{key.replace('_', '-')}", op.options.get(key)
    if option is None and key not in op.operands:
        raise InputError(f"{op.name} takes no {spelling}.")
    if option is None or option.from_text is None or option.is_array:
        return text
    try:
        return option.read(option.from_text(str(text)), key)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"Cannot read {text!r} as {spelling}. {option.meaning}") from None


def read_arrays(
    op: Op, operands: list[str], options: Mapping[str, str | bool | None], **more: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """The op's arguments by name, and the source of each array. `more` names further arrays."""
    given = op.bind(operands, {key: _from_text(op, key, text) for key, text in options.items() if text is not None})
    sources = {key: x for key, x in given.items() if key in op.operands or op.options[key].is_array} | more
    for key in op.operands if op.takes_numbers else ():
        with suppress(ValueError):
            if len(sources.keys() & op.operands) > 1 and not os.path.exists(sources[key]):
                given[key] = float(sources[key])
                del sources[key]
    return given | dict(zip(sources, load_all(*sources.values()), strict=True)), sources


def read_command(
    name: str, operands: list[str], device: str, options: Mapping[str, str | bool | None], **more: str
) -> CommandCall:
    """The cheap checks come before any file is read."""
    op, chosen = find_op(name), lookup.device(device)
    arguments, sources = read_arrays(op, operands, options, **more)
    return CommandCall(op, arguments, chosen, sources)


def device_data(device: Device) -> dict[str, object]:
    return {"device": device, "settings": device.settings, "evidence": vars(device.evidence)}
