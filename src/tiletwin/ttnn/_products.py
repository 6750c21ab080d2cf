"""matmul, linear and attention."""

import math
from typing import Any

import numpy as np

from tiletwin._formats.tile_formats import TILE
from tiletwin._parallel import ceil_div
from tiletwin.ttnn._call import formats, label, on_device, operation, run
from tiletwin.ttnn._configs import (
    Activation,
    DeviceComputeKernelConfig,
    MatmulBlocks,
    MatmulMultiCoreReuseProgramConfig,
    SDPAProgramConfig,
    compute_settings,
)
from tiletwin.ttnn._elementwise import ARITHMETIC, activate, read_activation
from tiletwin.ttnn._memory import DRAM_MEMORY_CONFIG, BufferType, CoreGrid, MemoryConfig
from tiletwin.ttnn._movement import transpose
from tiletwin.ttnn._refusals import require
from tiletwin.ttnn._tensor import Tensor
from tiletwin.ttnn._transfer import untilize
from tiletwin.ttnn._types import BLOCK_FORMATS, FULL_TILE, TILE_LAYOUT, DataType, Tile, float32, shares_with_padding

__all__ = ["linear", "matmul"]

_FUSED = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


def _programmed(config: MatmulBlocks, a: Tensor, b: Tensor) -> dict[str, object]:
    """What a program config decides in the host's place."""
    if reason := config._unmodelled():
        label(reason)
    tiles = ceil_div(a.shape[-1], TILE)
    require(config.in0_block_w > 0, "in0_block_w must be at least 1.")
    require(a.is_sharded() or tiles % config.in0_block_w == 0, f"in0_block_w must divide K's {tiles} tiles.")
    return {"in0_block_w": config.in0_block_w} | ({} if a.dtype is b.dtype is float32 else {"math_fidelity": "LoFi"})


def _is_one_matrix(x: Tensor) -> bool:
    return x.shape.rank > 1 and math.prod(x.shape[:-2]) == 1


