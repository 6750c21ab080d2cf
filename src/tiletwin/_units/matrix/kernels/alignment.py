"""Aligning products to the largest exponent, which most rules have in common.

Both forms scale each product by `2^(align_bits - top)` and truncate it to an integer. That is exact: the
product of two operands fits the lanes' significand, and a power of two changes no bits.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tiletwin._formats.catalogue import FP32, FP64, Format, Rounding
from tiletwin._formats.rounding import power_of_two, round_float, round_moderate_to_nearest, round_significand
from tiletwin._simd import Emitter, Guard, Index, Value, maximum, minimum, where
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, QUICK_TOP, Operands
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, ZERO_EXPONENT, ZERO_PRODUCTS

# No finite term's exponent is this far from zero, and float64 reaches well past it.
GENERAL_LIMIT = 600
_UNROLLED = 4


def has_float32_products(unit: Unit) -> bool:
    a, b = unit.inputs
    return a.fraction_bits + b.fraction_bits + 2 <= FP32.fraction_bits + 1


def terms_in_int32(unit: Unit, align_bits: int) -> int:
    """How many aligned products surely add up in int32. 0 if products are not exact in float32."""
    if not has_float32_products(unit):
        return 0
    return 2 ** (29 - align_bits) if align_bits <= 29 else 0  # a product's significand is below 4


def guard_products(
    unit: Unit, exponents: Sequence[Value], guard: Guard, bottom: int = QUICK_BOTTOM, top: int = QUICK_TOP
) -> None:
    """Require each product's exponent to be that of a zero, or to lie from `bottom` to `top`."""
    guard.at_most(reduce(maximum, exponents), top)
    if unit.scale or unit.exponent_format(0).emin + unit.exponent_format(1).emin < bottom:
        # Seen as unsigned, the zeros' exponents wrap round to large numbers and pass.
        guard.at_least(
            reduce(minimum, ((x - ZERO_PRODUCTS).view(np.uint16) for x in exponents)), bottom - ZERO_PRODUCTS
        )


def quick_top(
    unit: Unit, operands: Operands, positions: Sequence[Index], guard: Guard, floor: int, margin: int = 0
) -> Value:
    """`2^E` in float32 for the products' largest exponent E, raised to `floor`."""
    return raised_top(unit, largest_exponent(operands, positions), guard, floor, margin)


def largest_exponent(operands: Operands, positions: Sequence[Index]) -> Value:
    return reduce(maximum, (operands.exponent(k) for k in positions))


def raised_top(unit: Unit, exponent: Value, guard: Guard, floor: int, margin: int) -> Value:
    guard_products(unit, [exponent], guard, QUICK_BOTTOM + margin)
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


def sticky_float(units: Value) -> Value:
    """Convert int32 to float32 so that a later rounding to at most 16 fraction bits is not disturbed."""
    with_sticky_bit = (units | ((units & 127) + 127)) & ~127
    return where(abs(units) >= 2**24, with_sticky_bit, units).astype(np.float32)


def quick_round(x: Value, fmt: Format, fraction_bits: int, rounding: Rounding, guard: Guard) -> Value:
    if fmt.emin < QUICK_BOTTOM:  # it can neither underflow nor overflow
        return round_significand(x, fraction_bits, rounding)
    if rounding == "nearest":
        rounded = round_moderate_to_nearest(x, fraction_bits, fmt.emin)
    else:
        rounded = round_float(x, fraction_bits, fmt.emin, rounding) + 0.0
    guard.at_most(abs(rounded).bits, int(np.float32(fmt.largest).view(np.int32)))
    return rounded


def general_top(
    program: Emitter, operands: Operands, count: int, position: Callable[[Index], Index], floor: int
) -> Value:
    """`2^E` in float64. Its value does not matter where a product is not finite."""
    least = program.constant(ZERO_EXPONENT, np.int16, PANEL)
    exponent = program.fold(least, 0, count, 1, lambda top, i: maximum(top, operands.exponent(position(i))))
    return power_of_two(minimum(maximum(exponent, floor), GENERAL_LIMIT), FP64)
