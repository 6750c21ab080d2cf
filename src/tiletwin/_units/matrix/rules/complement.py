"""RDNA3: two products a step. One that opposes `c` is negated as a one's complement, so it grows by a unit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tiletwin._formats.catalogue import FP16, FP32
from tiletwin._formats.rounding import binade, larger_size, power_of_two, scaled_inverse
from tiletwin._simd import Emitter, Guard, Value, maximum, minimum, where
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.alignment import GENERAL_LIMIT, general_top, guard_products
from tiletwin._units.matrix.kernels.results import flushed
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, Operands, Step
from tiletwin._units.matrix.rule import Flush
from tiletwin._units.matrix.rules.radeon import C_BITS, PRODUCT_BITS, RadeonRule, RadeonStep
from tiletwin._units.matrix.unit import Unit


@dataclass(frozen=True)
class Complement(RadeonRule):
    flush_inputs: bool = False

    name = "complement"

    @property
    def block(self) -> int:
        return 2

    def flushes(self, place: Flush) -> bool:
        return self.flush_inputs if place == "inputs" else place == "results"

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        if unit.accumulate != FP16:
            c = plain.flushed(c, FP32, keep_sign=True)
        if (result := plain.special(products, c)) is not None:
            return result
        grids = [term.exponent - PRODUCT_BITS for term in plain.product_terms(products, unit.inputs)]
        if not grids and c == 0:
            return 0.0
        if c != 0 or unit.accumulate == FP16:
            grids.append(plain.exp(plain.exact(c), unit.accumulate) - C_BITS)
        grid = max(grids)
        total = plain.to_grid(plain.exact(c), grid, "truncate")
        for product in products:
            total += plain.to_grid(plain.exact(*product), grid, "truncate")
            sign = math.copysign(1, product.a) * math.copysign(1, product.b)  # a zero has one too
            if sign != math.copysign(1, c):
                total += int(sign) << (grid + plain.POINT)
        return self.plain_result(unit, total)

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _ComplementStep(program, unit)


class _ComplementStep(RadeonStep):
    def general(self, operands: Operands, acc: Value) -> Value:
        if self.unit.accumulate != FP16 and not self.unit.exact_round:
            acc = flushed(acc, FP32, keep_sign=True)
        top = general_top(self.program, operands, self.length, lambda index: index, -GENERAL_LIMIT)
        c = acc.astype(np.float64)
        units, unit_size = self._sum(operands, c, minimum(top, 2.0 ** (GENERAL_LIMIT // 2)), self.cutting(Value.trunc))
        return self.general_result(where(top.equals(2.0**-GENERAL_LIMIT) & c.equals(0), 0.0, units * unit_size))

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        exponent = maximum(operands.exponent(0), operands.exponent(self.length - 1))
        guard_products(self.unit, [exponent], guard)
        least = QUICK_BOTTOM - 1  # only where both products are zero
        top = power_of_two(maximum(exponent, least), FP32)
        total = self.quick_result(*self._sum(operands, acc, top, lambda x: x.astype(np.int32).frozen()), guard)
        # Two zero products take at most half of c's last place from it, which rounds back.
        return where(top.equals(2.0**least), acc, total) + 0.0

    def _sum(self, operands: Operands, c: Value, top: Value, cut: Callable[[Value], Value]) -> tuple[Value, Value]:
        """The sum in units, and a unit's size. That has `c`'s sign, so the products that oppose `c` are negative."""
        c_top = binade(c) if c.dtype == np.float32 else where(c.is_finite(), binade(c), 1.0)
        if self.unit.accumulate == FP16:
            c_top = larger_size(c_top, c.like(2.0**FP16.emin))
        top = larger_size(top, c_top * 2.0 ** (PRODUCT_BITS - C_BITS)).with_sign_of(c)
        scale = scaled_inverse(top, PRODUCT_BITS)
        units = cut(c * scale)
        for k in range(self.length):
            term = operands.product(k, c.dtype) * scale
            units += cut(term)
            if not self.unit.exact_align:
                units += (term.bits >> (8 * c.dtype.itemsize - 1)).astype(units.dtype)
        return units, top * 2.0**-PRODUCT_BITS
