"""ttnn's tensor: the values that memory would hold, and where and how it would hold them."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from tiletwin._arrays import Array, as_array, padded
from tiletwin._extras import import_extra
from tiletwin._formats.catalogue import BF16
from tiletwin._formats.tile_formats import FACE, find_tile_format
from tiletwin._units.tensix.convert import from_host, pack
from tiletwin.ttnn._device import MeshDevice
from tiletwin.ttnn._memory import DRAM_MEMORY_CONFIG, MemoryConfig
from tiletwin.ttnn._refusals import missing, require
from tiletwin.ttnn._types import (
    BLOCK_FORMATS,
    FULL_TILE,
    INTEGERS,
    ROW_MAJOR_LAYOUT,
    TILE_LAYOUT,
    DataType,
    Layout,
    Shape,
    StorageType,
    Tile,
    bfloat16,
    float32,
    shares_with_padding,
    uint8,
    uint16,
    uint32,
)

__all__ = ["Tensor"]

_USUAL_TYPES = {
    **{"float32": float32, "float64": float32, "bfloat16": bfloat16, "float16": bfloat16},
    **{"int64": uint32, "uint64": uint32, "int16": uint16, "bool": uint8},
    **{kind.value: kind for kind in INTEGERS},
}


def stored(values: Array, dtype: DataType, padding: float | None = 0, by_packer: bool = False) -> Array:
    """A new array of what memory holds, after the host's conversion or else the packer's from a bf16 Dst."""
    if dtype in INTEGERS:
        with np.errstate(invalid="ignore"):
            return values.astype(np.int64).astype(dtype.value, order="C")
    fmt, whole = find_tile_format(dtype.value), np.atleast_1d(values)
    if padding and shares_with_padding(dtype, values.shape):
        whole = padded(whole, -1, FACE, padding)
    if whole.size:
        whole = pack(whole, BF16, fmt, precise=True) if by_packer else from_host(whole, fmt)
    result = whole[..., : (1, *values.shape)[-1]].reshape(values.shape)
    return result.astype(np.float32, order="C", copy=np.may_share_memory(result, values))


@dataclass(frozen=True)
class Holding:
    """All that a tensor has besides its values."""

    dtype: DataType
    layout: Layout
    device: MeshDevice | None
    memory: MemoryConfig
    tile: Tile
    padding: float | None
    """What fills the tiles beyond the shape. None after an op that left other values there."""


def _method(name: str, swapped: bool = False) -> Callable[..., Any]:
    """The package's function of this name. Those import this module, so it is found when it is called."""

    def method(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
        operands = (*arguments, self) if swapped else (self, *arguments)
        return getattr(importlib.import_module(__package__), name)(*operands, **keywords)

    return method


class Tensor:
    """Made by `from_torch`, or from a torch tensor or a NumPy array, or as `Tensor(values, shape, dtype, layout)`.

    `approximate` is tiletwin's own: the reasons why this tensor's bits may differ from a card's, through all the calls
    that led to it. It is empty for an exact one.
    """

    approximate: tuple[str, ...] = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators here

    def __init__(self, tensor: Any, *arguments: Any, **keywords: Any) -> None:
        if arguments and isinstance(arguments[0], Sequence):
            tensor, arguments = np.reshape(np.array(tensor, np.float32), arguments[0]), arguments[1:]
        kinds = {
            DataType: "data_type",
            Layout: "layout",
            MeshDevice: "device",
            MemoryConfig: "mem_config",
            Tile: "tile",
        }
        self._load(tensor, **{kinds[type(x)]: x for x in arguments if x is not None}, **keywords)

    def _load(
        self,
        tensor: Any,
        data_type: DataType | None = None,
        device: MeshDevice | None = None,
        layout: Layout | None = None,
        mem_config: MemoryConfig | None = None,
        tile: Tile | None = None,
        pad_value: float | None = None,
    ) -> None:
        values, memory = as_array(tensor, "The tensor"), mem_config or DRAM_MEMORY_CONFIG
        dtype = data_type or _USUAL_TYPES.get(values.dtype.name)
        require(isinstance(dtype, DataType), f"Give a dtype such as ttnn.bfloat16 for these {values.dtype} values.")
        assert dtype
        if dtype in BLOCK_FORMATS:
            require(layout is not ROW_MAJOR_LAYOUT, f"{dtype.name} needs TILE_LAYOUT.")
            layout = TILE_LAYOUT
            if values.dtype.name in ("float64", "float16", "int64", "int16") or memory.is_sharded():
                values = stored(values, bfloat16)  # the host takes these through bf16, and so rounds twice
        self._array: Array | None = stored(values, dtype, pad_value)
        self._holding = Holding(dtype, layout or ROW_MAJOR_LAYOUT, device, memory, tile or FULL_TILE, pad_value or 0)

    def _with(self, values: Array, **changes: Any) -> Tensor:
        """Another tensor, which takes `values` as they are."""
        other = object.__new__(Tensor)
        other._array, other._holding = values, replace(self._holding, **changes) if changes else self._holding
        other.approximate = self.approximate
        return other

    @property
    def _values(self) -> Array:
        require(self._array is not None, "The tensor has been deallocated.")
        return self._array  # type: ignore[return-value]

    @property
    def shape(self) -> Shape:
        return Shape(self._values.shape)

    @property
    def padded_shape(self) -> Shape:
        if self.layout is ROW_MAJOR_LAYOUT:
            return self.shape
        *batch, rows, columns = (1, 1, *self.shape)
        sides = (length + -length % side for length, side in zip((rows, columns), self.tile.tile_shape, strict=True))
        return Shape([*batch[2:], *sides])

    @property
    def dtype(self) -> DataType:
        return self._holding.dtype

    @property
    def layout(self) -> Layout:
        return self._holding.layout

    @property
    def tile(self) -> Tile:
        return self._holding.tile

    def get_dtype(self) -> DataType:
        return self.dtype

    def get_layout(self) -> Layout:
        return self.layout

    def get_tile(self) -> Tile:
        return self.tile

    def device(self) -> MeshDevice | None:
        return self._holding.device

    def memory_config(self) -> MemoryConfig:
        return self._holding.memory

    def storage_type(self) -> StorageType:
        return StorageType.DEVICE if self.device() else StorageType.HOST

    def is_sharded(self) -> bool:
        return self._holding.memory.is_sharded()

    def is_allocated(self) -> bool:
        return self._array is not None

    def deallocate(self, force: bool = True) -> None:
        self._array = None

    def volume(self) -> int:
        """With the padding."""
        return math.prod(self.padded_shape)

    def logical_volume(self) -> int:
        return self._values.size

    def to(self, target: Layout | MeshDevice, mem_config: MemoryConfig | None = None, cq_id: object = None) -> Tensor:
        """`to_layout` or `to_device`."""
        moved: Tensor = self._to_layout(target) if isinstance(target, Layout) else self._to_device(target, mem_config)
        return moved

    def to_numpy(self) -> Array:
        """A copy, in which every float format is float32."""
        return self._values.copy()

    def to_torch(self, mesh_composer: object = None) -> Any:
        """A copy, in which the block formats are float32."""
        torch = import_extra("torch", "torch", "to_torch")
        if self.dtype is not bfloat16:
            return torch.from_numpy(self.to_numpy())
        codes = np.array(self._values.view(np.int32) >> 16, np.int16)  # a conversion would change NaNs
        return torch.from_numpy(codes).view(torch.bfloat16)

    def to_list(self) -> Any:
        return self._values.tolist()

    def item(self) -> Any:
        require(self._values.size == 1, f"item() needs one element, but the shape is {self.shape}.")
        return self._values.item()

    def reshape(self, *shape: Any) -> Tensor:
        reshaped: Tensor = self._reshape(shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape)
        return reshaped

    _to_layout, _to_device, _reshape, cpu = map(_method, ("to_layout", "to_device", "reshape", "from_device"))
    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("multiply")
    __sub__, __rsub__ = _method("subtract"), _method("subtract", swapped=True)
    __truediv__, __rtruediv__, __matmul__, __getitem__ = map(_method, ("divide", "rdiv", "matmul", "_subscript"))
    __eq__, __ne__, __gt__, __ge__, __lt__, __le__ = map(_method, ("eq", "ne", "gt", "ge", "lt", "le"))
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        missing(f"ttnn.Tensor.{name}")

    def __repr__(self) -> str:
        if self._array is None:
            return "ttnn.Tensor(<deallocated>)"
        values = np.array2string(self._array, separator=", ", prefix="ttnn.Tensor(", threshold=64, edgeitems=2)
        label = f", approximate={self.approximate}" * bool(self.approximate)
        return f"ttnn.Tensor({values}, shape={self.shape}, dtype={self.dtype}, layout={self.layout}{label})"
