"""The matrix unit's arithmetic in float32 lanes, for numbers of moderate size."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tiletwin._formats.catalogue import FP16, FP32
from tiletwin._formats.rounding import binade, larger_size, round_significand, scaled_inverse
from tiletwin._simd import Guard, Value, multiply_add, where
from tiletwin._units.tensix.general import LaneTerm, dropped_bits
from tiletwin._units.tensix.matrix_unit import HIGH_BITS, SOURCE_BITS, MatrixUnit

OFF_THE_TIE = 1 + 2.0**-13
"""This factor moves a number of up to 12 bits off a tie, away from zero, and no further."""
_BELOW_HALF = 0.5 - 2.0**-25

# The exponents within which everything stays inside float32's normal range. A group of zeros stands at
# ZERO_GROUP, below the least Dst that groups from LEAST_GROUP up can leave, so it rounds nothing.
LARGEST = 100
LEAST_OPERAND = -103
LEAST_GROUP = -56
ZERO_GROUP = -91


def slices(unit: MatrixUnit, x: Value, register: int) -> tuple[Value, Value]:
    high = round_significand(x, HIGH_BITS[register], "truncate")
    return high, round_significand(x, unit.multiplied_bits[register], "truncate") - high


def accumulate(unit: MatrixUnit, terms: Sequence[LaneTerm], dst: Value, guard: Guard) -> Value:
    top = reduce(larger_size, (term.top for term in terms), binade(dst))
    add_to = _add_to_fp32 if unit.dst == FP32 else _add_to_16_bits
    return add_to(unit, [term.value for term in terms], dst, top, guard)


def _add_to_fp32(unit: MatrixUnit, terms: list[Value], dst: Value, top: Value, guard: Guard) -> Value:
    scale = scaled_inverse(top, FP32.fraction_bits)
    total = multiply_add(dst, scale, dst.like(_BELOW_HALF).with_sign_of(dst)).astype(np.int32)
    for term in terms:  # a term has 15 bits, so adding a half is exact wherever it matters
        total += multiply_add(term, scale, 0.5).floor().astype(np.int32)
    if unit.renormalisation_fault:
        guard.at_least((~total).view(np.uint32), 1)
    # Both parts convert exactly. The low one takes a nudge away from zero, too small to survive but on a tie.
    high, low = (total & -256).astype(np.float32), (total & 255).astype(np.float32)
    return (high + multiply_add(high, 2.0**-31, low)) * (top * 2.0**-FP32.fraction_bits)


def _add_to_16_bits(unit: MatrixUnit, terms: list[Value], dst: Value, top: Value, guard: Guard) -> Value:
    scale = scaled_inverse(top, SOURCE_BITS)
    total = (dst * OFF_THE_TIE * scale).round_even()
    for term in terms:  # rounding up twice, 13 bits apart, is one rounding with a larger half
        total += multiply_add(term, scale, 0.5 + 2.0**-14).floor()
    result = round_significand(total * (top * 2.0**-SOURCE_BITS), unit.dst.fraction_bits, "nearest_away")
    if unit.dst == FP16:
        guard.at_most(abs(result).bits, int(np.float32(FP16.largest).view(np.int32)))
        return where(abs(result) < 2.0**FP16.emin, 0.0, result)
    return result


def is_moderate(x: Value) -> Value:
    """Whether a lane is zero, or so sized that its product with any other such lane is in range."""
    return x.equals(0) | ((abs(x) >= 2.0 ** (ZERO_GROUP // 2 + 1)) & (abs(x) <= 2.0 ** (LARGEST // 2)))


def multiply(unit: MatrixUnit, srca: Value, srcb: Value, guard: Guard) -> Value:
    """ELWMUL into a cleared Dst with 8 exponent bits."""
    a, b = slices(unit, srca, 0), slices(unit, srcb, 1)
    products = [a[phase & 1] * b[phase >> 1] for phase in unit.phases]
    if unit.dst == FP32:  # the phases' sum has 21 bits, so nothing is rounded
        return reduce(Value.__add__, products) + 0.0
    top = larger_size(binade(srca) * binade(srcb), srca.like(2.0**ZERO_GROUP))
    dst = round_significand(products[0], unit.dst.fraction_bits, "nearest_away") + 0.0
    for phase in unit.phases[1:]:
        dst = accumulate(unit, [LaneTerm(products[phase], top * 2.0 ** -dropped_bits(phase))], dst, guard)
    return dst


def add(unit: MatrixUnit, srca: Value, srcb: Value) -> Value:
    """ELWADD into a cleared Dst with 8 exponent bits."""
    a, b = (round_significand(x, SOURCE_BITS, "truncate") for x in (srca, srcb))
    # The last place of a sum that starts from this is the larger operand's, so each addition rounds to it.
    start = larger_size(binade(a), binade(b)) * (1.5 * 2.0 ** (FP32.fraction_bits - SOURCE_BITS))
    total = multiply_add(b, OFF_THE_TIE, multiply_add(a, OFF_THE_TIE, start)) - start
    return round_significand(total, unit.dst.fraction_bits, "nearest_away")
