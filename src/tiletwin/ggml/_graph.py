"""Turns a graph into steps once, and runs them for as long as GGML leaves the graph unchanged."""

import ctypes
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.catalogue import format_of
from tiletwin._formats.tile_formats import TILE
from tiletwin._models.arithmetic import Arithmetic, is_bf16
from tiletwin._models.ledger import Ledger
from tiletwin._ops.family import family_of
from tiletwin.ggml._cuda.product import CudaProduct, fusions, uses_cuda_kernels, without_cuda_kernels
from tiletwin.ggml._library import Library, TensorStruct
from tiletwin.ggml._memory import DeviceBuffer, Owner, Picked, Rows, Store
from tiletwin.ggml._ops import COPIES, OPS, ROW_OPS, moves_blocks
from tiletwin.ggml._products import held_operand, transposed
from tiletwin.ggml._replaying import GraphReplay, GraphStep, Place, Recordings
from tiletwin.ggml._tensors import FLOATS, PRODUCTS, TILE_FORMATS, VIEWS, Node, View, layer_of
from tiletwin.ggml._tiled import tiled_size

_TensorBytes = ctypes.c_char * ctypes.sizeof(TensorStruct)
_MOST_REPLAYED = 2**19
"""Values in a result. Python's share of a larger op is slight, and Ctrl-C could not stop its replay."""
_MOST_REPLAYED_ROWS = 32
"""Of any product in a graph. A replay keeps its results' memory, which for a prompt would be much."""
_MOST_BRIEF = 2**16

_Reader = Callable[[Store], Any]


@functools.lru_cache(maxsize=1024)
def with_formats(device: Device, type_name: str = "F32", is_weight: bool = False) -> Device:
    """Fill in the formats that the device leaves open, for an op whose first source has this GGML type."""
    device = without_cuda_kernels(device)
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


def _write(unit: Arithmetic, target: Store, view: View, values: Array, rows: Picked | None = None) -> None:
    if target.type.block > 1:
        unit.mark_approximate("it quantises with GGML's code for the CPU, and a card's kernel may round otherwise")
    target.write(view, values, rows)


def _reader(node: Node) -> _Reader:
    view = node.view

    def weight(store: Store) -> Array:
        assert isinstance(store, Rows)
        return store.forms.values(view, lambda: store.read(view))

    return weight if node.is_weight else lambda store: store.read(view)


def _right_operand(unit: Arithmetic, node: Node, consumer: Node) -> _Reader:
    """For a mixture of experts, a function from an expert's number to its matrix."""
    view, has_experts = node.view, consumer.op == "MUL_MAT_ID"
    if not node.is_weight and node.type.block == 1:
        return lambda store: store.read(view)[0].mT.__getitem__ if has_experts else transposed(store.read(view))
    if has_experts:
        return lambda store: lambda number: held_operand(unit, store, view.matrix(number))
    return lambda store: held_operand(unit, store, view)


def _set_rows(unit: Arithmetic, node: Node, values: Node, indices: Node) -> Callable[..., None]:
    view, outer, read_values, read_indices = node.view, node.shape[:2], _reader(values), _reader(indices)

    def run(target: Store, values: Store, indices: Store) -> None:
        _write(unit, target, view, read_values(values), Picked(read_indices(indices), outer))

    return run


def _get_rows(unit: Arithmetic, node: Node, table: Node, indices: Node) -> Callable[..., None]:
    view, shape, table_view, read_indices = node.view, node.shape, table.view, _reader(indices)

    def run(target: Store, rows: Store, indices: Store) -> None:
        values = rows.read(table_view, Picked(read_indices(indices), shape[:2]))
        values = unit.hosting.as_stored(unit.device, values) if rows.type.block > 1 else values
        target.write(view, values.reshape(shape))

    return run


def _copy_blocks(node: Node, source: Node) -> Callable[..., None]:
    view, source_view = node.view, source.view

    def run(target: Rows, source: Rows) -> None:
        target.set_blocks(view, source.blocks(source_view))

    return run


def _computing(
    unit: Arithmetic, node: Node, sources: list[Node | None], cuda: CudaProduct | None
) -> Callable[..., None]:
    view, shape, op = node.view, node.shape, OPS[node.op]
    readers = [source and _reader(source) for source in sources]
    if cuda:
        op, readers[0] = (lambda unit, node, *operands: cuda(*operands)), lambda store: store
    elif node.op in PRODUCTS:
        readers[0] = _right_operand(unit, node.source(0), node)

    def run(target: Store, *stores: Store) -> None:
        remaining = iter(stores)
        operands = [read and read(next(remaining)) for read in readers]
        result = op(unit, node, *operands).reshape(shape)
        if watcher := unit.ledger.watcher:
            watcher.saw(unit.site, operands, result)
        _write(unit, target, view, result)

    return run


def _size(node: Node) -> int:
    """The values that it writes."""
    return (node.source(0) if node.op == "SET_ROWS" else node).size


def _description(unit: Arithmetic, node: Node, sources: list[Node | None], cuda: CudaProduct | None) -> Hashable | None:
    tensors = [node, *filter(None, sources)]
    # The forms of a quantised cache are kept between calls, so they must hold real values.
    has_blocks = any(x.type.block > 1 and not x.is_weight for x in tensors)
    if has_blocks or unit.saves_inputs or _size(node) > _MOST_REPLAYED or (cuda and not cuda.is_recordable):
        return None
    layouts = [source and (source.type.name, source.view) for source in (node, *sources)]
    return node.op, bytes(node.raw.op_params), unit.spelling, cuda and cuda.launch, *layouts


