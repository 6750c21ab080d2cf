"""Several of a CUDA core's steps on a tensor in one pass, and the widening of 16-bit tensors before them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import BF16, FP32, Format, format_of
from tiletwin._formats.rounding import round_to_format
from tiletwin._simd import Buffer, CompiledKernel, Emitter, LaneKernel, Value, minimum, where
from tiletwin._simd.kernel import LANES
from tiletwin._units.cuda.maths import FUNCTIONS
from tiletwin._units.cuda.plain import NAN

_AXES = 4


def nan_word(fmt: Format) -> int:
    """The card's NaN in this format, widened to fp32."""
    unused = FP32.fraction_bits - fmt.fraction_bits
    return NAN >> unused << unused


def _as_float32(code: Value, fmt: Format) -> Value:
    if fmt == FP32:
        return code
    word = code.astype(np.int32) << 16
    if fmt == BF16:
        return word.view(np.float32)
    size = (word & NAN) >> 3
    scaled = where(size >= 31 << 23, (size | 255 << 23).view(np.float32), size.view(np.float32) * 2.0**112)
    return scaled.with_sign_of(word.view(np.float32))


@dataclass(frozen=True)
class _Widen(LaneKernel):
    fmt: Format

    def compute(self, code: Value) -> Value:
        return _as_float32(code, self.fmt)


def widened(x: Array, fmt: Format) -> Array:
    """An array of fp32, bf16 or fp16 as contiguous float32. The result may be x itself."""
    x = x.astype(x.dtype, order="C", copy=not x.flags.aligned)
    return x if fmt == FP32 else _Widen.of(fmt).apply(np.float32, x.view(np.uint16))


@dataclass(frozen=True)
class _Chain(CompiledKernel):
    links: tuple[tuple[str, int], ...]
    """Each function, and how many further operands it takes."""
    operands: tuple[tuple[Format, bool], ...]
    """Each one's format, and whether it has only one value for a row."""
    out: Format | None

    def emit(self, program: Emitter, target: Buffer, *sources: Buffer) -> None:
        *outer, length = target.shape
        with ExitStack() as loops:
            index = [loops.enter_context(program.loop(0, count)) for count in outer]
            rows = [x.at(*(minimum(i, n - 1) for i, n in zip(index, x.shape, strict=False))) for x in sources]
            written = target.at(*index)
            with program.loop(0, length, LANES) as start:
                start = minimum(start, length - LANES)  # the last vector overlaps the one before it
                operands = (
                    _as_float32(row.load() if is_single else (row + start).load(LANES), fmt).broadcast(LANES)
                    for row, (fmt, is_single) in zip(rows, self.operands, strict=True)
                )
                x = next(operands)
                for function, count in self.links:
                    x = FUNCTIONS[function](x, *islice(operands, count))
                if self.out:
                    rounded = x if self.out == FP32 else round_to_format(x, self.out, "nearest", False)
                    x = where(x.is_nan(), nan_word(self.out), rounded.bits).view(np.float32)
                (written + start).store(x)


def fits_chain(shape: tuple[int, ...]) -> bool:
    return 0 < len(shape) <= _AXES and shape[-1] >= LANES


def _readable(x: Array) -> Array:
    if not x.flags.aligned or (x.shape[-1:] > (1,) and x.strides[-1] != x.itemsize):
        x = x.copy()
    return (x.view(np.uint16) if x.itemsize == 2 else x)[(None,) * (_AXES - x.ndim)]


def run_chain(target: Array, x: Array, links: Sequence[tuple[str, Sequence[Array]]], out: Format | None) -> None:
    """Apply each of `FUNCTIONS` to the last result and its further operands, and perhaps round to fp32, bf16 or fp16.

    The operands are of those three types, and broadcast to `target`. It is float32, and its shape `fits_chain`.
    """
    given = [x, *(y for _, operands in links for y in operands)]
    kinds = tuple((format_of(y.dtype), y.shape[-1:] <= (1,)) for y in given)
    chain = _Chain.of(tuple((function, len(operands)) for function, operands in links), kinds, out)
    chain(target[(None,) * (_AXES - target.ndim)], *map(_readable, given))
