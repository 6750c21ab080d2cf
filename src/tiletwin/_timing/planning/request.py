"""Reads a workload and its keywords into the space of plans to search."""

from collections.abc import Mapping
from typing import Any

from tiletwin._devices.base import Device
from tiletwin._devices.settings import word
from tiletwin._errors import InputError, NotModelledError, unknown
from tiletwin._timing.calibration import Calibration
from tiletwin._timing.families import PRICING
from tiletwin._timing.keywords import Keywords, extent
from tiletwin._timing.planning.space import PlannedGemm, Space, gemm, mlp

_SIGLIP = (729, 1152, 4304)


def _layers(keywords: Keywords) -> tuple[PlannedGemm, ...]:
    if keywords.kernel not in ("gemm", "matmul", "mlp", "siglip"):
        raise InputError(unknown("workload", keywords.kernel, ("gemm", "mlp", "siglip")))
    m, k, n = _SIGLIP if keywords.kernel == "siglip" else map(keywords.need, "mkn")
    m *= keywords.take(extent, "batch") or 1
    return mlp(m, k, n, keywords.take(extent, "out") or k) if keywords.kernel in ("mlp", "siglip") else gemm(m, k, n)


def read_space(workload: str, device: Device, given: Mapping[str, object], calibration: Calibration) -> Space[Any]:
    keywords = Keywords(word(workload), given)
    layers, plans = _layers(keywords), PRICING[device._family].plans
    if plans is None:
        raise NotModelledError(f"On {device.name} the library makes the plan. Choices: ipu21, n150, p150.")
    space = plans(device, layers, keywords, calibration)
    keywords.refuse_rest()
    return space
