"""A CUDA core's steps in code that was built with -use_fast_math, which flushes float32's subnormals."""

from collections.abc import Sequence

from tiletwin._formats.catalogue import FP16, FP32
from tiletwin._formats.rounding import round_to_format
from tiletwin._simd import Value, fma
from tiletwin._units.matrix.kernels import results

WARP = 32


def flushed(x: Value) -> Value:
    return results.flushed(x, FP32, keep_sign=True)


def add(a: Value, b: Value) -> Value:
    return flushed(a + b)


def mul(a: Value, b: Value | float) -> Value:
    return flushed(a * b)


def fused(a: Value, b: Value | float, c: Value) -> Value:
    return flushed(fma(a, b, c))


def half(x: Value) -> Value:
    return round_to_format(x, FP16, "nearest", False)


def shuffled_sum(items: Sequence[Value]) -> Value:
    """A warp's sum: each thread adds the one that is half of the rest away."""
    while (middle := len(items) // 2) > 0:
        items = [add(a, b) for a, b in zip(items[:middle], items[middle:], strict=True)]
    return items[0]
