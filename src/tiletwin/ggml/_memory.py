"""The device's memory. Its addresses lead nowhere: each tensor that owns some has a store of its own."""

import bisect
import copy
import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16, FP32
from tiletwin._models.weights import WeightForms
from tiletwin._recording import as_one_step, strided
from tiletwin.ggml import _tiled
from tiletwin.ggml._library import ElementType
from tiletwin.ggml._mapping import FileSpan
from tiletwin.ggml._tensors import FLOATS, INDICES, Node, View

_WORDS: dict[int, np.dtype[Any]] = {2: np.dtype(np.uint16), 4: np.dtype(np.uint32)}
_FIRST = np.zeros(1, np.int64)


class Picked(NamedTuple):
    """The rows of a view that GET_ROWS or SET_ROWS names."""

    indices: Array
    outer: tuple[int, ...]
    """The lengths of the first two axes, over which the indices repeat."""

    def by_axis(self, view: View) -> tuple[Array, ...]:
        indices = self.indices
        if indices.view(f"u{indices.itemsize}").max() >= view.shape[2]:  # a negative one is then huge
            raise InputError(f"A row index lies outside the tensor's {view.shape[2]} rows.")
        if self.outer == (1, 1):
            return _FIRST, _FIRST, indices[0].astype(np.int64)
        first, second = np.arange(self.outer[0]).reshape(-1, 1, 1), np.arange(self.outer[1]).reshape(-1, 1)
        rows = indices[0, first[..., 0] % indices.shape[1], second[:, 0] % indices.shape[2]]
        return first, second, rows.astype(np.int64)


@functools.lru_cache(maxsize=4)
def _known_starts(view: View, outer: tuple[int, ...], data: bytes, dtype: Any, shape: tuple[int, ...]) -> Array:
    rows = Picked(np.frombuffer(data, dtype).reshape(shape), outer).by_axis(view)
    return np.ravel(view.offset + sum(index * stride for index, stride in zip(rows, view.strides, strict=False)))


@as_one_step
def _starts_at(view: View, indices: Array, outer: tuple[int, ...]) -> Array:
    """Every block of a model writes the same rows of its cache."""
    return _known_starts(view, outer, indices.tobytes(), indices.dtype, indices.shape)


@as_one_step
def _as_floats(element: ElementType, blocks: Array) -> Array:
    blocks = np.ascontiguousarray(blocks)
    values = np.empty((*blocks.shape[:-1], blocks.shape[-1] * element.block), np.float32)
    element.to_float(blocks.ctypes.data, values.ctypes.data, values.size)
    return values


class _Memory:
    memory: Array
    kind: Hashable
    """Stores of one kind can take each other's place in a replay."""
    version: object
    """A new one after each write from Python. A replay holds a weight's values for as long as this lasts."""

    @functools.cached_property
    def address(self) -> int:
        return self.memory.ctypes.data

    def holding(self, memory: Array) -> Self:
        other = copy.copy(self)
        other.memory = memory
        return other


