"""The ops that the CPU would break into steps, or give to a kernel of its own, before a dispatch mode sees them."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from tiletwin.torch import _attention
from tiletwin.torch._flags import enabled_backends
from tiletwin.torch._unit import Tensor

if TYPE_CHECKING:
    from tiletwin.torch._run import Run

SDPA = torch.ops.aten.scaled_dot_product_attention.default
_RMS_NORM = torch.ops.aten.rms_norm.default


def _blank(x: Tensor) -> Tensor:
    return None if x is None else torch.empty_like(x, device="meta")


def _gradients_on_cpu(grad: Tensor, saved: list[Tensor], causal: bool, scale: float | None) -> tuple[Tensor, ...]:
    *inputs, kept = saved
    leaves: list[Tensor] = [x if x is None else x.detach().requires_grad_() for x in inputs]
    q, k, v, mask = leaves
    with torch.enable_grad():
        _, weights = torch._scaled_dot_product_attention_math(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True)
        out = (weights if kept is None else weights * kept).to(v.dtype) @ v.repeat_interleave(len(q[0]) // len(v[0]), 1)
        return (*torch.autograd.grad(out, [x for x in leaves if x is not None], grad), None)[:4]


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: "Run", *arguments: Any) -> Tensor:
        q, _, v, *_ = arguments
        with _disable_current_modes():
            shape = (*q.shape[:-1], v.shape[-1])
            blank = _blank(q) if shape == q.shape else q.new_empty(shape, device="meta")
            out = run._offer("attention", _attention.forward, arguments, {}, lambda: blank)
        ctx.run, ctx.options = run, arguments[5:]
        ctx.save_for_backward(out, *arguments[:5])
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        (out, *saved), found = ctx.saved_tensors, None
        with _disable_current_modes():
            if ctx.run._is_running():
                arguments, blanks = (grad, out, *saved, *ctx.options), tuple(map(_blank, saved[:4]))
                found = ctx.run._offer("attention_backward", _attention.backward, arguments, {}, lambda: blanks)
            return None, *(found or _gradients_on_cpu(grad, saved, *ctx.options)), None, None, None


def _has_fused_shapes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, shares_heads: bool) -> bool:
    if q.is_nested or not q.ndim == k.ndim == v.ndim == 4 or not q.dtype == k.dtype == v.dtype or not k.numel():
        return False
    scores = (*q.shape[:-1], k.shape[2])
    fits_mask = mask is None or (
        mask.dtype in (torch.bool, torch.float32, q.dtype)
        and mask.ndim <= 4
        and all(a in (1, b) for a, b in zip(mask.shape[::-1], scores[::-1], strict=False))
    )
    fits_heads = q.shape[1] % k.shape[1] == 0 if shares_heads else q.shape[1] == k.shape[1]
    return bool(fits_mask and fits_heads and k.shape[:-1] == v.shape[:-1] and q.shape[::3] == k.shape[::3])


def attention(
    run: "Run",
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What no fused kernel could take, on a card or here, runs as PyTorch's own steps. They also refuse a bad call."""
    is_fused = enabled_backends() != ["math"] and _has_fused_shapes(q, k, v, attn_mask, enable_gqa)
    is_sound = 0 <= dropout_p < 1 and not (is_causal and attn_mask is not None)
    is_plain = is_sound and not torch._C._are_functorch_transforms_active()
    if not (is_fused and is_plain and run._takes("attention", [q, k, v])):
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]) if is_fused else nullcontext():
            return SDPA(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    with _disable_current_modes():
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill_(~attn_mask, -math.inf)
        kept = None
        if dropout_p:
            ones = q.new_ones((*q.shape[:-1], k.shape[2]), dtype=torch.promote_types(q.dtype, torch.float32))
            kept = torch.dropout(ones, dropout_p, True)
    return _Attention.apply(run, q, k, v, attn_mask, kept, is_causal, scale)


def rms_norm(run: "Run", x: Tensor, shape: list[int], weight: Tensor = None, eps: float | None = None) -> Tensor:
    """On a card too, a weight of another dtype makes PyTorch take the steps."""
    arguments, whole = (x, shape, weight, eps), run._ops.get("rms_norm")
    is_mixed = run._is_native and weight is not None and weight.dtype != x.dtype
    if whole is None or is_mixed or torch._C._are_functorch_transforms_active():
        return _RMS_NORM(*arguments)
    with _disable_current_modes():
        result = _RMS_NORM(*arguments)  # autograd keeps this one's steps, and the device gives the values
        with torch.no_grad():
            run._offer("rms_norm", whole, arguments, {}, lambda: result, result.data)
    return result


WHOLE_OPS: dict[Any, Callable[..., Tensor]] = {SDPA: attention, _RMS_NORM: rms_norm}
