"""A kernel's entry for compiled callers: a C function of one pointer, to its arrays' addresses, shapes and strides."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from tiletwin._arrays import Array
from tiletwin._simd.emitter import Buffer, Emitter, Pointer
from tiletwin._simd.values import Value, llvm_type

Layout = tuple[tuple[np.dtype[Any], int], ...]
"""Each argument's dtype and number of axes."""
_WORD = np.dtype(np.intp)
_READERS = ("llvm.prefetch", "llvm.masked.load", "llvm.masked.gather")


class KernelEntry(NamedTuple):
    address: int
    written: int
    """Bit i is set if the kernel may write to array i."""

    @classmethod
    def find(cls, library: Any, name: str) -> "KernelEntry":
        written = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(library.get_pointer_to_function(f"{name}_written"))
        return cls(library.get_pointer_to_function(name), written())


def words_of(arrays: Sequence[Array]) -> list[int]:
    """What an entry is given."""
    return [word for x in arrays for word in (x.ctypes.data, *x.shape, *x.strides)]


def define_entry(module: Any, name: str, layout: Layout, emit: Callable[..., None]) -> Any:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [cgutils.intp_t.as_pointer()]), name)
    function.attributes.add("noinline")  # or the kernel would be compiled twice
    builder = ir.IRBuilder(function.append_basic_block())
    words, buffers = Pointer(builder, function.args[0], _WORD), []
    for dtype, ndim in layout:
        element = cgutils.int8_t if dtype == np.bool_ else llvm_type(dtype)
        start = Pointer(builder, builder.inttoptr(words.load().node, element.as_pointer()), dtype)
        sizes: tuple[Value, ...] = tuple((words + 1 + place).load() for place in range(2 * ndim))
        buffers.append(Buffer(start, sizes[:ndim], sizes[ndim:]))
        words += 1 + 2 * ndim
    emit(Emitter(builder), *buffers)
    builder.ret_void()

    # The answer is kept as code, since nothing else of a kernel survives in the disk cache.
    answer = ir.Function(module, ir.FunctionType(cgutils.intp_t, []), f"{name}_written")
    ir.IRBuilder(answer.append_basic_block()).ret(cgutils.intp_t(_written(function, buffers)))
    return function


def _written(function: Any, buffers: Sequence[Buffer]) -> int:
    """Any use of an address but a load counts as a write."""
    bits = {buffer.start.node: 1 << number for number, buffer in enumerate(buffers)}
    deriving = ("getelementptr", "bitcast", "select")

    @functools.cache
    def origins(value: Any) -> int:
        if not isinstance(value.type, ir.PointerType):
            return 0
        found = bits.get(value, 0)
        for operand in value.operands if value.opname in deriving else ():
            found |= origins(operand) if isinstance(operand, ir.Instruction) else 0
        return found

    written = 0
    for instruction in (x for block in function.blocks for x in block.instructions):
        is_reader = instruction.opname == "call" and instruction.callee.name.startswith(_READERS)
        if not is_reader and instruction.opname not in (*deriving, "load"):
            for operand in (*instruction.operands, *(value for value, _ in getattr(instruction, "incomings", ()))):
                written |= origins(operand) if isinstance(operand, ir.Instruction) else 0
    return written
