"""ttnn's scaled_dot_product_attention.

It is flash attention over chunks of keys. With a 16-bit Dst the streaming kernel runs, and otherwise the older one.
A row's sum is kept as a tile's width of partial sums, which are only added at the end. The scores are never scaled:
the exponential does that, and the host divides the mask by the scale.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._errors import NotModelledError
from tiletwin._families.tensix.kernels.steps import ONE, Steps, kernel, whole_tiles
from tiletwin._formats.catalogue import BF16, FP32, Format
from tiletwin._formats.tile_formats import TILE, SharedExponent
from tiletwin._ops.execution import Execution
from tiletwin._ops.stages import is_observed, note, rounding
from tiletwin._ops.vector.drivers import additive
from tiletwin._parallel import ceil_div, run_all, spans
from tiletwin._units.panels import PANEL, place
from tiletwin._units.tensix import convert, sfpu
from tiletwin._units.tensix.eltwise import eltwise, largest, rescaled_sum
from tiletwin._units.tensix.matrix_unit import MatrixUnit
from tiletwin._units.tensix.mvmul import Schedule, multiply
from tiletwin._units.tensix.sfpu.exponential import STEPS_PER_UNIT

_STAGES = {
    **{f"input.{name}": f"the cast of {name}" for name in "qkv"},
    "input.mask": "the cast of the mask, and its division by the scale",
    "input.padding": "the keys that pad the last tile, which the mask does not hide",
    "multiply.scores": "the multiplier's lost bits in the scores",
    "multiply.values": "the multiplier's lost bits in the product with v",
    "multiply.rescale": "the multiplier's lost bits in rescaling earlier chunks",
    "accumulate.scores": "the rounding in the scores' sums",
    "accumulate.values": "the rounding in the product with v",
    "accumulate.rescale": "the accumulator's rounding in rescaling earlier chunks",
    "accumulate.mask": "the rounding in the addition of the mask",
    "function.rescale": "the exponential that rescales earlier chunks",
    "spill.scores": "the scores' buffer",
}
_SUBBLOCKS = (
    *((2, 4), (4, 2), (1, 8), (8, 1), (1, 7), (7, 1), (2, 3), (3, 2), (1, 6), (6, 1)),
    *((1, 5), (5, 1), (2, 2), (1, 4), (4, 1), (1, 3), (3, 1), (1, 2), (2, 1), (1, 1)),
)
"""The shapes in which a matmul may go through Dst, in tiles, in the host's order of preference."""
_SCORES_AT_ONCE = 2**17
_QUERIES_AT_ONCE = 2 * TILE
"""Few, so that little is computed above a causal mask's diagonal."""
_LOWEST = -(2.0**128)
"""What -inf is to the matrix unit."""


def _subblock(rows: int, columns: int, tallest: int = 8) -> tuple[int, int]:
    return next((h, w) for h, w in _SUBBLOCKS if rows % h == 0 and columns % w == 0 and h <= tallest)


class _Head(NamedTuple):
    """Keys and values as SrcA reads them, padded with zeros to whole chunks."""

    keys: Array
    """(1, panel of keys, size, PANEL)"""
    values: Array
    """(chunk, panel of size, key, PANEL)"""


