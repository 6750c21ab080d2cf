"""Memory and control flow of a kernel under construction."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

from tiletwin._simd.values import Index, Value, constant, llvm_type

_INDEX = np.dtype(np.intp)


def _node(index: Index) -> Any:
    return index.node if isinstance(index, Value) else cgutils.intp_t(index)


@dataclass(frozen=True)
class Pointer:
    """An address. Offsets count elements."""

    builder: Any
    node: Any
    dtype: np.dtype[Any]

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(self.builder, self.builder.gep(self.node, [_node(offset)]), self.dtype)

    def or_else(self, condition: Value, other: Pointer) -> Pointer:
        """This address if the condition holds, and otherwise the other."""
        return Pointer(self.builder, self.builder.select(condition.node, self.node, other.node), self.dtype)

    def load(self, lanes: int = 1) -> Value:
        node = self.builder.load(self._as_vector(lanes), align=self.dtype.itemsize)
        return Value(self.builder, node, self.dtype)

    def store(self, value: Value) -> None:
        assert value.dtype == self.dtype
        self.builder.store(value.node, self._as_vector(value.lanes), align=self.dtype.itemsize)

    def prefetch(self, count: int) -> None:
        """Start loading `count` elements into the cache. Any address is safe."""
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        read_into_nearest_data_cache = [cgutils.int32_t(flag) for flag in (0, 3, 1)]
        for offset in range(0, count, 64 // self.dtype.itemsize):
            address = self.builder.bitcast((self + offset).node, cgutils.voidptr_t)
            self.builder.call(function, [address, *read_into_nearest_data_cache])

    def _as_vector(self, lanes: int) -> Any:
        return self.builder.bitcast(self.node, llvm_type(self.dtype, lanes).as_pointer())


@dataclass(frozen=True)
class Buffer:
    """An array argument. Its bounds are not checked."""

    start: Pointer
    shape: tuple[Value, ...]
    byte_strides: tuple[Value, ...]

    def at(self, *indices: Index) -> Pointer:
        """The address of `array[indices]`. Kernels take the axes after these to be contiguous."""
        builder = self.start.builder
        offset: Index = sum(stride * index for stride, index in zip(self.byte_strides, indices, strict=False))
        in_bytes = builder.gep(builder.bitcast(self.start.node, cgutils.voidptr_t), [_node(offset)])
        return Pointer(builder, builder.bitcast(in_bytes, self.start.node.type), self.start.dtype)


class Variable:
    """A value that changes inside a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder, self._dtype = initial.builder, initial.dtype
        self._slot = cgutils.alloca_once(self._builder, initial.node.type)
        if self._builder.block.is_terminated:  # at a bookmark, and alloca_once has moved past its end
            self._builder.position_before(self._builder.block.terminator)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot), self._dtype)

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.node, self._slot)


class Emitter:
    """The loops and branches that run with the kernel."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def constant(self, number: float, dtype: DTypeLike, lanes: int = 1) -> Value:
        return constant(self._builder, number, dtype, lanes)

    def scratch(self, dtype: DTypeLike, count: int) -> Pointer:
        dtype = np.dtype(dtype)
        memory = cgutils.alloca_once(self._builder, llvm_type(dtype), count)
        memory.align = 64  # so that no vector straddles two cache lines
        return Pointer(self._builder, memory, dtype)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """Like `for index in range(start, stop, step)`. It is never unrolled: Python loops do that."""
        index = Variable(Value(self._builder, _node(start), _INDEX))
        test, body, after = (self._builder.append_basic_block(name) for name in ("test", "body", "after"))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        self._builder.cbranch((index.value < stop).node, body, after)
        self._builder.position_at_end(body)
        yield index.value
        index.value += step
        self._builder.branch(test).set_metadata("llvm.loop", self._no_unrolling())
        self._builder.position_at_end(after)

    def fold(
        self, initial: Value, start: Index, stop: Index, step: Index, update: Callable[[Value, Value], Value]
    ) -> Value:
        """Loop over `carried = update(carried, index)`, and return the last one."""
        carried = Variable(initial)
        with self.loop(start, stop, step) as index:
            carried.value = update(carried.value, index)
        return carried.value

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self._builder.if_then(condition.node, likely):
            yield

    def bookmark(self) -> Callable[[], AbstractContextManager[None]]:
        """Mark this point, so that set-up for the next loop can be added while its body is written."""
        block = self._builder.block
        return lambda: self._builder.goto_block(block)

    def _no_unrolling(self) -> Any:
        module = self._builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        loop_id = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop_id.operands = (loop_id, hint)  # LLVM identifies a loop by a node that refers to itself
        return loop_id