class GraphPlan:
    def __init__(
        self, library: Library, ledger: Ledger, buffers: Mapping[int, DeviceBuffer], nodes: tuple[int, ...]
    ) -> None:
        self._ledger, self._buffers = ledger, buffers
        self._host_is_bf16 = keeps_bf16(ledger)
        self._seen: dict[int, tuple[Any, bytes]] = {}
        self._shared: dict[int, set[View]] = {}
        """The views of each tensor that have been read since it was last written."""
        self._ops: Counter[str] = Counter()
        self._copies: Counter[str] = Counter()
        self._steps: list[GraphStep] = []
        self._replay: GraphReplay | None = None
        self._has_run, self._suits_replay = False, True
        layer, graph = "", [self._watched(Node(library, address)) for address in nodes]
        fused = fusions(graph)
        for node in graph:
            if node.is_idle:
                continue
            site = node.site(layer)
            layer = layer_of(site)
            sources = [source and self._watched(source) for source in node.sources]
            while sources and sources[-1] is None:
                sources.pop()
            device = ledger.device_at(site) or ledger.device
            if is_cuda := uses_cuda_kernels(device) and node.op in PRODUCTS:
                device = without_cuda_kernels(device)
            elif sources[0] and node.op in (*PRODUCTS, "GET_ROWS"):
                device = with_formats(device, sources[0].type.name, sources[0].is_weight or sources[0].type.block > 1)
            elif node.op == "FLASH_ATTN_EXT":
                device = with_formats(device, node.source(1).type.name)
            else:
                device = with_formats(device)
            unit = Arithmetic(ledger, site, device)
            cuda = CudaProduct(unit, node, fused.get(node.address)) if is_cuda else None
            self._steps.append(self._step(unit, node, sources, cuda))
            self._shared.pop(node.root.address, None)
            self._ops[node.op] += 1
            if node.is_weight or (node.op in PRODUCTS and node.shape[2] > _MOST_REPLAYED_ROWS):
                self._suits_replay = False

    def _watched(self, node: Node) -> Node:
        for address in filter(None, (node.address, node.raw.view_src)):
            memory = _TensorBytes.from_address(address)
            self._seen.setdefault(address, (memory, memory.raw))
        return node

    def is_current(self) -> bool:
        """Each tensor is checked after one that points to it, so no stale address is followed."""
        return all(memory.raw == seen for memory, seen in self._seen.values())

    def run(self, recordings: Recordings) -> None:
        """A graph that comes a second time is recorded, and from then on replayed."""
        if self._ledger.watcher or not (self._has_run and self._suits_replay):
            for step in self._steps:
                sources, (buffer, owner) = [buffer.store(owner) for buffer, owner in step.sources], step.target
                step.run(buffer.store(owner) if step.is_view else buffer.renew(owner), *sources)
        elif self._replay is None:
            self._replay = GraphReplay(self._steps, self._ledger, recordings)
        elif not self._replay.run():
            recordings.clear()  # they hold the old weights
            self._replay, self._has_run = None, False
            self.run(recordings)
            return
        self._has_run = True
        self._ledger.on_device.update(self._ops)
        self._ledger.copies.update(self._copies)

    def _place(self, node: Node, is_bf16: bool) -> Place:
        root = node.root
        return self._buffers[root.raw.buffer], Owner(root, self._ledger.hosting.HAS_TILED_MEMORY, is_bf16)

    def _count_copy(self, node: Node, owner: Owner, consumer: Node) -> None:
        """The card would have to copy a view that cuts across tiles, once for all that read it."""
        shared, view = self._shared.setdefault(node.root.address, set()), node.view
        if owner.is_tiled and node.op in VIEWS and node.raw.view_src:
            if view in shared or consumer.op in COPIES or _keeps_tiles(view, owner.shape):
                self._copies["skipped"] += 1
            else:
                self._copies.update(count=1, bytes=tiled_size(node.shape) * (2 if owner.is_bf16 else 4))
        shared.add(view)

    def _step(self, unit: Arithmetic, node: Node, sources: list[Any], cuda: CudaProduct | None) -> GraphStep:
        sources = sources[: 1 if node.op in COPIES else 2 if node.op in ROW_OPS else None]
        places = []
        for position, source in enumerate(sources):
            if source:
                places.append(self._place(source, self._host_is_bf16))
                if position or node.op != "GET_ROWS":
                    self._count_copy(source, places[-1][1], node)
        if node.op == "SET_ROWS":
            run = _set_rows(unit, node, *sources)
        elif moves_blocks(node):
            run = _copy_blocks(node, *sources)
        else:
            run = _get_rows(unit, node, *sources) if node.op == "GET_ROWS" else _computing(unit, node, sources, cuda)
        is_view = bool(node.raw.view_src)
        is_brief = _size(node) <= _MOST_BRIEF and node.op not in (*PRODUCTS, "FLASH_ATTN_EXT")
        target = self._place(node, self._host_is_bf16 if is_view else unit.is_bf16)
        return GraphStep(run, target, is_view, places, _description(unit, node, sources, cuda), is_brief)
