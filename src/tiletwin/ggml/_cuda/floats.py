"""The arithmetic of MMVF, the kernel for float weights and very few tokens."""

from dataclasses import dataclass

import numpy as np

from tiletwin._formats.catalogue import Format
from tiletwin._simd import Buffer, CompiledKernel, Emitter, LaneKernel, Value, minimum
from tiletwin._units.cuda.mufu import or_nan
from tiletwin._units.layout.codes import decoded
from tiletwin.ggml._cuda.blocks import PANEL
from tiletwin.ggml._cuda.steps import WARP, add, flushed, fused, half, shuffled_sum

MOST_WARPS = 8


@dataclass(frozen=True)
class Halves(LaneKernel):
    def compute(self, x: Value) -> Value:
        return half(x)


@dataclass(frozen=True)
class Mmvf(CompiledKernel):
    """Threads take pairs along K in turn. Each warp is summed, and then the warps are.

    `warps` holds their number. With `in_halves`, the tokens are already fp16, and a thread has an fp16 accumulator for
    each item of the pair.
    """

    fmt: Format
    in_halves: bool

    def emit(self, program: Emitter, target: Buffer, warps: Buffer, weights: Buffer, tokens: Buffer) -> None:
        depth, count = weights.shape[1], warps.at(0).load()
        zero, turn = program.constant(0, np.float32, PANEL), count * 2 * WARP
        pairs, sums = (program.scratch(np.float32, n * PANEL) for n in (2 * WARP * MOST_WARPS, MOST_WARPS))
        with program.loop(0, weights.shape[0]) as panel, program.loop(0, target.shape[0]) as token:

            def step(k: Value, total: Value) -> Value:
                weight, x = decoded(weights.at(panel, k).load(PANEL), self.fmt), tokens.at(token, k).load()
                if self.in_halves:  # float64 holds the sum closely enough for one rounding to be right
                    return half((weight * x).astype(np.float64) + total.astype(np.float64)).astype(np.float32)
                return fused(flushed(weight), flushed(x), total)

            with program.loop(0, turn) as slot:
                (pairs + slot * PANEL).store(zero)
            with program.loop(0, depth, turn) as start, program.loop(0, minimum(depth - start, turn)) as slot:
                total = pairs + (slot if self.in_halves else slot & -2) * PANEL
                total.store(step(start + slot, total.load(PANEL)))
            for unused in range(MOST_WARPS):
                (sums + unused * PANEL).store(zero)
            with program.loop(0, count) as warp:
                items = [(pairs + (warp * 2 * WARP + slot) * PANEL).load(PANEL) for slot in range(2 * WARP)]
                (sums + warp * PANEL).store(shuffled_sum(list(map(add, items[::2], items[1::2]))))
            result = shuffled_sum([(sums + warp * PANEL).load(PANEL) for warp in range(MOST_WARPS)])
            (target.at(token) + panel * PANEL).store(or_nan(result.is_nan(), result))
