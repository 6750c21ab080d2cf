"""Reads a workload and its keywords into the space of plans to search."""

import re
from collections.abc import Mapping
from typing import Any

from tiletwin._devices.base import Device
from tiletwin._devices.settings import one_of, word
from tiletwin._errors import DeviceError, InputError, NotModelledError, unknown
from tiletwin._families.ipu.device import IpuDevice
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._timing.calibration import Calibration, read_revision
from tiletwin._timing.ipu.kernels import read_dtype
from tiletwin._timing.ipu.tile import TENSOR_BYTES, TILES
from tiletwin._timing.keywords import Keywords, extent
from tiletwin._timing.planning.ipu import IpuSpace
from tiletwin._timing.planning.space import Layer, Space, gemm, mlp
from tiletwin._timing.planning.tensix import TensixSpace
from tiletwin._timing.tensix import read_pair

_SIGLIP = (729, 1152, 4304)
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "kib": 2**10, "mib": 2**20}


def _bytes(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]+)?)\s*([a-z]*)", word(value))
    if not match or match[2] not in _UNITS:
        raise DeviceError(f"Expected bytes, such as 400000 or 400KiB, not {value!r}.")
    return extent(int(float(match[1]) * _UNITS[match[2]]))


def _ipu_format(value: object) -> str:
    return one_of("f16", "f8")(read_dtype(value))


def _layers(keywords: Keywords) -> tuple[Layer, ...]:
    if keywords.kernel not in ("gemm", "matmul", "mlp", "siglip"):
        raise InputError(unknown("workload", keywords.kernel, ("gemm", "mlp", "siglip")))
    m, k, n = _SIGLIP if keywords.kernel == "siglip" else map(keywords.need, "mkn")
    m *= keywords.take(extent, "batch") or 1
    return mlp(m, k, n, keywords.take(extent, "out") or k) if keywords.kernel in ("mlp", "siglip") else gemm(m, k, n)


def read_space(workload: str, device: Device, given: Mapping[str, object], calibration: Calibration) -> Space[Any]:
    keywords = Keywords(word(workload), given)
    layers, budget = _layers(keywords), keywords.take(_bytes, "budget")
    space: Space[Any]
    if isinstance(device, IpuDevice):
        tiles, revision = keywords.take(extent, "tiles") or TILES, keywords.take(read_revision, "revision")
        space = IpuSpace(
            layers,
            calibration,
            fp8=(keywords.take(_ipu_format, "dtype") or _ipu_format(device.dtype or "f16")) == "f8",
            budget=budget or TENSOR_BYTES,
            tiles=tiles,
            revision=revision,
            host_spreads=keywords.take(one_of("host", "device"), "input") != "device",
        )
    elif isinstance(device, TensixDevice):
        device = keywords.applied_to(device)
        space = TensixSpace(layers, calibration, device, grid=keywords.take(read_pair, "grid"), budget=budget)
    else:
        raise NotModelledError(f"On {device.name} the library makes the plan. Choices: ipu21, n150, p150.")
    keywords.refuse_rest()
    return space
