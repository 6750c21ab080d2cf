"""Reads the one shape that a kernel takes."""

import re

import numpy as np

from tiletwin._errors import InputError
from tiletwin._probing.dots import Formats

LONGEST_SIDE = 1024
_SIDES = re.compile(r"m?(\d{1,9})(?:[x×, ]+|n)(\d{1,9})(?:[x×, ]+|k)(\d{1,9})")  # noqa: RUF001


def read_shape(shape: object, formats: Formats) -> tuple[int, int, int]:
    """m, n and k, from three numbers or from text such as 16x8x16 or m16n8k16."""
    text = "x".join(map(str, shape)) if isinstance(shape, tuple | list) or np.ndim(shape) == 1 else str(shape)  # type: ignore[arg-type,call-overload]
    match = _SIDES.fullmatch(text.lower().strip("()[] "))
    m, n, k = map(int, match.groups()) if match else (0, 0, 0)
    if not 1 <= min(m, n, k) <= max(m, n, k) <= LONGEST_SIDE:
        raise InputError(f"shape must be m, n and k, each from 1 to {LONGEST_SIDE}, as in 16x16x16, not {shape!r}.")
    if k % (formats.scale_block or 1):
        raise InputError(f"The shape's k must be a multiple of the scales' block, {formats.scale_block}, not {k}.")
    return m, n, k
