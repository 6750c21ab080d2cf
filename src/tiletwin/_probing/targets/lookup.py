"""Turns what the user names into a target."""

import os
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

from tiletwin._arrays import Array
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import DeviceError, InputError, TiletwinError
from tiletwin._formats.catalogue import FP16, FP32
from tiletwin._probing.dots import ONE_SHAPE, Formats, Multiply, checked_call
from tiletwin._probing.targets.base import Target, guarded
from tiletwin._probing.targets.captures import recorded_target
from tiletwin._probing.targets.cuda import cuda_target
from tiletwin._probing.targets.devices import emulated, formats_of, is_tensix, unit_device
from tiletwin._probing.targets.libraries import numpy_target, torch_target
from tiletwin._probing.targets.shapes import read_shape
from tiletwin._probing.targets.tiling import tiled

_OTHERS = "A target may also be cuda, torch, torch:cpu, numpy, FILE.py:FUNCTION or a capture's .npz file."


def _with_hint(fn: Multiply) -> Multiply:
    """The caller's own exception goes through, so that it can be debugged."""

    def multiply(*arrays: Array) -> object:
        try:
            return fn(*arrays)
        except Exception as error:
            if not isinstance(error, TiletwinError):
                error.add_note(f"It was given shapes {', '.join(str(x.shape) for x in arrays)}. {ONE_SHAPE}")
            raise

    return multiply


def _in_tiles(target: Target, shape: object) -> Target:
    sides = read_shape(shape, target.formats)
    if target.recorded is not None:
        if sides != target.shape:
            raise InputError(f"{target.name} has its results already. Give the shape when the kit is written.")
        return target

    def cut(fn: Multiply) -> Multiply:
        return tiled(partial(checked_call, fn), sides)

    narrow = target.with_fp16_results
    return replace(
        target, multiply=cut(target.multiply), with_fp16_results=narrow and (lambda: cut(narrow())), shape=sides
    )


def _from_script(path: str, name: str, hint: str) -> Multiply:
    try:
        fn = runpy.run_path(path).get(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot run {path}: {error!r}") from error
    if not callable(fn):
        raise InputError(f"{path} has no function {name!r}. Name one that takes a, b and c, as in {path}:matmul.")
    return guarded(fn, f"{path}:{name}", hint)


def open_target(
    target: Multiply | DeviceLike,
    dtype: object = None,
    accumulate: object = None,
    instruction: str | None = None,
    shape: object = None,
) -> Target:
    opened = _open(target, dtype, accumulate, instruction, has_shape=shape is not None)
    return opened if shape is None else _in_tiles(opened, shape)


def _open(
    target: Multiply | DeviceLike, dtype: object, accumulate: object, instruction: str | None, has_shape: bool
) -> Target:
    text = os.fspath(target).strip() if isinstance(target, str | os.PathLike) else ""
    kind, _, detail = text.lower().partition(":")
    script, _, function = text.rpartition(":") if ".py:" in text else (text, "", "")

    def formats() -> Formats:
        return Formats.named(dtype or (FP32 if kind == "numpy" else FP16), accumulate)

    if kind == "cuda":
        return cuda_target(formats(), instruction, detail)
    if callable(target):
        opened = Target(
            getattr(target, "__name__", type(target).__name__), formats(), target if has_shape else _with_hint(target)
        )
    elif kind == "numpy":
        opened = numpy_target(formats())
    elif kind == "torch":
        opened = torch_target(formats(), detail)
    elif script.endswith(".py"):
        opened = Target(text, formats(), _from_script(script, function, "" if has_shape else ONE_SHAPE))
    elif text.lower().endswith(".npz"):
        opened = recorded_target(Path(text))
        asked = Formats.named(dtype or opened.formats, accumulate or opened.formats.accumulate)
        if asked != opened.formats:
            raise InputError(f"{text} holds {opened.formats}, not {asked}.")
    else:
        try:
            return emulated(unit_device(target, dtype, accumulate, instruction))
        except DeviceError as error:
            if str(error).startswith("Unknown device"):
                raise DeviceError(f"{error} {_OTHERS}") from None
            raise
    if instruction:
        raise InputError(f"An instruction can be chosen for cuda or for a device, but not for {opened.name}.")
    return opened


def target_and_model(
    name: Multiply | DeviceLike,
    device: DeviceLike | None,
    dtype: object,
    accumulate: object,
    instruction: str | None,
    shape: object,
) -> tuple[Target, Device | None]:
    """Each of the two takes from the other the formats that it leaves open. Some targets name their own model."""
    named = None if device is None else lookup.device(device)
    given = named.settings if named else {}
    text = os.fspath(name).strip().lower() if isinstance(name, str | os.PathLike) else ""
    if text.partition(":")[0] == "cuda":
        instruction = instruction or str(given.get("instruction", "")) or None
    if named and not dtype and ("scale_dtype" in given or (is_tensix(named) and callable(name))):
        dtype = formats_of(unit_device(named))
    result_format = accumulate or given.get("out_dtype") or given.get("accumulate")
    target = open_target(name, dtype or given.get("dtype"), result_format, instruction, shape)
    if (chosen := named or target.model) is None:
        return target, None
    stated = lookup.device(chosen).settings
    model = unit_device(
        chosen,
        None if "dtype" in stated else target.formats,
        None if "out_dtype" in stated else stated.get("accumulate", target.formats.accumulate),
        None if "instruction" in stated else instruction,
    )
    if formats_of(model) != target.formats:
        raise InputError(f"The target takes {target.formats}, but the model takes {formats_of(model)}.")
    return target, model
