"""One tensor of a safetensors file. The library checks the file, but its NumPy loader lacks fp8 and fp4."""

import json
import math
from pathlib import Path
from typing import IO, Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the names of the small floats)
import numpy as np
import safetensors

from tiletwin._arrays import Array, require_size
from tiletwin._errors import InputError
from tiletwin._files.raw import unpacked_fp4
from tiletwin._files.spec import Spec

_METADATA = "__metadata__"
_COPIED_AT_ONCE = 2**24
_TYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The entries, and the position from which their offsets count."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as stream:
            return json.loads(stream.read(int.from_bytes(stream.read(8), "little"))), stream.tell()
    except safetensors.SafetensorError as error:
        raise InputError(f"It is truncated, or is not a safetensors file ({error}).") from None


def read_safetensors(spec: Spec) -> Array:
    entries, start = _header(spec.path)
    entry = entries[spec.pick(name for name in entries if name != _METADATA)]
    stored, shape, (first, last) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    require_size(shape, "Its tensor")
    if stored not in (*_TYPES, "F4"):
        raise InputError(f"Its tensor is stored as {stored}, which cannot be read. Convert it first.")
    data = np.fromfile(spec.path, np.uint8, last - first, offset=start + first)
    return (unpacked_fp4(data) if stored == "F4" else data.view(_TYPES[stored])).reshape(shape)


def write_safetensors(stream: IO[bytes], key: str, values: Array, others: Path | None) -> None:
    """`others` is a file whose metadata and other tensors are copied as they are."""
    if key == _METADATA:
        raise InputError("safetensors reserves that name.")
    entries, start = _header(others) if others else ({}, 0)
    header = {_METADATA: entries.pop(_METADATA)} if _METADATA in entries else {}
    stored = next(code for code, name in _TYPES.items() if name == values.dtype.name)
    entries[key] = {"dtype": stored, "shape": values.shape, "data_offsets": (0, values.nbytes)}
    sizes = {name: entry["data_offsets"][1] - entry["data_offsets"][0] for name, entry in entries.items()}
    widest_first = sorted(entries, key=lambda name: -sizes[name] / (math.prod(entries[name]["shape"]) or 1))
    end = 0
    for name in widest_first:  # which leaves every tensor aligned
        header[name] = entries[name] | {"data_offsets": (end, end := end + sizes[name])}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for name in widest_first:
        if name == key:
            stream.write(values.tobytes())
            continue
        first, last = entries[name]["data_offsets"]
        for at in range(first, last, _COPIED_AT_ONCE):
            stream.write(np.fromfile(str(others), np.uint8, min(_COPIED_AT_ONCE, last - at), offset=start + at).data)
