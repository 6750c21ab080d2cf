"""FlashAttention-2's forward kernel. Memory is linear in the sequence, since only one block of scores is ever held."""

import math
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._errors import NotModelledError
from tiletwin._families.matrix.kernels.aten_rows import INTERPRETED
from tiletwin._families.matrix.kernels.flash_launch import runs_flash, schedule_setting
from tiletwin._families.matrix.kernels.steps import CudaSteps, Link
from tiletwin._ops.definitions.attention import scale_of
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import LibraryKernel, engine_of
from tiletwin._ops.matmul.tiling import FEW_ROWS
from tiletwin._ops.stages import is_observed, note
from tiletwin._parallel import ceil_div, run_all, spans
from tiletwin._units.cuda import orders
from tiletwin._units.cuda.folds import fold
from tiletwin._units.cuda.maths import LN_2, LOG2_E, evaluate
from tiletwin._units.cuda.mufu import LEAST_NORMAL
from tiletwin._units.cuda.online_softmax import QUAD, Running, advance
from tiletwin._units.matrix.kernels.multiply import multiply
from tiletwin._units.matrix.packing import cast_and_pack, casts_as_it_packs, narrow_type, pack
from tiletwin._units.panels import PANEL, Packed, Side, allocate

_QUERY_BLOCK = 128
_LOW_QUERY_BLOCK = 32
_SCORES_AT_ONCE = 2**16
_WORTH_SHARING = 2**17
"""Elements of k. Fewer are laid out before another thread wakes."""
_STAGES = {
    **{f"input.{name}": f"the cast of {name}" for name in "qkv"},
    "accumulate.scores": "the rounding in the scaling of the scores and the subtraction of their maximum",
    "spill.weights": "the rounding of the weights for the second product",
    "accumulate.rescale": "the rounding in the rescaling of the running result",
    "spill.splits": "the merging of the keys' splits",
}


class Attended(NamedTuple):
    result: Array
    logsumexp: Array
    """Of each query's scaled scores."""


class _Held(NamedTuple):
    """The keys and values of some heads."""

    k: Packed
    v: Packed
    tokens: int
    is_finite: bool
    """Whether the values are. Only a causal call asks."""


def _padded_head_size(size: int) -> int:
    """That of the kernel which takes this size."""
    return ceil_div(size, 32) * 32 if size <= 128 else ceil_div(size, 64) * 64


