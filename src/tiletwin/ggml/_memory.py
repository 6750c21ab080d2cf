"""The device's memory. Its addresses lead nowhere: each tensor that owns some has a store of its own."""

import bisect
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16, FP32
from tiletwin._models.weights import WeightForms
from tiletwin.ggml import _tiled
from tiletwin.ggml._library import ElementType
from tiletwin.ggml._tensors import FLOATS, INDICES, Node, View

_WORDS: dict[int, np.dtype[Any]] = {2: np.dtype(np.uint16), 4: np.dtype(np.uint32)}


class Rows:
    """Bytes in GGML's own layout: everything on a GPU, and on Tensix indices and the weights' originals."""

    def __init__(self, element: ElementType, shape: tuple[int, ...], byte_count: int) -> None:
        self.type, self.shape = element, shape
        self._bytes = np.zeros(byte_count, np.uint8)
        self._dtype = FLOATS.get(element.name) or INDICES.get(element.name) or np.dtype(f"V{element.size}")
        self.forms = WeightForms()

    def _strided(self, view: View) -> Array:
        size = self.type.size
        return np.ndarray(view.shape, self._dtype, self._bytes, view.offset * size, [x * size for x in view.strides])

    def blocks(self, view: View) -> Array:
        """The bytes of each block, along a further axis."""
        return self._strided(view)[..., None].view(np.uint8)

    def read(self, view: View, rows: tuple[Array, ...] = ()) -> Array:
        """Float32, or the integers of an index. `rows` picks some by their first three indices."""
        blocks = self._strided(view)[rows]
        if self.type.name == "F32" or self.type.name in INDICES:
            return blocks
        if self.type.name == "BF16":
            return blocks.astype(np.float32)
        blocks = np.ascontiguousarray(blocks)
        values = np.empty((*blocks.shape[:-1], blocks.shape[-1] * self.type.block), np.float32)
        self.type.to_float(blocks.ctypes.data, values.ctypes.data, values.size)
        return values

    def write(self, view: View, values: Array, rows: tuple[Array, ...] = ()) -> None:
        self.forms.clear()
        if self.type.block > 1:
            floats = np.ascontiguousarray(values, np.float32)
            values = np.empty((*floats.shape[:-1], floats.shape[-1] // self.type.block), self._dtype)
            self.type.from_float(floats.ctypes.data, values.ctypes.data, floats.size)
        with np.errstate(over="ignore"):
            self._strided(view)[rows] = values

    def get(self, start: int, size: int) -> Array:
        return self._bytes[start : start + size]

    def set(self, start: int, data: Array) -> None:
        self.forms.clear()
        self._bytes[start : start + len(data)] = data


class Tiles:
    """A Tensix tensor, as `tiletwin.tiles` lays it out, in bf16 or fp32."""

    def __init__(self, shape: tuple[int, ...], element: ElementType, is_bf16: bool) -> None:
        self.type, self.shape, self.is_bf16 = element, shape, is_bf16
        self._format, self._dtype = BF16 if is_bf16 else FP32, FLOATS[element.name]
        self.tiles = np.zeros(_tiled.tiled_size(shape), _WORDS[self._format.storage.itemsize])

    def _move(self, view: View, values: Array, rows: tuple[Array, ...], is_write: bool) -> bool:
        starts = _starts_at(view, rows) if rows else _tiled.starts_of(view)
        words = np.ndarray((len(starts), view.shape[3]), _WORDS[values.itemsize], values)
        return _tiled.move(self.tiles, self.shape[2], self.shape[3], starts, view.strides[3], words, is_write)  # type: ignore[no-any-return]

    def read(self, view: View, rows: tuple[Array, ...] = ()) -> Array:
        values = np.empty((*np.broadcast(*rows).shape, view.shape[3]) if rows else view.shape, self._format.storage)
        self._move(view, values, rows, is_write=False)
        return values

    def write(self, view: View, values: Array, rows: tuple[Array, ...] = ()) -> None:
        if not self.is_bf16:
            with np.errstate(over="ignore"):
                values = values.astype(self._dtype, copy=False).astype(np.float32, copy=False)
        elif values.dtype not in (FP32.storage, BF16.storage):
            values = cast(values, BF16)
        values = values if values.flags.carray else values.copy()
        if self._move(view, values, rows, is_write=True):  # most have been rounded already
            self._move(view, cast(values, BF16), rows, is_write=True)

    def _span(self, start: int, size: int) -> View:
        return View((1, 1, 1, size // self.type.size), (0, 0, 0, 1), start // self.type.size)

    def get(self, start: int, size: int) -> Array:
        with np.errstate(over="ignore"):
            return self.read(self._span(start, size)).astype(self._dtype, copy=False).reshape(-1).view(np.uint8)

    def set(self, start: int, data: Array) -> None:
        self.write(self._span(start, len(data)), data.view(self._dtype).astype(np.float32))


def _starts_at(view: View, rows: tuple[Array, ...]) -> Array:
    return np.ravel(view.offset + sum(index * stride for index, stride in zip(rows, view.strides, strict=False)))


Store = Rows | Tiles


class Owner:
    """What it takes to find or make the store of a tensor that owns its memory."""

    def __init__(self, node: Node, has_tiles: bool, is_bf16: bool) -> None:
        self.start, self.type, self.byte_count = node.raw.data, node.type, node.byte_count
        self.shape = node.stored_shape
        self.is_weight = node.is_weight
        self.is_tiled = has_tiles and node.type.name in FLOATS and not self.is_weight
        self.is_bf16, self.layout = is_bf16, (self.shape, self.type, is_bf16)

    def new_store(self) -> Store:
        if self.is_tiled:
            return Tiles(*self.layout)
        return Rows(self.type, self.shape, self.byte_count)


class DeviceBuffer:
    def __init__(self, base: int, size: int) -> None:
        self.base, self.size = base, size
        self.clear(0)

    def clear(self, byte: int) -> None:
        self._fill = byte
        self._starts: list[int] = []
        self._stores: dict[int, tuple[int, Store]] = {}

    def store(self, owner: Owner) -> Store:
        end, store = self._stores.get(owner.start, (0, None))
        is_too_short = end < owner.start + owner.byte_count
        if store is None or is_too_short or store.shape != owner.shape or store.type is not owner.type:
            store = self.renew(owner)
            if self._fill:
                store.set(0, np.full(owner.byte_count, self._fill, np.uint8))
        return store

    def renew(self, owner: Owner) -> Store:
        """GGML reuses addresses, so a new store ends those that it overlaps."""
        if not owner.byte_count:  # it shares its address with the next tensor
            return owner.new_store()
        start, end, starts = owner.start, owner.start + owner.byte_count, self._starts
        its_end, store = self._stores.get(start, (0, None))
        if isinstance(store, Tiles) and its_end == end and (store.shape, store.type, store.is_bf16) == owner.layout:
            return store
        first, last = bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)
        if first and self._stores[starts[first - 1]][0] > start:
            first -= 1
        for overlapped in starts[first:last]:
            del self._stores[overlapped]
        starts[first:last] = [start]
        store = owner.new_store()
        self._stores[start] = end, store
        return store
