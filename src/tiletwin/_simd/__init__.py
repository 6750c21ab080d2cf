"""A small vector layer over Numba.

A kernel is a frozen record whose `emit` method runs once, at compile time. Arithmetic on the `Value`s that it
is given writes LLVM vector instructions, which lower to AVX2, AVX-512, NEON or plain SSE2 alike. Python loops
and conditions inside `emit` therefore unroll and specialise; `Emitter` has the ones that run later.
"""

from tiletwin._simd.cache import cached_on_disk
from tiletwin._simd.emitter import Buffer, Emitter, Pointer, Variable
from tiletwin._simd.guard import Guard
from tiletwin._simd.halves import converts_halves, from_halves, to_halves
from tiletwin._simd.kernel import CompiledKernel, LaneKernel
from tiletwin._simd.shuffles import columns, joined, lane_of, look_up, picked
from tiletwin._simd.values import Index, Value, fma, maximum, minimum, multiply_add, where

__all__ = [
    "Buffer",
    "CompiledKernel",
    "Emitter",
    "Guard",
    "Index",
    "LaneKernel",
    "Pointer",
    "Value",
    "Variable",
    "cached_on_disk",
    "columns",
    "converts_halves",
    "fma",
    "from_halves",
    "joined",
    "lane_of",
    "look_up",
    "maximum",
    "minimum",
    "multiply_add",
    "picked",
    "to_halves",
    "where",
]
