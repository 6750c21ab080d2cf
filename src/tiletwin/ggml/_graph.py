"""Turns a graph into steps once, and runs them for as long as GGML leaves the graph unchanged."""

import ctypes
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._errors import InputError
from tiletwin._formats.catalogue import format_of
from tiletwin._formats.tile_formats import TILE
from tiletwin._models.arithmetic import Arithmetic, is_bf16
from tiletwin._models.ledger import Ledger
from tiletwin._models.weights import WeightForms
from tiletwin._ops.family import family_of
from tiletwin.ggml._library import Library, TensorStruct
from tiletwin.ggml._memory import DeviceBuffer, Owner, Rows, Store
from tiletwin.ggml._ops import COPIES, OPS
from tiletwin.ggml._products import held_operand, transposed
from tiletwin.ggml._tensors import FLOATS, TILE_FORMATS, VIEWS, Node, View, layer_of
from tiletwin.ggml._tiled import tiled_size

_TensorBytes = ctypes.c_char * ctypes.sizeof(TensorStruct)
_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
_FIRST = np.zeros(1, np.int64)


@functools.lru_cache(maxsize=1024)
def with_formats(device: Device, type_name: str = "F32", is_weight: bool = False) -> Device:
    """Fill in the formats that the device leaves open, for an op whose first source has this GGML type."""
    own = format_of(np.dtype(FLOATS.get(type_name, np.float16)))
    return family_of(device).hosting.for_stored(device, own, TILE_FORMATS.get(type_name, "bf16"), is_weight)


def keeps_bf16(ledger: Ledger) -> bool:
    """Whether what the host writes is held in bf16."""
    return is_bf16(ledger.hosting.between_matmuls(with_formats(ledger.device)))


def _keeps_tiles(view: View, shape: tuple[int, ...]) -> bool:
    """Whether a view is the owner's tiles as they lie, with only the leading axes cut or numbered differently."""
    stride = 1
    for length, actual in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if length > 1 and actual != stride:
            return False
        stride *= length
    rows, columns = shape[2:]
    if view.shape[2:] == (rows, columns):
        return view.offset % (rows * columns) == 0
    return view.shape[3] == columns and rows % TILE == view.shape[2] % TILE == view.offset % (TILE * columns) == 0


class _Source:
    """A tensor that ops read. If several read it with no write in between, it is fetched once for all."""

    def __init__(self, buffer: DeviceBuffer, owner: Owner, view: View) -> None:
        self.buffer, self.owner, self.view = buffer, owner, view
        self.readers, self._waiting = 0, 0
        self._values: Array | None = None

    def __call__(self) -> Array:
        values = self.buffer.store(self.owner).read(self.view) if self._values is None else self._values
        self._waiting = (self._waiting or self.readers) - 1
        self._values = values if self._waiting else None
        return values


def _row_indices(indices: Array, shape: tuple[int, ...], limit: int) -> tuple[Array, ...]:
    if indices.view(f"u{indices.itemsize}").max() >= limit:  # a negative one is then huge
        raise InputError(f"A row index lies outside the tensor's {limit} rows.")
    if shape[:2] == (1, 1):
        return _FIRST, _FIRST, indices[0].astype(np.int64)
    outer, inner = np.arange(shape[0]).reshape(-1, 1, 1), np.arange(shape[1]).reshape(-1, 1)
    return outer, inner, indices[0, outer[..., 0] % indices.shape[1], inner[:, 0] % indices.shape[2]].astype(np.int64)


