"""The finished points of a sweep, in a file from which an interrupted run resumes.

The file is JSON Lines. The first line names the format and its version, and each later one holds a point's key and
result. A key is a digest of all that the result depends on, so sweeps can share a file and never mix up points.
That includes the release, so another release's points stay in the file but are run again.
"""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import tiletwin
from tiletwin._cluster import Workers
from tiletwin._errors import InputError
from tiletwin._files.atomic import replacing, require_writable
from tiletwin._parallel import Progress
from tiletwin._records import Record, plain

FORMAT, FORMAT_VERSION = "tiletwin-sweep", 1

_Result = TypeVar("_Result", bound=Record)


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file() or not path.stat().st_size:
        with replacing(path) as stream:
            stream.write(json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION}).encode())
    entries = []
    with path.open("rb") as stream:
        for line in stream:
            try:
                entries.append(json.loads(line))
            except (ValueError, RecursionError):
                entries.append(None)  # cut short by the interruption, so that point is run again
            if not isinstance(entries[0], dict) or entries[0].get("format") != FORMAT:
                raise InputError(f"{path} is not a file of sweep results, so it was left alone. Name a new file.")
    if entries[0].get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {entries[0].get('format_version')}. Upgrade tiletwin.")
    return {str(entry.get("key")): entry.get("result") for entry in entries[1:] if isinstance(entry, dict)}


@functools.cache
def _code_digest() -> str:
    """Checkouts between two releases share a version number, but not their arithmetic."""
    files = sorted(path for kind in ("py", "toml") for path in Path(tiletwin.__file__).parent.rglob(f"*.{kind}"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _in_full(value: Any) -> Any:
    """Every field, private ones too. A device's text gives only its file's path, and not the rules in that file."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (item.name for item in dataclasses.fields(value) if item.compare)
        return [type(value).__name__, {name: _in_full(getattr(value, name)) for name in fields}]
    if isinstance(value, Mapping):
        return {str(key): _in_full(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_in_full, value))
    return plain(value)


def _keys(points: Sequence[object], context: str) -> list[str]:
    shared = [tiletwin.__version__, _code_digest(), np.__version__, context]  # NumPy draws data and gives references
    texts = (json.dumps([shared, _in_full(point)], sort_keys=True) for point in points)
    return [hashlib.sha256(text.encode()).hexdigest() for text in texts]


def _append(path: Path, entry: object) -> None:
    try:
        with path.open("a") as stream:
            stream.write("\n" + json.dumps(entry))  # starting with the line break ends any line that was cut short
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. The points that it holds are kept.") from None


def resumable_map(
    workers: Workers,
    function: Callable[[Any, Any], _Result],
    points: Sequence[object],
    kind: type[_Result],
    resume: str | os.PathLike[str] | None,
    progress: Progress | None = None,
    context: Callable[[], str] = str,
) -> list[_Result]:
    """Each point's result, in order. `context` names whatever else the results depend on."""
    results: dict[int, _Result] = {}
    path, keys = None if resume is None else Path(resume), []
    try:
        if path:
            known, keys = _read(path), _keys(points, context())
            results = {index: kind._from_dict(known[key]) for index, key in enumerate(keys) if key in known}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise (error if isinstance(error, InputError) else InputError(f"{path} has a damaged result.")) from None
    missing = [index for index in range(len(points)) if index not in results]
    if path and missing:
        require_writable(path)

    def finished(number: int, result: _Result) -> None:
        index = missing[number]
        results[index] = result
        if path:
            _append(path, {"key": keys[index], "point": plain(points[index]), "result": plain(result)})

    workers.each(function, [points[index] for index in missing], finished, progress)
    return [results[index] for index in range(len(points))]
