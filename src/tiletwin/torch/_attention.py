"""PyTorch's fused attention as its matmuls and a softmax over whole rows."""

import math

import torch

from tiletwin.torch._unit import Tensor, TensorSite, array, tensor


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Neighbouring heads of q may share a head of k and v."""
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scale(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _weights(
    unit: TensorSite, q: Tensor, k: Tensor, is_causal: bool, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The scores, and their softmax. As in PyTorch, a row that is wholly masked gets zeros."""
    unit.arithmetic.mark_approximate()  # a flash kernel's bits depend on its blocks
    scores = unit.scaled(unit.matmul(q, _for_each_head(k, q).mT), scale)
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) if is_causal else torch.tensor(False)
    if mask is not None:
        scores, hidden = unit.add(scores, mask), hidden | mask.isneginf()
    scores = scores.masked_fill(hidden, -math.inf)
    if unit.arithmetic.ledger.is_tensix:
        weights = tensor(unit.arithmetic.run("softmax", array(scores)))
    else:
        weights = scores.softmax(-1)
    return scores, weights.masked_fill_(hidden.all(-1, keepdim=True), 0)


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
    scores, weights = _weights(unit, q, k, is_causal, attn_mask, _scale(q, scale))
    return unit.matmul(weights.to(v.dtype), _for_each_head(v, q)), scores.logsumexp(-1).nan_to_num(neginf=0)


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
    scale = _scale(q, scale)
    _, weights = _weights(unit, q, k, is_causal, attn_mask, scale)
    grad_weights = unit.matmul(grad, _for_each_head(v, q).mT)
    along_out = (grad.to(weights.dtype) * out).sum(-1, keepdim=True)
    grad_scores = (weights * (grad_weights - along_out)).to(q.dtype)

    def over_shared_heads(x: Tensor) -> Tensor:
        return x.unflatten(1, (k.shape[1], -1)).sum(2)

    return (
        unit.scaled(unit.matmul(grad_scores, _for_each_head(k, q)), scale),
        over_shared_heads(unit.scaled(unit.matmul(grad_scores.mT, q), scale)),
        over_shared_heads(unit.matmul(weights.to(v.dtype).mT, grad)),
    )
