"""Tensors to and from the host, and between layouts and memories."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tiletwin._arrays import Array, as_array
from tiletwin._errors import NotModelledError
from tiletwin.ttnn._call import label, operation
from tiletwin.ttnn._device import MeshDevice
from tiletwin.ttnn._elementwise import typecast
from tiletwin.ttnn._memory import DRAM_MEMORY_CONFIG, MemoryConfig
from tiletwin.ttnn._refusals import require
from tiletwin.ttnn._tensor import Tensor, stored
from tiletwin.ttnn._types import (
    BLOCK_FORMATS,
    FULL_TILE,
    INTEGERS,
    ROW_MAJOR_LAYOUT,
    TILE_LAYOUT,
    DataType,
    Layout,
    Tile,
    bfloat4_b,
    bfloat8_b,
    bfloat16,
    float32,
)

__all__ = [
    *("ConcatMeshToTensor", "ReplicateTensorToMesh", "ShardTensorToMesh", "as_tensor", "clone", "deallocate"),
    *("fill_implicit_tile_padding", "from_device", "from_torch", "full", "get_device_tensors", "get_memory_config"),
    *("interleaved_to_sharded", "is_sharded", "is_tensor_storage_on_device", "ones", "reallocate"),
    *("sharded_to_interleaved", "tilize", "to_device", "to_dtype", "to_layout", "to_memory_config", "to_torch"),
    *("untilize", "zeros"),
]


class ReplicateTensorToMesh:
    """On a mesh of one chip, every way to spread or gather a tensor leaves it whole."""

    def __init__(self, mesh_device: MeshDevice, dim: int | None = None) -> None:
        self.mesh_device, self.dim = mesh_device, dim


ShardTensorToMesh = ConcatMeshToTensor = ReplicateTensorToMesh


_PLAIN_FLOATS = {"bfloat16": bfloat16, "float32": float32}
_KEPT_ON_HOST = ("int32", "uint32", "uint16", "uint8", "bool")
"""The device takes no such data. The host first gives any other the format that was asked for."""


@functools.partial(operation, name="from_torch")
def _converted_on_device(by_host: Tensor, values: Array, pad_value: float) -> Tensor:
    """With a mapper, ttnn sends rows in the data's own format, and tilizes and typecasts them on the device."""
    if values.dtype.name in _KEPT_ON_HOST:
        return by_host
    own = by_host.dtype if by_host.is_sharded() else _PLAIN_FLOATS.get(values.dtype.name, by_host.dtype)
    sent = by_host._with(stored(values, own), dtype=own, layout=ROW_MAJOR_LAYOUT)
    if sent.dtype is not by_host.dtype:
        sent = typecast(to_layout(sent, TILE_LAYOUT, pad_value=pad_value), by_host.dtype)
    result = to_layout(sent, by_host.layout, pad_value=pad_value)
    if result._values.tobytes() != by_host._values.tobytes():
        label(
            "with a mesh_mapper the device converts if it has room, by ttnn's source, and the host's bits would differ"
        )
    return by_host._with(result._values)


def from_torch(
    tensor: Any,
    dtype: DataType | None = None,
    *,
    tile: Tile | None = None,
    pad_value: float | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
    mesh_mapper: ReplicateTensorToMesh | None = None,
    cq_id: object = None,
    preserve_nan_values: bool = False,
    **others: object,
) -> Tensor | None:
    """A copy of a torch tensor or a NumPy array, rounded as ttnn's host rounds. None stays None.

    With a `mesh_mapper` and a device, the device converts to bfloat16 or float32 instead.
    """
    for key in filter(others.get, others):
        raise NotModelledError(f"{key} is not modelled for ttnn.from_torch.")
    if tensor is None:
        return None
    by_host = Tensor(tensor, dtype, device, layout, memory_config, tile, pad_value=pad_value)
    # Only full tiles of plain floats can be made on the device, and a caller who cares for NaN keeps it from trying.
    can_convert = (
        device and by_host.dtype in _PLAIN_FLOATS.values() and by_host.tile == FULL_TILE and by_host.logical_volume()
    )
    if mesh_mapper is None or preserve_nan_values or not can_convert:
        return by_host
    return _converted_on_device(by_host, as_array(tensor, "The tensor"), pad_value or 0)


def as_tensor(
    tensor: Any,
    dtype: DataType | None = None,
    *,
    preprocess: Callable[[Any], Any] | None = None,
    cache_file_name: object = None,
    **keywords: Any,
) -> Tensor | None:
    """`from_torch`, after `preprocess`. No cache file is read or written."""
    require(tensor is not None, "ttnn's cache files are not modelled, so as_tensor needs the tensor itself.")
    return from_torch(preprocess(tensor) if preprocess else tensor, dtype, **keywords)


def to_torch(
    tensor: Tensor,
    dtype: Any = None,
    *,
    torch_rank: int | None = None,
    mesh_composer: object = None,
    device: object = None,
    cq_id: object = None,
) -> Any:
    """A copy, in which the block formats are float32. `torch_rank` drops leading axes of length 1."""
    result = tensor.to_torch()
    if torch_rank is not None and (extra := result.ndim - torch_rank) > 0:
        require(set(result.shape[:extra]) == {1}, f"{tensor.shape} cannot be squeezed to rank {torch_rank}.")
        result = result.reshape(result.shape[extra:])
    return result if dtype is None else result.to(dtype)


