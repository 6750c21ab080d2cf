"""CDNA3: align and add the products alone, then add `c`, rounding down on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import FP32
from tiletwin._formats.rounding import binade, round_float, round_significand, scaled_inverse
from tiletwin._simd import Emitter, Guard, Index, Value, maximum, minimum, multiply_add, where
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.alignment import (
    GENERAL_LIMIT,
    general_top,
    quick_sum,
    quick_top,
    terms_in_int32,
)
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, Operands, Step
from tiletwin._units.matrix.rule import LONGEST_BLOCK, MOST_ALIGN_BITS, Constants, Rule, require_divisor, require_range
from tiletwin._units.matrix.unit import Unit

_Lane = tuple[Value, Value]
"""A sum of products in units of `2^-align_bits` of its top, and that top."""


@dataclass(frozen=True)
class LateC(Rule):
    block: int
    align_bits: int = 24
    sum_bits: int = 31
    """Fraction bits of the sum before its final rounding. The products' sum joins it with one more."""
    lanes: int = 1
    """Interleaved subsets of the products that are aligned separately."""
    drop_c_bits: int | None = None
    """`c` is left out when its exponent is more than this far below the largest."""

    name = "late_c"
    accumulators = (FP32,)
    aligns = True
    skips_zeros = True
    constants: ClassVar[Constants] = {"add_c": "late"}

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)
        require_range("sum_bits", self.sum_bits, 23, MOST_ALIGN_BITS - 1)
        require_range("align_bits", self.align_bits, 1, self.sum_bits)
        require_range("drop_c_bits", self.drop_c_bits, 0, 100)
        require_divisor("lanes", self.lanes, self.block)

    def check(self, unit: Unit) -> None:
        super().check(unit)
        if unit.block % self.lanes:
            raise DeviceError(f"lanes must divide k ({unit.k}).")

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        overflowing = [plain.Product(p.a, p.b * math.inf) for p in products if abs(p.a * p.b) >= 2.0**128]
        if (special := plain.special([*products, *overflowing], c)) is not None:
            return special
        lane_terms = [plain.product_terms(products[lane :: self.lanes], unit.inputs) for lane in range(self.lanes)]
        lanes = [plain.align_and_add(terms, self.align_bits) for terms in lane_terms if terms]
        product_top = max((lane.exponent for lane in lanes), default=FP32.emin)
        product_sum = sum(plain.down(lane.value, product_top - self.align_bits) for lane in lanes)

        c_exponent = plain.exp(plain.exact(c), FP32)  # a zero counts at emin
        top = max(product_top, c_exponent)
        total = plain.down(product_sum, top - self.sum_bits - 1)
        if self.drop_c_bits is None or c_exponent >= top - self.drop_c_bits:
            total += plain.down(plain.exact(c), top - self.align_bits)
        return plain.rounded(plain.down(total, plain.exp(total, FP32) - self.sum_bits), FP32)

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _LateCStep(program, unit, self)


class _LateCStep(Step):
    """The two forms differ in how they sum the products, and finish alike in float64."""

    def __init__(self, program: Emitter, unit: Unit, rule: LateC) -> None:
        super().__init__(program, unit)
        self.rule = rule
        self.per_lane = unit.block // rule.lanes
        # Zero products stand at the quick bottom. With 23 bits or more, that cannot shorten a small c.
        self.has_quick_form = (
            terms_in_int32(unit, rule.align_bits) >= self.per_lane
            and rule.align_bits >= FP32.fraction_bits
            and (rule.drop_c_bits is None or rule.drop_c_bits >= rule.align_bits)
        )

    def general(self, operands: Operands, acc: Value) -> Value:
        lanes = [self._general_lane(operands, lane) for lane in range(self.rule.lanes)]
        total = self._add_c(lanes, acc.astype(np.float64))
        if self.unit.exact_round:
            return total
        return round_float(total, self.rule.sum_bits, FP32.emin, "down").astype(np.float32)

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        lanes = []
        for lane in range(self.rule.lanes):
            positions = range(lane, self.unit.block, self.rule.lanes)
            top = quick_top(self.unit, operands, positions, guard, QUICK_BOTTOM)
            scale = scaled_inverse(top, self.rule.align_bits)
            units = quick_sum(self.program, operands, positions, scale, top.bits.like(0))
            lanes.append((units.astype(np.float64), top.astype(np.float64)))
        total = self._add_c(lanes, acc.astype(np.float64))
        return round_significand(total, self.rule.sum_bits, "down").astype(np.float32)

    def _general_lane(self, operands: Operands, lane: int) -> _Lane:
        def position(index: Index) -> Index:
            return index * self.rule.lanes + lane

        def add(total: Value, index: Value) -> Value:
            product = operands.product(position(index), np.float64)
            product = where(abs(product) >= 2.0**128, product * math.inf, product)
            return total + self.cutting(Value.trunc)(product * scale)

        # Half the usual limits, so that the ratio of two tops stays inside float64's range.
        top = general_top(self.program, operands, self.per_lane, position, -GENERAL_LIMIT // 2)
        top = minimum(top, 2.0 ** (GENERAL_LIMIT // 2))
        scale = scaled_inverse(top, self.rule.align_bits)
        return self.program.fold(self.zeros(), 0, self.per_lane, 1, add), top

    def _add_c(self, lanes: list[_Lane], c: Value) -> Value:
        """The sum before its last two roundings. It is +0 if it is zero."""
        rule, down = self.rule, self.cutting(Value.floor)
        products, product_top = lanes[0]
        if len(lanes) > 1:
            product_top = reduce(maximum, (top for _, top in lanes))
            inverse = scaled_inverse(product_top, 0)
            products = reduce(Value.__add__, (down(units * (top * inverse)) for units, top in lanes))

        c_top = minimum(maximum(binade(c), 2.0**FP32.emin), 2.0**FP32.emax)
        top = maximum(product_top, c_top)
        scale = scaled_inverse(top, rule.align_bits)
        extra_bits = rule.sum_bits + 1 - rule.align_bits
        fine_units = down(products * (product_top * 2.0 ** (extra_bits - rule.align_bits)) * scale)
        c_units = down(c * scale)
        if rule.drop_c_bits is not None and not self.unit.exact_align:
            c_units = where((c_top * 2.0**rule.drop_c_bits < top) & c.is_finite(), 0.0, c_units)
        units = multiply_add(fine_units, 2.0**-extra_bits, c_units)
        return multiply_add(units, top * 2.0**-rule.align_bits, 0.0)
