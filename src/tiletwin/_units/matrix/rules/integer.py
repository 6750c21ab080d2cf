"""Integer products into int32, which wraps or saturates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tiletwin._formats.catalogue import INT32
from tiletwin._simd import Emitter, Value, maximum, minimum, multiply_add, where
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.step import Operands, Step
from tiletwin._units.matrix.rule import LONGEST_BLOCK, Rule, require_range
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL

_MODULUS = 2**32


@dataclass(frozen=True)
class IntegerSum(Rule):
    block: int
    overflow: Literal["wrap", "saturate", "unknown"] = "wrap"
    """What follows each block's exact sum. With "unknown", a block that could overflow in any order gives NaN."""

    name = "integer"
    accumulators = (INT32,)
    skips_zeros = True

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)

    def reads_exponents(self, unit: Unit) -> bool:
        return False

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        if math.isnan(c):
            return c
        terms, least, most = [int(x.a) * int(x.b) for x in products], int(INT32.least), int(INT32.largest)
        total = int(c) + sum(terms)
        if self.overflow == "wrap":
            return (total - least) % _MODULUS + least
        if self.overflow == "saturate":
            return min(max(total, least), most)
        lowest, highest = int(c) + sum(x for x in terms if x < 0), int(c) + sum(x for x in terms if x > 0)
        return total if least <= lowest and highest <= most else math.nan

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _IntegerStep(program, unit, self.overflow)


class _IntegerStep(Step):
    """A block's sum is exact in float32, since 64 products of bytes stay below 2^24, and the total in float64."""

    def __init__(self, program: Emitter, unit: Unit, overflow: str) -> None:
        super().__init__(program, unit)
        self.overflow = overflow

    def general(self, operands: Operands, acc: Value) -> Value:
        block = sizes = self.program.constant(0, np.float32, PANEL)
        for k in range(self.length):
            a, b = operands.factors(k, np.float32)
            block, sizes = multiply_add(a, b, block), multiply_add(abs(a), abs(b), sizes)
        total = acc + block.astype(np.float64)
        if self.overflow == "wrap":
            return total - ((total - INT32.least) * (1 / _MODULUS)).floor() * _MODULUS
        if self.overflow == "saturate":
            return minimum(maximum(total, INT32.least), INT32.largest)
        positive = ((sizes + block) * 0.5).astype(np.float64)
        return where((acc + positive <= INT32.largest) & (total - positive >= INT32.least), total, math.nan)
