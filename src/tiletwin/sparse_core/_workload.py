"""Turns users' tensors into the encoded product that the chip runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tiletwin._arrays import Array, require_size
from tiletwin._errors import DeviceError, InputError
from tiletwin._ops.matmul.shapes import shapes_of_any_size
from tiletwin._parallel import ceil_div
from tiletwin.sparse_core._bitmaps import Encoded, encode
from tiletwin.sparse_core._config import read_named, whole
from tiletwin.sparse_core._im2col import im2col
from tiletwin.sparse_core._shapes import BLOCK_SIDE, LANES, STEPS, VALUE_BYTES

MOST_K = 2**17
_MOST_SPACING = 1024
Spacing = int | Sequence[int]
"""One number for all of a convolution's axes, or one for each."""


class ThreadBlock(NamedTuple):
    """The strips of A and of B that one thread block multiplies, counted within their batch."""

    batch: int
    a_strips: range
    b_strips: range

    @property
    def outputs(self) -> tuple[int, slice, slice]:
        rows, columns = (slice(strips.start * LANES, strips.stop * LANES) for strips in self[1:])
        return self.batch, rows, columns


@dataclass(frozen=True, eq=False)
class Workload:
    """Independent products of one shape, in one launch. A grouped convolution has one for each group."""

    batches: int
    m: int
    k: int
    n: int
    a: Encoded
    b: Encoded
    dense_rows: Callable[[int, slice], Array]
    """Rows of one batch of A that never went through a bitmap, for checking the result."""
    dense_b: Array
    arrange: Callable[[Array], Array]
    """Gives the (batches, m, n) product the shape that the user expects."""
    a_elements: int
    a_bytes: int
    """The size of A in DRAM, where a convolution keeps only its feature map."""
    windows: int = 0

    @property
    def strips(self) -> tuple[int, int]:
        """Of A and of B, in one batch."""
        return ceil_div(self.m, LANES), ceil_div(self.n, LANES)

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.m, BLOCK_SIDE * LANES), ceil_div(self.n, BLOCK_SIDE * LANES)

    @property
    def block_warps(self) -> Array:
        """How many warps each block has."""
        rows, columns = (np.minimum(count - np.arange(0, count, BLOCK_SIDE), BLOCK_SIDE) for count in self.strips)
        return np.tile(np.outer(rows, columns).ravel(), self.batches)

    def block(self, index: int) -> ThreadBlock:
        batch, *corner = map(int, np.unravel_index(index, (self.batches, *self.grid)))
        sides = zip(corner, self.strips, strict=True)
        return ThreadBlock(batch, *(range(count)[place * BLOCK_SIDE :][:BLOCK_SIDE] for place, count in sides))

    def first_strips(self, block: ThreadBlock) -> tuple[int, int]:
        """Where a block's strips start in the encoded operands."""
        rows, columns = self.strips
        return block.batch * rows + block.a_strips.start, block.batch * columns + block.b_strips.start

    def factors(self, block: ThreadBlock) -> tuple[Array, Array]:
        a, b = self.given_factors(block)
        return _float32(a), _float32(b)

    def given_factors(self, block: ThreadBlock) -> tuple[Array, Array]:
        """Float64 stays so, since a device's cast would otherwise round it twice."""
        batch, rows, columns = block.outputs
        return self.dense_rows(batch, rows), self.dense_b[batch, :, columns]


def warps_of(block: ThreadBlock) -> list[tuple[int, int]]:
    """Each warp's strips, counted within the block.

    Rows are skewed, so that each of four schedulers gets a share of every strip's non-zeros.
    """
    width = len(block.b_strips)
    return [(i, (strip + j) % width) for i, strip in enumerate(block.a_strips) for j in range(width)]


def whole_number(name: str, value: object, least: int, most: int) -> int:
    try:
        return int(read_named(name, whole(least, most), value))
    except DeviceError as error:
        raise InputError(str(error)) from None


def require_extents(m: int, k: int, n: int, batches: int = 1) -> None:
    if k > MOST_K:
        raise InputError(f"K is {k}, which is past the limit of {MOST_K}.")
    m, k, n = (ceil_div(length, step) * step for length, step in ((m, LANES), (k, STEPS), (n, LANES)))
    for name, shape in (("A", (m, k)), ("B", (k, n)), ("The result", (m, n))):
        require_size((batches,) * (batches > 1) + shape, f"{name}, in whole tiles,")


def _float32(x: Array) -> Array:
    return x.astype(np.float32, copy=False)


