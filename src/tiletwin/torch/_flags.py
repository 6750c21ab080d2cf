"""PyTorch's global switches for CUDA, as the settings of preset=pytorch. Those at their defaults are left out."""

import torch

from tiletwin._models.overrides import Site

_RECURRENT = ("RNN", "LSTM", "GRU")
_BACKENDS = ("math", "flash", "efficient", "cudnn")
"""By their numbers in `SDPBackend`."""
_USUAL_ORDER = [1, 2, 0, 3]


def _order() -> list[int]:
    return [number for number in torch._C._get_sdp_priority_order() if number < len(_BACKENDS)]


def enabled_backends() -> list[str]:
    cuda = torch.backends.cuda
    enabled = cuda.math_sdp_enabled, cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    return [_BACKENDS[number] for number in _order() if enabled[number]()]


def is_cudnns(site: Site) -> bool:
    return "convolution" in site.op or site.kind in _RECURRENT


def flags_at(site: Site) -> tuple[tuple[str, object], ...]:
    """For an op that multiplies matrices."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if is_cudnns(site) and cudnn.enabled:
        return (("allow_tf32", (cudnn.conv if "convolution" in site.op else cudnn.rnn).fp32_precision == "tf32"),)
    flags: dict[str, object] = {}
    if matmul.fp32_precision == "tf32":
        flags["allow_tf32"] = True
    if matmul.allow_fp16_accumulation:
        flags["allow_fp16_accumulation"] = True
    for name in ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"):
        if not getattr(matmul, name):
            flags[name] = False
    if site.op == "attention":
        if len(backends := enabled_backends()) < len(_BACKENDS) or _order() != _USUAL_ORDER:
            flags |= {"sdpa_kernel": "+".join(backends), "sdpa_priority": _order() != _USUAL_ORDER}
    elif not matmul.allow_bf16_reduced_precision_reduction_split_k:  # the only splits that are recorded are bf16's
        flags["split_k"] = 1
    return tuple(flags.items())
