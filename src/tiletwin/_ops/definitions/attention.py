"""`tiletwin.attention`."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np

from tiletwin._arrays import Array, padded, require_size
from tiletwin._errors import InputError
from tiletwin._ops.composer import Composer
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import engine_of, family_of
from tiletwin._ops.geometry import Arguments, Dependence, Geometry
from tiletwin._ops.mistake import Mistake
from tiletwin._ops.op import op
from tiletwin._ops.options import flag, number
from tiletwin._ops.vector.interpreter import STAGES
from tiletwin._parallel import spans

_MOST_SCORES = 2**22
"""Held at a time, so that memory is linear in the sequence."""
_MOST_LOST_BLOCKS = 64
_STAGES = STAGES | {
    "input.a": "the casts of q and of the weights",
    "input.b": "the casts of k and v",
    "input.x": "the cast of the scores",
}


class Heads(Geometry):
    """Each output depends on its whole head, since kernels cut a head into blocks by position."""

    whole = "mn"

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        q, k, v = (arguments[name].shape for name in "qkv")
        shapes = f"q, k and v have shapes {q}, {k} and {v}"
        if not 2 <= len(q) == len(k) or q[:-3] != k[:-3] or k[:-1] != v[:-1] or q[-1] != k[-1] or 0 in k[-2:]:
            raise InputError(f"{shapes}, but must be (..., heads, tokens, size), with the same tokens in k and v.")
        heads, shared = (1, *q)[-3], (1, *k)[-3]
        if not shared or heads % shared:
            raise InputError(f"{shapes}, but k's heads must divide q's.")
        self.result_shape, self.scores = (*q[:-1], v[-1]), (*q[:-1], k[-2])
        require_size(self.result_shape, "The result")
        self.batch, self.rows, self.columns = (*q[:-3], shared, heads // shared), q[-2], v[-1]
        self.depth, self.cost = q[-1], 4 * k[-2]
        mask = arguments["mask"].shape if "mask" in arguments else ()
        if len(mask) > len(q) or any(a not in (1, b) for a, b in zip(mask[::-1], self.scores[::-1], strict=False)):
            raise InputError(f"mask has shape {mask}, which does not fit the scores' {self.scores}.")

    def inputs(self) -> dict[str, Dependence]:
        def by_group(x: Array, members: int) -> Array:
            return x.reshape(*self.batch[:-1], members, *x.shape[-2:])

        given, members = self.arguments, self.batch[-1]
        found = {
            "q": Dependence(by_group(given["q"], members), "mk"),
            "k": Dependence(by_group(given["k"], 1), ".k"),
            "v": Dependence(by_group(given["v"], 1), ".n"),
        }
        if "mask" in given:
            found["mask"] = Dependence(by_group(np.broadcast_to(given["mask"], self.scores), members), "m.")
        return found


def for_each_head(x: Array, q: Array) -> Array:
    """Neighbouring heads of q may share a head of k and v."""
    return x if x.shape[:-2] == q.shape[:-2] else x.repeat(q.shape[-3] // x.shape[-3], -3)


def scale_of(q: Array, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def query_bands(q: Array, k: Array, mask: Array | None, causal: bool) -> Iterator[tuple[slice, Array | None, Array]]:
    """Some of the queries, with what is added to their scores, and which of those are hidden."""
    queries, keys = q.shape[-2], k.shape[-2]
    for rows in spans(queries, max(_MOST_SCORES // max(math.prod(q.shape[:-2]) * keys, 1), 32)) or [slice(0, 0)]:
        hidden = np.arange(keys) > (np.arange(queries)[rows, None] if causal else keys)
        if mask is None:
            yield rows, None, hidden
            continue
        part = np.broadcast_to(mask, (*mask.shape[:-2], queries, keys))[..., rows, :]
        yield (rows, None, hidden | ~part) if mask.dtype == bool else (rows, part, hidden | (part == -np.inf))


def _zeroed(weights: Array, hidden: Array) -> Array:
    """As in PyTorch, a wholly masked row gets zeros."""
    blind = hidden.all(-1, keepdims=True)
    return np.where(blind, 0, weights) if blind.any() else weights


def weighed(
    steps: Composer, q: Array, k: Array, mask: Array | None, causal: bool, scale: float | None
) -> Iterator[tuple[slice, Array, Array]]:
    """For each band of queries, the scores and their softmax."""
    keys, factor = for_each_head(k, q).mT, scale_of(q, scale)
    for rows, added, hidden in query_bands(q, k, mask, causal):
        scores = steps.matmul(q[..., rows, :], keys)
        scores = scores if factor == 1 else steps.follow("mul", scores, factor)
        scores = np.where(hidden, -np.inf, scores if added is None else steps.follow("add", scores, added))
        yield rows, scores, _zeroed(steps.softmax(scores), hidden)


def _compute(
    execution: Execution, q: Array, k: Array, v: Array, causal: bool, mask: Array | None = None, scale: Any = None
) -> Array:
    device, bands = execution.device, []
    steps, values = Composer(family_of(device).hosting.inner_product(device), execution.threads), for_each_head(v, q)
    for rows, _, weights in weighed(steps, q, k, mask, causal, scale):
        bands.append(engine_of(device).finish(steps.matmul(weights, values)))
        if execution.progress:
            execution.progress(rows.stop / max(q.shape[-2], 1))
    return np.concatenate(bands, -2)


def _exact_scores(
    q: Array, k: Array, mask: Array | None, causal: bool, scale: float | None
) -> Iterator[tuple[Array, Array]]:
    keys = for_each_head(k, q).mT
    for rows, added, hidden in query_bands(q, k, mask, causal):
        scores = q[..., rows, :] @ keys * scale_of(q, scale) + (0 if added is None else added)
        yield np.where(hidden, -np.inf, scores), hidden


def _without_rescale(
    block: int,
    keeps_sum: bool,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    mask: Array | None = None,
    scale: Any = None,
) -> Array:
    """Each block of keys stays relative to the largest score so far, in the output and perhaps in the sum too."""
    bands, starts = [], np.arange(0, k.shape[-2], block)
    for scores, hidden in _exact_scores(q, k, mask, causal, scale):
        peaks = np.maximum.accumulate(np.maximum.reduceat(scores, starts, -1), -1)
        stale = np.nan_to_num(np.exp(scores - peaks.repeat(block, -1)[..., : k.shape[-2]]))
        total = (np.exp(scores - peaks[..., -1:]) if keeps_sum else stale).sum(-1, keepdims=True)
        bands.append(_zeroed(stale / total, hidden) @ for_each_head(v, q))
    return np.concatenate(bands, -2)


def _mistakes(given: Arguments) -> Iterator[Mistake]:
    q, k, v, mask, causal = given["q"], given["k"], given["v"], given.get("mask"), given["causal"]
    size, scale, keys = q.shape[-1], scale_of(q, given.get("scale")), k.shape[-2]
    key, query = np.arange(keys), np.arange(q.shape[-2])[:, None]

    def seeing(seen: Array) -> Array:
        return seen if mask is None else mask & seen if mask.dtype == bool else np.where(seen, mask, -np.inf)

    yield Mistake("wrong mask", "no causal mask" if causal else "a causal mask", {"causal": not causal})
    for shift in dict.fromkeys(x for x in (1, -1, keys - len(query)) if x and causal):
        detail = f"query i sees the keys up to i {'+-'[shift < 0]} {abs(shift)}"
        yield Mistake("wrong mask", detail, {"causal": False, "mask": seeing(key <= query + shift)})
    for other in dict.fromkeys((1, 1 / size, scale * math.log(2), scale / math.log(2), scale * 2**0.5, scale / 2**0.5)):
        yield Mistake("wrong scale", f"{other:.4g} in place of {scale:.4g}", {"scale": other}, may_be_partial=True)
    if q.ndim > 2 and (shared := k.shape[-3]) > 1:
        heads = np.arange(q.shape[-3])
        for detail, read in ((f"head h reads head h % {shared}", heads % shared), ("all read head 0", heads * 0)):
            yield Mistake("wrong head mapping", detail, {"k": k.take(read, -3), "v": v.take(read, -3)})
    lengths = [length for length in (128, 64, 32, 16) if length < keys]
    for block, keeps_sum in itertools.product(lengths, (True, False)):
        detail = f"of the output{'' if keeps_sum else ' and the sum'}, in blocks of {block} keys"
        yield Mistake("missed rescale", detail, formula=partial(_without_rescale, block, keeps_sum))
    if mask is None and not causal:
        for extra in dict.fromkeys(-keys % length for length in (16, 32, 64, 128) if keys % length):
            longer = {name: padded(given[name], -2, keys + extra) for name in "kv"}
            yield Mistake("padding included in a reduction", f"{extra} zero keys after the {keys}", longer)
    blocks = [cut for length in lengths for cut in spans(keys, length)]
    for cut in [slice(keys - 1, keys), *(spans(keys, length)[-1] for length in lengths), *blocks][:_MOST_LOST_BLOCKS]:
        kept = (key < cut.start) | (key >= cut.stop)
        yield Mistake("key block lost", f"keys {cut.start} to {cut.stop - 1}", {"mask": seeing(kept)})


@op(
    Heads, _compute, "product", "function", "mul", "add", "max", "row_sum", "buffer", stages=_STAGES, mistakes=_mistakes
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    causal: Annotated[bool, flag("Query i sees only the keys up to i.")] = False,
    scale: Annotated[float | None, number("The factor on the scores. The default is 1 / sqrt(size).")] = None,
) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v`, for operands of shape (..., heads, tokens, size).

    `k` and `v` may have fewer heads, each shared by neighbouring heads of `q`. A boolean `mask` is True where a key is
    seen, and any other is added to the scores. A query that sees no key gives zeros. Without a library's kernel, it
    runs as two matmuls and a softmax.
    """
    values, bands = for_each_head(v, q), []
    for scores, hidden in _exact_scores(q, k, mask, causal, scale):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        bands.append(_zeroed(powers / powers.sum(-1, keepdims=True), hidden) @ values)
    return np.concatenate(bands, -2)
