"""Moves values between a tensor's tiles and any strided view of its row-major form."""

import functools
import math

import numba
import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.tile_formats import FACE, TILE
from tiletwin._parallel import ceil_div
from tiletwin._simd import cached_on_disk
from tiletwin.ggml._tensors import View


@functools.lru_cache(maxsize=256)
def tiled_size(shape: tuple[int, ...]) -> int:
    """Values, with each matrix padded to whole tiles."""
    return math.prod(shape[:-2]) * ceil_div(shape[-2], TILE) * ceil_div(shape[-1], TILE) * TILE * TILE


@functools.lru_cache(maxsize=256)
def starts_of(view: View) -> Array:
    """The row-major index at which each row of a view starts."""
    steps = np.ix_(*(np.arange(length) * stride for length, stride in zip(view.shape[:3], view.strides, strict=False)))
    return np.ravel(steps[0] + steps[1] + steps[2] + view.offset)


@cached_on_disk
@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def move(tiles: Array, rows: int, columns: int, starts: Array, step: int, words: Array, is_write: bool) -> bool:
    """`words[i, j]` is the word at row-major index `starts[i] + j * step`.

    Narrower tiles are written with its top half. The result tells whether that has lost any bits.
    """
    shift, seen = np.uint32(8 * (words.itemsize - tiles.itemsize)), np.uint32(0)
    band = (columns + TILE - 1) // TILE * TILE * TILE
    bands = (rows + TILE - 1) // TILE
    length, flat = words.shape[1], words.reshape(-1)
    for line in range(len(starts)):
        done = 0
        while done < length:
            row, column = divmod(starts[line] + done * step, columns)
            matrix, row = divmod(row, rows)
            first = (matrix * bands + row // TILE) * band + row % TILE // FACE * FACE * TILE + row % FACE * FACE
            end = min(length, done + columns - column) if step == 1 else done + 1
            while done < end:  # one row of a face at a time
                run = min(end - done, FACE - column % FACE)
                place = first + column // TILE * TILE * TILE + column % TILE // FACE * FACE * FACE + column % FACE
                at, to = np.uint64(place), np.uint64(line * length + done)  # unsigned indices need no wrap-around
                if is_write:
                    for i in range(np.uint64(run)):
                        tiles[at + i] = flat[to + i] >> shift
                        seen |= flat[to + i]
                elif run == FACE:  # a known length lets the loop unroll
                    for i in range(np.uint64(FACE)):
                        flat[to + i] = tiles[at + i]
                else:
                    for i in range(np.uint64(run)):
                        flat[to + i] = tiles[at + i]
                done += run
                column += run
    return bool(seen & ((1 << shift) - 1))
