"""The arithmetic of the kernels for quantised weights: MMVQ, MMQ and MMQ for few rows.

Integer sums stay below 2^24, so float32 holds them. The lanes are the 16 rows of a panel of weights, once for each
token. Which products are fused with a sum is nvcc's choice, and was read from its PTX and SASS.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tiletwin._simd import Buffer, CompiledKernel, Emitter, Index, Pointer, Value, joined, minimum, multiply_add
from tiletwin._units.cuda.mufu import or_nan
from tiletwin.ggml._cuda.activations import GROUP
from tiletwin.ggml._cuda.blocks import PANEL
from tiletwin.ggml._cuda.steps import WARP, add, fused, half, mul, shuffled_sum

_TOKENS = 4
_BIASES = {"Q4_0": 8, "Q5_0": 16}


def block_length(kind: str) -> int:
    return 256 if kind.endswith("_K") else GROUP


class _Block:
    """One block of a panel of weights, and the activations that meet it. Groups and positions count from its start."""

    def __init__(self, kind: str, arrays: Sequence[Buffer], panel: Value, tokens: Sequence[Value], number: Value):
        self.kind, self._length, self._number = kind, block_length(kind), number
        self._codes, self._scale, self._offset, self._sub_scales, self._sub_offsets = (x.at(panel) for x in arrays[:5])
        self._activations, self._tokens = arrays[5:], tokens

    def _weight(self, start: Pointer, count: int, item: Index) -> Value:
        return joined(
            [(start + (self._number * count + item) * PANEL).load(PANEL).astype(np.float32)] * len(self._tokens)
        )

    def _activation(self, array: int, count: int, item: Index) -> Value:
        starts = (self._activations[array].at(token) for token in self._tokens)
        return joined([(start + (self._number * count + item)).load().broadcast(PANEL) for start in starts])

    @property
    def scale(self) -> Value:
        return self._weight(self._scale, 1, 0)

    @property
    def offset(self) -> Value:
        return self._weight(self._offset, 1, 0)

    def sub_scale(self, group: Index, position: int = 0) -> Value:
        if self.kind in ("Q3_K", "Q6_K"):
            return self._weight(self._sub_scales, 16, group * 2 + position // 16)
        return self._weight(self._sub_scales, 8, group)

    def sub_offset(self, group: Index) -> Value:
        return self._weight(self._sub_offsets, 8, group)

    def token_scale(self, group: Index = 0) -> Value:
        return self._activation(1, self._length // GROUP, group)

    def token_sum(self, group: Index = 0) -> Value:
        return self._activation(2, self._length // GROUP, group)

    def token_codes(self, group: Index, positions: Iterable[int]) -> list[Value]:
        return [self._activation(0, self._length, group * GROUP + position) for position in positions]

    def dot(self, group: Index = 0, positions: Sequence[int] = range(GROUP)) -> Value:
        total = self.scale.like(0)
        for position, code in zip(positions, self.token_codes(group, positions), strict=True):
            total = multiply_add(self._weight(self._codes, self._length, group * GROUP + position), code, total)
        return total

    def scaled_dot(self, group: Index) -> Value:
        """For the types with a scale for every 16 codes."""
        low, high = (self.dot(group, range(at, at + 16)) * self.sub_scale(group, at) for at in (0, 16))
        return low + high

    def combined(self, products: Value, offsets: Value) -> Value:
        return fused(self.scale, products, mul(self.offset, offsets))


def _run(part: int, length: int) -> list[int]:
    return list(range(part * length, (part + 1) * length))


def _both_nibbles(part: int, length: int) -> list[int]:
    return [start + position for start in (0, 16) for position in _run(part, length)]


def _thread_of_32(block: _Block, part: int, total: Value) -> Value:
    positions = _run(part, 8) if block.kind == "Q8_0" else _both_nibbles(part, 8)
    dot = block.dot(0, positions)
    if bias := _BIASES.get(block.kind):  # the codes are unsigned here, and each thread takes off half of the bias
        unsigned = dot + sum(block.token_codes(0, positions)) * bias
        return fused(block.scale, fused(unsigned, block.token_scale(), block.token_sum() * (-bias / 2)), total)
    if block.kind in ("Q4_1", "Q5_1"):
        scale, offset = half(block.scale * block.token_scale()), half(block.offset * block.token_sum())
        return add(total, fused(dot, scale, offset * 0.5))
    return fused(mul(block.scale, block.token_scale()), dot, total)


def _thread_of_256(block: _Block, part: int, total: Value) -> Value:
    quarter, place = divmod(part, 4)
    products = offsets = total.like(0)
    if block.kind in ("Q4_K", "Q5_K"):
        positions = _both_nibbles(place, 4)
        for group in _run(quarter, 2):
            products = fused(block.token_scale(group), block.dot(group, positions) * block.sub_scale(group), products)
            codes = block.sub_offset(group) * sum(block.token_codes(group, positions))
            offsets = fused(block.token_scale(group), codes, offsets)
        return add(total, block.combined(products, offsets))
    positions, first = _run(place, 8), quarter // 2 * 4 + quarter % 2
    for group in _run(quarter, 4) if block.kind == "Q3_K" else (first, first + 2):
        dot = block.dot(group, positions) * block.sub_scale(group, positions[0])
        products = fused(block.token_scale(group), dot, products)
    return fused(block.scale, products, total)


@dataclass(frozen=True)
class Mmvq(CompiledKernel):
    """Threads take the parts of the blocks in turn. The warps are added in order, and then a warp's threads."""

    kind: str
    warps: int

    def emit(self, program: Emitter, target: Buffer, *arrays: Buffer) -> None:
        length, threads = block_length(self.kind), self.warps * WARP
        parts = {"Q8_0": 4, "Q3_K": 8}.get(self.kind, 2 if length == GROUP else 16)
        step = _thread_of_32 if length == GROUP else _thread_of_256
        totals = program.scratch(np.float32, threads * PANEL)
        with program.loop(0, arrays[0].shape[0]) as panel, program.loop(0, target.shape[0]) as token:
            with program.loop(0, threads) as thread:
                (totals + thread * PANEL).store(program.constant(0, np.float32, PANEL))
            with program.loop(0, arrays[0].shape[1] // length) as number:
                block = _Block(self.kind, arrays, panel, [token], number)
                for part in range(parts):
                    total = totals + (number * parts % threads + part) * PANEL
                    total.store(step(block, part, total.load(PANEL)))
            with program.loop(0, WARP) as lane:
                column = [(totals + (lane + start) * PANEL).load(PANEL) for start in range(0, threads, WARP)]
                (totals + lane * PANEL).store(reduce(add, column))
            result = shuffled_sum([(totals + lane * PANEL).load(PANEL) for lane in range(WARP)])
            (target.at(token) + panel * PANEL).store(or_nan(result.is_nan(), result))


def _with_offset(total: Value, block: _Block, group: Index, scale: Value, offset: Value) -> Value:
    total = fused(mul(scale, block.token_scale(group)), block.dot(group), total)
    return fused(offset, block.token_sum(group), total)


def _in_stretches(program: Emitter, block: _Block, total: Value, groups: int) -> Value:
    """The block's own scale is applied once for each stretch of so many groups."""

    def group_step(products: Value, group: Value) -> Value:
        return fused(block.scaled_dot(group), block.token_scale(group), products)

    def stretch_step(total: Value, start: Value) -> Value:
        return fused(program.fold(total.like(0), start, start + groups, 1, group_step), block.scale, total)

    return program.fold(total, 0, 8, groups, stretch_step)


def _mmq_block(program: Emitter, block: _Block, total: Value) -> Value:
    def q3_k(total: Value, group: Value) -> Value:
        low, high = ((block.dot(group, _run(i, 16)), mul(block.scale, block.sub_scale(group, 16 * i))) for i in (0, 1))
        return fused(block.token_scale(group), fused(*low, mul(*high)), total)

    def q4_k(total: Value, group: Value) -> Value:
        scale, offset = block.scale * block.sub_scale(group), block.offset * block.sub_offset(group)
        return _with_offset(total, block, group, half(scale), half(offset))

    if block.kind == "Q6_K":
        return _in_stretches(program, block, total, 4)
    if block.kind.endswith("_K"):
        return program.fold(total, 0, 8, 1, q3_k if block.kind == "Q3_K" else q4_k)
    if block.kind in ("Q4_1", "Q5_1"):
        return _with_offset(total, block, 0, block.scale, block.offset)
    return fused(mul(block.dot(), block.scale), block.token_scale(), total)


def _few_block(program: Emitter, block: _Block, total: Value) -> Value:
    if block.kind in ("Q3_K", "Q6_K"):
        return _in_stretches(program, block, total, 8)
    if block.kind not in ("Q4_K", "Q5_K"):
        return _mmq_block(program, block, total)
    zero = total.like(0)
    products = program.fold(
        zero, 0, 8, 1, lambda x, i: fused(block.token_scale(i), block.dot(i) * block.sub_scale(i), x)
    )
    offsets = program.fold(zero, 0, 8, 1, lambda x, i: fused(block.sub_offset(i), block.token_sum(i), x))
    return add(total, block.combined(products, offsets))


@dataclass(frozen=True)
class Mmq(CompiledKernel):
    """Each chain of blocks has an accumulator, and those are added in order.

    `blocks` lists the chains one after the other, and `bounds` has where each starts and the last ends.
    """

    kind: str
    is_few: bool

    def emit(self, program: Emitter, target: Buffer, blocks: Buffer, bounds: Buffer, *arrays: Buffer) -> None:
        step, count = _few_block if self.is_few else _mmq_block, target.shape[0]
        zero = program.constant(0, np.float32, PANEL * _TOKENS)
        spill = program.scratch(np.float32, PANEL * _TOKENS)
        with program.loop(0, arrays[0].shape[0]) as panel, program.loop(0, count, _TOKENS) as first:
            tokens = [minimum(first + i, count - 1) for i in range(_TOKENS)]

            def block_step(total: Value, index: Value) -> Value:
                return step(program, _Block(self.kind, arrays, panel, tokens, blocks.at(index).load()), total)

            def chain_step(total: Value, chain: Value) -> Value:
                start, stop = bounds.at(chain).load(), bounds.at(chain + 1).load()
                return add(total, program.fold(zero, start, stop, 1, block_step))

            result = program.fold(zero, 0, bounds.shape[0] - 1, 1, chain_step)
            spill.store(or_nan(result.is_nan(), result))
            for i, token in enumerate(tokens):
                (target.at(token) + panel * PANEL).store((spill + i * PANEL).load(PANEL))
