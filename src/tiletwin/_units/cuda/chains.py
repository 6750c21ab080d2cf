"""Several of a CUDA core's steps on a matrix in one pass, and the widening of 16-bit tensors before them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import BF16, FP32, Format
from tiletwin._formats.rounding import round_to_format
from tiletwin._simd import Buffer, CompiledKernel, Emitter, LaneKernel, Value, minimum, where
from tiletwin._simd.kernel import LANES
from tiletwin._units.cuda.maths import FUNCTIONS
from tiletwin._units.cuda.plain import NAN

SHORTEST_ROW = LANES


def nan_word(fmt: Format) -> int:
    """The card's NaN in this format, widened to fp32."""
    unused = FP32.fraction_bits - fmt.fraction_bits
    return NAN >> unused << unused


@dataclass(frozen=True)
class _Widen(LaneKernel):
    fmt: Format

    def compute(self, code: Value) -> Value:
        word = code.astype(np.int32) << 16
        if self.fmt == BF16:
            return word.view(np.float32)
        size = (word & NAN) >> 3
        scaled = where(size >= 31 << 23, (size | 255 << 23).view(np.float32), size.view(np.float32) * 2.0**112)
        return scaled.with_sign_of(word.view(np.float32))


def widened(x: Array, fmt: Format) -> Array:
    """An array of fp32, bf16 or fp16 as contiguous float32. The result may be x itself."""
    x = x.astype(x.dtype, order="C", copy=not x.flags.aligned)
    return x if fmt == FP32 else _Widen.of(fmt).apply(np.float32, x.view(np.uint16))


@dataclass(frozen=True)
class _Chain(CompiledKernel):
    links: tuple[tuple[str, tuple[bool, ...]], ...]
    """Each function, and for each of its further operands whether that is a column rather than a row."""
    out: Format | None

    def emit(self, program: Emitter, target: Buffer, source: Buffer, *further: Buffer) -> None:
        rows, length = target.shape
        with program.loop(0, rows) as row, program.loop(0, length, LANES) as start:
            start = minimum(start, length - LANES)  # the last vector overlaps the one before it
            x, operands = (source.at(row) + start).load(LANES), iter(further)
            for function, are_columns in self.links:
                pairs = zip(are_columns, operands, strict=False)
                more = [y.at(row).load() if is_column else (y.start + start).load(LANES) for is_column, y in pairs]
                x = FUNCTIONS[function](x, *more)
            if self.out:
                rounded = x if self.out == FP32 else round_to_format(x, self.out, "nearest", False)
                x = where(x.is_nan(), nan_word(self.out), rounded.bits).view(np.float32)
            (target.at(row) + start).store(x)


def run_chain(x: Array, links: Sequence[tuple[str, Sequence[Array]]], out: Format | None) -> Array:
    """Apply each of `FUNCTIONS` to the last result and its further operands, and perhaps round to fp32, bf16 or fp16.

    All are float32, and x has rows of at least `SHORTEST_ROW`. A further operand has one value for each row, one for
    each column, or one in all.
    """
    rows = np.ascontiguousarray(x).reshape(-1, x.shape[-1])
    kinds = tuple((function, tuple(y.shape[-1] == 1 for y in operands)) for function, operands in links)
    further = [y.repeat(len(rows)) if y.size == 1 else y.ravel() for _, operands in links for y in operands]
    result = np.empty(rows.shape, np.float32)
    _Chain.of(kinds, out)(result, rows, *further)
    return result.reshape(x.shape)
