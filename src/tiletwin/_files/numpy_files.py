"""NumPy's files: .npy and .npz."""

import ast
import copy
import math
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from tiletwin._arrays import Array, require_size
from tiletwin._errors import InputError
from tiletwin._files.spec import Spec
from tiletwin._formats.catalogue import E5M2

_LONGEST_HEADER = 10_000


def _npy_header(stream: IO[bytes]) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    """NumPy's own reader rejects the type `<f1`, which is how it saves e5m2."""
    try:
        major, _ = np.lib.format.read_magic(stream)
    except ValueError:
        raise InputError("It does not start as a .npy file does.") from None
    length = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
    try:
        header = ast.literal_eval(stream.read(min(length, _LONGEST_HEADER)).decode())
        dtype = E5M2.storage if header["descr"] in ("<f1", "|f1") else np.dtype(header["descr"])
        shape = tuple(map(int, header["shape"]))
        return dtype, shape, bool(header["fortran_order"])
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        raise InputError("Its header is truncated or damaged.") from None


def _read_npy(stream: IO[bytes], size: int) -> Array:
    dtype, shape, fortran_order = _npy_header(stream)
    if dtype.hasobject:
        raise InputError("It holds pickled Python objects, which are never loaded.")
    require_size(shape, "Its array")
    needed, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if present < needed or min(shape, default=0) < 0:
        raise InputError(f"It is truncated: shape {shape} needs {needed} bytes, and it has {present}.")
    if present > needed:
        raise InputError(f"It has {present - needed} more bytes after its array. Was it saved to twice?")
    data = np.empty(needed, np.uint8)
    stream.readinto(data)  # type: ignore[attr-defined]
    return np.ndarray(shape, dtype, data.data, order="F" if fortran_order else "C")


def read_npy(spec: Spec) -> Array:
    with spec.path.open("rb") as stream:
        return _read_npy(stream, spec.path.stat().st_size)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"It is truncated, or is not a .npz archive ({error}).") from None


def read_npz(spec: Spec) -> Array:
    with _opened(spec.path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        member = members[spec.pick(members)]
        with archive.open(member) as stream:
            return _read_npy(stream, member.file_size)


def write_npz(stream: IO[bytes], key: str, values: Array, others: Path | None) -> None:
    """`others` is an archive whose other members are copied as they are."""
    with zipfile.ZipFile(stream, "w") as archive:
        if others:
            with _opened(others) as old:
                archive.comment = old.comment
                for member in old.infolist():
                    if member.filename.removesuffix(".npy") != key:
                        with old.open(member) as source, archive.open(copy.copy(member), "w") as target:
                            shutil.copyfileobj(source, target)
        with archive.open(f"{key}.npy", "w", force_zip64=True) as target:
            np.save(target, values)
