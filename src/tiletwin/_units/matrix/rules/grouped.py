"""RDNA4: groups of products are aligned apart, and then with `c`. Every cut rounds down."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add

import numpy as np

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import FP16, FP32
from tiletwin._formats.rounding import binade, larger_size, power_of_two, round_moderate_to_nearest, scaled_inverse
from tiletwin._simd import Emitter, Guard, Index, Value, Variable, maximum, minimum, multiply_add, where
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.alignment import GENERAL_LIMIT, general_top, guard_products, quick_round
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, Operands, Step
from tiletwin._units.matrix.rule import require_divisor, require_range
from tiletwin._units.matrix.rules.radeon import C_BITS, PRODUCT_BITS, RadeonRule, RadeonStep
from tiletwin._units.matrix.unit import Unit

# Rounding down must see the sign of the least product beside the largest, so scaling may not underflow.
_QUICK_TOP = 48


@dataclass(frozen=True)
class Grouped(RadeonRule):
    block: int
    group: int
    swap_quarters: bool = False
    """Of each 16 products, those from 8 to 11 are taken before those from 4 to 7."""

    name = "grouped"
    constants = RadeonRule.constants | {"align_rounding": "down"}

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, 16)  # so that the sum fits in int32
        require_divisor("group", self.group, self.block)

    def check(self, unit: Unit) -> None:
        super().check(unit)
        if unit.block % self.group or (self.swap_quarters and (unit.k % 16 or 4 % self.group)):
            raise DeviceError("group must divide k, and swap_quarters needs k = 16 and a group that divides 4.")

    def position(self, unit: Unit, block: Index, index: Index) -> Index:
        place = block * unit.block + index
        return place + 4 * (place // 4 % 2) - 4 * (place // 8 % 2) if self.swap_quarters else place

    def plain_blocks(self, unit: Unit, products: Sequence[plain.Product]) -> Iterator[Sequence[plain.Product]]:
        if self.swap_quarters:
            starts = (first + quarter for first in range(0, unit.k, 16) for quarter in (0, 8, 4, 12))
            products = [x for start in starts for x in products[start : start + 4]]
        return super().plain_blocks(unit, products)

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        if (result := plain.special(products, c)) is not None:
            return result
        groups = []
        for start in range(0, len(products), self.group):
            if terms := plain.product_terms(products[start : start + self.group], unit.inputs):
                groups.append(plain.align_and_add(terms, PRODUCT_BITS, rounding="down"))
        c_value = plain.exact(c)
        grid = max([plain.exp(c_value, unit.accumulate) - C_BITS, *(x.exponent - PRODUCT_BITS for x in groups)])
        if plain.exp(c_value) < grid and grid > unit.accumulate.emin:
            c_value = 0
        return self.plain_result(unit, sum(plain.down(x, grid) for x in (c_value, *(x.value for x in groups))))

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _GroupedStep(program, unit, self)


class _GroupedStep(RadeonStep):
    def __init__(self, program: Emitter, unit: Unit, rule: Grouped) -> None:
        super().__init__(program, unit)
        self.rule = rule

    @property
    def length(self) -> int:
        return self.unit.k if self.rule.swap_quarters else self.unit.block

    def general(self, operands: Operands, acc: Value) -> Value:
        return self.each_block(acc, lambda c, block: self._general_block(self._groups(operands, block), c))

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        run_block = self._estimated_block if self.unit.accumulate == FP16 else self._quick_block
        return self.each_block(acc, lambda c, block: run_block(self._groups(operands, block), c, guard))

    def _groups(self, operands: Operands, block: Index) -> list[Operands]:
        return [
            operands.after(self.unit.position(block, first)) for first in range(0, self.unit.block, self.rule.group)
        ]

    def _general_block(self, groups: list[Operands], acc: Value) -> Value:
        down, count, limit = self.cutting(Value.floor), self.rule.group, GENERAL_LIMIT // 2
        emin = self.unit.accumulate.emin
        sums, tops = [], []
        for group in groups:
            top = minimum(general_top(self.program, group, count, lambda index: index, -limit), 2.0**limit)
            scale = scaled_inverse(top, PRODUCT_BITS)
            sums.append(reduce(add, (down(group.product(k, np.float64) * scale) for k in range(count))) * top)
            tops.append(top)
        c = acc.astype(np.float64)
        c_top = minimum(maximum(binade(c), 2.0**emin), 2.0**limit)
        top = reduce(maximum, tops, c_top * 2.0 ** (PRODUCT_BITS - C_BITS))
        c_units = c * scaled_inverse(top, PRODUCT_BITS)
        if not self.unit.exact_align:
            c_units = where((abs(c_units) < 1) & (top > 2.0 ** (emin + PRODUCT_BITS)), 0.0, c_units)
        units = reduce(add, (down(x * scaled_inverse(top, 0)) for x in sums), down(c_units))
        return self.general_result(units * (top * 2.0**-PRODUCT_BITS))

    def _estimated_block(self, groups: list[Operands], c: Value, guard: Guard) -> Value:
        """An fp16 result keeps so few bits that a plain fp32 sum, with a bound on its distance, mostly settles it.

        Let P be the largest product's power of two, and C the largest of |c|, the estimate and fp16's least normal
        number. In units of 2^-24, each of the rule's cuts loses less than P, and those that meet c less than P + C / 4.
        A sum of i products is below 4iP, so its rounding is off by at most the power of two below that. The sum with c
        and the ends of the interval are each off by C. What is added to the factors covers the bound's own rounding.
        """
        count, estimate, exponents = self.unit.block, c.like(0), []
        for group, k in product(groups, range(self.rule.group)):
            estimate = multiply_add(*group.factors(k, np.float32), estimate)
            exponents.append(group.exponent(k))
        estimate += c
        exponent = reduce(maximum, exponents)
        guard.at_most(exponent, _QUICK_TOP)
        cuts, sums = len(groups) + 1, sum(1 << (4 * i - 1).bit_length() - 1 for i in range(2, count + 1))
        size = reduce(larger_size, (abs(c), abs(estimate), c.like(2.0**FP16.emin)))
        bound = power_of_two(maximum(exponent, QUICK_BOTTOM), FP32) * ((count + cuts + sums + 1) * 2.0**-24)
        bound += size * ((cuts / 4 + 2.25) * 2.0**-24)
        result = Variable(quick_round(estimate + bound, FP16, FP16.fraction_bits, "nearest", guard))
        lower = round_moderate_to_nearest(estimate - bound, FP16.fraction_bits, FP16.emin)
        with self.program.when((lower < result.value).any(), likely=False):
            result.value = self._quick_block(groups, c, guard)
        return result.value

    def _quick_block(self, groups: list[Operands], c: Value, guard: Guard) -> Value:
        """Groups of zeros stand at the quick bottom, where no `c` has bits to lose."""
        fmt, positions = self.unit.accumulate, range(self.rule.group)
        sums, tops, seen = [], [], []
        for group in groups:
            exponents = [group.exponent(k) for k in positions]
            top = maximum(reduce(maximum, exponents), QUICK_BOTTOM).astype(np.int32)
            scale = power_of_two(PRODUCT_BITS - top, FP32)
            terms = ((group.product(k, np.float32) * scale).floor().astype(np.int32) for k in positions)
            sums.append(reduce(add, terms).frozen())
            tops.append(top)
            seen += exponents
        guard_products(self.unit, seen, guard, top=_QUICK_TOP)

        c_top = (abs(c).bits >> FP32.fraction_bits) - (FP32.emax + C_BITS - PRODUCT_BITS)
        if fmt == FP16:
            c_top = maximum(c_top, fmt.emin + PRODUCT_BITS - C_BITS)
        top = maximum(reduce(maximum, tops), c_top)
        c_units = c * power_of_two(PRODUCT_BITS - top, FP32)
        is_left_out = abs(c_units) < 1
        if fmt == FP16:
            is_left_out &= top > fmt.emin + PRODUCT_BITS
        units = where(is_left_out, 0.0, c_units).floor().astype(np.int32).frozen()
        for total, own_top in zip(sums, tops, strict=True):
            units += total >> minimum(top - own_top, 31)
        return self.quick_result(units, power_of_two(top - PRODUCT_BITS, FP32), guard)
