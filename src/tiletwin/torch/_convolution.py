"""Convolutions of any rank as matmuls. K runs over channels and then the kernel's axes, as in `torch.nn.Unfold`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tiletwin.torch._unit import Tensor, TensorSite

Extents = Sequence[int]


class _Geometry(NamedTuple):
    """Of the convolution from the large image to the small one. A transposed one goes the other way."""

    kernel: Extents
    stride: Extents
    padding: Extents
    dilation: Extents
    groups: int

    @property
    def reach(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation, strict=True)]


def _geometry(weight: Tensor, groups: int, *extents: Extents) -> _Geometry:
    kernel = weight.shape[2:]
    stride, padding, dilation = (list(x) * (len(kernel) // len(x)) for x in extents)
    return _Geometry(kernel, stride, padding, dilation, groups)


def _patches(x: Tensor, shape: _Geometry) -> Tensor:
    """As (group, image, place..., k)."""
    x = torch.nn.functional.pad(x, [size for size in reversed(shape.padding) for _ in range(2)])
    for axis, (reach, stride, gap) in enumerate(zip(shape.reach, shape.stride, shape.dilation, strict=True), 2):
        x = x.unfold(axis, reach, stride)[..., ::gap]
    channels = 2 + len(shape.kernel)
    return x.unflatten(1, (shape.groups, -1)).movedim((1, 2), (0, channels)).flatten(channels)


def _shrink(unit: TensorSite, x: Tensor, weight: Tensor, shape: _Geometry) -> Tensor:
    patches = _patches(x, shape)
    filters = weight.unflatten(0, (shape.groups, -1)).flatten(2)
    product = unit.matmul(patches.flatten(1, -2), filters.mT).unflatten(1, patches.shape[1:-1])
    return product.movedim((0, -1), (1, 2)).flatten(1, 2)


def _grow(unit: TensorSite, x: Tensor, weight: Tensor, shape: _Geometry, size: Extents) -> Tensor:
    """Zeros go between x's values, so that each result is one whole sum in the accumulator."""
    lengths = [(length - 1) * stride + 1 for length, stride in zip(x.shape[2:], shape.stride, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *lengths)
    spread[..., *(slice(None, None, stride) for stride in shape.stride)] = x
    margins: list[int] = []
    for reach, padding, length, wanted in zip(shape.reach, shape.padding, lengths, size, strict=True):
        margins[:0] = reach - 1 - padding, wanted + padding - length
    turned = weight.unflatten(0, (shape.groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
    plain = shape._replace(stride=[1] * len(size), padding=[0] * len(size))
    return _shrink(unit, torch.nn.functional.pad(spread, margins), turned, plain)


def forward(
    unit: TensorSite,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Extents,
    padding: Extents,
    dilation: Extents,
    transposed: bool,
    output_padding: Extents,
    groups: int,
    *cudnn_switches: bool,
) -> Tensor:
    shape = _geometry(weight, groups, stride, padding, dilation)
    if transposed:
        more = list(output_padding) * (len(shape.kernel) // len(output_padding))
        axes = zip(x.shape[2:], shape.stride, shape.padding, shape.reach, more, strict=True)
        size = [(length - 1) * step - 2 * margin + reach + extra for length, step, margin, reach, extra in axes]
        result = _grow(unit, x, weight, shape, size)
    else:
        result = _shrink(unit, x, weight, shape)
    return result if bias is None else unit.add(result, bias.reshape(-1, *[1] * len(shape.kernel)))


def backward(
    unit: TensorSite,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: object,
    stride: Extents,
    padding: Extents,
    dilation: Extents,
    transposed: bool,
    output_padding: Extents,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    shape = _geometry(weight, groups, stride, padding, dilation)

    def of_input() -> Tensor:
        if transposed:
            return _shrink(unit, grad, weight, shape)[..., *map(slice, x.shape[2:])]
        return _grow(unit, grad, weight, shape, x.shape[2:])

    def of_weight() -> Tensor:
        large, small = (grad, x) if transposed else (x, grad)
        patches = _patches(large, shape)[:, :, *map(slice, small.shape[2:])].flatten(1, -2)
        rows = small.transpose(0, 1).reshape(groups, -1, len(small) * math.prod(small.shape[2:]))
        return unit.matmul(rows, patches).reshape(weight.shape)

    return (
        of_input() if wanted[0] else None,
        of_weight() if wanted[1] else None,
        grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None,
    )
