"""Autocast by CUDA's lists of ops, which are those of PyTorch 2.13's `ATen/autocast_mode.h`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tiletwin.torch._unit import Tensor

_NARROWED = """
_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu addmm
addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell
_thnn_fused_lstm_cell _thnn_fused_gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
scaled_dot_product_attention
""".split()  # noqa: SIM905
_RECURRENT = ("lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input", "rnn_relu.input")
"""On a card these call cuDNN's op, which autocast narrows."""
_GIVEN_A_DTYPE = "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum".split()  # noqa: SIM905
_PROMOTED = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add".split()  # noqa: SIM905


def _is_eligible(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64


def _has(op: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def autocast_ops() -> list[Any]:
    """Those that either CUDA's lists or the CPU's have. Even a build without CUDA registers CUDA's."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if has(name, "AutocastCUDA") or has(name, "AutocastCPU")
    ]
    return [
        _overload(name.removeprefix("aten::"))
        for name in (*names, *_RECURRENT)
        if "::" not in name.removeprefix("aten::")
    ]


def as_on_cuda(op: Any, call: Callable[..., Any], dtype: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make the call with the casts that CUDA's autocast makes. What none of the lists above has goes to float32."""
    name = op.overloadpacket.__name__
    if op.name().removeprefix("aten::") not in _RECURRENT and not _has(op, "AutocastCUDA"):
        return call(*args, **kwargs)
    if name == "binary_cross_entropy":
        raise RuntimeError("binary_cross_entropy is unsafe to autocast on CUDA. Use binary_cross_entropy_with_logits.")
    if name in _GIVEN_A_DTYPE:
        place = [argument.name for argument in op._schema.arguments].index("dtype")
        is_open = _is_eligible(args[0]) and len(args) <= place and kwargs.get("dtype") is None
        return call(*args, **kwargs | ({"dtype": torch.float32} if is_open else {}))
    if name in _PROMOTED:
        is_wide = any(_is_eligible(x) and x.dtype != dtype for x in tree_leaves((args, kwargs)))
        dtype = torch.float32 if is_wide else dtype
    elif name not in _NARROWED and _has(op, "AutocastCUDA"):
        dtype = torch.float32

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if _is_eligible(x) else x

    args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
    return call(*args, **kwargs)
