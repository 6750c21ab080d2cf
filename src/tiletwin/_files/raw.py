"""Bytes without a type: raw dumps, and arrays whose format the user has to name."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from tiletwin import tiles
from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._files.spec import Spec
from tiletwin._formats.catalogue import ALL_FORMATS, BF16, E2M1, find_format, is_format

RAW_OPTIONS = ("format", "shape", "layout", "byteorder", "order", "packed")


def _named_type(spec: Spec) -> np.dtype[Any]:
    return find_format(spec.options["format"], ALL_FORMATS).storage


def unpacked_fp4(codes: Array, low_first: bool = True) -> Array:
    """Two values for each byte, along the last axis."""
    pairs = np.atleast_1d(codes).view(np.uint8)
    halves = (pairs & 15, pairs >> 4) if low_first else (pairs >> 4, pairs & 15)
    return np.stack(halves, -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(E2M1.storage)


def _is_packed(spec: Spec) -> bool:
    packed = spec.choice("packed", "false", "low", "high", "true") != "false"
    if packed and ("format" not in spec.options or _named_type(spec) != E2M1.storage):
        raise InputError("packed is for two fp4 codes in a byte, so it needs format=e2m1.")
    return packed


def _packing_hint(spec: Spec) -> str:
    return (
        "If each byte is packed with two fp4 codes, say which half comes first, with "
        f"{spec.name}:format=e2m1,packed=low (as in PyTorch and CUDA) or packed=high."
    )


def _as_named(codes: Array, spec: Spec) -> Array:
    if _is_packed(spec):
        return unpacked_fp4(codes, low_first=spec.options["packed"].lower() != "high")
    named = _named_type(spec)
    if (bits := ml_dtypes.finfo(named).bits) < 8 and (largest := int(codes.view(np.uint8).max(initial=0))) >> bits:
        hint = _packing_hint(spec) if bits == 4 else "Packed fp6 cannot be read, so give each code a byte."
        raise InputError(f"It has the byte {largest:#04x}, but {spec.options['format']} has {bits} bits. {hint}")
    return codes.view(named)


def typed(array: Array, spec: Spec) -> Array:
    """Read untyped bytes or integers as the bit patterns of the format that `spec` names."""
    untyped = array.dtype.type is np.void and array.dtype.names is None
    if not _is_packed(spec) and "format" not in spec.options:
        if untyped and array.itemsize == 2:
            return array.view(BF16.storage)  # the only 16-bit format that NumPy saves without its type
        if untyped:
            raise InputError(
                f"It holds untyped bytes, as NumPy saves fp8, fp6 and fp4. "
                f"Name the format, as in {spec.name}:format=e4m3"
            )
        return array
    named = _named_type(spec)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    if array.dtype != named and not ((untyped or array.dtype.kind in "iu") and array.itemsize == named.itemsize):
        raise InputError(
            f"It holds {array.dtype}, which cannot be the bit patterns of {spec.options['format']}. "
            "To cast values, set the device's dtype instead."
        )
    return _as_named(array, spec)


def _require_bytes(spec: Spec, needed: int) -> None:
    present = spec.path.stat().st_size
    if present != needed:
        cause = "It is truncated, or the" if present < needed else "The"
        raise InputError(f"{cause} shape or format is wrong: they need {needed} bytes, and it has {present}.")


def _is_tiled(spec: Spec) -> bool:
    """A bfp format exists only in tiles."""
    return spec.choice("layout", "rows", "tiled", "tile") != "rows" or not is_format(spec.options["format"])


def read_raw(spec: Spec) -> Array:
    shape = spec.shape
    if shape is None or "format" not in spec.options or spec.key is not None:
        raise InputError(
            "It is not a NumPy, PyTorch, safetensors, GGUF or text file. For raw binary, state the shape and format, "
            f"with no key, as in {spec.name}:shape=64x128,format=bf16"
        )
    if _is_tiled(spec):
        spec.allow("format", "shape", "layout")
        _require_bytes(spec, tiles.byte_count(shape, spec.options["format"]))
        return tiles.from_bytes(spec.path.read_bytes(), shape, spec.options["format"])
    dtype = _named_type(spec)
    count, is_packed = math.prod(shape), _is_packed(spec)
    if dtype == E2M1.storage and not is_packed and spec.path.stat().st_size == (count + 1) // 2 < count:
        raise InputError(f"It has one byte for every two values of that shape. {_packing_hint(spec)}")
    _require_bytes(spec, (count + 1) // 2 if is_packed else count * dtype.itemsize)
    order = "<" if spec.choice("byteorder", "little", "big") == "little" else ">"
    words = np.fromfile(spec.path, f"{order}u{dtype.itemsize}").astype(f"u{dtype.itemsize}", copy=False)
    return _as_named(words, spec)[:count].reshape(shape, order="F" if spec.choice("order", "C", "F") == "F" else "C")


def raw_bytes(spec: Spec, values: Array) -> bytes:
    """Little-endian. Writing never rounds."""
    spec.allow("format", "layout")
    if _is_tiled(spec):
        data = tiles.to_bytes(values, spec.options["format"])
        stored = tiles.from_bytes(data, values.shape, spec.options["format"])
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(_named_type(spec))
        data = stored.tobytes()
    if not np.array_equal(stored.astype(values.dtype), values, equal_nan=True):
        raise InputError(f"{spec.options['format']} cannot hold the result. Set the device's out_dtype to it.")
    return data
