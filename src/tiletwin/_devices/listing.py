"""A device's modes and settings as plain data, for `tiletwin devices`."""

import dataclasses
from typing import Any

from tiletwin._devices.base import Device, meanings
from tiletwin._devices.settings import spell
from tiletwin._families.matrix.device import MatrixDevice, fitting_modes
from tiletwin._families.matrix.modes import Mode
from tiletwin._families.tensix.device import FIDELITIES, TensixDevice
from tiletwin._formats.tile_formats import TILE_FORMATS
from tiletwin._units.matrix.rules import RULES


def _arithmetic(mode: Mode) -> str:
    name = next(name for name, kind in RULES.items() if isinstance(mode.rule, kind))
    parameters = {
        item.name: value
        for item in dataclasses.fields(mode.rule)
        if (value := getattr(mode.rule, item.name)) != item.default
    }
    if mode.scale:
        parameters |= {"scale_dtype": mode.scale, "scale_block": mode.scale_block}
    if mode.c_format != mode.accumulate:
        parameters["c_dtype"] = mode.c_format
    return spell({"rule": name} | parameters)


def _gpu_modes(device: MatrixDevice) -> list[dict[str, Any]]:
    return [
        {
            "inputs": [fmt.name for fmt in mode.inputs],
            "accumulate": mode.accumulate.name,
            "instruction": f"{mode.instruction}.k{mode.k}",
            "evidence": mode.evidence.basis,
            "source": mode.evidence.source,
            "arithmetic": _arithmetic(mode),
        }
        for mode in fitting_modes(device)
    ]


def _other_modes(device: Device) -> list[dict[str, Any]]:
    evidence = {"evidence": device.evidence.basis, "source": device.evidence.source}
    if not isinstance(device, TensixDevice):
        return [
            {"inputs": [], "accumulate": "", "instruction": "", **evidence, "evidence": "timing only", "arithmetic": ""}
        ]
    wide = [fmt.name for fmt in TILE_FORMATS if fmt.name != "fp16"]
    return [
        {"inputs": inputs, "accumulate": dst, "instruction": "mvmul", **evidence, "arithmetic": ", ".join(FIDELITIES)}
        for inputs, dst in ((wide, "bf16"), (wide, "fp32"), (["fp16"], "fp16"), (["fp16"], "fp32"))
    ]


def describe(device: Device) -> dict[str, Any]:
    return {
        "device": str(device),
        "architecture": device.architecture,
        "vendor": device._chip.vendor,
        "products": list(device._chip.products),
        "modes": _gpu_modes(device) if isinstance(device, MatrixDevice) else _other_modes(device),
        "settings": meanings(type(device)),
    }
