"""Softmax, the norms and the reductions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin.ttnn._call import formats, label, on_device, operation, run
from tiletwin.ttnn._configs import (
    DeviceComputeKernelConfig,
    LayerNormDefaultProgramConfig,
    SoftmaxDefaultProgramConfig,
    compute_settings,
)
from tiletwin.ttnn._elementwise import ARITHMETIC
from tiletwin.ttnn._movement import reshape
from tiletwin.ttnn._refusals import require
from tiletwin.ttnn._tensor import Tensor
from tiletwin.ttnn._types import TILE_LAYOUT, bfloat16, float32, shares_with_padding

__all__ = ["scale_mask_softmax", "scale_mask_softmax_in_place", "softmax", "softmax_in_place"]

_Compute = DeviceComputeKernelConfig | None


def _check_kernel(x: Tensor, *others: Tensor | None, program: Any = None) -> None:
    require(isinstance(x, Tensor), "The input must be a ttnn tensor. Convert it with ttnn.from_torch.")
    require(all(isinstance(other, Tensor | None) for other in others), "Every operand must be a ttnn tensor.")
    on_device(x, *others)
    if x.is_sharded() or (program and program._is_sharded):
        label("the kernel for sharded tensors is not modelled")
    if x.layout is not TILE_LAYOUT:
        label("the kernel for row-major tensors is not modelled")


def _softmax(x: Tensor, values: Array, compute: _Compute, is_stable: bool, settings: Any, **options: Any) -> Tensor:
    if not x.shape or not values.size:
        return x._with(np.ones_like(x._values))
    settings |= formats(x) | compute_settings(compute) | ({} if is_stable else {"numeric_stable": False})
    return x._with(run("softmax", settings, values, **options).reshape(x.shape), padding=None)


@operation
def softmax(
    input_tensor: Tensor, dim: int = -1, *, compute_kernel_config: _Compute = None, numeric_stable: bool = True
) -> Tensor:
    """`tiletwin.softmax`, by the kernel that ttnn picks for the axis and its length."""
    _check_kernel(input_tensor)
    return _softmax(input_tensor, input_tensor._values, compute_kernel_config, numeric_stable, {}, axis=dim)


@operation
def scale_mask_softmax(
    input_tensor: Tensor,
    scale: float | None = None,
    mask: Tensor | None = None,
    *,
    is_causal_mask: bool = False,
    compute_kernel_config: _Compute = None,
    numeric_stable: bool = True,
) -> Tensor:
    """The softmax of `x * scale + mask`. Unless `is_causal_mask`, only the first row of each batch's mask is read."""
    x = input_tensor
    _check_kernel(x, mask)
    require(mask or scale is None, "ttnn takes a scale only with a mask.")
    values, added = x._values[(np.newaxis,) * (4 - x.shape.rank)], None
    if mask and mask.layout is not TILE_LAYOUT:
        added = mask._values.reshape(mask.shape[0], 1, 1, -1)[..., : x.shape[-1]]
    elif mask:
        added = mask._values if is_causal_mask else np.atleast_2d(mask._values)[..., :1, :]
    settings = {"weight_dtype": mask.dtype.value} if mask else {}
    return _softmax(x, values, compute_kernel_config, numeric_stable, settings, scale=scale, mask=added)


@operation
def softmax_in_place(
    input_tensor: Tensor, dim: int = -1, *, program_config: SoftmaxDefaultProgramConfig | None = None, **keywords: Any
) -> Tensor:
    """`softmax`, into its input."""
    _check_kernel(input_tensor, program=program_config)
    keywords["output_tensor"] = input_tensor
    return softmax(input_tensor, dim, **keywords)


@operation
def scale_mask_softmax_in_place(
    input_tensor: Tensor,
    scale: float | None = None,
    mask: Tensor | None = None,
    *,
    program_config: SoftmaxDefaultProgramConfig | None = None,
    numeric_stable: bool = False,
    **keywords: Any,
) -> Tensor:
    """`scale_mask_softmax`, into its input. Unlike the others, it does not subtract the maximum by default."""
    _check_kernel(input_tensor, program=program_config)
    keywords["output_tensor"] = input_tensor
    return scale_mask_softmax(input_tensor, scale, mask, numeric_stable=numeric_stable, **keywords)


