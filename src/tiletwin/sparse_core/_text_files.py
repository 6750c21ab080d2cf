"""Reads the small text files that describe a machine or a kernel."""

from pathlib import Path

from tiletwin._errors import InputError
from tiletwin._files.table import read_text

LARGEST_TEXT = 1 << 20


def read_small_text(path: Path) -> str:
    try:
        return read_text(path, LARGEST_TEXT)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
