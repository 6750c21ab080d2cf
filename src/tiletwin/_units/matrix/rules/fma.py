"""One IEEE fused multiply-add for each product, in order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiletwin._formats.catalogue import BF16, FP16, FP32, FP64
from tiletwin._formats.rounding import round_accumulator
from tiletwin._simd import Emitter, Value, Variable, fma
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.results import add_to_odd
from tiletwin._units.matrix.kernels.step import Operands, Step
from tiletwin._units.matrix.rule import Rule
from tiletwin._units.matrix.unit import Unit


@dataclass(frozen=True)
class FmaChain(Rule):
    name = "fma"
    accumulators = (FP32, FP64, FP16, BF16)
    skips_zeros = True

    @property
    def block(self) -> int:
        return 1

    def reads_exponents(self, unit: Unit) -> bool:
        return False

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        return plain.fused_multiply_add(products[0].a, products[0].b, c, unit.accumulate) if products else c

    def step(self, program: Emitter, unit: Unit) -> Step:
        return FmaStep(program, unit) if unit.accumulate.holds(FP32) else _NarrowFmaStep(program, unit)


class FmaStep(Step):
    @property
    def length(self) -> int:
        return 1

    def general(self, operands: Operands, acc: Value) -> Value:
        return fma(*operands.factors(0, acc.dtype), acc)


class _NarrowFmaStep(FmaStep):
    def general(self, operands: Operands, acc: Value) -> Value:
        """Rounding to fp32 first does no harm unless it lands on a tie. That, and the range's ends, are done again."""
        fmt, total = self.unit.accumulate, super().general(operands, acc)
        dropped = FP32.fraction_bits - fmt.fraction_bits
        raised = total.bits + (1 << (dropped - 1))
        rounded = raised & -(1 << dropped)
        size = abs(total).bits
        is_hard = rounded.equals(raised) | (size > total.like(fmt.largest).bits)
        if fmt.emin > FP32.emin:  # seen as unsigned, a zero wraps round and passes
            is_hard |= (size - 1).view(np.uint32) < total.like(2.0**fmt.emin).view(np.uint32)
        result = Variable(rounded.view(np.float32))
        with self.program.when(is_hard.any(), likely=False):
            sticky = add_to_odd(operands.product(0, np.float64), acc.astype(np.float64))
            result.value = round_accumulator(sticky, fmt, "nearest")
        return result.value
