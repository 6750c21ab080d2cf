"""CDNA1: add the products and `c` exactly, and round once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from tiletwin._formats.catalogue import FP32, FP64, Rounding
from tiletwin._formats.rounding import round_accumulator
from tiletwin._simd import Emitter, Guard, Value, Variable, maximum, minimum, multiply_add, where
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.results import BlockStep, add_to_odd, result, two_sum
from tiletwin._units.matrix.kernels.step import Operands, Step
from tiletwin._units.matrix.rule import LONGEST_BLOCK, BlockRule, require_range
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, ZERO_PRODUCTS


@dataclass(frozen=True)
class Exact(BlockRule):
    block: int
    rounding: Rounding = "nearest"
    add_c: Literal["first", "last"] = "first"
    c_rounding: Rounding = "nearest"
    signed_zero: bool = True

    name = "exact"

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        if (special := plain.special(products, c)) is not None:
            return special
        return self.plain_result(
            unit, sum(plain.exact(*product) for product in products) + plain.exact(c), self.rounding
        )

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _ExactStep(program, unit, self)


class _ExactStep(BlockStep):
    def __init__(self, program: Emitter, unit: Unit, rule: Exact) -> None:
        super().__init__(program, unit, rule)
        self.has_quick_form = self.has_usual_ends and rule.signed_zero and rule.add_c == "first"
        self.rule = rule

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        """Add in float64, which is exact while all the terms' bits lie within its 53."""
        positions = range(self.unit.block)
        product_bits = sum(fmt.fraction_bits for fmt in self.unit.inputs)
        # Exponents are shifted to be positive, but a zero's stays negative. It then loses both the signed
        # maximum and the unsigned minimum.
        exponents = [operands.exponent(k) - ZERO_PRODUCTS for k in positions]
        c_field = (abs(acc).bits >> FP32.fraction_bits).astype(np.int16)
        c_exponent = where(acc.equals(0), -1, c_field - (FP32.emax + ZERO_PRODUCTS))
        highest = reduce(maximum, exponents, c_exponent)
        c_lowest = c_exponent - (FP32.fraction_bits - product_bits)
        lowest = reduce(minimum, (x.view(np.uint16) for x in exponents), c_lowest.view(np.uint16))
        # An infinite c, from an overflow on the way, adds correctly. Non-finite products must be caught.
        guard.at_most(highest, -2 * ZERO_PRODUCTS)
        integer_bits = math.ceil(math.log2(4 * self.unit.block + 2))
        spread = maximum(highest, 0).view(np.uint16)
        spread -= minimum(spread, lowest)
        guard.at_most(spread.view(np.int16), FP64.fraction_bits + 1 - integer_bits - product_bits)

        products = self.zeros()  # starting from +0 makes an exactly zero sum +0
        for k in positions:
            products = multiply_add(*operands.factors(k, np.float64), products)
        return round_accumulator(products + acc.astype(np.float64), self.unit.accumulate, self.rule.rounding)

    def general(self, operands: Operands, acc: Value) -> Value:
        return self.chain(acc, lambda c, block: self._general_block(operands.after(block * self.unit.block), c))

    def _general_block(self, operands: Operands, acc: Value) -> Value:
        """Keep the sum as float64 parts that do not overlap, smallest first (Shewchuk's expansions)."""
        program, count = self.program, self.unit.block
        parts = program.scratch(np.float64, (count + 1) * PANEL)
        parts.store(acc.astype(np.float64))
        rough = Variable(acc.astype(np.float64))
        with program.loop(0, count) as k:
            carried = Variable(operands.product(k, np.float64))
            rough.value += carried.value
            with program.loop(0, k + 1) as index:
                carried.value, error = two_sum(carried.value, (parts + index * PANEL).load(PANEL))
                (parts + index * PANEL).store(error)
            (parts + (k + 1) * PANEL).store(carried.value)
        total = program.fold(self.zeros(), 0, count + 1, 1, lambda s, i: add_to_odd((parts + i * PANEL).load(PANEL), s))
        total = where(rough.value.is_finite(), total, rough.value)
        return result(self.unit, self.rule, total, self.rule.rounding)
