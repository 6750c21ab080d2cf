"""GGML's tensors as Python records. Axes are in NumPy's order, the reverse of GGML's."""

from __future__ import annotations

import math
import re
import struct
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tiletwin._models.overrides import Site
from tiletwin._parallel import ceil_div
from tiletwin.ggml._library import ElementType, Library, TensorStruct

VIEWS = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"})
PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
FLOATS: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
INDICES: dict[str, np.dtype[Any]] = {"I32": np.dtype(np.int32), "I64": np.dtype(np.int64)}
TILE_FORMATS = {
    **dict.fromkeys(FLOATS, "bf16"),
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q5_K", "Q6_K", "IQ4_NL"), "bfp8_b"),
    **dict.fromkeys(("Q3_K", "Q4_K", "MXFP4"), "bfp4_b"),
}
"""As in Martin Chang's Metalium backend. Its Q8_1 and Q8_K are left out: ggml has no way to decode them.

IQ4_NL is added, since a cache may have that type, and llama.cpp aborts if a device cannot write its own cache.
"""

_WEIGHTS_USAGE = 1
_LAYER_IN_NAME = re.compile(r"(\w+?)(?:-|_l)(\d+)\b")
_LAYER_OF_WEIGHT = re.compile(r"(blk)\.(\d+)\.")


class View(NamedTuple):
    """Where a tensor's values lie in the tensor that owns them, in blocks of its type."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def matrix(self, number: int) -> View:
        """One of a stack, such as an expert."""
        outer, inner = divmod(number, self.shape[1])
        offset = self.offset + outer * self.strides[0] + inner * self.strides[1]
        return View((1, 1, *self.shape[2:]), self.strides, offset)


class Node:
    """A tensor's description, read once."""

    def __init__(self, library: Library, address: int) -> None:
        self.library, self.address = library, address
        self.raw = raw = TensorStruct.from_address(address)
        self.op: str = library.op_name(address).decode()
        self.type: ElementType = library.element_type(raw.type)
        self.shape: tuple[int, ...] = tuple(raw.ne[::-1])
        self.size = math.prod(self.shape)
        self.name: str = raw.name.decode(errors="replace")

    @property
    def sources(self) -> list[Node | None]:
        return [Node(self.library, address) if address else None for address in self.raw.src[:6]]

    def source(self, position: int) -> Node:
        return Node(self.library, self.raw.src[position])

    @property
    def root(self) -> Node:
        """The tensor that owns the memory."""
        return Node(self.library, self.raw.view_src) if self.raw.view_src else self

    @property
    def view(self) -> View:
        blocks = (*self.shape[:3], self.shape[3] // self.type.block)
        strides = tuple(stride // self.type.size for stride in self.raw.nb[::-1])
        return View(blocks, strides, self.raw.view_offs // self.type.size if self.raw.view_src else 0)

    @property
    def byte_count(self) -> int:
        """From its first byte to its last. The scheduler's copy of a view keeps the view's strides, and so its gaps."""
        shape, strides, _ = self.view
        last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        return (last + 1) * self.type.size if self.size else 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Its own shape or, if it has gaps or repeats, one that covers its bytes."""
        values = self.byte_count // self.type.size * self.type.block
        return self.shape if values == self.size else (1, 1, ceil_div(values, self.shape[3]), self.shape[3])

    @property
    def is_weight(self) -> bool:
        buffer = self.root.raw.buffer
        return bool(buffer) and self.library.buffer_usage(buffer) == _WEIGHTS_USAGE

    @property
    def is_idle(self) -> bool:
        """Whether the node computes nothing."""
        writes_no_rows = self.op == "SET_ROWS" and not self.source(0).size
        return self.op in VIEWS or not self.size or writes_no_rows

    def integer(self, index: int) -> int:
        return int(self.raw.op_params[index])

    def real(self, index: int) -> float:
        return float(struct.unpack_from("f", self.raw.op_params, 4 * index)[0])

    def block(self) -> int | None:
        """The number of the block that computes this, from its name or else from the nearest sources that have one."""
        if named := _LAYER_IN_NAME.fullmatch(self.name):
            return int(named[2])
        numbers, seen, waiting = [], set(), [self]
        while waiting:
            for source in filter(None, waiting.pop().sources):
                if named := _LAYER_IN_NAME.fullmatch(source.name) or _LAYER_OF_WEIGHT.match(source.name):
                    numbers.append(int(named[2]) + (named[1] == "l_out"))  # a block's output feeds the next
                elif source.address not in seen:
                    seen.add(source.address)
                    waiting.append(source)
        return max(numbers, default=None)

    def site(self, layer: str = "") -> Site:
        """An op is named after its weight, or else as llama.cpp names its result. `layer` is that of the op before."""
        sources = [source for source in self.sources if source]
        for source in sources:
            if weight := re.match(r"(?:.*#)?([\w.]+)\.(?:weight|bias)\b", source.name):
                return Site(self.op, weight[1].replace("output_norm", "output.norm"), source.type.name)
        if named := _LAYER_IN_NAME.match(self.name):
            return Site(self.op, f"blk.{named[2]}.{named[1]}")
        if self.name == "norm" and sources[0].name.startswith("l_out"):
            return Site(self.op, "output.norm")
        return Site(self.op, layer)


def layer_of(site: Site) -> str:
    return ".".join(site.name.split(".")[: 2 if site.name.startswith("blk.") else 1])
