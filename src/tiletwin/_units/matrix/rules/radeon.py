"""What the two Radeon generations share: the bits that they keep, and their 16-bit accumulators."""

import math
from typing import ClassVar

import numpy as np

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import BF16, FP16, FP32
from tiletwin._formats.rounding import round_accumulator, round_float, round_significand
from tiletwin._simd import Guard, Value
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.alignment import has_float32_products, quick_round, sticky_float
from tiletwin._units.matrix.kernels.step import Step
from tiletwin._units.matrix.rule import Constants, Rule
from tiletwin._units.matrix.unit import Unit

PRODUCT_BITS = 24
"""Kept below a product's exponent."""
C_BITS = 26


class RadeonRule(Rule):
    aligns = True
    constants: ClassVar[Constants] = {"align_bits": PRODUCT_BITS}

    def check(self, unit: Unit) -> None:
        super().check(unit)
        if not has_float32_products(unit):
            raise DeviceError(f'rule = "{self.name}" needs inputs of at most 11 significant bits.')

    def plain_result(self, unit: Unit, total: int) -> float:
        if unit.accumulate == FP16:
            return plain.rounded(total, FP16) + 0.0
        if unit.flushes_results and plain.exp(plain.to_precision(total, FP32.fraction_bits)) < FP32.emin:
            return 0.0
        word = plain.rounded(total, FP32) + 0.0
        return plain.rounded(plain.exact(word), unit.accumulate, "truncate") if math.isfinite(word) else word


class RadeonStep(Step):
    has_quick_form = True

    def general_result(self, total: Value) -> Value:
        if self.unit.exact_round:
            return total + 0.0
        if self.unit.accumulate == FP16:
            return round_accumulator(total, FP16, "nearest") + 0.0
        if self.unit.flushes_results:
            total *= (abs(round_significand(total, FP32.fraction_bits, "nearest")) >= 2.0**FP32.emin).astype(np.float64)
        word = total.astype(np.float32) + 0.0
        return round_float(word, BF16.fraction_bits, BF16.emin, "truncate") if self.unit.accumulate == BF16 else word

    def quick_result(self, units: Value, unit_size: Value, guard: Guard) -> Value:
        """`units * unit_size` in the accumulator. In fp32 and bf16, a zero has the sign of `unit_size`."""
        fmt = self.unit.accumulate
        if fmt == FP16:
            return quick_round(sticky_float(units) * unit_size, fmt, fmt.fraction_bits, "nearest", guard)
        return round_significand(units.astype(np.float32) * unit_size, fmt.fraction_bits, "truncate")
