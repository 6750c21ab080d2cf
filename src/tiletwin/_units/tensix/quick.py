"""The matrix unit's arithmetic in float32 lanes, for numbers of moderate size."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tiletwin._formats.catalogue import FP32
from tiletwin._formats.rounding import binade, larger_size, round_significand, scaled_inverse
from tiletwin._simd import Value, multiply_add
from tiletwin._units.tensix.general import dropped_bits
from tiletwin._units.tensix.matrix_unit import HIGH_BITS, SOURCE_BITS, MatrixUnit

OFF_THE_TIE = 1 + 2.0**-13
"""This factor moves a number of up to 12 bits off a tie, away from zero, and no further."""
_BELOW_HALF = 0.5 - 2.0**-25
SHIFTER = 1.5 * 2.0 ** (FP32.fraction_bits - SOURCE_BITS)
"""Times a power of two, this has the last place of a source datum of that size, so a sum with it rounds there."""

# The exponents of products within which ELWMUL and ELWADD stay inside float32's normal range.
_LARGEST = 100
_ZERO_PRODUCT = -91


def slices(unit: MatrixUnit, x: Value, register: int) -> tuple[Value, Value]:
    high = round_significand(x, HIGH_BITS[register], "truncate")
    return high, round_significand(x, unit.multiplied_bits[register], "truncate") - high


def shifted_down(x: Value, shift: int) -> Value:
    """`x / 2^shift` for a normal result, with the top exponent as ordinary as the unit takes it to be."""
    return (x.bits - (shift << FP32.fraction_bits)).view(np.float32)


def sum_in_fp32(terms: Sequence[Value], dst: Value, top: Value) -> Value:
    """What an fp32 Dst adds up before it rounds, as an integer count of the last place at `top`."""
    scale = scaled_inverse(top, FP32.fraction_bits)
    total = multiply_add(dst, scale, dst.like(_BELOW_HALF).with_sign_of(dst)).astype(np.int32)
    for term in terms:  # a term has 15 bits, so adding a half is exact wherever it matters
        total += multiply_add(term, scale, 0.5).floor().astype(np.int32)
    return total


def round_to_fp32(total: Value) -> Value:
    """An integer as a float32, with ties away from zero."""
    # Both parts convert exactly. The low one takes a nudge away from zero, too small to survive but on a tie.
    high, low = (total & -256).astype(np.float32), (total & 255).astype(np.float32)
    return high + multiply_add(high, 2.0**-31, low)


def add_to_16_bits(unit: MatrixUnit, terms: tuple[Value, Value], dst: Value, top: Value) -> Value:
    """The next Dst, if it is in range. Each term has been raised by a quarter of its own last place, to break ties."""
    # The unit rounds a term up twice, 13 bits apart. That is one rounding, after adding half of the finer place.
    first, second = (multiply_add(top, 2.0 ** -(FP32.fraction_bits + 1), term) for term in terms)
    above = multiply_add(dst, OFF_THE_TIE, multiply_add(top, SHIFTER, first))
    return round_significand(above + multiply_add(top, -SHIFTER, second), unit.dst.fraction_bits, "nearest_away")


def is_moderate(x: Value) -> Value:
    """Whether a lane is zero, or so sized that its product with any other such lane is in range."""
    return x.equals(0) | ((abs(x) >= 2.0 ** (_ZERO_PRODUCT // 2 + 1)) & (abs(x) <= 2.0 ** (_LARGEST // 2)))


def multiply(unit: MatrixUnit, srca: Value, srcb: Value) -> Value:
    """ELWMUL into a cleared Dst with 8 exponent bits."""
    a, b = slices(unit, srca, 0), slices(unit, srcb, 1)
    products = [a[phase & 1] * b[phase >> 1] for phase in unit.phases]
    if unit.dst == FP32:  # the phases' sum has 21 bits, so nothing is rounded
        return reduce(Value.__add__, products) + 0.0
    top = larger_size(binade(srca) * binade(srcb), srca.like(2.0**_ZERO_PRODUCT))
    dst = round_significand(products[0], unit.dst.fraction_bits, "nearest_away") + 0.0
    for phase in unit.phases[1:]:
        term_top = top * 2.0 ** -dropped_bits(phase)
        term = multiply_add(term_top, 2.0 ** -(SOURCE_BITS + 2), products[phase])
        dst = add_to_16_bits(unit, (term, term.like(0)), dst, larger_size(term_top, binade(dst)))
    return dst


def add(unit: MatrixUnit, srca: Value, srcb: Value) -> Value:
    """ELWADD into a cleared Dst with 8 exponent bits."""
    a, b = (round_significand(x, SOURCE_BITS, "truncate") for x in (srca, srcb))
    # The last place of a sum that starts from this is the larger operand's, so each addition rounds to it.
    start = larger_size(binade(a), binade(b)) * SHIFTER
    total = multiply_add(b, OFF_THE_TIE, multiply_add(a, OFF_THE_TIE, start)) - start
    return round_significand(total, unit.dst.fraction_bits, "nearest_away")