class GraphPlan:
    def __init__(
        self, library: Library, ledger: Ledger, buffers: Mapping[int, DeviceBuffer], nodes: tuple[int, ...]
    ) -> None:
        self._ledger, self._buffers = ledger, buffers
        self._host_is_bf16 = keeps_bf16(ledger)
        self._seen: dict[int, tuple[Any, bytes]] = {}
        self._shared: dict[int, dict[View, _Source]] = {}
        self._ops: Counter[str] = Counter()
        self._copies: Counter[str] = Counter()
        self._steps: list[Callable[[], None]] = []
        layer = ""
        for address in nodes:
            node = self._watched(Node(library, address))
            if node.is_idle:
                continue
            site = node.site(layer)
            layer = layer_of(site)
            sources = [source and self._watched(source) for source in node.sources]
            while sources and sources[-1] is None:
                sources.pop()
            device = ledger.device_at(site) or ledger.device
            if sources[0] and node.op in (*_PRODUCTS, "GET_ROWS"):
                device = with_formats(device, sources[0].type.name, sources[0].is_weight or sources[0].type.block > 1)
            elif node.op == "FLASH_ATTN_EXT":
                device = with_formats(device, node.source(1).type.name)
            else:
                device = with_formats(device)
            self._steps.append(self._step(Arithmetic(ledger, site, device), node, sources))
            self._shared.pop(node.root.address, None)
            self._ops[node.op] += 1

    def _watched(self, node: Node) -> Node:
        for address in filter(None, (node.address, node.raw.view_src)):
            memory = _TensorBytes.from_address(address)
            self._seen.setdefault(address, (memory, memory.raw))
        return node

    def is_current(self) -> bool:
        """Each tensor is checked after one that points to it, so no stale address is followed."""
        return all(memory.raw == seen for memory, seen in self._seen.values())

    def run(self) -> None:
        for step in self._steps:
            step()
        self._ledger.on_device.update(self._ops)
        self._ledger.copies.update(self._copies)

    def _place(self, node: Node, is_bf16: bool) -> tuple[DeviceBuffer, Owner]:
        root = node.root
        return self._buffers[root.raw.buffer], Owner(root, self._ledger.hosting.HAS_TILED_MEMORY, is_bf16)

    def _source(self, node: Node, consumer: Node) -> Callable[[], Array]:
        buffer, owner = self._place(node, self._host_is_bf16)
        view = node.view
        if owner.is_weight:
            return self._weight(node, lambda forms, read: forms.values(view, read))
        shared = self._shared.setdefault(node.root.address, {})
        if owner.is_tiled and node.op in VIEWS and node.raw.view_src:
            if view in shared or consumer.op in COPIES or _keeps_tiles(view, owner.shape):
                self._copies["skipped"] += 1
            else:
                self._copies.update(count=1, bytes=tiled_size(node.shape) * (2 if owner.is_bf16 else 4))
        source = shared.setdefault(view, _Source(buffer, owner, view))
        source.readers += 1
        return source

    def _weight(self, node: Node, form: Callable[[WeightForms, Callable[[], Array]], Any]) -> Callable[[], Any]:
        (buffer, owner), view = self._place(node, False), node.view

        def read() -> Any:
            store = buffer.store(owner)
            assert isinstance(store, Rows)
            return form(store.forms, lambda: store.read(view))

        return read

    def _right_operand(self, unit: Arithmetic, node: Node, consumer: Node) -> Callable[[], Any]:
        """For a mixture of experts, a function from an expert's number to its matrix."""
        (buffer, owner), view = self._place(node, False), node.view
        if not node.is_weight and node.type.block == 1:
            source = self._source(node, consumer)
            return lambda: source()[0].mT.__getitem__ if consumer.op == "MUL_MAT_ID" else transposed(source())
        if consumer.op == "MUL_MAT_ID":
            return lambda: lambda number: held_operand(unit, buffer.store(owner), view.matrix(number))
        return lambda: held_operand(unit, buffer.store(owner), view)

    def _step(self, unit: Arithmetic, node: Node, sources: list[Any]) -> Callable[[], None]:
        buffer, owner = self._place(node, self._host_is_bf16 if node.raw.view_src else unit.is_bf16)
        target: Callable[[Owner], Store] = buffer.store if node.raw.view_src else buffer.renew
        view, shape = node.view, node.shape

        if node.op == "SET_ROWS":
            values, indices = (self._source(source, node) for source in sources[:2])
            return lambda: target(owner).write(view, values(), _row_indices(indices(), shape, shape[2]))
        if node.op == "GET_ROWS":
            compute = self._get_rows(unit, node, *sources)
        else:
            reads = [self._right_operand(unit, sources.pop(0), node)] if node.op in _PRODUCTS else []
            used = sources[:1] if node.op in COPIES else sources
            reads += [self._source(source, node) if source else lambda: None for source in used]
            op = OPS[node.op]

            def compute() -> Array:
                operands = [read() for read in reads]
                result = op(unit, node, *operands)
                if watcher := self._ledger.watcher:
                    watcher.saw(unit.site, operands, result.reshape(shape))
                return result

        def step() -> None:
            result = compute().reshape(shape)
            target(owner).write(view, result)

        return step

    def _get_rows(self, unit: Arithmetic, node: Node, table: Node, indices: Node) -> Callable[[], Array]:
        (buffer, owner), view = self._place(table, self._host_is_bf16), table.view
        read_indices, is_quantised = self._source(indices, node), table.type.block > 1

        def compute() -> Array:
            rows = buffer.store(owner).read(view, _row_indices(read_indices(), node.shape, view.shape[2]))
            return unit.hosting.as_stored(unit.device, rows) if is_quantised else rows

        return compute
