"""The plain model of the matrix unit and of SFPMAD, as docs/tensix-arithmetic.md states them.

It works on bit patterns in Python integers, and shares no arithmetic with the kernels that are tested against it.
Exponents are biased fields. A pattern is 16 bits for fp16 and a 16-bit Dst, and otherwise an fp32 word.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tiletwin._formats.catalogue import FP16, FP32
from tiletwin._units.tensix.matrix_unit import MatrixUnit

INFINITY = 0x7F800000


class Datum(NamedTuple):
    sign: int
    exponent: int
    significand: int


class GroupTerm(NamedTuple):
    """Worth `value * 2^(exponent - 23)` under Dst's bias."""

    value: int
    exponent: int


def up(value: int, shift: int) -> int:
    """`value / 2^shift` to nearest, with ties toward plus infinity."""
    return (2 * value + (1 << shift)) >> (shift + 1)


def away(value: int, shift: int) -> int:
    """`value / 2^shift` to nearest, with ties away from zero."""
    return up(value, shift) if value >= 0 else -up(-value, shift)


def _fields(word: int, exponent_bits: int, fraction_bits: int) -> Datum:
    """There are no subnormals, infinities or NaN."""
    exponent = word >> fraction_bits & ((1 << exponent_bits) - 1)
    significand = (1 << fraction_bits | word & ((1 << fraction_bits) - 1)) if exponent else 0
    return Datum(-1 if word >> (exponent_bits + fraction_bits) else 1, exponent, significand)


def _source(unit: MatrixUnit, word: int) -> Datum:
    return _fields(word, 5, 10) if unit.fp16_sources else _fields(word >> 13, 8, 10)


def _product(unit: MatrixUnit, srca: int, srcb: int, phase: int) -> GroupTerm:
    a, b = _source(unit, srca), _source(unit, srcb)
    a_slice = a.significand >> 1 & 31 if phase & 1 else a.significand >> 6
    b_slice = (b.significand & 15) << 3 if phase & 2 else b.significand >> 4
    bias = (97 if unit.dst == FP32 else -15) if unit.fp16_sources else -127
    offset = bias - (0, 5, 7, 12)[phase]
    if a.exponent == 0 or b.exponent == 0:
        return GroupTerm(0, max(offset, 0))
    return GroupTerm(a.sign * b.sign * a_slice * b_slice, a.exponent + b.exponent + offset)


def _aligned_sum(parts: Sequence[GroupTerm]) -> GroupTerm:
    top = max(part.exponent for part in parts)
    if top <= 0:
        return GroupTerm(0, 0)
    return GroupTerm(sum(away(part.value, top - part.exponent) for part in parts) << 13, top)


def accumulate(unit: MatrixUnit, terms: Sequence[GroupTerm], dst: int) -> int:
    exponent_bits, fraction_bits = (5 if unit.dst == FP16 else 8), unit.dst.fraction_bits
    old = _fields(dst, exponent_bits, fraction_bits)
    top = max(old.exponent, *(term.exponent for term in terms))
    values = [up(term.value, top - term.exponent) for term in terms]
    held = away(old.sign * old.significand << (23 - fraction_bits), top - old.exponent)
    if unit.dst != FP32:
        values, held = [up(value, 13) << 13 for value in values], away(held, 13) << 13
    total = sum(values) + held
    if total == 0 or top <= 0:
        return 0

    length = abs(total).bit_length()
    significand = up(abs(total) << (fraction_bits + 1), length)
    exponent = top + length - 24
    if significand >> (fraction_bits + 1):
        significand, exponent = significand >> 1, exponent + 1
    if total == -1 and unit.renormalisation_fault:
        exponent = top + 4
    if exponent <= 0:
        return 0
    magnitude = exponent << fraction_bits | significand - (1 << fraction_bits)
    largest = 0x7FFF if unit.dst == FP16 else 255 << fraction_bits
    return (total < 0) << (exponent_bits + fraction_bits) | min(magnitude, largest)


def mvmul(unit: MatrixUnit, srca: Sequence[int], srcb: Sequence[int], dst: int, phase: int) -> int:
    """One output of MVMUL or GAPOOL: 16 products in one phase."""
    products = [_product(unit, a, b, phase) for a, b in zip(srca, srcb, strict=True)]
    return accumulate(unit, [_aligned_sum(products[:8]), _aligned_sum(products[8:])], dst)


