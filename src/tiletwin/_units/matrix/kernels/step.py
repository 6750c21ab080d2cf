"""What the loops and the rules share: operands, guards, and the shape of a rule's vector form."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from tiletwin._simd import Emitter, Guard, Index, Pointer, Value
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, across_panel

# The exponents within which the quick forms work. They leave room for the carries of a stretch of k above,
# and for the bits kept by alignment below, inside float32's normal range.
QUICK_TOP = 100
QUICK_BOTTOM = -96


@dataclass(frozen=True)
class Operands:
    """One row of a and one panel of b, from some position along k."""

    a: Pointer
    a_exponents: Pointer
    b: Pointer
    b_exponents: Pointer

    def after(self, k: Index) -> Operands:
        row = k * PANEL
        return Operands(self.a + k, self.a_exponents + k, self.b + row, self.b_exponents + row)

    def factors(self, k: Index, dtype: DTypeLike) -> tuple[Value, Value]:
        return (self.a + k).load().astype(dtype), (self.b + k * PANEL).load(PANEL).astype(dtype)

    def product(self, k: Index, dtype: DTypeLike) -> Value:
        a, b = self.factors(k, dtype)
        return a * b

    def exponent(self, k: Index) -> Value:
        return across_panel(self.a_exponents + k) + (self.b_exponents + k * PANEL).load(PANEL)


AddProducts = Callable[[range, Value, Value], Value]
"""Given some of a block's products by number, a scale and a start: their sum in int32, each scaled and truncated."""


class Step(ABC):
    """Advances a vector of accumulators along k by one block, or by one instruction.

    The general form is right for any input. A rule may also have a quick form, which is right while its
    guard holds. That one is only given accumulators that are zero or lie within the quick exponents.
    """

    has_quick_form = False

    def __init__(self, program: Emitter, unit: Unit) -> None:
        self.program, self.unit = program, unit

    @property
    def length(self) -> int:
        """Products that one step consumes."""
        return self.unit.block

    @abstractmethod
    def general(self, operands: Operands, acc: Value) -> Value: ...

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        return self.general(operands, acc)

    def quick_block(self, exponent: Value, add_products: AddProducts, c: Value, guard: Guard) -> Value:
        """The quick form of one block, however its products lie, given their largest exponent.

        Rules that have a `block_error` supply it, for the filter.
        """
        raise NotImplementedError

    def each_block(self, acc: Value, run_block: Callable[[Value, Index], Value]) -> Value:
        """Carry `acc` through the blocks of a step."""
        return self.program.fold(acc, 0, self.length // self.unit.block, 1, run_block)

    def cutting(self, to_integer: Callable[[Value], Value]) -> Callable[[Value], Value]:
        """How alignment drops a term's low bits."""
        return (lambda x: x) if self.unit.exact_align else to_integer

    def zeros(self) -> Value:
        return self.program.constant(0, np.float64, PANEL)
