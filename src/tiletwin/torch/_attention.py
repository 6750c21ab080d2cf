"""PyTorch's fused attention, and its backward pass as matmuls."""

import math

import numpy as np
import torch

from tiletwin._ops.definitions.attention import for_each_head, scale_of, weighed
from tiletwin.torch._unit import Tensor, TensorSite, array, tensor


def forward(
    unit: TensorSite,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """PyTorch never chooses this op with dropout, but breaks such attention into matmuls itself."""
    mask = None if attn_mask is None else array(attn_mask)
    result, totals = unit.arithmetic.attention(array(q), array(k), array(v), mask, is_causal, scale)
    return tensor(result), torch.full(q.shape[:-1], math.nan) if totals is None else tensor(totals)


def backward(
    unit: TensorSite,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    unit.arithmetic.mark_approximate()
    queries, mask = array(q), None if attn_mask is None else array(attn_mask)
    bands = weighed(unit.arithmetic, queries, array(k), mask, is_causal, scale)
    weights, factor = tensor(np.concatenate([band for *_, band in bands], -2)), scale_of(queries, scale)

    def times_each_head(a: Tensor, shared: Tensor) -> Tensor:
        return tensor(unit.arithmetic.matmul(array(a), for_each_head(array(shared), queries)))

    def over_shared_heads(x: Tensor) -> Tensor:
        return x.unflatten(1, (k.shape[1], -1)).sum(2)

    along_out = (grad.to(weights.dtype) * out).sum(-1, keepdim=True)
    grad_scores = (weights * (times_each_head(grad, v.mT) - along_out)).to(q.dtype)
    return (
        unit.scaled(times_each_head(grad_scores, k), factor),
        over_shared_heads(unit.scaled(unit.matmul(grad_scores.mT, q), factor)),
        over_shared_heads(unit.matmul(weights.to(v.dtype).mT, grad)),
    )