def elwmul(unit: MatrixUnit, srca: int, srcb: int, dst: int = 0) -> int:
    for phase in unit.phases:
        dst = accumulate(unit, [_aligned_sum([_product(unit, srca, srcb, phase)])], dst)
    return dst


def elwadd(unit: MatrixUnit, srca: int, srcb: int, dst: int = 0, sign: int = 1) -> int:
    """ELWSUB with `sign = -1`."""
    a, b = _source(unit, srca), _source(unit, srcb)
    term = _aligned_sum(
        [GroupTerm(a.sign * a.significand, a.exponent), GroupTerm(sign * b.sign * b.significand, b.exponent)]
    )
    if unit.fp16_sources and unit.dst == FP32:
        term = GroupTerm(term.value, term.exponent + 112 if term.exponent else 97)
    return accumulate(unit, [term], dst)


def gmpool(words: Sequence[int]) -> int:
    """The largest of some fp32 words, ordered as sign and magnitude."""
    flushed = [word if word & INFINITY else 0 for word in words]
    return max(flushed, key=lambda word: -(word & 0x7FFFFFFF) if word >> 31 else word)


def _sticky(value: int, shift: int) -> int:
    return value >> shift | (value & ((1 << shift) - 1) != 0)


def _mad_sum(product: GroupTerm, addend: GroupTerm, wormhole: bool) -> int:
    """Both are signed, with 26 fraction bits."""
    top = max(product.exponent, addend.exponent)
    total = 0
    for value, exponent in (product, addend):
        if abs(value) >> (top - exponent):  # the sticky bit is set only if something remains
            total += _sticky(abs(value), top - exponent) * (1 if value > 0 else -1)
    if total == 0:
        return 0
    sign, size = (total < 0) << 31, abs(total)
    shift = size.bit_length() - 27
    exponent = top + shift
    if exponent >= 255:
        return sign | INFINITY
    if wormhole and exponent < 0:
        return 0
    if not wormhole and exponent <= 0:
        exponent, shift = 0, shift + 1
    if shift <= 0:
        size <<= -shift
    else:
        size = size >> shift | size & 1 if wormhole else _sticky(size, shift)
    magnitude = (exponent << 23) + (size >> 3 & 0x7FFFFF)
    magnitude += (size & 7) + (magnitude & 1) > 4
    return sign | magnitude if magnitude >> 23 else 0 if wormhole else sign


def sfpmad(x: int, y: int, z: int, wormhole: bool) -> int:
    """`x * y + z` on fp32 words. It is not an IEEE fused multiply-add."""
    a, b, c = (_fields(word, 8, 23) for word in (x, y, z))
    a_nan, b_nan, c_nan = (word & 0x7FFFFFFF > INFINITY for word in (x, y, z))
    sign = a.sign * b.sign
    product = GroupTerm(sign * _sticky(a.significand * b.significand, 20), a.exponent + b.exponent - 127)
    addend = GroupTerm(c.sign * c.significand * 8, c.exponent)
    vanishes = product.value == 0 or product.exponent < 0

    infinite = 255 in (a.exponent, b.exponent)
    against_infinity = c.exponent == 255 and not c_nan and c.sign != sign
    invalid = a_nan or b_nan or (infinite and 0 in (a.exponent, b.exponent))
    invalid = invalid or (against_infinity and (infinite or (wormhole and product.exponent >= 255)))
    if invalid or c_nan:
        if not wormhole:
            return 0x7FC00000
        capped = GroupTerm(0, 0) if vanishes else GroupTerm(product.value, min(product.exponent, 255))
        payload = _mad_sum(capped, addend, wormhole) & 0x7FFFFF
        return ((sign if invalid else c.sign) < 0) << 31 | 0x7F800001 | payload
    if c.exponent == 255:
        return z
    if infinite or product.exponent >= 255:
        return (sign < 0) << 31 | INFINITY
    if vanishes:
        return z if c.exponent else (not wormhole and sign < 0 and c.sign < 0) << 31
    return _mad_sum(product, addend, wormhole)