def _is_row_for(weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the bias is one row of tiles, as wide as the weight."""
    if bias is None or not _is_one_matrix(weight):
        return False
    return (
        bias.shape[-1:] == weight.shape[-1:] and bias.padded_shape[-2:][0] == TILE and math.prod(bias.shape[:-2]) == 1
    )


@operation
def linear(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    *,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    program_config: MatmulBlocks | None = None,
    activation: Activation | None = None,
    compute_kernel_config: DeviceComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
) -> Tensor:
    """`a @ b + bias`, and then the activation. The bias and the activation join the kernel where they do in ttnn."""
    a, b = input_tensor_a, input_tensor_b
    require(len(on_device(a, b, bias)) == 2 + (bias is not None), "matmul and linear take only ttnn tensors.")
    require(a.layout is b.layout is TILE_LAYOUT, "Inputs to matmul must be tilized. Use TILE_LAYOUT.")
    require(a.shape and b.shape, "Both inputs to matmul need at least one axis.")
    require(not (core_grid and program_config), "matmul takes core_grid or program_config, and not both.")
    a = transpose(a, -1, -2) if transpose_a else a
    b = b._with(b._values.mT) if transpose_b and b.shape.rank > 1 else b
    require(  # ttnn's own words, which its users' tests look for
        a.shape[-1] == b.shape[-2:][0],
        f"The width of the first tensor must be equal to the height of the second tensor: {a.shape}, {b.shape}.",
    )
    dtype, memory = dtype or a.dtype, memory_config or DRAM_MEMORY_CONFIG
    is_in_dram = a.memory_config() == b.memory_config() == memory == DRAM_MEMORY_CONFIG
    if output_tile not in (None, FULL_TILE):
        label("only tiles of 32 by 32 are modelled")
    if not program_config and (a.is_sharded() or b.is_sharded() or memory.is_sharded()):
        label("the blocks that the host picks for sharded tensors are not modelled. Give a program_config")
    elif not (program_config or core_grid or is_in_dram):
        label("the blocks that the host picks for tensors in L1 are not modelled. Give a core_grid or a program_config")

    kernel_takes_bias = (
        program_config or core_grid or is_in_dram or (a.is_sharded() and memory.buffer_type is BufferType.DRAM)
    )
    is_inside = (
        kernel_takes_bias and _is_row_for(b, bias) and not isinstance(program_config, MatmulMultiCoreReuseProgramConfig)
    )
    inner_bias, bias = (bias, None) if is_inside else (None, bias)

    settings, inner = formats(a, b, dtype), None
    if transpose_b and b.dtype in BLOCK_FORMATS:  # the unpacker transposes, so the blocks stay as they were stored
        settings["exact"] = "input.b"
    if program_config:
        settings |= _programmed(program_config, a, b)
        inner = program_config.fused_activation
    elif core_grid:
        settings["core_grid"] = f"{core_grid.x}x{core_grid.y}"
        inner, activation = (None, activation) if bias else (activation, None)

    result = _kernel(a, b, inner_bias, inner, settings | compute_settings(compute_kernel_config))
    result = result._with(result._values, memory=memory)
    if bias:
        result = ARITHMETIC["add"](result, bias)
    if getattr(program_config, "untilize_out", False):
        result = untilize(result)
    return activate(result, activation) if activation else result


def _kernel(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: Activation | None, settings: dict[str, Any]
) -> Tensor:
    dtype = DataType(settings["out_dtype"])
    name, is_fast, _ = read_activation(activation) if activation else (None, False, ())
    is_fused = name in _FUSED and _is_one_matrix(b)
    if bias or is_fused:
        settings |= {"weight_dtype": bias.dtype.value} if bias else {}
        settings |= {"fuse_activation": True, "fast_and_approximate_mode": is_fast} if is_fused else {}
        row = bias._values.reshape(-1, b.shape[-1])[0] if bias else None  # the kernel reads a tile's first row
        weight = b._values.reshape(b.shape[-2:]).T
        values = run("linear", settings, a._values, weight, row, activation=name if is_fused else None)
        rank = max(values.ndim, b.shape.rank - (a.shape.rank == 1), bias.shape.rank if bias else 0)
        values = values[(np.newaxis,) * (rank - values.ndim)]
    else:
        values = run("matmul", settings, a._values, b._values)
    pads_with_zeros = all(x._holding.padding == 0 for x in (b, bias) if x) and name != "sigmoid"
    if not pads_with_zeros and shares_with_padding(dtype, values.shape):
        label("the last values of each row share an exponent with padding that is not zero")
    is_clean = pads_with_zeros and not bias and a._holding.padding == 0
    result = a._with(values, dtype=dtype, padding=0 if is_clean else None)
    if activation and not is_fused:
        label(f"{name} runs on the stored result, and not within the kernel")
        return activate(result, activation)
    return result


@operation
def matmul(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    *,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    **keywords: Any,
) -> Tensor:
    """`a @ b`, with `linear`'s keywords but for the bias."""
    require("bias" not in keywords, "matmul takes no bias. Use linear.")
    return linear(input_tensor_a, input_tensor_b, memory_config=memory_config, dtype=dtype, **keywords)


@operation
def scaled_dot_product_attention(
    input_tensor_q: Tensor,
    input_tensor_k: Tensor,
    input_tensor_v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    program_config: SDPAProgramConfig | None = None,
    compute_kernel_config: DeviceComputeKernelConfig | None = None,
) -> Tensor:
    """`tiletwin.attention` by ttnn's kernel, on tensors of (batch, heads, tokens, size). It is causal by default."""
    q, k, v, mask = input_tensor_q, input_tensor_k, input_tensor_v, attn_mask
    tensors = on_device(q, k, v, mask)
    require(len(tensors) == 3 + (mask is not None), "Attention takes only ttnn tensors.")
    require(all(x.layout is TILE_LAYOUT and x.shape.rank == 4 for x in tensors), "Attention takes four axes, in tiles.")
    require(not (is_causal and mask), "Attention is causal by default. With attn_mask, pass is_causal=False.")
    settings = formats(q, k) | compute_settings(compute_kernel_config)
    if k.dtype is not v.dtype:
        label("keys and values of different dtypes are not modelled")
    if program_config:
        settings |= {
            name: getattr(program_config, name) for name in ("q_chunk_size", "k_chunk_size", "exp_approx_mode")
        }
    if mask:
        padding = mask._holding.padding
        settings |= {"weight_dtype": mask.dtype.value, "mask_padding": "hidden" if padding == -math.inf else "zero"}
        if k.shape[-2] % TILE and padding not in (0, -math.inf):
            label("the kernel attends to the mask's padding, which is neither 0 nor -inf")
    values = run(
        "attention",
        settings,
        q._values,
        k._values,
        v._values,
        mask._values if mask else None,
        causal=is_causal,
        scale=scale,
    )
    return q._with(values, memory=DRAM_MEMORY_CONFIG, padding=None)
