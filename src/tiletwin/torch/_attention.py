"""`scaled_dot_product_attention` as one op, and its backward pass as matmuls."""

import numpy as np

from tiletwin._ops.definitions.attention import scale_of, weighed
from tiletwin.torch._unit import Tensor, TensorSite, array, placeholder, tensor


def _by_head(shared: Tensor, q: Tensor) -> Tensor:
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _price(unit: TensorSite, q: Tensor, k: Tensor, v: Tensor) -> None:
    """The time of a kernel's two products counts among the matmuls'."""
    (*heads, queries, size), price = q.shape, unit.unrounded(q).arithmetic.price
    for m, depth, n in ((queries, size, k.shape[2]), (queries, *v.shape[2:])):
        price(placeholder(q.dtype, (*heads, m, depth)), placeholder(q.dtype, (*heads, depth, n)))


def forward(
    unit: TensorSite, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, kept: Tensor, causal: bool, scale: float | None
) -> Tensor:
    """`kept` is dropout's factor on each weight."""
    if q.is_meta:
        _price(unit, q, k, v)
        return q.new_empty((*q.shape[:-1], v.shape[-1]))
    site, (*operands, factors) = unit.arithmetic, (x if x is None else array(x) for x in (q, k, v, mask, kept))
    if mask is not None and site.is_library and not unit.is_native:
        site = site.given(mask_padding="hidden")  # a port to ttnn has to pad the mask so
    if kept is not None:
        site.mark_approximate("dropout's random numbers are the CPU's")
    elif site.has_kernel("attention", *operands, causal=causal, scale=scale):
        _price(unit, q, k, v)
        result = tensor(site.run("attention", *operands, causal=causal, scale=scale))
        # PyTorch promises zeros for a query that sees no key, and ttnn's kernel does not.
        return result if mask is None else result.masked_fill(mask.isneginf().all(-1, keepdim=True), 0)
    steps = unit.unrounded(q).arithmetic
    return tensor(steps.attention_in_steps(array(q), array(k), array(v), operands[3], causal, scale, factors))


def backward(
    unit: TensorSite,
    grad: Tensor,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    kept: Tensor,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v and the mask."""
    unit, factor = unit.unrounded(q), scale_of(q, scale)
    if q.is_meta:
        weights = unit.matmul(q, _by_head(k, q).mT)
    else:
        unit.arithmetic.mark_approximate()
        bands = weighed(unit.arithmetic, array(q), array(k), None if mask is None else array(mask), causal, scale)
        weights = tensor(np.concatenate([band for *_, band in bands], -2))

    def over_shared_heads(x: Tensor) -> Tensor:
        return x.unflatten(1, (k.shape[1], -1)).sum(2)

    def dropped(x: Tensor) -> Tensor:
        return x if kept is None else x * kept

    along_out = (grad.to(weights.dtype) * out).sum(-1, keepdim=True)
    grad_scores = (weights * (dropped(unit.matmul(grad, _by_head(v, q).mT)) - along_out)).to(q.dtype)
    return (
        unit.scaled(unit.matmul(grad_scores, _by_head(k, q)), factor),
        over_shared_heads(unit.scaled(unit.matmul(grad_scores.mT, q), factor)),
        over_shared_heads(unit.matmul(dropped(weights).to(v.dtype).mT, grad)),
        None if mask is None else grad_scores.sum_to_size(mask.shape),
    )


def cpu_forward(
    unit: TensorSite,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor = None,
    scale: float | None = None,
) -> tuple[Tensor, None]:
    """The CPU's fused op, which a traced graph calls by name. Its logsumexp stays the CPU's."""
    return forward(unit, q, k, v, attn_mask, None, is_causal, scale), None


def cpu_backward(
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
) -> tuple[Tensor, ...]:
    return backward(unit, grad, out, q, k, v, attn_mask, None, is_causal, scale)[:3]