class _Flash:
    """Heads that share keys are stacked as rows: q is (head of k, member of its group, query, size)."""

    def __init__(self, execution: Execution, q: Array, mask: Array | None, causal: bool, scale: float) -> None:
        self.steps = steps = CudaSteps(execution)
        self.q, self.mask, self.causal = q, mask, causal
        self.unit = engine_of(execution.device).unit  # type: ignore[attr-defined]
        if PANEL % self.unit.k or not scale > 0:
            raise NotModelledError(f"kernel=flash needs a positive scale, and an instruction whose k divides {PANEL}.")
        if setting := schedule_setting(steps.device):
            raise NotModelledError(f"kernel=flash takes no {setting}. It has key_block and key_splits instead.")
        self.acc_type = steps.precision("accumulate.round")
        self.block, self.splits = steps.needed("key_block"), steps.needed("key_splits")
        self.is_fast = bool(steps.device.fast_math)
        self.exp2: Link = "function.exp", "mufu.ex2" if self.is_fast else "exp2", []
        self.scale = steps.constant(scale)
        self.to_base_2 = steps.constant(float(self.scale[0]) * math.log2(math.e))

    def packed(self, side: Side, values: Array, stage: str | None = None, *, is_read_once: bool = False) -> Packed:
        """`stage` casts the values, unless they have the format. An operand that few rows read is kept as codes."""
        steps, unit = self.steps, self.unit
        is_plain = steps.exact is None and not is_observed() and unit.inputs[side] == steps.format
        if (
            is_plain
            and (not stage or values.dtype == steps.format.storage)
            and casts_as_it_packs(unit, side, values.dtype)
        ):
            depth, dtype = (
                ceil_div(values.shape[2 - side], unit.k) * unit.k,
                narrow_type(unit) if is_read_once else np.float32,
            )
            target = allocate(side, len(values), values.shape[1 + side], depth, dtype)
            cast_and_pack(unit, side, values, "nearest", False, target)
            return target
        values = steps.load(stage, values) if stage else values
        values = padded(np.ascontiguousarray(values), 2 - side, self.unit.k)
        target = allocate(side, len(values), values.shape[1 + side], values.shape[2 - side], values.dtype)
        pack(self.unit, side, values.copy() if self.unit.flushes_inputs else values, None, target)
        return target

    def _flushed(self, x: Array) -> Array:
        return x * (abs(x) >= LEAST_NORMAL) if self.is_fast and not self.steps.exact else x

    def _scores(self, q: Packed, k: Packed, heads: slice, queries: slice, keys: slice) -> Array:
        panels = k.part(slice(None), slice(keys.start // PANEL, ceil_div(keys.stop, PANEL)))
        scores = np.zeros((*q.values.shape[:2], panels.values.shape[1] * PANEL), self.acc_type)
        multiply(self.unit, q, panels, scores)
        self._note_product(scores)
        count = keys.stop - keys.start
        scores[..., count:] = -np.inf
        by_member = scores.reshape(len(scores), self.q.shape[1], -1, scores.shape[2])[..., :count]
        if self.mask is not None:
            index = np.unravel_index(np.arange(heads.start, heads.stop), self.mask.shape[:-3])
            part = self.mask[..., queries, keys][index]
            if part.dtype == bool:
                np.copyto(by_member, -np.inf, where=~part)
            else:
                by_member += part.astype(np.float64) / self.scale
        if self.causal and (first := max(keys.start, queries.start + 1)) < keys.stop:
            is_later = np.arange(first, keys.stop) > np.arange(queries.start, queries.stop)[:, None]
            np.copyto(by_member[..., first - keys.start :], -np.inf, where=is_later)
        return scores

    def _note_product(self, acc: Array) -> None:
        for stage in ("accumulate.align", "accumulate.round")[not self.unit.aligns :]:
            note(stage, acc)

    def _advanced(self, scores: Array, running: Running) -> tuple[Array, Running]:
        """A block's weights, and the running state at their scale. Both arguments may be overwritten."""
        steps, stage, (before, sums, result) = self.steps, "accumulate.scores", running
        if steps.exact is None and not is_observed():
            advance(scores, running, self.to_base_2, steps.format, self.is_fast)
            return scores, running
        top = np.maximum(before, scores.max(2, keepdims=True))
        finite_top = np.where(top == -np.inf, 0, top)
        shrink = steps.chain(before, (stage, "sub", [finite_top]), (stage, "mul", [self.to_base_2]), self.exp2)
        offset = steps.apply(stage, "mul", finite_top, self.to_base_2)
        if self.is_fast:
            weights = steps.chain(scores, (stage, "fma", [self.to_base_2, -offset]), self.exp2)
        else:
            weights = steps.chain(scores, (stage, "mul", [self.to_base_2]), (stage, "sub", [offset]), self.exp2)
        rounded = steps.round("spill.weights", weights)
        result = steps.apply("accumulate.rescale", "mul", result, shrink).astype(self.acc_type, copy=False)
        weights = weights.astype(steps.precision("accumulate.sum"), copy=False)
        weights[..., :8:2] = steps.apply("accumulate.sum", "fma", sums, shrink, weights[..., :8:2])
        rows = weights.reshape(-1, weights.shape[2])
        sums = steps.fold("sum", rows, orders.quad(rows.shape[1]), QUAD)[:, 0].T.reshape(sums.shape)
        return rounded, Running(top, sums, result)

    def _split(self, q: Packed, k: Packed, v: Packed, heads: slice, queries: slice, blocks: list[slice]) -> Attended:
        shape = q.values.shape[:2]
        running = Running(
            np.full((*shape, 1), -np.inf, self.acc_type),
            np.zeros((*shape, QUAD), np.float32),
            np.zeros((*shape, v.values.shape[1] * PANEL), self.acc_type),
        )
        for keys in reversed(blocks):
            weights, running = self._advanced(self._scores(q, k, heads, queries, keys), running)
            values = v.along_k(slice(keys.start, keys.start + weights.shape[2]))
            multiply(self.unit, self.packed(0, weights[..., : values.depth]), values, running.result)
            self._note_product(running.result)
        return self._normalised(*running)

    def _normalised(self, top: Array, sums: Array, result: Array) -> Attended:
        steps, pairs = self.steps, sums[..., :2] + sums[..., 2:]
        total = note("accumulate.sum", pairs[..., :1] + pairs[..., 1:])
        is_empty = ~(total > 0)
        reciprocal = "mufu.rcp" if self.is_fast else "reciprocal"
        inverse = steps.apply("function.reciprocal", reciprocal, np.where(is_empty, 1, total))
        result = self._flushed(steps.chain(self._flushed(result), ("accumulate.rescale", "mul", [inverse])))
        if steps.is_exact("spill.splits"):
            logsumexp = top * self.scale.astype(np.float64) + np.log(total, dtype=np.float64)
        else:
            logarithm = evaluate("mufu.lg2", total.astype(np.float32)) * LN_2
            logsumexp = evaluate("fma", top.astype(np.float32), self.scale.astype(np.float32), logarithm)
        return Attended(result, np.where(is_empty, -np.inf if self.splits > 1 else np.inf, logsumexp))

    def _merged(self, parts: list[Attended]) -> Attended:
        steps, stage = self.steps, "spill.splits"
        is_fast = self.is_fast and not steps.is_exact(stage)

        def exp(x: Array) -> Array:
            return steps.apply(stage, "mufu.ex2", x * LOG2_E) if is_fast else steps.apply(stage, "exp", x)

        each = np.concatenate([part.logsumexp for part in parts], 2)
        top = np.nan_to_num(each.max(2, keepdims=True), neginf=0)
        # The merging kernel's 128 threads take four places of a row each.
        order = orders.strided(len(parts), math.gcd(_padded_head_size(self.q.shape[3]), 128) // 4)
        total = fold("sum", exp(each - top).reshape(-1, len(parts)), order).reshape(top.shape)
        if is_fast:
            whole = evaluate("fma", evaluate("mufu.lg2", total), np.array([LN_2], np.float32), top)
        else:
            whole = steps.apply(stage, "log", total) + top
        whole = np.where(total > 0, whole, np.inf)
        shares, result = exp(each - whole), np.zeros(1, np.float32)
        for index, part in enumerate(parts):
            result = steps.apply(stage, "fma", shares[..., index, None], part.result, result)
        return Attended(self._flushed(result), whole)

    def tile(self, held: _Held, heads: slice, queries: slice) -> Attended:
        k, v, count, is_finite = held
        rows = self.q[heads, :, queries]
        q = self.packed(0, rows.reshape(len(rows), -1, rows.shape[3]), "input.q")
        each = ceil_div(count, self.block * self.splits)
        if self.causal:  # the card finishes its block, which changes nothing unless a masked value is not finite
            reach = min(ceil_div(queries.stop, _QUERY_BLOCK) * _QUERY_BLOCK, self.q.shape[2])
            count = min(count, queries.stop if is_finite else ceil_div(reach, self.block) * self.block)
        seen = spans(count, self.block)
        parts = [self._split(q, k, v, heads, queries, seen[part]) for part in spans(len(seen), each)]
        return self._merged(parts) if self.splits > 1 else parts[0]


def attend(
    execution: Execution,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    mask: Array | None = None,
    scale: float | None = None,
) -> Attended:
    """`tiletwin.attention` by this kernel, which also yields what a backward pass needs."""
    shared, (queries, size), (keys, value_size) = math.prod(k.shape[:-2]), q.shape[-2:], v.shape[-2:]
    members = q.shape[-3] // k.shape[-3] if q.ndim > 2 else 1
    if mask is not None:
        mask = np.broadcast_to(mask, (*q.shape[:-1], keys)).reshape(1, *k.shape[:-2], members, queries, keys)
    flash = _Flash(execution, q.reshape(shared, members, queries, size), mask, causal, scale_of(q, scale))
    k, v = k.reshape(shared, keys, size), v.reshape(shared, keys, value_size)
    result = np.empty((shared, members, queries, value_size), execution.core.result_type)
    logsumexp = np.empty(result.shape[:3], np.float32)

    # A lower tile computes fewer of the scores that are hidden. On these cards, their zero weights change no sum.
    is_low = causal and flash.splits == 1 and runs_flash(flash.steps.device) and not is_observed()
    height = _LOW_QUERY_BLOCK if is_low else _QUERY_BLOCK
    scores_of_a_head = max(members * min(queries, height), PANEL) * min(keys, flash.block)
    groups = spans(shared, ceil_div(_SCORES_AT_ONCE, scores_of_a_head))
    is_read_once = members * queries <= FEW_ROWS and not causal
    laid_out: dict[tuple[str, int], Packed] = {}

    def lay_out(heads: slice, name: str) -> None:
        values = k[heads].mT if name == "k" else v[heads]
        laid_out[name, heads.start] = flash.packed(1, values, f"input.{name}", is_read_once=is_read_once)

    def held_by(heads: slice) -> _Held:
        across, values = (laid_out[name, heads.start] for name in "kv")
        return _Held(across, values, keys, causal and bool(np.isfinite(values.values).all()))

    def compute(held: _Held, heads: slice, rows: slice) -> None:
        with np.errstate(all="ignore"):
            tile, target = flash.tile(held, heads, rows), result[heads, :, rows]
            target[...] = flash.steps.output(tile.result[..., :value_size]).reshape(target.shape)
            logsumexp[heads, :, rows] = tile.logsumexp.reshape(target.shape[:3])

    if result.size:
        threads = execution.threads if k.size >= _WORTH_SHARING else 1
        run_all([partial(lay_out, *part) for part in product(groups, "kv")], threads)
        tiles = product(zip(map(held_by, groups), groups, strict=True), spans(queries, height)[::-1])
        execution.run([partial(compute, held, heads, rows) for (held, heads), rows in tiles])
    return Attended(result.reshape(*q.shape[:-1], value_size), logsumexp.reshape(q.shape[:-1]))


KERNELS = [
    LibraryKernel("flash", "attention", lambda *run, **given: attend(*run, **given).result, INTERPRETED, _STAGES)
]