def full(
    shape: Sequence[int],
    fill_value: float,
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    """A tensor of one value, by default in bfloat16."""
    values = np.full(tuple(shape), fill_value, np.int64 if dtype in INTEGERS else np.float32)
    return Tensor(values, dtype or bfloat16, device, layout, memory_config)


def zeros(shape: Sequence[int], *arguments: Any, **keywords: Any) -> Tensor:
    """`full` of 0."""
    return full(shape, 0, *arguments, **keywords)


def ones(shape: Sequence[int], *arguments: Any, **keywords: Any) -> Tensor:
    """`full` of 1."""
    return full(shape, 1, *arguments, **keywords)


@operation
def to_device(tensor: Tensor, device: MeshDevice, memory_config: MemoryConfig | None = None) -> Tensor:
    """A copy on the device. A tensor that is there already stays where it is."""
    if tensor.device() is device:
        return tensor._with(tensor._values)
    return tensor._with(tensor.to_numpy(), device=device, memory=memory_config or DRAM_MEMORY_CONFIG)


@operation
def from_device(tensor: Tensor, blocking: bool = True) -> Tensor:
    """A copy on the host."""
    return tensor._with(tensor.to_numpy(), device=None)


def through_dst(x: Tensor) -> Tensor:
    """As a core repacks it row by row: bfloat8_b becomes bf16, and bf16 loses -0, subnormals and NaNs."""
    require(x.dtype is not bfloat4_b, "ttnn cannot take bfloat4_b out of its tiles. Typecast it to bfloat16 first.")
    if x.dtype not in (bfloat16, bfloat8_b):
        return x._with(x.to_numpy(), padding=0)
    return x._with(stored(x._values, bfloat16, by_packer=True), dtype=bfloat16, padding=0)


@operation
def to_layout(
    tensor: Tensor,
    layout: Layout,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    pad_value: float = 0,
) -> Tensor:
    """Tiles or rows. On the device bfloat8_b's rows are bfloat16, and tiles may be packed to `dtype`."""
    memory = memory_config or tensor.memory_config()
    if layout is tensor.layout:
        return tensor._with(tensor._values, memory=memory)
    if tensor.device():
        result = through_dst(tensor)
    else:
        require(tensor.dtype not in BLOCK_FORMATS, f"On the host, {tensor.dtype.name} needs TILE_LAYOUT.")
        result = tensor._with(tensor.to_numpy())
    result = result._with(result._values, layout=layout, memory=memory, padding=pad_value)
    require(dtype in (None, result.dtype) or layout is TILE_LAYOUT, "Only a change to TILE_LAYOUT can change dtype.")
    return _packed_to(result, dtype)


def _packed_to(x: Tensor, dtype: DataType | None) -> Tensor:
    """A change of format on the way, which is the packer's alone and not `typecast`'s kernel."""
    if dtype in (None, x.dtype):
        return x
    if x.device():
        label("a change of dtype is modelled only in typecast")
    return typecast(x, dtype)


@operation
def tilize(input_tensor: Tensor, *, dtype: DataType | None = None) -> Tensor:
    """`to_layout` with TILE_LAYOUT."""
    return to_layout(input_tensor, TILE_LAYOUT, dtype)


@operation
def untilize(input_tensor: Tensor) -> Tensor:
    """`to_layout` with ROW_MAJOR_LAYOUT."""
    return to_layout(input_tensor, ROW_MAJOR_LAYOUT)


@operation
def to_dtype(tensor: Tensor, dtype: DataType) -> Tensor:
    """The host's conversion."""
    require(not tensor.device(), "to_dtype takes a tensor on the host. Use typecast on the device.")
    return typecast(tensor, dtype)


@operation
def to_memory_config(tensor: Tensor, memory_config: MemoryConfig, dtype: DataType | None = None) -> Tensor:
    """The same values in another memory."""
    values = tensor._values if memory_config == tensor.memory_config() else tensor.to_numpy()
    return _packed_to(tensor._with(values, memory=memory_config), dtype)


@operation
def sharded_to_interleaved(
    input_tensor: Tensor, memory_config: MemoryConfig | None = None, output_dtype: DataType | None = None
) -> Tensor:
    """`to_memory_config`, by default to DRAM."""
    return to_memory_config(input_tensor, memory_config or DRAM_MEMORY_CONFIG, output_dtype)


interleaved_to_sharded = sharded_to_interleaved


@operation
def clone(input: Tensor, *, dtype: DataType | None = None, compute_kernel_config: object = None) -> Tensor:
    """A copy."""
    return _packed_to(input._with(input.to_numpy()), dtype)


@operation
def reallocate(tensor: Tensor) -> Tensor:
    """The same values. No memory is modelled, so nothing moves."""
    return tensor._with(tensor._values)


@operation
def fill_implicit_tile_padding(input_tensor: Tensor, fill_value: float) -> Tensor:
    """Sets what lies in the tiles beyond the shape. A block format gives a new tensor, whose last blocks share it."""
    x = input_tensor
    if x.dtype in BLOCK_FORMATS:
        return x._with(stored(x._values, x.dtype, fill_value, by_packer=True), padding=fill_value)
    x._holding = x._with(x._values, padding=fill_value)._holding
    return x


def get_device_tensors(tensor: Tensor) -> list[Tensor]:
    """Its part on each chip, of which there is one."""
    return [tensor]


def is_tensor_storage_on_device(tensor: Tensor) -> bool:
    """Whether it is on the device."""
    return tensor.device() is not None


deallocate, get_memory_config, is_sharded = Tensor.deallocate, Tensor.memory_config, Tensor.is_sharded
