"""The backend as libggml sees it: a registry, a device, a buffer type and buffers, as tables of callbacks."""

import ctypes
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable
from ctypes import c_bool, c_int, c_size_t, c_uint8, c_void_p
from typing import Any, ClassVar, Self

import numpy as np

from tiletwin._arrays import Array
from tiletwin._models.ledger import Ledger
from tiletwin._models.report import MemoryUse, RunReport
from tiletwin._timing.families import memory_of
from tiletwin.ggml._cuda.product import check_preset
from tiletwin.ggml._graph import GraphPlan, keeps_bf16
from tiletwin.ggml._library import Library, TensorStruct
from tiletwin.ggml._mapping import find_in_file
from tiletwin.ggml._memory import DeviceBuffer, Owner, Rows, Store
from tiletwin.ggml._ops import refusal
from tiletwin.ggml._replaying import Recordings
from tiletwin.ggml._tensors import PRODUCTS, TILE_FORMATS, VIEWS, Node

_GPU, _FAILED = 1, -1
_MMAP_SUPPORT = 4
_LEAST_MAPPED = 2**18
_ALIGNMENT = 64
_MEMORY = 2**40
"""The distance between buffers' addresses, and what a device claims to have if its memory is not known."""
_MOST_PLANS = 256
_PLANS_AT_ONE_PLACE = 3
"""llama.cpp builds every graph at the same addresses, and returns to the one for decoding after each prompt."""
_GUID = b"tiletwin backend"
# By backend API: the slots of a buffer type, the one that gives its alignment, and the slots of a buffer.
_LAYOUTS = {2: (6, 2, 11), 3: (8, 3, 14)}


class _Properties(ctypes.Structure):
    """API 3 has a fifth flag among the capabilities. It falls in API 2's padding."""

    _fields_ = (
        ("name", c_size_t),
        ("description", c_size_t),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_size_t),
        ("capabilities", c_bool * 5),
    )


def _bytes_at(address: int, size: int) -> Array:
    return np.frombuffer(memoryview((c_uint8 * size).from_address(address)), np.uint8)


