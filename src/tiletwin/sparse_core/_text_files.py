"""Reads the small text files that describe a machine or a kernel."""

from pathlib import Path

from tiletwin._errors import InputError
from tiletwin._files.table import read_text

LARGEST_TEXT = 1 << 20
LARGEST_KERNEL = 16 << 20
"""A compiler's PTX may hold many kernels."""


def read_small_text(path: Path, largest: int = LARGEST_TEXT) -> str:
    try:
        return read_text(path, largest)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