class _FlashAttention:
    """Scores and all that follows from them have the axes (head, query, chunk, key), or as many as they need."""

    def __init__(self, steps: Steps, keys: int, size: int, scale: float | None, causal: bool, masked: bool) -> None:
        device = steps.tensix.device
        self.steps, self.keys, self.causal, self.masked = steps, keys, causal, masked
        self.scale = 1 / math.sqrt(size) if scale is None else scale
        self.host_scale = ONE / np.sqrt(ONE * size) if scale is None else ONE * np.float32(scale)
        self.q_chunk, self.k_chunk = device.q_chunk_size or TILE, device.k_chunk_size or TILE
        self.approximate_exp = device.exp_approx_mode is not False
        self.streams = not steps.sfpu.fp32_dst
        self.wide = BF16 if self.streams else FP32
        """The format of the scores and the sums. Everything else between steps is bf16."""

    def head(self, k: Array, v: Array) -> _Head:
        k, v = (whole_tiles(self.steps.load(x, "second", f"input.{name}"), 1) for name, x in (("k", k), ("v", v)))
        length = ceil_div(self.keys, self.k_chunk) * self.k_chunk
        keys = np.zeros((1, length // PANEL, k.shape[1], PANEL), k.dtype)
        place(1, k.T[None], keys[:, : ceil_div(self.keys, PANEL)], 0)
        values = np.zeros((1, v.shape[1] // PANEL, length, PANEL), v.dtype)
        place(1, v[None], values[:, :, : self.keys], 0)
        return _Head(keys, values.reshape(-1, length // self.k_chunk, self.k_chunk, PANEL).swapaxes(0, 1))

    def attend(self, q: Array, heads: Sequence[_Head], queries: Array, mask: Array | None) -> Array:
        """The result for the queries with these numbers, in each head."""
        reach = np.full(len(queries), self.keys)
        if self.causal:  # a chunk of queries visits the same keys
            reach = (queries // self.q_chunk + 1) * self.q_chunk
        visits = -(-np.minimum(reach, self.keys) // self.k_chunk)
        scores = self._scores(q, heads, queries, visits[-1] * self.k_chunk, mask)
        scores = scores.reshape(*scores.shape[:2], -1, self.k_chunk)
        tops = self.steps.reused(np.maximum.accumulate(largest(scores, 3), 2), BF16, "accumulate.max")
        powers, factors = self._powers(scores, tops), self._rescaling(tops)
        sums = self._add_up(np.split(powers, self.k_chunk // TILE, 3), self.wide, "accumulate.sum")
        parts = self._weighted(self._read(powers, "spill.map"), heads, queries, reach)

        out, total = self._carried(parts, factors, visits, BF16), self._carried(sums, factors, visits, self.wide)
        return self.steps.output(self.steps.binary("mul", out, self._inverse(total), "scale"))

    def _pack(self, dst: Array, fmt: Format, stage: str) -> Array:
        """These kernels leave nothing in a 16-bit Dst that the packer would change."""
        is_packed = self.streams and not self.steps.exact
        return rounding(self.steps.exact, stage, dst, lambda x: x if is_packed else convert.pack(x, FP32, fmt))

    def _read(self, held: Array, stage: str) -> Array:
        return held if self.streams else self.steps.reused(held, self.steps.tensix.source_format(FP32), stage)

    def _add_up(self, parts: Sequence[Array], fmt: Format, stage: str) -> Array:
        """By the packer, in memory."""

        def add(held: Array, part: Array) -> Array:
            if not self.steps.exact:
                return note(stage, convert.add_in_memory(held, part, fmt))
            return rounding(
                self.steps.exact, stage, held.astype(np.float64) + part, partial(convert.from_host, fmt=fmt)
            )

        return reduce(add, parts)

    def _matmuls(self, step: str, pairs: Sequence[tuple[Array, Array]]) -> Array:
        """Each pair's (batch, row, k) times its panels, as (pair, row, batch, column)."""
        unit = self.steps.tensix.unit(f"multiply.{step}", f"accumulate.{step}", f"accumulate.{step}", False)
        a, b = pairs[0]
        shape = (len(pairs), a.shape[1], len(a), b.shape[1] * PANEL)
        dst = np.zeros(shape, np.float64 if unit.exact_round else np.float32)
        for (a, b), target in zip(pairs, dst, strict=True):
            multiply(Schedule(unit), a, b, target.swapaxes(0, 1))
        return note(f"accumulate.{step}", note(f"multiply.{step}", dst))

    def _scores(self, q: Array, heads: Sequence[_Head], queries: Array, length: int, mask: Array | None) -> Array:
        steps = self.steps
        q = whole_tiles(steps.load(q, "first", "input.q"), 2)
        pairs = [(rows[None], head.keys[:, : length // PANEL]) for rows, head in zip(q, heads, strict=True)]
        scores, end = self._pack(self._matmuls("scores", pairs)[:, :, 0], self.wide, "spill.scores"), self.keys
        if mask is not None:
            added = np.zeros(scores.shape, mask.dtype)
            added[..., : self.keys] = mask[..., :length]
            if self.streams:
                scores = self._add_up([scores, added], BF16, "accumulate.mask")
            else:
                scores = steps.binary("add", self._read(scores, "spill.scores"), added, "mask")
            if self.keys % TILE and steps.tensix.device.mask_padding != "hidden":
                note("input.padding", added[..., self.keys :])
                end += 0 if covers(steps.exact, "input.padding") else -self.keys % TILE
        scores[..., end:] = -np.inf
        if self.causal:
            np.copyto(scores[..., queries[0] :], -np.inf, where=np.arange(queries[0], length) > queries[:, None])
        return self._read(np.maximum(scores, _LOWEST) if scores.dtype == np.float64 else scores, "spill.scores")

    def divided(self, mask: Array) -> Array:
        """By a call of ttnn's multiply, on the matrix unit for a bfp format."""
        steps, fmt = self.steps, self.steps.formats["weight"]
        if covers(steps.exact, "input.mask"):
            return note("input.mask", additive(mask).astype(np.float64) / self.scale)
        mask = steps.tensix.to_memory(additive(mask), fmt)
        factor = convert.from_host(1 / self.host_scale, FP32 if fmt == FP32 else BF16)
        if isinstance(fmt, SharedExponent):
            product = eltwise(MatrixUnit(BF16), "mul", mask, factor)
        else:
            product = sfpu.apply(sfpu.Sfpu(steps.tensix.wormhole, fmt == FP32), "mul", mask, factor)
        stored = mask if self.scale == 1 else convert.pack(product, BF16, fmt)
        return note("input.mask", steps.tensix.unpack(stored, fmt))

    def _powers(self, scores: Array, tops: Array) -> Array:
        steps, scale = self.steps, self.host_scale
        x = steps.binary("sub", scores, tops, "subtract")
        if covers(steps.exact, "function.exp"):
            powers = steps.lanes("exp", "function.exp", x.astype(np.float64) * self.scale)
        elif self.streams or self.approximate_exp:
            powers = steps.lanes("score.exp", "function.exp", x, scale * np.float32(STEPS_PER_UNIT), approximate=True)
        else:
            scaled = steps.lanes("truncating.mul", "function.exp", x, scale, approximate=False)
            powers = steps.lanes("exp", "function.exp", scaled, approximate=False)
        return self._pack(powers, self.wide, "spill.map")

    def _rescaling(self, tops: Array) -> Array:
        """What each chunk's new maximum multiplies the earlier sums by. The scale is cut to bf16 here."""
        steps = self.steps
        if tops.shape[2] == 1:
            return tops[:, :, :0]
        fall = steps.binary("sub", tops[:, :, :-1], tops[:, :, 1:], "subtract")
        scale = steps.argument(self.scale, BF16)
        if covers(steps.exact, "function.rescale"):
            factors = steps.lanes("exp", "function.rescale", fall.astype(np.float64) * scale)
        else:
            factors = steps.lanes("rescaling.exp", "function.rescale", fall, scale, approximate=self.approximate_exp)
        return self._pack(factors, BF16, "spill.column.max")

    def _weighted(self, powers: Array, heads: Sequence[_Head], queries: Array, reach: Array) -> Array:
        """Each chunk's powers times its values."""

        def weigh(powers: Array, chunks: slice, keys: slice) -> Array:
            pairs = zip(powers[:, :, chunks, keys].swapaxes(1, 2), heads, strict=True)
            dst = self._matmuls("values", [(a, head.values[chunks, :, keys]) for a, head in pairs])
            return self._pack(dst, BF16, "spill.partial")

        parts, tiles = weigh(powers, slice(powers.shape[2]), slice(None)), self.k_chunk // TILE
        if not self.streams or tiles == 1:
            return parts
        # The first rows of a chunk of queries start before its exponentials are done, a subblock of keys at a time.
        height, width = _subblock(self.q_chunk // TILE, heads[0].values.shape[1], tallest=2)
        early = queries % self.q_chunk < TILE * (2 if width <= 4 and self.q_chunk > TILE else height)
        widest = _subblock(self.q_chunk // TILE, tiles)[1]
        for end in np.unique(reach[early]):
            rows = early & (reach == end)
            chosen = np.ascontiguousarray(powers[:, rows])
            for chunk in range(min(ceil_div(end, self.k_chunk), powers.shape[2])):
                active = tiles if self.masked and not self.causal else min(ceil_div(end, TILE) - chunk * tiles, tiles)
                step = next(size for size in range(widest, 0, -1) if active % size == 0)
                pieces = [weigh(chosen, slice(chunk, chunk + 1), keys) for keys in spans(active * TILE, step * TILE)]
                parts[:, rows, chunk] = self._add_up(pieces, BF16, "spill.partial")[:, :, 0]
        return parts

    def _carried(self, parts: Array, factors: Array, visits: Array, fmt: Format) -> Array:
        """The sum over each query's chunks. Before a chunk is added, what is held is multiplied by its factor."""
        steps = self.steps
        if visits[-1] > 1 and not (steps.exact or is_observed()):
            unit = steps.tensix.unit("multiply.rescale", "accumulate.rescale", "accumulate.rescale")
            if unit.is_real:
                return rescaled_sum(unit, fmt, parts, factors, visits)
        total = parts[:, :, 0]
        for chunk in range(1, visits[-1]):
            first = int(np.searchsorted(visits, chunk, "right"))  # earlier queries have seen all their keys
            held, part = total[:, first:], parts[:, first:, chunk]
            if fmt == FP32:
                held, part = self._read(held, "spill.partial"), self._read(part, "spill.partial")
            held = self._pack(steps.binary("mul", held, factors[:, first:, chunk - 1], "rescale"), fmt, "spill.partial")
            if fmt == FP32:
                held = steps.binary("add", part, self._read(held, "spill.partial"), "sum")
            else:
                held = self._add_up([part, held], BF16, "spill.partial")
            total = np.concatenate([total[:, :first], held], 1)
        return total

    def _inverse(self, sums: Array) -> Array:
        steps = self.steps
        total = steps.sum(self._read(sums, "spill.column.sum").reshape(-1, TILE), 1, ONE).reshape(*sums.shape[:2], 1)
        name = "ttnn.reciprocal" if self.streams else "inline.reciprocal"
        inverse = steps.reciprocal(self._read(total, "spill.column.sum"), name)
        return self._read(self._pack(inverse, self.wide, "spill.column.reciprocal"), "spill.column.reciprocal")


def _attention(
    execution: Execution,
    steps: Steps,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    mask: Array | None = None,
    scale: float | None = None,
) -> Array:
    if scale is not None and scale <= 0:
        raise NotModelledError("ttnn's attention takes the maximum before it scales, so it needs a positive scale.")
    batch, queries, keys, size = q.shape[:-2], q.shape[-2], k.shape[-2], v.shape[-1]
    result = np.empty((math.prod(batch), queries, size), steps.result_type)
    if not result.size:
        return result.reshape(*batch, queries, size)
    flash = _FlashAttention(steps, keys, q.shape[-1], scale, causal, mask is not None)
    q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in (q, k, v))
    heads: dict[int, _Head] = {}

    def lay_out(number: int) -> None:
        heads[number] = flash.head(k[number], v[number])

    def piece(some: slice, rows: slice) -> None:
        numbers, added = range(len(q))[some], None
        if mask is not None:
            whole = np.broadcast_to(mask, (*batch, queries, keys))
            added = flash.divided(np.stack([whole[np.unravel_index(number, batch)][rows] for number in numbers]))
        shared = [heads[number * len(k) // len(q)] for number in numbers]
        result[some, rows] = flash.attend(q[some, rows], shared, np.arange(queries)[rows], added)[..., :size]

    run_all([partial(lay_out, number) for number in range(len(k))], execution.threads)
    together = ceil_div(_SCORES_AT_ONCE, min(queries, _QUERIES_AT_ONCE) * keys)
    execution.run(
        [partial(piece, *index) for index in product(spans(len(q), together), spans(queries, _QUERIES_AT_ONCE))]
    )
    return result.reshape(*batch, queries, size)


KERNELS = (kernel("ttnn", "attention", _attention, _STAGES),)
