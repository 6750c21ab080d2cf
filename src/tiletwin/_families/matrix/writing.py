"""Writes a GPU device as a device file."""

import dataclasses
import json

from tiletwin._devices.base import Evidence
from tiletwin._devices.settings import split_pair
from tiletwin._families.matrix.device import MatrixDevice, element_format, mode_of
from tiletwin._families.matrix.files import FORMAT_VERSION
from tiletwin._units.matrix.rules import RULES, Rule


def rule_keys(rule: Rule) -> dict[str, object]:
    """The keys of a `[[mode]]` that describe `rule`, without those at their defaults."""
    name = next(name for name, kind in RULES.items() if isinstance(rule, kind))
    values = ((item, getattr(rule, item.name)) for item in dataclasses.fields(rule))
    return {"rule": name} | {item.name: value for item, value in values if value != item.default}


def _lines(table: dict[str, object]) -> list[str]:
    # JSON's strings, numbers, booleans and lists are also TOML's.
    return [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]


def device_file_text(device: MatrixDevice, evidence: Evidence) -> str:
    """The one unscaled mode that `device` selects, and its settings."""
    assert device.dtype
    mode = mode_of(device)
    inputs = list(dict.fromkeys(map(element_format, split_pair(device.dtype))))
    formats: dict[str, object] = {"inputs": inputs, "mixed": len(inputs) > 1, "accumulate": mode.accumulate}
    lines = [
        *_lines({"format_version": FORMAT_VERSION, "source": evidence.source}),
        "\n[[mode]]",
        *_lines(formats | rule_keys(mode.rule) | {"k": mode.k, "evidence": evidence.basis}),
        "\n[settings]",
        *_lines(dict(device.settings)),
    ]
    return "\n".join(lines) + "\n"