class Rows(_Memory):
    """Bytes in GGML's own layout: everything on a GPU, and on Tensix indices and the weights' originals."""

    def __init__(self, element: ElementType, shape: tuple[int, ...], byte_count: int) -> None:
        self.type, self.shape = element, shape
        self.memory = np.zeros(byte_count, np.uint8)
        self._dtype = FLOATS.get(element.name) or INDICES.get(element.name) or np.dtype(f"V{element.size}")
        self.forms = WeightForms()
        self.kind, self.version = (element.name, shape, byte_count), object()
        self._span: FileSpan | None = None

    def _changed(self) -> None:
        self.forms.clear()
        self.version = object()
        if self._span:
            self._move_to(self.memory.copy(), None)

    def _move_to(self, memory: Array, span: FileSpan | None) -> None:
        self.memory, self.address, self._span = memory, memory.ctypes.data, span

    def leave_in(self, span: FileSpan) -> None:
        """Set the whole tensor to these bytes of a file. They are copied only if it is written to."""
        self._span = None
        self._changed()
        self._move_to(span.as_array(), span)

    def release(self) -> None:
        if self._span:
            self._span.release()

    def _strided(self, view: View) -> Array:
        size = self.type.size
        return strided(self.memory, view.shape, self._dtype, view.offset * size, [x * size for x in view.strides])

    def blocks(self, view: View) -> Array:
        """The bytes of each block, along a further axis."""
        return self._strided(view)[..., None].view(np.uint8)

    def set_blocks(self, view: View, blocks: Array) -> None:
        self._changed()
        self.blocks(view)[...] = blocks.reshape(*view.shape, -1)

    def read(self, view: View, rows: Picked | None = None) -> Array:
        """Float32, or the integers of an index."""
        blocks = self._strided(view)[rows.by_axis(view) if rows else ()]
        if self.type.name == "F32" or self.type.name in INDICES:
            return blocks
        if self.type.name == "BF16":
            return blocks.astype(np.float32)
        return _as_floats(self.type, blocks)

    def read_unwidened(self, view: View) -> Array:
        """As `read`, but 16-bit floats stay as they lie."""
        return self._strided(view) if self.type.name in FLOATS else self.read(view)

    def write(self, view: View, values: Array, rows: Picked | None = None) -> None:
        self._changed()
        if self.type.block > 1:
            floats = np.ascontiguousarray(values, np.float32)
            values = np.empty((*floats.shape[:-1], floats.shape[-1] // self.type.block), self._dtype)
            self.type.from_float(floats.ctypes.data, values.ctypes.data, floats.size)
        with np.errstate(over="ignore"):
            self._strided(view)[rows.by_axis(view) if rows else ()] = values

    def get(self, start: int, size: int) -> Array:
        return self.memory[start : start + size]

    def set(self, start: int, data: Array) -> None:
        self._changed()
        self.memory[start : start + len(data)] = data


class Tiles(_Memory):
    """A Tensix tensor, as `tiletwin.tiles` lays it out, in bf16 or fp32."""

    def __init__(self, shape: tuple[int, ...], element: ElementType, is_bf16: bool) -> None:
        self.type, self.shape, self.is_bf16 = element, shape, is_bf16
        self._format, self._dtype = BF16 if is_bf16 else FP32, FLOATS[element.name]
        self.memory = np.zeros(_tiled.tiled_size(shape), _WORDS[self._format.storage.itemsize])
        self.kind, self.version = (element.name, shape, self._format.name), object()

    def _starts(self, view: View, rows: Picked | None) -> Array:
        return _starts_at(view, *rows) if rows else _tiled.starts_of(view)

    def read(self, view: View, rows: Picked | None = None) -> Array:
        starts = self._starts(view, rows)
        words = np.empty((len(starts), view.shape[3]), self.memory.dtype, like=self.memory)
        _tiled.move(self.memory, self.shape, starts, view.strides[3], words, is_write=False)
        values = words.view(self._format.storage)
        return values.reshape(*rows.outer, -1, view.shape[3]) if rows else values.reshape(view.shape)

    def write(self, view: View, values: Array, rows: Picked | None = None) -> None:
        if not self.is_bf16:
            with np.errstate(over="ignore"):
                values = values.astype(self._dtype, copy=False).astype(np.float32, copy=False)
        elif values.dtype not in (FP32.storage, BF16.storage):
            values = cast(values, BF16)
        self.version = object()
        values, starts = values if values.flags.carray else values.copy(), self._starts(view, rows)
        words = _tiled.as_bf16(values) if values.itemsize > self.memory.itemsize else values.view(self.memory.dtype)
        _tiled.move(self.memory, self.shape, starts, view.strides[3], words.reshape(len(starts), view.shape[3]), True)

    def _span(self, start: int, size: int) -> View:
        return View((1, 1, 1, size // self.type.size), (0, 0, 0, 1), start // self.type.size)

    def get(self, start: int, size: int) -> Array:
        with np.errstate(over="ignore"):
            return self.read(self._span(start, size)).astype(self._dtype, copy=False).reshape(-1).view(np.uint8)

    def set(self, start: int, data: Array) -> None:
        self.write(self._span(start, len(data)), data.view(self._dtype).astype(np.float32))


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


class Aftermath(NamedTuple):
    """What a graph leaves behind in a buffer."""

    written: list[list[int]]
    """Ranges of addresses."""
    stores: dict[int, tuple[int, Store]]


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
        end, store = self._stores.get(owner.start, (0, None))
        is_same_place = end == owner.start + owner.byte_count
        if is_same_place and isinstance(store, Tiles) and (store.shape, store.type, store.is_bf16) == owner.layout:
            return store
        return self.install(owner, owner.new_store())

    def holds(self, owner: Owner, store: Store) -> bool:
        return self._stores.get(owner.start, (0, None))[1] is store

    def install(self, owner: Owner, store: Store) -> Store:
        if owner.byte_count:  # or else it shares its address with the next tensor
            self._put(owner.start, owner.start + owner.byte_count, store)
        return store

    def _put(self, start: int, end: int, store: Store | None) -> None:
        """GGML reuses addresses, so a new store ends those that it overlaps."""
        starts = self._starts
        first, last = bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)
        if first and self._stores[starts[first - 1]][0] > start:
            first -= 1
        for overlapped in starts[first:last]:
            del self._stores[overlapped]
        starts[first:last] = [start] if store else []
        if store:
            self._stores[start] = end, store

    def outcome(self, results: Iterable[Owner]) -> Aftermath:
        """Of a graph that has just run, and gave these results."""
        ranges = {(owner.start, owner.start + owner.byte_count) for owner in results if owner.byte_count}
        written: list[list[int]] = []
        for start, end in sorted(ranges):
            if written and start <= written[-1][1]:
                written[-1][1] = max(written[-1][1], end)
            else:
                written.append([start, end])
        return Aftermath(written, {start: held for start, held in self._stores.items() if (start, held[0]) in ranges})

    def restore(self, outcome: Aftermath) -> None:
        for start, end in outcome.written:
            self._put(start, end, None)
        for start, held in outcome.stores.items():
            self._put(start, *held)
