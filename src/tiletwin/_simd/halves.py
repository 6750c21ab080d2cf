"""The processor's own conversions from and to IEEE half precision."""

import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target

from tiletwin._simd.values import Value, llvm_type


def converts_halves() -> bool:
    """Elsewhere LLVM would call a library that Numba does not link."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+avx", "+f16c"} <= set(features.split(","))


def from_halves(codes: Value) -> Value:
    """Float32 lanes from 16-bit ones. A signalling NaN comes out quiet."""
    single, builder = np.dtype(np.float32), codes.builder
    halves = builder.bitcast(codes.node, ir.VectorType(ir.HalfType(), codes.lanes))
    return Value(builder, builder.fpext(halves, llvm_type(single, codes.lanes)), single)


def to_halves(x: Value) -> Value:
    """16-bit lanes from float32 ones, rounded to nearest even."""
    word, builder = np.dtype(np.uint16), x.builder
    halves = builder.fptrunc(x.node, ir.VectorType(ir.HalfType(), x.lanes))
    return Value(builder, builder.bitcast(halves, llvm_type(word, x.lanes)), word)
