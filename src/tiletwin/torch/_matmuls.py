"""ATen's matrix products. As in the vendors' libraries, scales and biases follow the whole sum."""

import torch

from tiletwin._formats.catalogue import find_format
from tiletwin._models.arithmetic import Arithmetic
from tiletwin.torch._unit import RejectedError, Tensor, TensorSite, array, tensor


def mm(unit: TensorSite, a: Tensor, b: Tensor, out_dtype: object = None) -> Tensor:
    return unit.matmul(a, b)


def addmm(
    unit: TensorSite, c: Tensor, a: Tensor, b: Tensor, out_dtype: object = None, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = unit.scaled(unit.matmul(a, b), alpha)
    if beta == 0:  # c is then never read, so its NaN do not spread
        return product
    return unit.add(product, unit.scaled(c if beta == 1 else c.to(product.dtype), beta))


def addbmm(unit: TensorSite, c: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    return addmm(unit, c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def scaled_mm(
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
    """The operands are fp8 already, whatever format the device was given for the model's other matmuls."""
    for scale, shape in ((scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1]))):
        if scale.dtype != torch.float32 or (scale.numel() != 1 and scale.shape != shape):
            raise RejectedError("only float32 scales for each tensor or each row are modelled")
    if scale_result is not None and scale_result.item() != 1:
        raise RejectedError("scale_result is not modelled")
    site = unit.arithmetic
    own = Arithmetic(
        site.ledger, site.site, site.hosting.for_operands(site.device, *map(find_format, (a.dtype, b.dtype)))
    )
    if not use_fast_accum and "promote_every" not in own.device.settings:
        own.mark_approximate()  # cuBLAS then promotes at an interval that it does not publish
    product = unit.scaled(tensor(own.matmul(array(a), array(b))), scale_a * scale_b)
    return product if bias is None else unit.add(product, bias)


def scaled_mm_v2(
    unit: TensorSite,
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: object,
    swizzle_a: object,
    scale_b: list[Tensor],
    recipe_b: object,
    swizzle_b: object,
    bias: Tensor,
    out_dtype: object,
    contraction_dim: tuple[int, ...] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if len(scale_a) + len(scale_b) > 2 or list(contraction_dim) not in ([], [1, 0]):
        raise RejectedError("only one level of scales, on a plain product, is modelled")
    return scaled_mm(unit, a, b, scale_a[0], scale_b[0], bias, use_fast_accum=use_fast_accum)
