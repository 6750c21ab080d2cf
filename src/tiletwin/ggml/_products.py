"""GGML's matrix products: plain ones, those of a mixture of experts, and flash attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._formats.catalogue import FP32
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._models.weights import Origin
from tiletwin.ggml._memory import Rows, Store
from tiletwin.ggml._tensors import Node, View

_WHAT_IF = "a what-if: llama.cpp's own kernels compute otherwise. On NVIDIA, preset=llama.cpp models them."


def transposed(values: Array) -> Array:
    return (values[0, 0] if math.prod(values.shape[:2]) == 1 else values).swapaxes(-1, -2)


def held_operand(unit: Arithmetic, store: Store, view: View) -> Any:
    """A weight or a quantised cache as a product's right operand, which is made once for as long as it is unchanged."""
    assert isinstance(store, Rows)
    *outer, rows, blocks = view.shape
    shape = *(outer if math.prod(outer) > 1 else ()), blocks * store.type.block, rows
    origin = Origin(shape, FP32.storage, lambda: transposed(store.read_unwidened(view)), store.release)
    return store.forms.right_operand(unit, view, lambda: transposed(store.read(view)), origin)


def _labelled(unit: Arithmetic) -> Arithmetic:
    if not unit.hosting.HAS_TILED_MEMORY:
        unit.mark_approximate(_WHAT_IF)
    return unit


def mul_mat(unit: Arithmetic, node: Node, b: Any, a: Array) -> Array:
    """`b` has been transposed. Neighbouring heads of `a` share one of its matrices."""
    unit = _labelled(unit)
    outer, heads, rows, depth = a.shape
    if len(b.shape) == 2:
        return unit.matmul(a.reshape(-1, depth), b)
    groups = b.shape[0], outer // b.shape[0], b.shape[1], heads // b.shape[1]
    result = unit.matmul(a.reshape(*groups, rows, depth).swapaxes(1, 2).reshape(*b.shape[:2], -1, depth), b)
    return result.reshape(groups[0], groups[2], groups[1], groups[3], rows, -1).swapaxes(1, 2)


NO_EXPERT = -1
"""GGML skips such a choice. Its CUDA backend cannot."""


def require_experts(chosen: Array, count: int, least: int = NO_EXPERT) -> None:
    if chosen.min() < least or chosen.max() >= count:
        raise InputError(f"An expert's number lies outside the tensor's {count}.")


def mul_mat_id(unit: Arithmetic, node: Node, expert: Callable[[int], Any], a: Array, ids: Array) -> Array:
    """Each expert multiplies the rows that chose it. A token has one row of `a`, or one for each of its choices."""
    unit, chosen = _labelled(unit), ids[0, 0]
    require_experts(chosen, node.source(0).shape[1])
    result = np.zeros(node.shape[1:], np.float32)
    for number in np.unique(chosen[chosen != NO_EXPERT]).tolist():
        tokens, slots = np.nonzero(chosen == number)
        result[tokens, slots] = unit.matmul(a[0, tokens, slots % a.shape[2]], expert(number))
    return result


def alibi_slopes(heads: int, max_bias: float) -> Array:
    whole, head = 2 ** int(math.log2(heads)), np.arange(heads).reshape(-1, 1, 1)
    return np.asarray(np.exp2(-max_bias / whole * np.where(head < whole, head + 1, head - whole + 0.5)), np.float32)


def repeated(x: Array, shape: tuple[int, ...]) -> Array:
    """GGML repeats a shorter axis, where NumPy only stretches one of length 1."""
    repeats = [whole // length if length > 1 else 1 for whole, length in zip(shape, x.shape, strict=True)]
    return np.tile(x, repeats) if max(repeats) > 1 else x


def flash_attention(
    unit: Arithmetic, node: Node, q: Array, k: Array, v: Array, mask: Array | None = None, sinks: Array | None = None
) -> Array:
    """A sink is one more key, whose value is zero and whose score is given."""
    unit.mark_approximate("llama.cpp's own flash kernels are not modelled, so this is tiletwin.attention")
    scores = (*q.shape[:3], k.shape[2])
    if mask is not None:
        mask = repeated(mask[:, :, : q.shape[2]], scores)
        mask = mask * alibi_slopes(q.shape[1], node.real(1)) if node.real(1) > 0 else mask
    if sinks is not None:
        k, v = (np.pad(x, ((0, 0), (0, 0), (0, 1), (0, 0))) for x in (k, v))
        own = np.broadcast_to(np.float32(0) if mask is None else mask, scores)
        mask = np.concatenate([own, np.broadcast_to(sinks.reshape(-1, 1, 1), (*scores[:3], 1))], -1)
    return unit.run("attention", q, k, v, mask, scale=node.real(0)).swapaxes(1, 2)
