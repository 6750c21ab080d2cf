"""Moves values between a tensor's tiles and any strided view of its row-major form."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.cast import cast_lanes
from tiletwin._formats.catalogue import BF16
from tiletwin._formats.tile_formats import FACE, TILE
from tiletwin._parallel import ceil_div
from tiletwin._simd import Buffer, CompiledKernel, Emitter, LaneKernel, Pointer, Value, maximum, minimum, where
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


@dataclass(frozen=True)
class _Move(CompiledKernel):
    is_write: bool

    def emit(self, program: Emitter, tiles: Buffer, sizes: Buffer, starts: Buffer, words: Buffer) -> None:
        rows, columns, step = (sizes.at(number).load() for number in range(3))
        band, bands = (columns + TILE - 1) // TILE * TILE * TILE, (rows + TILE - 1) // TILE
        run = where(step.equals(1), words.shape[1], 1)
        with program.loop(0, starts.shape[0]) as line, program.loop(0, words.shape[1], run) as done:
            start = starts.at(line).load() + done * step
            with program.loop(start // columns, (start + run + columns - 1) // columns) as number:
                matrix, row, first = number // rows, number % rows, start - number * columns
                in_band = row % TILE // FACE * FACE * TILE + row % FACE * FACE
                in_tiles = tiles.start + (matrix * bands + row // TILE) * band + in_band
                in_words = words.at(line) + (done - first)
                self._row(program, in_tiles, in_words, maximum(first, 0), minimum(first + run, columns))

    def _row(self, program: Emitter, tiles: Pointer, words: Pointer, start: Value, stop: Value) -> None:
        with program.loop(start // FACE * FACE, stop, FACE) as left:
            face = tiles + (left // TILE * TILE * TILE + left % TILE * FACE)
            source, target = (words + left, face) if self.is_write else (face, words + left)
            is_whole = (left >= start) & (left + FACE <= stop)
            with program.when(is_whole):
                target.store(source.load(FACE))
            with program.when(~is_whole), program.loop(maximum(start - left, 0), minimum(stop - left, FACE)) as i:
                (target + i).store((source + i).load())


def move(tiles: Array, shape: tuple[int, ...], starts: Array, step: int, words: Array, is_write: bool) -> None:
    """`words[i, j]` is the word at row-major index `starts[i] + j * step` of a tensor of this shape."""
    if words.size:
        _Move.of(is_write)(tiles, np.array([shape[2], shape[3], step], np.intp), starts, words)


@dataclass(frozen=True)
class _TopHalves(LaneKernel):
    is_rounded: bool

    def compute(self, x: Value) -> Value:
        return (cast_lanes(x, BF16, "nearest", False) if self.is_rounded else x).view(np.uint32) >> 16


@dataclass(frozen=True)
class _Narrow(CompiledKernel):
    def emit(self, program: Emitter, target: Buffer, source: Buffer) -> None:
        length, none = source.shape[0], program.constant(0, np.int32, FACE)
        whole = length // FACE * FACE
        seen = program.fold(none, 0, whole, FACE, lambda seen, i: seen | (source.start + i).load(FACE).bits)
        seen = program.fold(seen, whole, length, 1, lambda seen, i: seen | (source.start + i).load().bits)
        would_lose_bits = ((seen & 0xFFFF) > 0).any()
        for is_rounded, condition in ((True, would_lose_bits), (False, ~would_lose_bits)):
            with program.when(condition):
                _TopHalves(is_rounded).emit(program, target, source)


def as_bf16(values: Array) -> Array:
    """The codes of contiguous float32. If all are bf16 values already, NaNs keep their payloads."""
    codes = np.empty(values.size, np.uint16, like=values)
    _Narrow.of()(codes, values.reshape(-1))
    return codes