def _finite(a: Array, b: Array, k: int) -> tuple[Array, Array]:
    """Skipping a zero would hide the NaN that it makes with an infinity, so every value must be finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        a, b = (x.astype(np.float32 if np.can_cast(x.dtype, np.float32) else np.float64) for x in (a, b))
        a_most, b_most = (float(np.float32(np.maximum(x.max(), -x.min()))) for x in (a, b))
    if not math.isfinite(a_most + b_most):
        raise InputError("The operands hold NaN, infinity or a value too large for float32.")
    if a_most * b_most * k > float(np.finfo(np.float32).max):
        raise InputError(f"Values as large as {a_most:.3g} and {b_most:.3g} could overflow the float32 sums.")
    return a, b


def matmul_workload(left: Array, right: Array) -> Workload:
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2] or not (left.size and right.size):
        raise InputError(
            f"a must be (..., m, k) and b (..., k, n), with no empty axis, not {left.shape} and {right.shape}."
            + (" Should b be transposed?" if left.shape[-1:] == right.shape[-1:] != right.shape[-2:-1] else "")
        )
    shapes = shapes_of_any_size(left.shape, right.shape)
    require_extents(shapes.rows, shapes.k, shapes.n, shapes.batches)
    left, right = _finite(left, right.reshape(shapes.batches, shapes.k, shapes.n), shapes.k)
    rows = shapes.fold_rows(left)
    encoded = encode(_float32(rows))
    return Workload(
        shapes.batches,
        shapes.rows,
        shapes.k,
        shapes.n,
        encoded,
        encode(_float32(right).swapaxes(1, 2)),
        dense_rows=lambda batch, span: rows[batch, span],
        dense_b=right,
        arrange=shapes.unfold,
        a_elements=left.size,
        a_bytes=encoded.stored_bytes * left.size // rows.size,  # a matrix that batches share is stored once
    )


def _for_each_axis(name: str, value: Spacing, least: int, axes: int) -> tuple[int, ...]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, axes):
        raise InputError(f"{name} takes one number, or one for each of the filter's {axes} axes, not {value}.")
    return tuple(whole_number(name, number, least, _MOST_SPACING) for number in values) * (axes // len(values))


def _sides(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def conv_workload(
    features: Array, filters: Array, stride: Spacing, padding: Spacing, dilation: Spacing, groups: int
) -> Workload:
    axes, groups = filters.ndim - 2, whole_number("groups", groups, 1, 2**31)
    has_axes = 1 <= axes <= 3 and features.ndim - axes in (1, 2) and features.size and filters.size
    if not has_axes or features.shape[-axes - 1] != filters.shape[1] * groups or len(filters) % groups:
        raise InputError(
            "x must be ([images,] channels, height, width) and weight (filters, channels / groups, rows, columns), "
            "or have one axis more or less, with no empty axis and as many filters in each group, "
            f"not {features.shape} and {filters.shape} with groups={groups}."
        )
    strides, dilations = _for_each_axis("stride", stride, 1, axes), _for_each_axis("dilation", dilation, 1, axes)
    borders = _for_each_axis("padding", padding, 0, axes)
    batch, (channels, *sides) = features.shape[: -axes - 1], features.shape[-axes - 1 :]
    reach = [(size - 1) * step + 1 for size, step in zip(filters.shape[2:], dilations, strict=True)]
    shape = math.prod(batch), channels, *(side + 2 * border for side, border in zip(sides, borders, strict=True))
    pixels = shape[0], *((side - size) // step + 1 for side, size, step in zip(shape[2:], reach, strides, strict=True))
    if min(pixels) < 1:
        raise InputError(f"A {_sides(reach)} filter does not fit {_sides(sides)} with padding {padding}.")
    m, k, n = math.prod(pixels), math.prod(filters.shape[1:]), len(filters) // groups
    require_size(shape, "x, with its padding,")
    require_extents(m, k, n, groups)

    features, rows = _finite(features.reshape(-1, channels, *sides), filters.reshape(groups, n, k), k)
    bordered = np.pad(features, [(border, border) for border in (0, 0, *borders)])
    by_group = bordered.reshape(shape[0], groups, -1, *shape[2:])
    patches: Any = sliding_window_view(by_group, reach, tuple(range(3, 3 + axes)))
    patches = patches[..., *(slice(None, None, step) for step in (*strides, *dilations))]

    def dense_rows(group: int, span: slice) -> Array:
        image, *corner = np.unravel_index(np.arange(*span.indices(m)), pixels)
        return np.asarray(patches[image, group, :, *corner].reshape(-1, k))

    def arrange(product: Array) -> Array:
        by_image = product.reshape(groups, shape[0], -1, n).transpose(1, 0, 3, 2)
        return by_image.reshape(*batch, groups * n, *pixels[1:])

    lowered, windows = im2col(_float32(bordered), groups, filters.shape[2:], strides, dilations)
    return Workload(
        groups,
        m,
        k,
        n,
        lowered,
        encode(_float32(rows)),
        dense_rows=dense_rows,
        dense_b=rows.swapaxes(1, 2),
        arrange=arrange,
        a_elements=features.size,
        a_bytes=features.size // 8 + int(np.count_nonzero(_float32(features))) * VALUE_BYTES,
        windows=windows,
    )
