"""Devices as targets, and as the models that targets are held against."""

from dataclasses import replace

import numpy as np

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._devices.settings import split_pair
from tiletwin._errors import NotModelledError
from tiletwin._families.matrix.defaults import resolved
from tiletwin._families.matrix.device import MatrixDevice, element_format, is_integer, mode_of
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.catalogue import FP16, SCALE_FORMATS, find_format
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.catalogue import resolve
from tiletwin._probing.dots import Formats, Multiply
from tiletwin._probing.targets.base import Target, emulation
from tiletwin._units.matrix.unit import Unit


def is_tensix(device: Device) -> bool:
    return isinstance(device, TensixDevice)


def gpu_device(name: DeviceLike, **settings: object) -> MatrixDevice:
    """A device with its defaults filled in, and fp16 inputs unless it says otherwise."""
    device = lookup.device(name, **{key: value for key, value in settings.items() if value is not None})
    if not isinstance(device, MatrixDevice):
        raise NotModelledError(f"Probing covers units whose arithmetic is modelled, and {device.name} is not one.")
    device = resolved(device, (FP16, FP16))
    if device.scaling or device.dtype == "tf32x3" or is_integer(device):
        raise NotModelledError(f"Probing covers one unit's floats, without dynamic scaling or splitting, not {device}.")
    return device


def unit_device(
    name: DeviceLike, dtype: object = None, accumulate: object = None, instruction: object = None
) -> Device:
    """A device that states its formats. Tensix's inputs are bf16 unless it says otherwise."""
    given = dtype.settings if isinstance(dtype, Formats) else {"dtype": dtype}
    if not is_tensix(device := lookup.device(name, **{key: x for key, x in given.items() if x})):
        return gpu_device(name, **given, accumulate=accumulate, instruction=instruction)
    given |= {"out_dtype": accumulate, "instruction": instruction}
    device = device.replace(**{"dtype": "bf16"} | device.settings | {key: x for key, x in given.items() if x})
    tile = np.ones((TILE, TILE), np.float32)
    device = device.replace(out_dtype=resolve("matmul", tile, tile, device=device).settings["out_dtype"])
    if "bfp" in f"{device.settings['dtype']} {device.settings['out_dtype']}":
        raise NotModelledError(
            "Tensix is probed in bf16, fp16, tf32 or fp32. In bfp formats, results are not independent."
        )
    return device


def formats_of(device: Device) -> Formats:
    settings = device.settings
    formats = Formats.named([*map(element_format, split_pair(str(settings["dtype"])))], settings["out_dtype"])
    if "scale_dtype" not in settings:
        return formats
    scale = find_format(settings["scale_dtype"], SCALE_FORMATS)
    return replace(formats, scale=scale, scale_block=int(settings["scale_block"]))


def unit_of(device: Device) -> Unit | None:
    """Tensix has none of this kind."""
    formats = formats_of(device)
    return None if is_tensix(device) else mode_of(gpu_device(device)).unit((formats.a, formats.b))


def emulated(device: Device) -> Target:
    def with_fp16_results() -> Multiply:
        return emulation(device.replace(accumulate=FP16, c_dtype=None, out_dtype=None))

    return Target(str(device), formats_of(device), emulation(device), model=device, with_fp16_results=with_fp16_results)
