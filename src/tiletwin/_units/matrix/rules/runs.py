"""Trainium3: runs of products are added in order, and merged as a tree, with 24 bits and no limit on the exponent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import ClassVar, TypeVar

import numpy as np

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import FP32
from tiletwin._formats.rounding import round_significand
from tiletwin._simd import Emitter, Guard, Value, multiply_add
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.alignment import guard_products, has_float32_products
from tiletwin._units.matrix.kernels.step import Operands, Step
from tiletwin._units.matrix.rule import Constants, Rule, require_divisor, require_range
from tiletwin._units.matrix.unit import LONGEST_INSTRUCTION, Unit

_MOST_RUNS = 8
_Sum = TypeVar("_Sum")


def _merged(sums: Sequence[_Sum], plus: Callable[[_Sum, _Sum], _Sum]) -> _Sum:
    half = (len(sums) + 1) // 2
    return plus(_merged(sums[:half], plus), _merged(sums[half:], plus)) if len(sums) > 1 else sums[0]


@dataclass(frozen=True)
class Runs(Rule):
    block: int
    run: int

    name = "runs"
    accumulators = (FP32,)
    is_partly_known = True
    constants: ClassVar[Constants] = {"add_c": "last", "order": "runs"}

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_INSTRUCTION)
        require_divisor("run", self.run, self.block)
        require_range("The number of runs", self.block // self.run, 1, _MOST_RUNS)

    def check(self, unit: Unit) -> None:
        super().check(unit)
        if unit.block % self.run or not has_float32_products(unit):
            raise DeviceError('rule = "runs" needs inputs of at most 11 significant bits, and a run that divides k.')

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        def plus(x: int, y: int) -> int:
            return plain.to_precision(x + y, FP32.fraction_bits)

        terms = [plain.exact(*product) for product in products]
        runs = [reduce(plus, filter(None, terms[i : i + self.run]), 0) for i in range(0, unit.block, self.run)]
        return plain.fused_multiply_add(plain.rounded(_merged(runs, plus), FP32), 1, c, FP32)

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _RunsStep(program, unit, self.run)


class _RunsStep(Step):
    has_quick_form = True

    def __init__(self, program: Emitter, unit: Unit, run: int) -> None:
        super().__init__(program, unit)
        self.run = run

    def general(self, operands: Operands, acc: Value) -> Value:
        def plus(x: Value, y: Value) -> Value:
            # 53 bits are more than twice 24, so rounding to them first does no harm.
            return round_significand(x + y, FP32.fraction_bits, "nearest")

        runs = self._runs(self.zeros(), lambda total, k: plus(total, operands.product(k, np.float64)))
        return acc + _merged(runs, plus).astype(np.float32)

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        def add_product(total: Value, k: Value) -> Value:
            guard_products(self.unit, [operands.exponent(k)], guard)
            return multiply_add(*operands.factors(k, np.float32), total)

        return acc + _merged(self._runs(acc.like(0), add_product), add)

    def _runs(self, zero: Value, add_product: Callable[[Value, Value], Value]) -> list[Value]:
        return [self.program.fold(zero, k, k + self.run, 1, add_product) for k in range(0, self.length, self.run)]
