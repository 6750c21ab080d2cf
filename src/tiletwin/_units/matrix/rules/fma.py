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
        low_bits, size = (1 << dropped) - 1, abs(total).bits
        # Negative where a lane is hard. Sign bits combine far more cheaply than comparisons do.
        hard = ((raised & low_bits) - 1) | (total.like(fmt.largest).bits - size)
        if fmt.emin > FP32.emin:
            hard |= (size - total.like(2.0**fmt.emin).bits) & -size
        result = Variable((raised & ~low_bits).view(np.float32))
        with self.program.when((hard < 0).any(), likely=False):
            sticky = add_to_odd(operands.product(0, np.float64), acc.astype(np.float64))
            result.value = round_accumulator(sticky, fmt, "nearest")
        return result.value
