"""What FlashAttention-2 does between its two products, for one block of keys, in one pass over the scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import FP32, Format
from tiletwin._formats.rounding import round_to_format
from tiletwin._simd import Buffer, CompiledKernel, Emitter, Pointer, Value, Variable, fma, maximum, where
from tiletwin._simd.kernel import LANES
from tiletwin._units.cuda import maths, mufu

QUAD = 4
"""Lanes that hold a row. Each takes two neighbouring columns in turn, and keeps its own sum."""


class Running(NamedTuple):
    """What the blocks so far have left, each as (head, row, place)."""

    top: Array
    sums: Array
    result: Array


def _ordered(word: Value) -> Value:
    """Between floats' words and integers in the same order. It is its own inverse."""
    return word ^ (word >> 31 & 0x7FFFFFFF)


@dataclass(frozen=True)
class _Advance(CompiledKernel):
    weights: Format
    fast_math: bool

    def emit(self, program: Emitter, scores: Buffer, top: Buffer, sums: Buffer, result: Buffer, factor: Buffer) -> None:
        heads, rows, keys = scores.shape
        to_base_2, exp2 = factor.start.load(), mufu.ex2 if self.fast_math else maths.exp2
        unrounded = program.scratch(np.float32, LANES)
        with program.loop(0, heads) as head, program.loop(0, rows) as row:
            line, before = scores.at(head, row), top.at(head, row).load()
            # A NaN is passed over here. Its own weight spoils the whole row all the same.
            tops = program.fold(
                before.broadcast(LANES), 0, keys, LANES, lambda x, k: maximum((line + k).load(LANES), x)
            )
            largest = _ordered(_ordered(tops.bits).largest()).view(np.float32)
            top.at(head, row).store(largest)
            finite = where(largest.equals(-np.inf), 0.0, largest)
            shrink = exp2(((before - finite) * to_base_2).broadcast(QUAD))
            total, carried = Variable(sums.at(head, row).load(QUAD)), Variable(shrink)
            offset = finite * to_base_2
            with program.loop(0, keys, LANES) as key:
                x = (line + key).load(LANES)
                weights = exp2(fma(x, to_base_2, -offset) if self.fast_math else x * to_base_2 - offset)
                (line + key).store(self._rounded(weights))
                unrounded.store(weights)
                first, *others = _by_turn(unrounded)
                total.value = sum(others, fma(total.value, carried.value, first))
                carried.value = shrink.like(1)  # only the first addition is fused with the rescaling
            sums.at(head, row).store(total.value)
            with program.loop(0, result.shape[2], QUAD) as column:
                place = result.at(head, row) + column
                place.store(place.load(QUAD) * shrink)

    def _rounded(self, x: Value) -> Value:
        fmt = self.weights
        return x if fmt == FP32 else round_to_format(x, fmt, "nearest", False)


def _by_turn(weights: Pointer) -> list[Value]:
    """`LANES` weights, in the order in which the quad adds them."""
    pairs = [(weights + start).load(2 * QUAD).regrouped(np.int64) for start in range(0, LANES, 2 * QUAD)]
    return [(pair >> shift).astype(np.int32).view(np.float32) for pair in pairs for shift in (0, 32)]


def advance(scores: Array, running: Running, to_base_2: Array, weights: Format, fast_math: bool) -> None:
    """Turn the scores into weights of this format, and bring `running` to their scale, all in place and in float32.

    The scores' rows are whole vectors.
    """
    _Advance.of(weights, fast_math)(scores, *running, to_base_2)
