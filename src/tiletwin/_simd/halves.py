"""The processor's own conversion from IEEE half precision."""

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
