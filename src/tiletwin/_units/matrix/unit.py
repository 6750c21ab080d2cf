"""One instruction of one chip: a rule, with its formats and its length."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._formats.catalogue import FP64, INT32, Format
from tiletwin._simd import Index
from tiletwin._units.matrix.plain import Product, flushed
from tiletwin._units.matrix.rule import Rule, require_range
from tiletwin._units.panels import Side

LONGEST_INSTRUCTION = 256
_PARTLY_KNOWN = "This unit's rule is known only for finite operands and c = 0."


@dataclass(frozen=True)
class Unit:
    """Computes `c + sum(a[i] * b[i])` over `k` products."""

    rule: Rule
    k: int
    inputs: tuple[Format, Format]
    accumulate: Format
    c_format: Format
    """The format in which `c` arrives. It differs from `accumulate` in one Volta instruction."""
    scale: Format | None = None
    scale_block: int | None = None
    # These describe units that do not exist, for finding out where an error comes from.
    exact_align: bool = False
    exact_round: bool = False
    """The accumulator is then float64."""

    def __post_init__(self) -> None:
        require_range("k", self.k, 1, LONGEST_INSTRUCTION)
        if self.k % self.block:
            raise DeviceError(f"An instruction with k = {self.k} cannot be cut into blocks of {self.rule.block}.")
        if self.accumulate not in self.rule.accumulators:
            allowed = " or ".join(map(str, self.rule.accumulators))
            raise DeviceError(f"This rule accumulates in {allowed}, not {self.accumulate}.")
        if FP64 in self.inputs and self.accumulate != FP64:
            raise DeviceError('fp64 inputs need rule = "fma" and accumulate = "fp64".')
        if INT32 in self.inputs or any(fmt.is_integer != self.accumulate.is_integer for fmt in self.inputs):
            raise DeviceError('Inputs of int8, uint8, int4 or uint4 go with rule = "integer", and no others do.')
        if (self.scale is None) != (self.scale_block is None):
            raise DeviceError("scale and scale_block must be given together.")
        self.rule.check(self)

    @property
    def block(self) -> int:
        return min(self.rule.block, self.k)

    @property
    def aligns(self) -> bool:
        return self.rule.aligns

    @property
    def flushes_inputs(self) -> bool:
        return self.rule.flushes("inputs") and not self.exact_round

    @property
    def flushes_c(self) -> bool:
        return self.rule.flushes("c")

    @property
    def flushes_results(self) -> bool:
        return self.rule.flushes("results")

    def exponent_format(self, side: Side) -> Format:
        return self.rule.exponent_format(self.inputs[side])

    def position(self, block: Index, index: Index) -> Index:
        return self.rule.position(self, block, index)

    def require_known_operands(self, values: Array) -> None:
        if self.rule.is_partly_known and not np.isfinite(values).all():
            raise NotModelledError(f"{_PARTLY_KNOWN} An operand is infinite or NaN, or overflows its format.")

    def require_known_c(self, c: Array) -> None:
        if self.rule.is_partly_known and (c != 0).any():
            raise NotModelledError(f"{_PARTLY_KNOWN} Add c to the result instead, as tiletwin.linear adds its bias.")

    def plain(self, products: Sequence[Product], c: float) -> float:
        """The plain model of one instruction, on `k` products whose factors are exact in their formats."""
        signed = self.rule.flush_is_signed
        if self.flushes_inputs:
            a, b = self.inputs
            products = [x._replace(a=flushed(x.a, a, signed), b=flushed(x.b, b, signed)) for x in products]
        return self.rule.plain_instruction(self, products, flushed(c, self.c_format, signed) if self.flushes_c else c)
