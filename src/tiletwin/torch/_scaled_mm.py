"""`torch._scaled_mm` and `F.scaled_mm`. Their operands are fp8 or fp4, whatever format the other matmuls were given."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import format_of
from tiletwin._models import scaled
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._parallel import ceil_div
from tiletwin.torch._unit import RejectedError, Tensor, TensorSite, array, tensor

_MICROSCALES = {torch.float8_e8m0fnu: ("ue8m0", 32), torch.float8_e4m3fn: ("ue4m3", 16)}
_BY_ROWS_OF_128, _BY_SQUARES = 4, 5
"""Of `F.ScalingType`."""


def _elements(x: Tensor, axis: int) -> Array:
    """Two fp4 values share a byte along K, the low half first."""
    if x.dtype != torch.float4_e2m1fn_x2:
        return array(x)
    pairs = np.moveaxis(x.view(torch.uint8).numpy(), axis, -1)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)
    return np.asarray(np.moveaxis(codes.view(ml_dtypes.float4_e2m1fn), -1, axis))


def _microscales(scales: Tensor, lines: int, blocks: int, is_swizzled: bool) -> Array:
    values = scales.float().numpy()
    needed = ceil_div(lines, 128) * ceil_div(blocks, 4) * 512 if is_swizzled else lines * blocks
    if values.size != needed:
        raise RejectedError(f"block scales must number {needed} here, not {values.size}")
    return scaled.unswizzled(values, lines, blocks) if is_swizzled else np.asarray(values.reshape(lines, blocks))


def _block_scales(scales: Tensor, lines: int, blocks: int) -> Array:
    """From (lines or squares, blocks), where the blocks may be padded."""
    if scales.ndim != 2 or len(scales) not in (lines, ceil_div(lines, scaled.BLOCK)) or scales.shape[1] < blocks:
        raise RejectedError("float32 scales are modelled for each tensor, each row, and each block of 128")
    return array(scales).repeat(1 if len(scales) == lines else scaled.BLOCK, 0)[:lines, :blocks]


def _product(own: Arithmetic, a: Array, b: Array, scale_a: Tensor, scale_b: Tensor, is_swizzled: bool) -> Array:
    """Float32 scales lie as their operands do."""
    (m, k), n = a.shape, b.shape[1]
    if scale_a.dtype == scale_b.dtype and scale_a.dtype in _MICROSCALES:
        name, block = _MICROSCALES[scale_a.dtype]
        rows, columns = (_microscales(*x, ceil_div(k, block), is_swizzled) for x in ((scale_a, m), (scale_b, n)))
        micro = own.on(own.device.replace(scale_dtype=name, scale_block=block))
        return micro.run("matmul", a, b, scale_a=rows, scale_b=columns.T)
    if {scale_a.dtype, scale_b.dtype} != {torch.float32}:
        raise RejectedError("scales are modelled in float32, e8m0 and e4m3")
    if all(x.numel() == 1 or x.shape == shape for x, shape in ((scale_a, (m, 1)), (scale_b, (1, n)))):
        return scaled.by_tensor_or_row(own, a, b, array(scale_a), array(scale_b))
    blocks = ceil_div(k, scaled.BLOCK)
    return scaled.by_blocks(own, a, b, _block_scales(scale_a, m, blocks), _block_scales(scale_b.t(), n, blocks).T)


def _run(
    unit: TensorSite,
    a: Tensor,
    b: Tensor,
    scales: Sequence[Tensor],
    bias: Tensor,
    use_fast_accum: bool,
    is_swizzled: bool = True,
) -> Tensor:
    """`scales` are a's and b's, and then any that NVFP4 has for each whole tensor."""
    if a.is_meta:
        return unit.matmul(a, b)
    site, left, right = unit.unrounded(a).arithmetic, _elements(a, 1), _elements(b, 0)
    own = site.on(site.hosting.for_operands(site.device, format_of(left.dtype), format_of(right.dtype)))
    if unit.is_native:
        own = own.given(use_fast_accum=use_fast_accum)
    elif not use_fast_accum and "promote_every" not in own.device.settings:
        own.mark_approximate()  # cuBLAS then promotes, which only preset=pytorch does unasked
    product = tensor(_product(own, left, right, scales[0], scales[1], is_swizzled))
    if scales[2:]:
        product = unit.scaled(product, torch.cat([x.reshape(1) for x in scales[2:]]).prod().reshape(1))
    return product if bias is None else unit.add(product, bias)


def first_form(
    unit: TensorSite,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor = None,
    scale_result: Tensor = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_result is not None and not a.is_meta and scale_result.item() != 1:
        raise RejectedError("scale_result is not modelled")
    return _run(unit, a, b, (scale_a, scale_b), bias, use_fast_accum)


def second_form(
    unit: TensorSite,
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor,
    out_dtype: object,
    contraction_dim: tuple[int, ...] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """It takes b's scales for rows of 128 as (n, k / 128), and either operand's for squares as (k / 128, squares)."""
    if list(contraction_dim) not in ([], [1, 0]):
        raise RejectedError("only a plain product is modelled")
    first = scale_a[0].T if recipe_a[0] == _BY_SQUARES else scale_a[0]
    second = scale_b[0].T if recipe_b[0] == _BY_ROWS_OF_128 else scale_b[0]
    return _run(unit, a, b, (first, second, *scale_a[1:], *scale_b[1:]), bias, use_fast_accum, any(swizzle_a))
