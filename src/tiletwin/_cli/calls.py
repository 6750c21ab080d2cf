"""Reads an op's call from the command line, and words the device that it runs on."""

from pathlib import Path
from typing import Any, NamedTuple

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._errors import InputError
from tiletwin._files.sources import load_all
from tiletwin._files.spec import parse_spec
from tiletwin._ops.catalogue import Op, find_op
from tiletwin.programs import Program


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


def _program(words: str) -> Program:
    try:
        numbers = [int(word, 0) for word in words.replace(",", " ").split()]
    except ValueError:
        numbers = []
    if len(numbers) != 3:
        raise InputError(f"--program takes three descriptor words, such as 2,0x10201,0x40102, not {words!r}.")
    return Program.decode(numbers)


def read_call(
    name: str,
    operands: list[str],
    device: str,
    words: str | None,
    more: dict[str, str] | None = None,
    **options: str | float | None,
) -> CommandCall:
    """Options that are text name arrays, as does `more`. The cheap checks come before any file is read."""
    op, chosen = find_op(name), lookup.device(device)
    given: dict[str, object] = {key: value for key, value in options.items() if value is not None}
    if words is not None or op.name == "run_program":
        given["program"] = _program(words or "")
    arguments = op.bind(operands, given)
    for key in given:
        raise InputError(f"{op.name} takes no --{key.replace('_', '-')}.")
    arguments |= more or {}
    sources = {key: value for key, value in arguments.items() if isinstance(value, str)}
    arguments |= zip(sources, load_all(*sources.values()), strict=True)
    return CommandCall(op, arguments, chosen, sources)


def device_data(device: Device) -> dict[str, object]:
    return {"device": device, "settings": device.settings, "evidence": vars(device.evidence)}


def device_rows(device: Device) -> list[tuple[str, object]]:
    return [("device", device), ("evidence", device.evidence)]
