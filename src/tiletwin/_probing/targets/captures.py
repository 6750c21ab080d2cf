"""Calls and their results in a .npz file, to be replayed as a target."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.evidence import BASES
from tiletwin._errors import InputError, TiletwinError
from tiletwin._files.atomic import replacing
from tiletwin._formats.catalogue import SCALE_FORMATS, find_format
from tiletwin._probing.dots import Formats, UnrecordedError
from tiletwin._probing.targets.base import Call, Target
from tiletwin._probing.targets.shapes import read_shape

FORMAT_VERSION = 2
"""Only files with block scales need it. The others stay at 1, which every release reads."""
LIBRARY_KEY = "checks"
"""Only the capture of a whole card has it."""
_LARGEST_CONTENTS = 2**29


def write_calls(
    path: Path,
    calls: Sequence[Call],
    formats: Formats,
    target: Target | None = None,
    shape: Sequence[int] | None = None,
) -> None:
    """The calls' arrays are flattened and joined. Without a target they have no results yet."""
    data: dict[str, Any] = {
        "format_version": FORMAT_VERSION if formats.scale else 1,
        "formats": [fmt.name for fmt in (formats.a, formats.b, formats.accumulate)],
        "cases": [call.case for call in calls],
        "shapes": [(*call.a.shape, call.b.shape[1]) for call in calls],
    }
    for key in "abcd" if target else "abc":
        data[key] = np.concatenate([getattr(call, key) for call in calls], axis=None)
    if formats.scale:
        data |= {"scale_dtype": formats.scale.name, "scale_block": formats.scale_block}
        for side, key in enumerate(("scale_a", "scale_b")):
            data[key] = np.concatenate([call.scales[side] for call in calls], axis=None)
    if shape := shape or (target.shape if target else None):
        data["shape"] = shape
    if target:
        data |= {"target": target.name, "basis": target.basis, "model": str(target.model or "")}
    with replacing(path) as stream:
        np.savez_compressed(stream, **data)


def holds_whole_card(path: Path) -> bool:
    """What cannot be read is left to `recorded_target`, which says why."""
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{LIBRARY_KEY}.npy" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def read_archive(path: Path, newest: int) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > _LARGEST_CONTENTS:
            raise InputError(f"{path} holds more than the {_LARGEST_CONTENTS >> 20} MiB that a capture may.")
    with np.load(path) as arrays:
        data = dict(arrays)
    if (version := int(data["format_version"])) > newest:
        raise InputError(f"{path} has format_version {version}, and this tiletwin reads {newest}. Upgrade it.")
    return data


def _contents(path: Path) -> dict[str, Array]:
    data = read_archive(path, FORMAT_VERSION)
    if LIBRARY_KEY in data:
        raise InputError(f"{path} is a capture of a whole card. Replay it with tiletwin verify --target {path}.")
    if "d" not in data:
        raise InputError(f"{path} holds inputs but no results. Run run.py on the card, and use its results.npz.")
    return data


def _calls(data: dict[str, Array], formats: Formats) -> Iterator[Call]:
    m, k, n = data["shapes"].T

    def parts(key: str, rows: Array, columns: Array) -> list[Array]:
        values = data[key].astype(np.float64 if key == "d" else formats.accumulate.carrier)
        pieces = np.split(values, np.cumsum(rows * columns)[:-1])
        return [piece.reshape(shape) for piece, *shape in zip(pieces, rows, columns, strict=True)]

    arrays = parts("a", m, k), parts("b", k, n), parts("c", m, n), parts("d", m, n)
    blocks = k // (formats.scale_block or 1)
    scales = (parts("scale_a", m, blocks), parts("scale_b", blocks, n)) if formats.scale else ()
    for case, a, b, c, d, *rest in zip(data["cases"], *arrays, *scales, strict=True):
        yield Call(str(case), a, b, c, d, tuple(rest))


def _keys(a: Array, b: Array, c: Array, *scales: Array) -> Iterator[tuple[bytes, bytes, bytes]]:
    if scales:
        a, b = np.hstack([a, scales[0]]), np.vstack([b, scales[1]])
    columns = [column.tobytes() for column in b.T]
    for row, starts in zip(map(np.ndarray.tobytes, a), c, strict=True):
        yield from ((row, column, start.tobytes()) for column, start in zip(columns, starts, strict=True))


def recorded_target(path: Path) -> Target:
    try:
        data = _contents(path)
        *inputs, accumulate = map(str, data["formats"])
        formats = Formats.named(inputs, accumulate)
        if "scale_dtype" in data:
            scale = find_format(str(data["scale_dtype"]), SCALE_FORMATS)
            formats = replace(formats, scale=scale, scale_block=max(int(data["scale_block"]), 1))
        calls = list(_calls(data, formats))
        shape = read_shape(data["shape"].tolist(), formats) if "shape" in data else None
        takes_c = bool(data.get("takes_c", True))
        name, basis = str(data["target"]), BASES[BASES.index(str(data["basis"]))]
    except TiletwinError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (KeyError, ValueError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a capture from tiletwin verify or from a kit's run.py ({error!r}).") from None
    known = {key: x for call in calls for key, x in zip(_keys(*call.arguments), np.ravel(call.d), strict=True)}  # type: ignore[arg-type]

    def multiply(a: Array, b: Array, c: Array, *scales: Array) -> Array:
        try:
            return np.reshape([known[key] for key in _keys(a, b, c, *scales)], c.shape)
        except KeyError:
            raise UnrecordedError(
                f"{path} lacks answers that fitting needs. Fitting takes the results of a kit (tiletwin probe --kit) "
                "that was written by the same versions of tiletwin and NumPy."
            ) from None

    model = str(data.get("model", "")) or None
    return Target(f"{name}, recorded", formats, multiply, basis, model, takes_c, recorded=calls, shape=shape)
