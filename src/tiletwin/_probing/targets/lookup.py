"""Turns what the user names into a target."""

import os
import runpy
from pathlib import Path

from tiletwin._devices import lookup
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import DeviceError, InputError, NotModelledError
from tiletwin._families.matrix.defaults import resolved
from tiletwin._families.matrix.device import MatrixDevice, is_integer
from tiletwin._formats.catalogue import FP16, FP32
from tiletwin._probing.dots import Formats, Multiply
from tiletwin._probing.targets.base import Target, emulation, guarded
from tiletwin._probing.targets.captures import recorded_target
from tiletwin._probing.targets.cuda import cuda_target
from tiletwin._probing.targets.libraries import numpy_target, torch_target

_OTHERS = "A target may also be cuda, torch, torch:cpu, numpy, FILE.py:FUNCTION or a capture's .npz file."


def gpu_device(name: DeviceLike, **settings: object) -> MatrixDevice:
    """A device with its defaults filled in, and fp16 inputs unless it says otherwise."""
    device = lookup.device(name, **{key: value for key, value in settings.items() if value is not None})
    if not isinstance(device, MatrixDevice):
        raise NotModelledError(f"Probing covers units that a device file can describe, and {device.name} is not one.")
    device = resolved(device, (FP16, FP16))
    if device.scale_dtype or device.dtype == "tf32x3" or is_integer(device):
        raise NotModelledError(f"Probing covers floats, without block scales or splitting, not {device}.")
    return device


def formats_of(device: MatrixDevice) -> Formats:
    return Formats.named(device.dtype, device.out_dtype)


def _emulated(device: MatrixDevice) -> Target:
    def with_fp16_results() -> Multiply:
        return emulation(device.replace(accumulate=FP16, c_dtype=None, out_dtype=None))

    return Target(str(device), formats_of(device), emulation(device), model=device, with_fp16_results=with_fp16_results)


def _from_script(path: str, name: str) -> Multiply:
    try:
        fn = runpy.run_path(path).get(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot run {path}: {error!r}") from error
    if not callable(fn):
        raise InputError(f"{path} has no function {name!r}. Name one that takes a, b and c, as in {path}:matmul.")
    return guarded(fn, f"{path}:{name}")


def open_target(
    target: Multiply | DeviceLike, dtype: object = None, accumulate: object = None, instruction: str | None = None
) -> Target:
    text = os.fspath(target).strip() if isinstance(target, str | os.PathLike) else ""
    kind, _, detail = text.lower().partition(":")
    script, _, function = text.rpartition(":") if ".py:" in text else (text, "", "")

    def formats() -> Formats:
        return Formats.named(dtype or (FP32 if kind == "numpy" else FP16), accumulate)

    if kind == "cuda":
        return cuda_target(formats(), instruction, detail)
    if callable(target):
        opened = Target(getattr(target, "__name__", type(target).__name__), formats(), target)
    elif kind == "numpy":
        opened = numpy_target(formats())
    elif kind == "torch":
        opened = torch_target(formats(), detail)
    elif script.endswith(".py"):
        opened = Target(text, formats(), _from_script(script, function))
    elif text.lower().endswith(".npz"):
        opened = recorded_target(Path(text))
        asked = Formats.named(dtype or opened.formats.dtype, accumulate or opened.formats.accumulate)
        if asked != opened.formats:
            raise InputError(f"{text} holds {opened.formats}, not {asked}.")
    else:
        try:
            return _emulated(gpu_device(target, dtype=dtype, accumulate=accumulate, instruction=instruction))
        except DeviceError as error:
            if str(error).startswith("Unknown device"):
                raise DeviceError(f"{error} {_OTHERS}") from None
            raise
    if instruction:
        raise InputError(f"An instruction can be chosen for cuda or for a device, but not for {opened.name}.")
    return opened
