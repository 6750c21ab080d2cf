"""TPUs: groups of four products are chopped, nudged by the sign of what they lost, and added in pairs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import ClassVar, Literal

import numpy as np

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import FP32
from tiletwin._formats.rounding import binade, larger_size, scaled_inverse
from tiletwin._simd import Emitter, Guard, Index, Value, maximum, minimum, where
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.alignment import guard_products, has_float32_products
from tiletwin._units.matrix.kernels.results import flushed
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, Operands, Step
from tiletwin._units.matrix.rule import Constants, Flush, Rule
from tiletwin._units.matrix.unit import Unit

_GROUP = 4
_ALIGN_BITS = 26
_OVERFLOW = 2.0 ** (FP32.emax + 1)


@dataclass(frozen=True)
class Tailed(Rule):
    halves: Literal["none", "wide", "dual"] = "none"
    """With "wide", each group is first added to the one half an instruction on. With "dual", the halves are summed
    apart and then added."""

    name = "tailed"
    accumulators = (FP32,)
    aligns = True
    is_partly_known = True
    constants: ClassVar[Constants] = {
        "align_bits": _ALIGN_BITS,
        "normalise_products": True,
        "add_c": "last",
    }

    @property
    def block(self) -> int:
        return _GROUP

    def span(self, unit: Unit) -> int:
        """The products of a half, or of all if there are no halves."""
        return unit.k if self.halves == "none" else unit.k // 2

    def check(self, unit: Unit) -> None:
        super().check(unit)
        if self.span(unit) % (2 * _GROUP) or not has_float32_products(unit):
            raise DeviceError(
                'rule = "tailed" needs inputs of at most 11 significant bits, and a k that is a multiple of 8, '
                "or of 16 with halves."
            )

    def flushes(self, place: Flush) -> bool:
        return place != "c"

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        """A group, which no `c` reaches."""
        values = [x for product in products if (x := plain.flushed(product.a * product.b, FP32))]
        if overflowing := [x * math.inf for x in values if abs(x) >= _OVERFLOW]:
            return sum(overflowing)
        if not values:
            return 0.0
        terms = [plain.exact(x) for x in values]
        grid = max(map(plain.exp, terms)) - _ALIGN_BITS
        chopped = [plain.to_grid(x, grid, "truncate") for x in terms]
        total, one = sum(chopped), 1 << (grid + plain.POINT)
        signs = {1 if x > 0 else -1 for x, kept in zip(terms, chopped, strict=True) if kept not in (0, x)}
        tail = sum(signs)
        if abs(total) >= one << 24:
            total += tail * one // 2
        elif tail * total < 0:
            total += tail * one
        return plain.flushed(plain.rounded(total, FP32), FP32)

    def plain_instruction(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        def plus(x: float, y: float) -> float:
            return plain.flushed(plain.fused_multiply_add(x, 1, y, FP32) if x and y else x + y, FP32)

        def in_pairs(groups: Sequence[float]) -> float:
            return reduce(plus, map(plus, groups[::2], groups[1::2]), 0.0)

        groups = [self.plain_block(unit, products[i : i + _GROUP], 0.0) for i in range(0, unit.k, _GROUP)]
        first, second = groups[: self.span(unit) // _GROUP], groups[self.span(unit) // _GROUP :]
        if self.halves == "wide":
            return plus(c, in_pairs(list(map(plus, first, second))))
        return plus(c, plus(in_pairs(first), in_pairs(second)))

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _TailedStep(program, unit, self)


class _TailedStep(Step):
    has_quick_form = True

    def __init__(self, program: Emitter, unit: Unit, rule: Tailed) -> None:
        super().__init__(program, unit)
        self.rule = rule

    @property
    def length(self) -> int:
        return self.unit.k

    def general(self, operands: Operands, acc: Value) -> Value:
        def settled(x: Value) -> Value:
            return x if self.unit.exact_round else flushed(x.astype(np.float32), FP32)

        def group(k: Index) -> Value:
            products = [flushed(operands.product(k + i, np.float64), FP32) for i in range(_GROUP)]
            overflow = reduce(add, (where(abs(x) < _OVERFLOW, 0.0, x * math.inf) for x in products))
            return settled(where(overflow.is_finite(), _group_sum(products, self.cutting(Value.trunc)), overflow))

        return self._schedule(acc, group, lambda x, y: settled(x + y))

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        def group(k: Index) -> Value:
            here = operands.after(k)
            guard_products(self.unit, [here.exponent(i) for i in range(_GROUP)], guard)
            return _group_sum([here.product(i, np.float32) for i in range(_GROUP)], _to_int32)

        return self._schedule(acc, group, add)

    def _schedule(self, acc: Value, group: Callable[[Index], Value], plus: Callable[[Value, Value], Value]) -> Value:
        """Every level is a loop from zero, so that a group's code is written once."""
        span, halves = self.rule.span(self.unit), self.rule.halves

        def level(count: int, stride: int, inner: Callable[[Index], Value]) -> Callable[[Index], Value]:
            def total(k: Index) -> Value:
                return self.program.fold(acc.like(0), 0, count * stride, stride, lambda s, i: plus(s, inner(k + i)))

            return total

        pair = level(2, _GROUP, level(2, span, group) if halves == "wide" else group)
        tile = level(span // (2 * _GROUP), 2 * _GROUP, pair)
        return plus(acc, (level(2, span, tile) if halves == "dual" else tile)(0))


def _to_int32(x: Value) -> Value:
    return x.astype(np.int32).frozen()


def _group_sum(products: Sequence[Value], cut: Callable[[Value], Value]) -> Value:
    """In float32 lanes the conversion of the sum is its rounding. In float64 it is exact."""
    lanes = products[0].dtype
    least = products[0].like(2.0 ** (QUICK_BOTTOM if lanes == np.float32 else FP32.emin))
    top = reduce(larger_size, map(binade, products), least)
    scale = scaled_inverse(top, _ALIGN_BITS)
    terms = [x * scale for x in products]
    kept = [cut(x) for x in terms]
    lost = [where(whole.equals(0), 0.0, x - whole.astype(lanes)) for x, whole in zip(terms, kept, strict=True)]
    total = reduce(add, kept)
    tail = (reduce(maximum, lost) > 0).astype(total.dtype) - (reduce(minimum, lost) < 0).astype(total.dtype)
    half_units = where(abs(total) >= 2**24, tail, where(tail * total < 0, tail + tail, 0))
    return (total + total + half_units).astype(lanes) * (top * 2.0 ** -(_ALIGN_BITS + 1))
