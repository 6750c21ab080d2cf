"""NVIDIA: chop every term at one position below the largest exponent, add exactly, and round once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import E2M1, FP16, FP32, UE8M0, Format, Rounding
from tiletwin._formats.rounding import (
    TO_INTEGER,
    binade,
    larger_size,
    scaled_inverse,
)
from tiletwin._simd import Emitter, Guard, Index, Value, maximum, multiply_add, where
from tiletwin._units.matrix import plain
from tiletwin._units.matrix.kernels.alignment import (
    GENERAL_LIMIT,
    general_top,
    largest_exponent,
    quick_round,
    quick_sum,
    raised_top,
    sticky_float,
    terms_in_int32,
)
from tiletwin._units.matrix.kernels.results import BlockStep, add_to_odd, result
from tiletwin._units.matrix.kernels.step import QUICK_BOTTOM, AddProducts, Operands, Step
from tiletwin._units.matrix.rule import (
    LONGEST_BLOCK,
    MOST_ALIGN_BITS,
    BlockError,
    BlockRule,
    require_divisor,
    require_range,
)
from tiletwin._units.matrix.unit import Unit

_SIGN_BIT = -(2**31)
_LEAST_FILTERED_EXPONENT = -103


@dataclass(frozen=True)
class Aligned(BlockRule):
    block: int
    align_bits: int
    """Bits kept below the largest exponent."""
    floor: int | None = None
    """The least value that the largest exponent can take."""
    rounding: Rounding = "truncate"
    result_bits: int | None = None
    """Fraction bits of a block's result, where it has fewer than the accumulator."""
    run: int = 1
    """Products that are summed exactly into one term, whose exponent is then that of their scales."""
    add_c: Literal["first", "last", "unaligned"] = "first"
    """With "last", an instruction's blocks start from zero and `c` follows in one IEEE addition.
    With "unaligned", `c` is added exactly to the aligned products, before the block's rounding."""
    interleave: int | None = None
    """Products go to an instruction's blocks in turn, this many at a time, instead of in order."""
    widen_to: Format | None = None
    """The format that operands are converted to first, which changes the exponents of subnormals."""
    normalise_products: bool = False
    align_rounding: Rounding = "truncate"
    c_rounding: Rounding = "nearest"
    """Of the addition of a `c` that comes last."""
    signed_zero: bool = False
    """An underflow keeps its sign."""

    name = "aligned"
    aligns = True

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)
        require_range("align_bits", self.align_bits, 1, MOST_ALIGN_BITS)
        require_range("floor", self.floor, -300, 0)
        require_range("result_bits", self.result_bits, 1, 23)
        require_divisor("run", self.run, self.block)
        require_divisor("interleave", self.interleave or 1, self.block)
        if self.run > 1:  # a run of fp4 products has up to 8 more integer bits than one product
            require_range("With runs, align_bits", self.align_bits, 1, MOST_ALIGN_BITS - 8)
            if self.interleave or self.normalise_products:
                raise DeviceError("run cannot be combined with interleave or normalise_products.")

    def check(self, unit: Unit) -> None:
        if unit.c_format != unit.accumulate and not (unit.accumulate.holds(unit.c_format) and unit.k == unit.block):
            raise DeviceError("A format of its own for c needs one block and a wider result.")
        if self.widen_to and not all(FP32.holds(self.widen_to) and self.widen_to.holds(x) for x in unit.inputs):
            raise DeviceError(f"The inputs cannot be widened to {self.widen_to}.")
        require_range("result_bits", self.result_bits, 1, unit.accumulate.fraction_bits)
        if unit.block % self.run or unit.block % (self.interleave or 1):
            raise DeviceError(f"run and interleave must divide k ({unit.k}).")
        if unit.scale_block is not None and (unit.scale_block < 1 or unit.k % unit.scale_block):
            raise DeviceError(f"scale_block must divide k ({unit.k}), but it is {unit.scale_block}.")
        if unit.scale and max(fmt.emax for fmt in unit.inputs) > FP16.emax:
            raise DeviceError("Block scales need inputs of at most fp16's range.")
        if self.run > 1:
            if unit.inputs != (E2M1, E2M1) or unit.scale_block is None or unit.scale_block % self.run:
                raise DeviceError("run needs e2m1 inputs and a scale_block that is a multiple of it.")
        elif unit.scale not in (None, UE8M0):
            raise DeviceError(f"{unit.scale} scales need a run above 1.")

    def exponent_format(self, operand: Format) -> Format:
        return self.widen_to or operand

    @property
    def takes_elements_exponents(self) -> bool:
        return self.run == 1

    def position(self, unit: Unit, block: Index, index: Index) -> Index:
        turn = self.interleave or unit.block
        return block * turn + (index // turn * (turn * unit.k // unit.block) + index % turn)

    def plain_blocks(self, unit: Unit, products: Sequence[plain.Product]) -> Iterator[Sequence[plain.Product]]:
        turn, count = self.interleave or unit.block, unit.k // unit.block
        for block in range(count):
            yield [product for i, product in enumerate(products) if i // turn % count == block]

    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        if (special := plain.special(products, c)) is not None:
            return special
        if self.run > 1:
            terms = list(self._run_terms(unit, products))
        else:
            terms = plain.product_terms(products, (unit.exponent_format(0), unit.exponent_format(1)), unit.scale)
        if self.normalise_products:
            terms = [plain.Term(term.value, plain.exp(term.value)) for term in terms]
        if c != 0 and self.add_c != "unaligned":
            terms.append(plain.Term(plain.exact(c), plain.exp(plain.exact(c), unit.c_format)))
        total = plain.align_and_add(terms, self.align_bits, self.floor, self.align_rounding).value if terms else 0
        if self.add_c == "unaligned":
            total += plain.exact(c)
        return self.plain_result(unit, total, self.rounding, self.result_bits)

    def _run_terms(self, unit: Unit, products: Sequence[plain.Product]) -> Iterator[plain.Term]:
        """Exact sums of runs, at their scales' exponent. A run that merely cancels to zero stays in."""
        for start in range(0, len(products), self.run):
            values = [plain.exact(*product) for product in products[start : start + self.run]]
            if any(values):
                yield plain.Term(sum(values), plain.scale_exponent(products[start], unit.scale))

    def has_quick_form(self, unit: Unit) -> bool:
        return (
            terms_in_int32(unit, self.align_bits) > 0
            and self.run == 1
            and self.has_usual_ends
            and not (self.normalise_products or self.signed_zero or self.add_c == "unaligned")
            and (self.align_rounding, self.c_rounding) == ("truncate", "nearest")
            and (self.rounding == "truncate" or (self.result_bits or unit.accumulate.fraction_bits) <= 16)
        )

    def block_error(self, unit: Unit) -> BlockError | None:
        """Each term loses less than `2^-align_bits` of the one that leads. A `c` that leads may lose nothing."""
        has_low_floor = self.floor is None or self.floor <= _LEAST_FILTERED_EXPONENT
        if not (self.has_quick_form(unit) and has_low_floor) or self.add_c != "first" or self.interleave or unit.scale:
            return None
        last_place, cuts_c = 2.0**-self.align_bits, self.align_bits < unit.accumulate.fraction_bits
        kept = self.result_bits or unit.accumulate.fraction_bits
        return BlockError((unit.block + cuts_c) * last_place, (unit.block + 1) * last_place, 2.0**-kept)

    def step(self, program: Emitter, unit: Unit) -> Step:
        return _AlignedStep(program, unit, self)


class _AlignedStep(BlockStep):
    """Float32 and int32 lanes in the quick form, and float64 in the general one."""

    def __init__(self, program: Emitter, unit: Unit, rule: Aligned) -> None:
        super().__init__(program, unit, rule)
        self.rule = rule
        self.floor = -GENERAL_LIMIT if rule.floor is None else rule.floor
        self.result_bits = rule.result_bits or unit.accumulate.fraction_bits
        self.group = terms_in_int32(unit, rule.align_bits)
        self.has_quick_form = rule.has_quick_form(unit)

    @property
    def length(self) -> int:
        return self.unit.k if self.rule.interleave else super().length

    def general(self, operands: Operands, acc: Value) -> Value:
        return self.chain(acc, lambda c, block: self._general_block(operands, block, c))

    def quick(self, operands: Operands, acc: Value, guard: Guard) -> Value:
        def add_c(total: Value, c: Value) -> Value:
            return quick_round(total + c, self.unit.accumulate, self.unit.accumulate.fraction_bits, "nearest", guard)

        return self.chain(acc, lambda c, block: self._quick_block(operands, block, c, guard), add_c)

    def _general_block(self, operands: Operands, block: Index, acc: Value) -> Value:
        program, rule, count = self.program, self.rule, self.unit.block

        def position(index: Index) -> Index:
            return self.unit.position(block, index)

        def term(first: Value) -> Value:
            total = operands.product(position(first), np.float64)
            for index in range(1, rule.run):
                total = multiply_add(*operands.factors(position(first) + index, np.float64), total)
            return total

        c = self.zeros() if rule.add_c == "unaligned" else acc.astype(np.float64)
        if rule.normalise_products:
            top = program.fold(c.like(2.0**self.floor), 0, count, 1, lambda top, i: maximum(binade(term(i)), top))
        else:
            top = general_top(program, operands, count, position, self.floor)
        top = maximum(top, self._c_top(c))
        # Any finite scale lets infinities and NaN through, and then IEEE addition settles them.
        top = where(top.is_finite(), top, 1.0)
        scale = scaled_inverse(top, rule.align_bits)
        whole = self.cutting(TO_INTEGER[rule.align_rounding])
        units = program.fold(whole(c * scale), 0, count, rule.run, lambda s, i: s + whole(term(i) * scale))
        total = units * (top * 2.0**-rule.align_bits) + 0.0  # a zero sum is +0
        if rule.add_c == "unaligned":
            total = add_to_odd(total, acc.astype(np.float64))
        return result(self.unit, rule, total, rule.rounding, self.result_bits)

    def _quick_block(self, operands: Operands, block: Index, c: Value, guard: Guard) -> Value:
        positions: Sequence[Index] = range(self.unit.block)
        if self.rule.interleave:
            positions = [self.unit.position(block, index) for index in positions]
        else:
            operands = operands.after(block * self.unit.block)

        def add_products(part: range, scale: Value, start: Value) -> Value:
            return quick_sum(self.program, operands, positions[part.start : part.stop], scale, start)

        return self.quick_block(largest_exponent(operands, positions), add_products, c, guard)

    def quick_block(self, exponent: Value, add_products: AddProducts, c: Value, guard: Guard) -> Value:
        rule, fmt, positions = self.rule, self.unit.accumulate, range(self.unit.block)
        # A block of zero products is taken to stand at the quick bottom, so a smaller c is chopped too
        # little. Where chopping can shorten c, the margin keeps every result above that bottom.
        margin = rule.align_bits if rule.align_bits < fmt.fraction_bits else 0
        top = raised_top(self.unit, exponent, guard, self.floor, margin)
        top = larger_size(top, self._c_top(c))
        scale = scaled_inverse(top, rule.align_bits)

        groups = [positions[first : first + self.group] for first in range(0, len(positions), self.group)]
        units = (c * scale).astype(np.int32).frozen()
        if len(groups) == 1:
            units = add_products(positions, scale, units)
            if len(positions) == self.group:  # only c can make it wrap, and then not by much
                guard.at_most(abs(units).view(np.uint32), 2**31 - 2 ** (rule.align_bits + 1))
        else:
            for group in groups:
                part = add_products(group, scale, units.like(0))
                total = units + part
                guard.at_least(total, 1 - 2**31)  # the one value without a magnitude
                guard.at_least((units ^ total) & (part ^ total), 0)  # negative if the addition wrapped
                units = total

        total = self._to_float(units) * (top * 2.0**-rule.align_bits)
        return quick_round(total, fmt, self.result_bits, rule.rounding, guard)

    def _to_float(self, units: Value) -> Value:
        """Convert to float32 so that the rule's own rounding, which follows, is not disturbed."""
        if (4 * self.unit.block + 2) << self.rule.align_bits <= 2**24:
            return units.astype(np.float32)
        if self.rule.rounding != "truncate":
            return sticky_float(units)
        size = abs(units)
        size &= ~(size >> 24)  # clears the bit below the 24 that fit, so the conversion rounds down
        return (size.astype(np.float32).bits | (units & _SIGN_BIT)).view(np.float32)

    def _c_top(self, c: Value) -> Value:
        """`2^exp(c)`, or 0 for a zero."""
        emin = self.unit.c_format.emin
        if c.dtype == np.float32 and emin < QUICK_BOTTOM:
            return binade(c)
        return where(c.equals(0), 0.0, larger_size(binade(c), c.like(2.0**emin)))
