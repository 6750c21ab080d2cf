"""Tenstorrent's tile layout, so that a raw dump of a card's memory can be read and written.

A tile is 32 x 32 values, stored as four row-major faces of 16 x 16: top left, top right, bottom left, bottom right.
Tiles follow one another row by row, and each matrix of a batch is padded to whole tiles.
"""

import math
from collections.abc import Sequence

import numpy as np

from tiletwin._arrays import Array, as_array, padded, require_size
from tiletwin._errors import InputError
from tiletwin._formats.catalogue import FP16, FP32, TF32
from tiletwin._formats.tile_formats import FACE, TILE, SharedExponent, find_tile_format, tile_bytes
from tiletwin._parallel import ceil_div
from tiletwin._units.tensix import convert

__all__ = ["byte_count", "from_bytes", "tilize", "to_bytes", "untilize"]

_AREA = TILE * TILE


def tilize(x: object, pad: float = 0) -> Array:
    """The values in memory order, as an array of shape (tiles, 1024) and of `x`'s own type."""
    whole = padded(padded(np.atleast_2d(as_array(x, "x")), -1, TILE, pad), -2, TILE, pad)
    rows, columns = math.prod(whole.shape[:-1]) // TILE, whole.shape[-1] // TILE
    return whole.reshape(rows, 2, FACE, columns, 2, FACE).transpose(0, 3, 1, 4, 2, 5).reshape(-1, _AREA)


def _grid(shape: Sequence[int]) -> tuple[int, int, int]:
    """Matrices, and each one's rows and columns of tiles."""
    if min(shape, default=-1) < 0:
        raise InputError(f"{tuple(shape)} is not the shape of a matrix or a vector.")
    require_size(tuple(shape), "The array")
    *batch, rows, columns = (1, *shape)
    return math.prod(batch), ceil_div(rows, TILE), ceil_div(columns, TILE)


def untilize(tiles: object, shape: Sequence[int]) -> Array:
    """Undo `tilize`, and cut the padding off."""
    values = as_array(tiles, "tiles")
    batch, rows, columns = _grid(shape)
    if values.size != batch * rows * columns * _AREA:
        raise InputError(f"Shape {tuple(shape)} needs {batch * rows * columns * _AREA} values, not {values.size}.")
    whole = values.reshape(batch * rows, columns, 2, 2, FACE, FACE).transpose(0, 2, 4, 1, 3, 5)
    return whole.reshape(batch, rows * TILE, columns * TILE)[:, : (1, *shape)[-2], : shape[-1]].reshape(shape)


def to_bytes(x: object, dtype: object, pad: float = 0) -> bytes:
    """Convert as tt-metal's host does, and lay the tiles out. A bfp tile has its 64 exponents first."""
    fmt, tiles = find_tile_format(dtype), tilize(x, pad)
    if not isinstance(fmt, SharedExponent):
        values = convert.from_host(tiles, FP32 if fmt == TF32 else fmt)
        if fmt.storage.itemsize == 4:
            return values.astype("<f4").tobytes()
        return (values.astype("<f2") if fmt == FP16 else (values.view(np.uint32) >> 16).astype("<u2")).tobytes()
    exponents, codes = convert.encode(tiles, fmt, "host")
    if fmt.magnitude_bits == 3:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return np.concatenate([exponents, codes], 1).tobytes()


def byte_count(shape: Sequence[int], dtype: object) -> int:
    """The size of an array in tiles, with its padding."""
    return math.prod(_grid(shape)) * tile_bytes(find_tile_format(dtype))


def from_bytes(data: bytes, shape: Sequence[int], dtype: object) -> Array:
    """The float32 values in a dump of tiles."""
    fmt, raw = find_tile_format(dtype), np.frombuffer(data, np.uint8)
    if raw.size != byte_count(shape, fmt):
        raise InputError(f"Tiles of shape {tuple(shape)} take {byte_count(shape, fmt)} bytes in {fmt}, not {raw.size}.")
    if not isinstance(fmt, SharedExponent):
        return untilize(convert.words(raw.view(fmt.storage)), shape)
    exponents, codes = np.split(raw.reshape(-1, tile_bytes(fmt)), [_AREA // FACE], 1)
    if fmt.magnitude_bits == 3:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(-1, _AREA)
    return untilize(convert.decode(exponents, codes, fmt), shape)
