"""The rules that are made of IEEE operations, which the processor has too."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tiletwin._formats.catalogue import FP32
from tiletwin._simd import Emitter, Value, fma, where
from tiletwin._units.matrix.kernels.results import add, flushed, result
from tiletwin._units.matrix.kernels.step import Operands, Step
from tiletwin._units.matrix.rules import Pairwise
from tiletwin._units.matrix.unit import Unit

_LEAST_NORMAL = 2.0**FP32.emin
_Later = Callable[[], Value]


class FmaStep(Step):
    @property
    def length(self) -> int:
        return 1

    def general(self, operands: Operands, acc: Value) -> Value:
        return fma(*operands.factors(0, acc.dtype), acc)


class PairwiseStep(Step):
    def __init__(self, program: Emitter, unit: Unit, rule: Pairwise) -> None:
        super().__init__(program, unit)
        self.rule = rule
        self.is_native = unit.accumulate == FP32 and rule.rounding == "nearest" and not rule.exact_products

    @property
    def length(self) -> int:
        return self.unit.k  # a -0 is flushed to +0 where an instruction reads c, but not between its blocks

    def general(self, operands: Operands, acc: Value) -> Value:
        def run_block(c: Value, k: Value) -> Value:
            # Each product is made where it is used, so that few are held in registers at a time.
            products: list[_Later] = [partial(self._product, operands.after(k), i) for i in range(self.unit.block)]
            total: _Later = self.rule.add_up(products, lambda: c, later_sum)
            return total()

        def later_sum(x: _Later, y: _Later) -> _Later:
            return lambda: self._add(x(), y())

        if self.unit.flushes_c:
            acc = flushed(acc, self.unit.c_format)
        return self.program.fold(acc, 0, self.length, self.unit.block, run_block)

    def _product(self, operands: Operands, index: int) -> Value:
        if self.is_native:
            return self._flush(operands.product(index, np.float32))
        product = operands.product(index, np.float64)
        return product if self.rule.exact_products else result(self.unit, self.rule, product, self.rule.rounding)

    def _add(self, x: Value, y: Value) -> Value:
        return self._flush(x + y) if self.is_native else add(self.unit, self.rule, x, y, self.rule.rounding)

    def _flush(self, x: Value) -> Value:
        if not self.unit.flushes_results:
            return x
        size = abs(x)
        return (x.bits ^ where(size < _LEAST_NORMAL, size, 0.0).bits).view(np.float32)  # leaves the sign
