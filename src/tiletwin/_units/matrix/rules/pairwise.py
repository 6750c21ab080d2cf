"""IEEE products and additions in some order: a balanced tree on CDNA2, and the bf16 instructions of x86 and Arm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Literal, TypeVar, get_args

import numpy as np

from tiletwin._formats.catalogue import FP32, Rounding
from tiletwin._simd import Emitter, Guard, Value, where
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.alignment import guard_products, has_float32_products
from tiletwin._units.matrix.kernels.results import add, add_to_odd, flushed, result
from tiletwin._units.matrix.kernels.step import Operands, Step
from tiletwin._units.matrix.rule import LONGEST_BLOCK, RangeEnds, require_range
from tiletwin._units.matrix.unit import Unit

Order = Literal["halves", "short_half_first", "neighbours", "strided", "forward", "backward", "two_chains"]
ORDERS: tuple[Order, ...] = get_args(Order)
_LEAST_NORMAL = 2.0**FP32.emin
_Later = Callable[[], Value]
_Term = TypeVar("_Term")


@dataclass(frozen=True)
class Pairwise(RangeEnds):
    block: int
    flush_subnormals: bool = field(default=True, kw_only=True)
    rounding: Rounding = "nearest"
    order: Order = "halves"
    add_c: Literal["first", "last"] = "last"
    """With "first", `c` is the first term of the order."""
    exact_products: bool = False

    name = "pairwise"

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)

    def add_up(self, products: Sequence[_Term], c: _Term, zero: _Term, add: Callable[[_Term, _Term], _Term]) -> _Term:
        """Combine a block's terms in this rule's order."""

        def tree(terms: Sequence[_Term]) -> _Term:
            count = len(terms)
            if count == 1:
                return terms[0]
            if self.order == "strided":
                return add(tree(terms[::2]), tree(terms[1::2]))
            cut = {
                "halves": (count + 1) // 2,
                "short_half_first": count // 2,
                "neighbours": 1 << (count - 1).bit_length() - 1,
            }.get(self.order, count - 1)
            return add(tree(terms[:cut]), tree(terms[cut:]))

        if self.order == "two_chains":
            even, odd = (reduce(add, products[first::2], zero) for first in (0, 1))
            return add(add(c, even), odd) if self.add_c == "first" else add(add(even, odd), c)
        ordered = products[::-1] if self.order == "backward" else products
        return tree([c, *ordered]) if self.add_c == "first" else add(tree(ordered), c)

    @property
    def padding(self) -> float:
        """AMX shortens its last tile. Products of -0 do the same, since they change no sum."""
        return -0.0 if self.order == "two_chains" else 0.0

    def is_native(self, unit: Unit) -> bool:
        """Whether the processor's own operations will do, for any input."""
        is_usual = self.rounding == "nearest" and not (self.exact_products or self.flush_before_underflow)
        return unit.accumulate == FP32 and is_usual

    def reads_exponents(self, unit: Unit) -> bool:
        """Only the quick form does."""
        has_sums = unit.accumulate == FP32 and self.rounding in ("nearest", "odd")
        return has_sums and has_float32_products(unit) and not self.is_native(unit)

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        def plus(x: float, y: float) -> float:
            return self.plain_sum(unit, x, y, self.rounding)

        values = [product.a * product.b for product in products]  # exact: neither factor is wider than fp32
        return self.add_up(values if self.exact_products else [plus(value, -0.0) for value in values], c, 0.0, plus)

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _PairwiseStep(program, unit, self)


class _PairwiseStep(Step):
    def __init__(self, program: Emitter, unit: Unit, rule: Pairwise) -> None:
        super().__init__(program, unit)
        self.rule = rule
        self.is_native = rule.is_native(unit)
        self.has_quick_form = rule.reads_exponents(unit)

    @property
    def length(self) -> int:
        return self.unit.k  # a -0 is flushed to +0 where an instruction reads c, but not between its blocks

    def general(self, operands: Operands, acc: Value) -> Value:
        if self.unit.flushes_c:
            acc = flushed(acc, self.unit.c_format, self.rule.flush_is_signed)
        return self._chain(operands, acc, self._product, self._add)

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        """Within the quick exponents every product is exact, and no sum can underflow or overflow."""
        with self.program.loop(0, self.length, self.unit.block) as start:
            guard_products(self.unit, [operands.after(start).exponent(i) for i in range(self.unit.block)], guard)
        if self.unit.flushes_c and not self.rule.flush_is_signed:
            acc += 0.0
        plus = add_to_odd if self.rule.rounding == "odd" else Value.__add__
        return self._chain(operands, acc, lambda here, index: here.product(index, np.float32), plus)

    def _chain(
        self,
        operands: Operands,
        acc: Value,
        product: Callable[[Operands, int], Value],
        plus: Callable[[Value, Value], Value],
    ) -> Value:
        def run_block(c: Value, k: Value) -> Value:
            # Each product is made where it is used, so that few are held in registers at a time.
            products: list[_Later] = [partial(product, operands.after(k), i) for i in range(self.unit.block)]
            total: _Later = self.rule.add_up(products, lambda: c, lambda: c.like(0), later_sum)
            return total()

        def later_sum(x: _Later, y: _Later) -> _Later:
            return lambda: plus(x(), y())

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
