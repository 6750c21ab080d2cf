"""ATen's matrix products. As in the vendors' libraries, scales and biases follow the whole sum."""

from itertools import pairwise

import numpy as np
import torch

from tiletwin._errors import DeviceError, InputError
from tiletwin._models import functions
from tiletwin._units.ieee.lanes import fused_multiply_add
from tiletwin.torch._unit import RejectedError, Tensor, TensorSite, array, tensor


def mm(unit: TensorSite, a: Tensor, b: Tensor, out_dtype: object = None) -> Tensor:
    return (unit if out_dtype in (None, a.dtype) else unit.unrounded(a)).matmul(a, b)


def addmm(
    unit: TensorSite, c: Tensor, a: Tensor, b: Tensor, out_dtype: object = None, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    is_bias = alpha == beta == 1 and b.ndim == 2 and c.shape in (b.shape[1:], (1, b.shape[1]))
    if unit.arithmetic.is_library and is_bias and out_dtype in (None, a.dtype):
        return unit.with_bias(a, b, c)
    sums = unit.unrounded(a).matmul(a, b)
    if beta == 0:  # c is then never read, so its NaN do not spread
        return unit.scaled(sums, alpha)
    addend = unit.scaled(c if beta == 1 else c.to(sums.dtype), beta)
    if not unit.is_native or alpha == 1 or c.is_meta:
        return unit.add(unit.scaled(sums, alpha), addend)
    unit.arithmetic.ledger.assumed.add("the epilogue is fma(alpha, sum, beta * c), as CUTLASS's is")
    total = array(sums)
    with np.errstate(all="ignore"):
        return tensor(
            fused_multiply_add(np.array([alpha], total.dtype), total, array(addend.to(sums.dtype)), total.dtype)
        )


def addbmm(unit: TensorSite, c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if not unit.is_native:
        return addmm(unit, c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)
    for number, pair in enumerate(zip(a, b, strict=True)):  # PyTorch calls the library once for each
        c = addmm(unit, c, *pair, beta=1 if number else beta, alpha=alpha).to(a.dtype)
    return c


def addmm_activation(
    unit: TensorSite, c: Tensor, a: Tensor, b: Tensor, use_gelu: bool = False, **factors: float
) -> Tensor:
    """cuBLASLt's gelu is the form with tanh, and the CPU's is not."""
    sums = addmm(unit.unrounded(a), c, a, b, None, **factors)
    if not use_gelu or sums.is_meta:
        return sums.relu()
    unit.arithmetic.mark_approximate("the gelu in a library's epilogue is not modelled")
    return tensor(functions.apply(unit.arithmetic, "gelu" if unit.is_native else "gelu_erf", array(sums)))


def _groups(offsets: Tensor, length: int) -> list[slice]:
    """Offsets without data are taken to be even."""
    count = len(offsets)
    ends = [length * (i + 1) // count for i in range(count)] if offsets.is_meta else offsets.tolist()
    if any(not start <= end <= length for start, end in pairwise([0, *ends])):
        raise InputError(f"_grouped_mm's offsets must rise from 0 to at most {length}, but are {ends}.")
    return [slice(*pair) for pair in pairwise([0, *ends])]


def grouped_mm(
    unit: TensorSite, a: Tensor, b: Tensor, offs: Tensor = None, bias: Tensor = None, out_dtype: object = None
) -> Tensor:
    """One product for each group of a's rows, of b's columns or of K. The rest is 0, and on a card garbage."""
    card = unit.arithmetic.device._card
    if unit.is_native and a.dtype == torch.bfloat16 and card and not card.gfx and card.capability[0] in (9, 10):
        unit = unit.on(unit.arithmetic.given(split_k=1))  # CUTLASS's grouped kernel, where other cards loop over cuBLAS
    if offs is None:
        return unit.matmul(a, b)
    is_along_k = a.ndim == b.ndim
    shape = (len(offs),) * is_along_k + (a.shape[-2], b.shape[-1])
    result = torch.zeros(shape, device=a.device, dtype=torch.float32)
    for number, part in enumerate(_groups(offs, len(b) if is_along_k else len(a) if a.ndim == 2 else b.shape[1])):
        if part.start == part.stop:
            continue
        if is_along_k:
            result[number] = unit.matmul(a[:, part], b[part])
        elif a.ndim == 2:
            result[part] = unit.matmul(a[part], b[number])
        else:
            result[:, part] = unit.matmul(a[number], b[:, part])
    return result


def int_mm(unit: TensorSite, a: Tensor, b: Tensor) -> Tensor:
    site = unit.arithmetic
    try:
        formats = tuple(str(x.dtype).removeprefix("torch.") for x in (a, b))
        device = site.device.replace(**dict.fromkeys(site.device.settings) | {"dtype": formats})
    except DeviceError:
        raise RejectedError(f"{site.device.name} has no mode for these integers") from None
    own = unit.on(site.on(device))
    return own.matmul(a, b) if a.is_meta else torch.from_numpy(own.arithmetic.matmul(a.numpy(), b.numpy()))


def int8_weight_mm(unit: TensorSite, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """The weight's whole numbers are exact in x's format."""
    if unit.arithmetic.is_library:
        unit.arithmetic.mark_approximate("PyTorch's own kernel for int8 weights is not modelled")
    return unit.scaled(unit.unrounded(x).matmul(x, weight.to(x.dtype).T), scales)
