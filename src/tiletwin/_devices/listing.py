"""A device's modes and settings as plain data, for `tiletwin devices`."""

from typing import Any

from tiletwin._devices.base import Device, meanings
from tiletwin._plugins import family_part


def describe(device: Device) -> dict[str, Any]:
    common = {"inputs": [], "accumulate": "", "instruction": "", "arithmetic": ""}
    return {
        "device": str(device),
        "architecture": device.architecture,
        "vendor": device._chip.vendor,
        "products": list(device._chip.products),
        "modes": [common | mode for mode in family_part(device._family, "catalogue").modes(device)],
        "settings": meanings(type(device)),
    }
