"""Aligning products to the largest exponent, which NVIDIA's and CDNA3's rules have in common.

Both forms scale each product by `2^(align_bits - top)` and truncate it to an integer. That is exact: the
product of two operands fits the lanes' significand, and a power of two changes no bits.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tiletwin._formats.catalogue import FP32, FP64
from tiletwin._formats.rounding import power_of_two
from tiletwin._simd import Emitter, Guard, Index, Value, maximum, minimum
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, QUICK_TOP, Operands
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, ZERO_EXPONENT, ZERO_PRODUCTS

# No finite term's exponent is this far from zero, and float64 reaches well past it.
GENERAL_LIMIT = 600
_UNROLLED = 4


def terms_in_int32(unit: Unit, align_bits: int) -> int:
    """How many aligned products surely add up in int32. 0 if products are not exact in float32."""
    a, b = unit.inputs
    if a.fraction_bits + b.fraction_bits + 2 > FP32.fraction_bits + 1:
        return 0
    return 2 ** (29 - align_bits) if align_bits <= 29 else 0  # a product's significand is below 4


def guard_exponent(unit: Unit, exponent: Value, guard: Guard, bottom: int) -> None:
    """Require a product's exponent to be that of a zero, or to lie from `bottom` to the quick top."""
    guard.at_most(exponent, QUICK_TOP)
    if unit.scale or unit.exponent_format(0).emin + unit.exponent_format(1).emin < bottom:
        # Seen as unsigned, the zeros' exponents wrap round to large numbers and pass.
        guard.at_least((exponent - ZERO_PRODUCTS).view(np.uint16), bottom - ZERO_PRODUCTS)


def quick_top(
    unit: Unit, operands: Operands, positions: Sequence[Index], guard: Guard, floor: int, margin: int = 0
) -> Value:
    """`2^E` in float32 for the products' largest exponent E, raised to `floor`."""
    exponent = reduce(maximum, (operands.exponent(k) for k in positions))
    guard_exponent(unit, exponent, guard, QUICK_BOTTOM + margin)
    return power_of_two(maximum(exponent, max(floor, QUICK_BOTTOM)), FP32)


def quick_sum(program: Emitter, operands: Operands, positions: Sequence[Index], scale: Value, start: Value) -> Value:
    """Add truncated, scaled products in int32. A product that underflows would truncate to 0 anyway."""

    def add(total: Value, operands: Operands, positions: Sequence[Index]) -> Value:
        for k in positions:
            total += (operands.product(k, np.float32) * scale).astype(np.int32)
        return total

    if not isinstance(positions, range) or len(positions) <= 2 * _UNROLLED or len(positions) % _UNROLLED:
        return add(start, operands, positions).frozen()
    # Unrolled any further, LLVM starts so many products at once that they spill out of the registers.
    few, step = positions[:_UNROLLED], _UNROLLED * positions.step
    total = program.fold(start, 0, len(positions) * positions.step, step, lambda x, k: add(x, operands.after(k), few))
    return total.frozen()


def general_top(
    program: Emitter, operands: Operands, count: int, position: Callable[[Index], Index], floor: int
) -> Value:
    """`2^E` in float64. Its value does not matter where a product is not finite."""
    least = program.constant(ZERO_EXPONENT, np.int16, PANEL)
    exponent = program.fold(least, 0, count, 1, lambda top, i: maximum(top, operands.exponent(position(i))))
    return power_of_two(minimum(maximum(exponent, floor), GENERAL_LIMIT), FP64)
