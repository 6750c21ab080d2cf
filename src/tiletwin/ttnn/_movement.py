"""Ops that only move values. A block format is packed again wherever its values get new neighbours."""

import builtins
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.tile_formats import TILE
from tiletwin.ttnn._call import label, operation
from tiletwin.ttnn._elementwise import typecast
from tiletwin.ttnn._refusals import RefusedCallError, require
from tiletwin.ttnn._tensor import Tensor, stored
from tiletwin.ttnn._transfer import through_dst, to_layout
from tiletwin.ttnn._types import (
    BLOCK_FORMATS,
    INTEGERS,
    TILE_LAYOUT,
    DataType,
    Layout,
    bfloat16,
    shares_with_padding,
)

__all__ = [
    *("concat", "embedding", "permute", "repeat", "reshape", "slice", "squeeze", "transpose", "unsqueeze"),
    "unsqueeze_to_4D",
]


@contextmanager
def _checked(x: Tensor) -> Iterator[Array]:
    """NumPy checks the axes and lengths, but ttnn's errors are RuntimeErrors."""
    values = x._values
    try:
        yield values
    except (ValueError, IndexError) as error:
        raise RefusedCallError(f"For a tensor of {x.shape}: {error}") from None


def _repacked(x: Tensor, values: Array, padding: float | None) -> Tensor:
    if x.dtype not in BLOCK_FORMATS:
        return x._with(values.copy(), padding=padding)
    if padding is None and shares_with_padding(x.dtype, values.shape):
        label("the last values of each row share an exponent with padding that an earlier op filled")
    return x._with(stored(values, x.dtype, padding, by_packer=x.device() is not None), padding=padding)


def _is_tiled_on_device(x: Tensor) -> bool:
    return x.layout is TILE_LAYOUT and x.device() is not None


@operation
def reshape(
    input_tensor: Tensor,
    shape: Sequence[int],
    padded_shape: Sequence[int] | None = None,
    pad_value: float | None = None,
) -> Tensor:
    """One length may be -1. With `padded_shape`, it is a view of the first `shape` values of each padded axis."""
    x = input_tensor
    with _checked(x) as values:
        if padded_shape is not None and values.size != np.prod(shape):
            return x._with(values.reshape(tuple(padded_shape))[tuple(map(builtins.slice, shape))], padding=None)
        result = values.reshape(tuple(shape))
    (rows, columns), (new_rows, new_columns) = ((1, 1, *array.shape)[-2:] for array in (values, result))
    keeps_tiles = x.layout is not TILE_LAYOUT or rows == new_rows or rows % TILE == new_rows % TILE == 0
    if columns == new_columns and keeps_tiles:
        return x._with(result)
    return _repacked(x, result, 0 if pad_value is None and x.dtype in BLOCK_FORMATS else pad_value)


