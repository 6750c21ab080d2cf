"""What the layers above a family need to know of the setting `scaling`."""

from collections.abc import Mapping

from tiletwin._devices.base import Device
from tiletwin._devices.settings import split_pair
from tiletwin._formats.catalogue import Format
from tiletwin._formats.scaling import FP8

UNSCALED = dict.fromkeys(("scaling", "scale_rule"))
ADVICE = "Libraries scale fp8 operands to fit: try scaling=row, or tensor or block."
_BY_NAME = {fmt.name: fmt for fmt in FP8}
_FOR_FP8 = (*UNSCALED, "dtype", "instruction", "promote_every", "input_rounding")


def fp8_pair(dtype: object) -> tuple[Format, ...]:
    """The operands' formats if both are fp8, and otherwise nothing."""
    names = split_pair(str(dtype))
    return tuple(_BY_NAME[name] for name in names) if _BY_NAME.keys() >= set(names) else ()


def is_scaling(device: Device) -> bool:
    return getattr(device, "scaling", None) is not None


def bare_fp8(device: Device) -> tuple[Format, ...]:
    """The operands' formats, if they are cast to fp8 with no scale of any kind."""
    is_scaled = is_scaling(device) or getattr(device, "scale_dtype", None)
    return () if is_scaled else fp8_pair(getattr(device, "dtype", None))


def outside_scaling(device: Device) -> Device:
    """For the ops that a library which scales leaves in their tensors' own formats."""
    return device.replace(**dict.fromkeys(_FOR_FP8)) if is_scaling(device) else device


def displacing(device: Device, change: Mapping[str, object]) -> Mapping[str, object]:
    """A change to a format that takes no scaling also ends the scaling: the device's, or an earlier change's."""
    if not hasattr(device, "scaling") or change.get("dtype") is None:
        return change
    if bare_fp8(device.replace(**dict.fromkeys(device.settings) | {"dtype": change["dtype"]})):
        return change
    return {**dict.fromkeys(_FOR_FP8 if is_scaling(device) else UNSCALED), **change}
