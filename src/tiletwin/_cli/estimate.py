"""`tiletwin estimate`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_json, print_text
from tiletwin._errors import InputError, unknown

_MODEL_KEYWORDS = ("config", "batch", "prompt", "generate", "dtype", "cache_dtype")
Keywords = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Extents and other keywords.")]
Calibration = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Parameters from `audit --fit`, in place of the shipped ones.")
]


def read_keywords(items: list[str] | None, *reserved: str) -> dict[str, str]:
    """A value may hold commas and semicolons, as a variant does, so each argument is one keyword."""
    keywords: dict[str, str] = {}
    for item in items or ():
        key, _, value = map(str.strip, item.partition("="))
        if not (key and value):
            raise InputError(f"Cannot read {item!r}. Keywords are written key=value, as in m=512.")
        if keywords.setdefault(key.lower().replace("-", "_"), value) != value:
            raise InputError(f"{key} is given twice.")
    for key in keywords.keys() & set(reserved):
        raise InputError(f"The {key} has an argument of its own. See --help.")
    return keywords


def show(result: object, as_json: bool) -> None:
    (print_json if as_json else print_text)(result)


def _model(device: str, arguments: list[str], calibration: Path | None) -> object:
    from tiletwin._timing.language.estimate import estimate_model

    unnamed = bool(arguments) and ("=" not in arguments[0] or os.path.exists(arguments[0]))
    given: dict[str, Any] = read_keywords([f"config={arguments[0]}", *arguments[1:]] if unnamed else arguments)
    if "config" not in given:
        raise InputError("Give a config.json or a model's name, as in: estimate model config.json batch=8")
    for key in sorted(given.keys() - set(_MODEL_KEYWORDS)):
        raise InputError(unknown("model keyword", key, _MODEL_KEYWORDS))
    return estimate_model(device=device, calibration=calibration, **given)


def estimate(
    kernel: Annotated[
        str, typer.Argument(metavar="KERNEL", help="matmul, attention, a vector op, an IPU kernel, or model.")
    ],
    device: options.DeviceText,
    keywords: Keywords = None,
    calibration: Calibration = None,
    as_json: options.Json = False,
) -> None:
    """Predict a kernel's time, as in: estimate matmul m=4096 k=4096 n=4096 --device h100

    Or a language model's: estimate model config.json batch=8 prompt=1024 generate=512 --device h100
    """
    if kernel.lower() == "model":
        show(_model(device, keywords or [], calibration), as_json)
        return
    from tiletwin._timing.estimate import estimate

    given = read_keywords(keywords, "kernel", "device", "calibration")
    show(estimate(kernel, device=device, calibration=calibration, **given), as_json)