@operation
def squeeze(input_tensor: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Without these axes, or without any, where their length is 1."""
    with _checked(input_tensor) as values:
        axes = range(values.ndim) if dim is None else np.atleast_1d(dim)
        shape = values.squeeze(tuple(axis for axis in axes if values.shape[axis] == 1)).shape
    return reshape(input_tensor, shape)


@operation
def unsqueeze(input_tensor: Tensor, dim: int) -> Tensor:
    """With a new axis of length 1."""
    with _checked(input_tensor) as values:
        shape = np.expand_dims(values, dim).shape
    return reshape(input_tensor, shape)


@operation
def unsqueeze_to_4D(tensor: Tensor) -> Tensor:
    """With leading axes of length 1, up to four axes."""
    return reshape(tensor, (1,) * (4 - tensor.shape.rank) + tensor.shape)


@operation
def permute(input_tensor: Tensor, dims: Sequence[int], pad_value: float = 0) -> Tensor:
    """The axes in this order."""
    x = input_tensor
    with _checked(x) as values:
        result = values.transpose(tuple(dims))
    order = [axis % values.ndim for axis in dims]
    if x.dtype is bfloat16 and x.device() and order and order[-1] != values.ndim - 1:
        result = through_dst(x)._values.transpose(order)
    keeps_padding = sorted(order[-2:]) == list(range(values.ndim))[-2:]
    is_padded = any(length % TILE for length in values.shape[-2:])
    return _repacked(x, result, x._holding.padding if keeps_padding and is_padded else pad_value)


@operation
def transpose(input_tensor: Tensor, dim1: int, dim2: int, pad_value: float = 0) -> Tensor:
    """With two axes swapped."""
    with _checked(input_tensor) as values:
        order = list(range(values.ndim))
        order[dim1], order[dim2] = order[dim2], order[dim1]
    return permute(input_tensor, order, pad_value)


@operation
def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joined along an axis. Where tiles have to be cut for that, bfloat8_b comes back as bfloat16."""
    require(tensors, "concat needs a tensor.")
    require(len({(x.dtype, x.layout) for x in tensors}) == 1, "concat needs tensors of one dtype and layout.")
    with _checked(tensors[0]) as values:
        result = tensors[0]._with(np.concatenate([x._values for x in tensors], dim))
    axis = dim % values.ndim - values.ndim
    if _is_tiled_on_device(result) and axis >= -2 and (values.ndim == 1 or any(x.shape[axis] % TILE for x in tensors)):
        return through_dst(result)
    paddings = {x._holding.padding for x in tensors}
    return (
        _repacked(result, result._values, paddings.pop())
        if len(paddings) == 1
        else result._with(result._values, padding=None)
    )


@operation
def repeat(input_tensor: Tensor, repeat_dims: Sequence[int]) -> Tensor:
    """Tiled so many times along each axis."""
    with _checked(input_tensor) as values:
        return _repacked(input_tensor, np.tile(values, tuple(repeat_dims)), 0)


@operation
def slice(
    input_tensor: Tensor,
    slice_start: Sequence[int],
    slice_end: Sequence[int],
    slice_step: Sequence[int] | None = None,
) -> Tensor:
    """A copy of a part. If it has steps or starts inside a tile, bfloat8_b comes back as bfloat16."""
    x, steps = input_tensor, slice_step or [1] * len(slice_start)
    require(len(slice_start) == len(slice_end) == len(steps) == x.shape.rank, f"slice needs {x.shape.rank} axes.")
    require(min(steps, default=1) > 0, "A slice's steps must be positive.")
    parts = tuple(map(builtins.slice, slice_start, slice_end, steps))
    starts = [part.indices(length)[0] for part, length in zip(parts, x.shape, strict=True)]
    result = x._with(np.array(x._values[parts]))
    if result.shape == x.shape:
        return result
    if _is_tiled_on_device(x) and (len(parts) == 1 or max(steps) > 1 or any(start % TILE for start in starts[-2:])):
        return through_dst(result)
    cuts_tiles = any(new != old and new % TILE for new, old in zip(result.shape[-2:], x.shape[-2:], strict=True))
    return result._with(result._values, padding=None) if cuts_tiles else result


def subscript(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, for integers, slices and an ellipsis."""
    given = list(index) if isinstance(index, tuple) else [index]
    if not all(item is ... or isinstance(item, int | np.integer | builtins.slice) for item in given):
        raise TypeError(f"A ttnn tensor takes integers, slices and ... as its index, not {index!r}.")
    shape = np.shape(x._values[index])
    at = given.index(...) if ... in given else len(given)
    given[at : at + 1] = [builtins.slice(None)] * (x.shape.rank - len(given) + (... in given))
    parts = [item if isinstance(item, builtins.slice) else builtins.slice(item, item + 1 or None) for item in given]
    bounds = (part.indices(length) for part, length in zip(parts, x.shape, strict=True))
    return reshape(slice(x, *zip(*bounds, strict=True)), shape) if parts else x


@operation
def embedding(
    input_tensor: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    layout: Layout | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """The rows of `weight` that the indices name, in the weight's layout unless `layout` is given."""
    indices, table = input_tensor._values, through_dst(weight) if weight.layout is TILE_LAYOUT else weight
    require(input_tensor.dtype in (*INTEGERS, bfloat16), "embedding takes indices in uint32 or bfloat16.")
    rows = table._values.reshape(-1, weight.shape[-1])
    require(((indices >= 0) & (indices < len(rows))).all(), f"An index lies outside the table's {len(rows)} rows.")
    indices = indices.reshape(len(indices), -1) if indices.ndim > 1 else indices
    found = table._with(rows[indices.astype(np.intp)], layout=Layout.ROW_MAJOR, memory=input_tensor.memory_config())
    result = to_layout(found, layout or weight.layout)
    if dtype in (None, result.dtype):
        return result
    require(result.layout is TILE_LAYOUT, "embedding can change dtype only in TILE_LAYOUT.")
    return typecast(result, dtype)