class Backend:
    """An emulated device in libggml. Make one with `tiletwin.ggml.register`."""

    _immortal: ClassVar[list[Any]] = []
    """libggml may call back at any time until the process ends, so nothing that it points to is ever freed."""
    _numbers = itertools.count()

    def __init__(self, library: Library, ledger: Ledger) -> None:
        number = next(self._numbers)
        self.name = f"TILETWIN{number or ''}"
        """The device's name in llama.cpp."""
        self._library, self._ledger = library, ledger
        check_preset(ledger.device)
        self._is_bf16 = keeps_bf16(ledger)
        self._buffers: dict[int, DeviceBuffer] = {}
        self._bases = itertools.count(_MEMORY, _MEMORY)
        self._plans: dict[tuple[int, ...], deque[GraphPlan]] = {}
        self._recordings = Recordings(ledger)
        self._computing = threading.Lock()
        """One graph at a time, or a recording would take another thread's counts for its own."""
        self._error: BaseException | None = None
        self._prints_errors = True
        self._is_registered = False
        self._first_block = 0
        self._capacity = memory_of(ledger.device)
        self._has_rejected_weights = False
        self._build()

    def report(self) -> RunReport:
        """What has run so far. Ops on the CPU are counted only by `Model`, since libggml does not tell of them."""
        return self._ledger.report()

    def close(self) -> None:
        """Take the device off libggml's list. Models that use it keep working."""
        if self._is_registered:
            self._is_registered = False
            self._library.function("ggml_backend_unload", None, c_void_p)(self._registry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _register(self) -> None:
        self._library.function("ggml_backend_register", None, c_void_p)(self._registry)
        self._is_registered = True

    def _raise_pending(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _keep(self, value: Any) -> int:
        self._immortal.append(value)
        return int(ctypes.cast(value, c_void_p).value or 0)

    def _callback(self, function: Callable[..., Any], result: Any, *arguments: Any, failure: Any = 0) -> int:
        """An exception that escaped would leave libggml with garbage, so it is kept for `_raise_pending`."""

        def guarded(*given: Any) -> Any:
            try:
                return function(*given)
            except BaseException as error:
                self._error = self._error or error
                if self._prints_errors:
                    print(f"{self.name}: {error!r}", file=sys.stderr)
                return failure

        return self._keep(ctypes.CFUNCTYPE(result, *arguments)(guarded))

    def _build(self) -> None:
        """Each struct is a row of words. Slots that are not set here stay NULL, which libggml allows."""

        def constant(value: int) -> int:
            return self._callback(lambda: value, c_size_t)

        def fill(words: Any, slots: dict[int, int]) -> None:
            for slot, value in slots.items():
                words[slot] = value

        type_slots, alignment_slot, buffer_slots = _LAYOUTS[self._library.api]
        registry, device, backend, buffer_type = ((c_size_t * size)() for size in (6, 17, 19, type_slots + 2))
        self._registry, self._device, self._buffer_type = map(self._keep, (registry, device, buffer_type))
        name, description, guid = (
            self._keep(ctypes.create_string_buffer(text))
            for text in (self.name.encode(), f"emulated {self._ledger.device}".encode(), _GUID)
        )

        def memory(_: int, free: int, total: int) -> None:
            c_size_t.from_address(free).value, c_size_t.from_address(total).value = self._free_and_total()

        def properties(_: int, target: Any) -> None:
            target[0] = _Properties(name, description, *self._free_and_total(), _GPU)
            target[0].capabilities[_MMAP_SUPPORT] = True

        call, word = self._callback, c_size_t
        fill(registry, {0: self._library.api, 1: constant(name), 2: constant(1), 3: constant(self._device)})
        fill(
            device,
            {
                0: constant(name),
                1: constant(description),
                2: call(memory, None, word, word, word),
                3: constant(_GPU),
                4: call(properties, None, word, ctypes.POINTER(_Properties)),
                5: constant(self._keep(backend)),
                6: constant(self._buffer_type),
                9: call(self._supports_op, c_bool, word, word),
                10: call(lambda _, other: other == self._buffer_type, c_bool, word, word),
                15: self._registry,
            },
        )
        compute = call(self._compute, c_int, word, word, failure=_FAILED)
        fill(backend, {0: guid, 1: constant(name), 2: constant(0), 13: compute, 17: self._device})
        allocate = call(self._allocate, word, word, word)
        fill(buffer_type, {0: constant(name), 1: allocate, alignment_slot: constant(_ALIGNMENT), -2: self._device})

        class Interface(ctypes.Structure):
            _fields_ = (("slots", word * buffer_slots),)

        self._interface = Interface()
        fill(
            self._interface.slots,
            {
                0: call(self._free, None, word),
                1: call(lambda buffer: self._buffers[buffer].base, word, word),
                3: call(self._memset, None, word, word, c_uint8, word, word),
                4: call(self._set, None, *[word] * 5),
                5: call(self._get, None, *[word] * 5),
                9: call(lambda buffer, byte: self._buffers[buffer].clear(byte), None, word, c_uint8),
            },
        )
        self._new_buffer = self._library.function("ggml_backend_buffer_init", word, word, Interface, word, word)

    def _allocated(self) -> int:
        return sum(buffer.size for buffer in self._buffers.values())

    def _free_and_total(self) -> tuple[int, int]:
        total = self._capacity or _MEMORY
        return max(total - self._allocated(), 0), total

    def _allocate(self, _: int, size: int) -> int:
        """It succeeds where the card's would fail, since the bits are still worth having. The report tells."""
        handle: int = self._new_buffer(self._buffer_type, self._interface, 0, size)
        self._buffers[handle] = DeviceBuffer(next(self._bases), size)
        peak = max(self._allocated(), self._ledger.memory.needed_bytes if self._ledger.memory else 0)
        fits = peak <= self._capacity if self._capacity else None
        self._ledger.memory = MemoryUse(peak, self._capacity, None if fits and self._has_rejected_weights else fits)
        return handle

    def _free(self, handle: int) -> None:
        self._plans.clear()
        self._recordings.clear()
        self._buffers.pop(handle).clear(0)

    def _locate(self, handle: int, tensor: int) -> tuple[Store, int]:
        """A tensor's store, and the byte of it at which the tensor starts."""
        node = Node(self._library, tensor)
        owner = Owner(node.root, self._ledger.hosting.HAS_TILED_MEMORY, self._is_bf16)
        return self._buffers[handle].store(owner), node.raw.data - owner.start

    def _set(self, handle: int, tensor: int, data: int, offset: int, size: int) -> None:
        store, start = self._locate(handle, tensor)
        if self._is_large_weight(tensor, size) and (span := find_in_file(data, size)):
            assert isinstance(store, Rows)
            store.leave_in(span)
        else:
            store.set(start + offset, _bytes_at(data, size))

    def _is_large_weight(self, tensor: int, size: int) -> bool:
        """Whether so many bytes are the whole of one. A small one is copied sooner than it is found in its file."""
        return (
            size >= _LEAST_MAPPED and (root := Node(self._library, tensor).root).is_weight and root.byte_count == size
        )

    def _memset(self, handle: int, tensor: int, byte: int, offset: int, size: int) -> None:
        store, start = self._locate(handle, tensor)
        store.set(start + offset, np.full(size, byte, np.uint8))

    def _get(self, handle: int, tensor: int, data: int, offset: int, size: int) -> None:
        store, start = self._locate(handle, tensor)
        _bytes_at(data, size)[:] = store.get(start + offset, size)

    def _refusal(self, node: Node) -> str | None:
        if reason := refusal(node):
            return reason
        # A write into a tensor that is on the device already cannot go elsewhere.
        if node.op not in VIEWS and not node.raw.view_src and self._ledger.device_at(node.site()) is None:
            return "an override leaves it to the CPU"
        return None

    def _supports_op(self, _: int, tensor: int) -> bool:
        node = Node(self._library, tensor)
        if self._first_block and (block := node.block()) is not None and block < self._first_block:
            return False  # or the scheduler would move the ops that follow the CPU's last weight to the device
        if reason := self._refusal(node):
            self._ledger.rejected[node.op].add(reason)
            self._has_rejected_weights |= node.op in PRODUCTS and node.source(0).type.name not in TILE_FORMATS
        return reason is None

    def _compute(self, _: int, graph: int) -> int:
        if self._error and not self._prints_errors:  # a tensor was not set, so the results would be wrong
            return _FAILED
        nodes = tuple(self._library.nodes(graph)[: self._library.node_count(graph)])
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plans = self._plans.setdefault(nodes, deque(maxlen=_PLANS_AT_ONE_PLACE))
        if plan := next(filter(GraphPlan.is_current, plans), None):
            plans.remove(plan)
        plans.appendleft(plan or GraphPlan(self._library, self._ledger, self._buffers, nodes))
        with self._computing:
            plans[0].run(self._recordings)
        return 0

    def _count_on_cpu(self, nodes: list[int]) -> None:
        """Count those of a graph's nodes whose results lie outside the device."""
        for address in nodes:
            if TensorStruct.from_address(address).buffer not in self._buffers:
                node = Node(self._library, address)
                if not node.is_idle:
                    self._ledger.on_cpu[node.op] += 1