def _norm(op: str) -> Callable[..., Tensor]:
    def norm(
        input_tensor: Tensor,
        *,
        epsilon: float = 1e-12,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        residual_input_tensor: Tensor | None = None,
        program_config: LayerNormDefaultProgramConfig | None = None,
        compute_kernel_config: _Compute = None,
        recip_tensor: Tensor | None = None,
    ) -> Tensor:
        x, residual = input_tensor, residual_input_tensor
        _check_kernel(x, weight, bias, residual, program=program_config)
        if not x._values.size:
            return x._with(x.to_numpy())
        for flag in fields(LayerNormDefaultProgramConfig):
            if getattr(program_config, flag.name, False):
                label(f"{flag.name} is not modelled")
        are_zero = all(item._holding.padding == 0 for item in (x, weight, bias, residual) if item)
        if shares_with_padding(x.dtype, x.shape) and not (are_zero and (weight or op == "rms_norm")):
            label("the last values of each row share an exponent with what the kernel makes of the padding")
        settings = formats(x, residual) | compute_settings(compute_kernel_config)
        if kinds := {item.dtype for item in (weight, bias) if item}:
            if len(kinds) > 1:
                label("a weight and a bias of different dtypes are not modelled")
            settings["weight_dtype"] = (
                kinds.pop() if len(kinds) == 1 else float32 if float32 in kinds else bfloat16
            ).value

        def row(item: Tensor | None) -> Array | None:
            """Tiles hold it in their first row, and a row-major tensor in rows of 32."""
            if item is None:
                return None
            return item._values.reshape(-1, item.shape[-1])[0] if item.layout is TILE_LAYOUT else item._values.ravel()

        options = {"beta": row(bias), "residual": residual and residual._values, "eps": epsilon}
        values = run(op, settings, x._values, row(weight), **options)
        if getattr(program_config, "inplace", False):
            x._values[...] = values
            return x
        return x._with(values, padding=None)

    norm.__doc__ = f"`tiletwin.{op}` along the last axis, by the kernel that ttnn picks for its length."
    return operation(norm, op)


def _reduction(name: str) -> Callable[..., Tensor]:
    def reduce(
        input_tensor: Tensor,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        compute_kernel_config: _Compute = None,
        scalar: float = 1.0,
        sub_core_grids: object = None,
        fast_and_approximate_mode: bool = False,
    ) -> Tensor:
        x = input_tensor
        _check_kernel(x)
        if sub_core_grids is not None:
            label("sub_core_grids changes how the work is cut, which is not modelled")
        if not x.shape:
            return x._with(x.to_numpy())
        given = np.atleast_1d([] if dim is None else dim).tolist() or range(x.shape.rank)
        require(all(-x.shape.rank <= axis < x.shape.rank for axis in given), f"{x.shape} has no dim {dim}.")
        axes = tuple(sorted(axis % x.shape.rank for axis in given))
        settings = formats(x) | compute_settings(compute_kernel_config)
        settings |= {"fast_and_approximate_mode": True} if fast_and_approximate_mode else {}
        op, options = name, {}
        if name != "max" and scalar != 1:
            count = math.prod(x.shape[axis] for axis in axes) if name == "mean" else 1
            op, options = "sum", {"scaler": scalar / (count or 1)}
        if name == "sum" and not x._values.size:
            values = np.asarray(x._values.sum(axes))
        else:
            values = run(op, settings, x._values, axis=axes if len(axes) > 1 else axes[0], **options)
        result = x._with(np.expand_dims(values, axes), padding=None if name == "max" else 0)
        if name == "max" and scalar != 1:
            label("the scalar multiplies the stored result, and not each value")
            result = ARITHMETIC["multiply"](result, scalar)
        return result if keepdim else reshape(result, values.shape)

    reduce.__doc__ = f"`tiletwin.{name}` along `dim`, or of everything, times `scalar`."
    return operation(reduce, name)


NORMS_AND_REDUCTIONS = {
    **{op: _norm(op) for op in ("layer_norm", "rms_norm")},
    **{op: _reduction(op) for op in ("sum", "mean", "max")},
}
