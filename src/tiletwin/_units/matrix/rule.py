"""What every rule is: a record of parameters, with its plain model and its vector form."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import BF16, FP16, FP32, Format, Rounding
from tiletwin._units.matrix import plain

if TYPE_CHECKING:
    from tiletwin._simd import Emitter, Index
    from tiletwin._units.matrix.kernels.step import Step
    from tiletwin._units.matrix.unit import Unit

# Aligned sums are computed in float64: 44 bits, 2 integer bits of a product and 7 carries make 53.
MOST_ALIGN_BITS = 44
LONGEST_BLOCK = 64

Constants = dict[str, int | str]
Flush = Literal["inputs", "c", "results"]


def require_range(name: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise DeviceError(f"{name} must be from {least} to {most}, not {value}.")


def require_divisor(name: str, value: int, block: int) -> None:
    if value < 1 or block % value:
        raise DeviceError(f"{name} must divide block ({block}), but it is {value}.")


class BlockError(NamedTuple):
    """A block's result is no further from its exact sum than the sum of three sizes, each times its factor here.

    The size of a number is the power of two at or below it.
    """

    of_c: float
    of_product: float
    """Of the largest product of its factors' sizes. A subnormal counts as its format's least normal number."""
    of_result: float


@dataclass(frozen=True)
class Rule(ABC):
    """How a unit adds products to its accumulator. A subclass's fields are its keys in a device file."""

    name: ClassVar[str]
    accumulators: ClassVar[tuple[Format, ...]] = (FP32, FP16, BF16)
    aligns: ClassVar[bool] = False
    """Whether it cuts terms before it adds them, which is a stage of its own."""
    skips_zeros: ClassVar[bool] = False
    """Whether zero products change nothing, except that the first block of them may shorten the sum."""
    is_partly_known: ClassVar[bool] = False
    """Whether its source covers only finite operands and `c = 0`, so that all else is refused."""
    constants: ClassVar[Constants] = {}
    """What it fixes that other rules leave to a parameter."""

    if TYPE_CHECKING:

        @property
        def block(self) -> int:
            """Products that are added together. It may be a field or a property."""

    @abstractmethod
    def plain_block(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        """The plain model of one block."""

    @abstractmethod
    def step(self, program: Emitter, unit: Unit) -> Step:
        """The vector form."""

    def plain_blocks(self, unit: Unit, products: Sequence[plain.Product]) -> Iterator[Sequence[plain.Product]]:
        return (products[start : start + unit.block] for start in range(0, unit.k, unit.block))

    def plain_instruction(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        for block in self.plain_blocks(unit, products):
            c = self.plain_block(unit, block, c)
        return c

    def position(self, unit: Unit, block: Index, index: Index) -> Index:
        """Where in the instruction a block's `index`-th product comes from."""
        return block * unit.block + index

    def check(self, unit: Unit) -> None:
        """Raise unless the rule can serve these formats and this length."""
        if unit.c_format != unit.accumulate:
            raise DeviceError('A format of its own for c needs rule = "aligned".')
        if unit.scale:
            raise DeviceError('Block scales need rule = "aligned".')

    def block_error(self, unit: Unit) -> BlockError | None:
        """A proven bound for blocks whose terms are zero or from 2^-103 to 2^100, if the filter may be used."""
        return None

    def flushes(self, place: Flush) -> bool:
        return False

    @property
    def flush_is_signed(self) -> bool:
        """Whether a flushed operand or `c` keeps its sign. If not, -0 is read as +0 too."""
        return True

    @property
    def padding(self) -> float:
        """What a is padded with, to a whole instruction. b is padded with +0."""
        return 0.0

    def reads_exponents(self, unit: Unit) -> bool:
        """Whether the vector form needs the operands' exponents packed beside them."""
        return True

    def exponent_format(self, operand: Format) -> Format:
        """The format at whose least exponent an operand's subnormals count."""
        return operand

    @property
    def takes_elements_exponents(self) -> bool:
        """Whether scaled elements' own exponents count, beside those of their scales."""
        return True

    @property
    def facts(self) -> dict[str, Any]:
        """Its parameters and its constants."""
        return self.constants | {item.name: getattr(self, item.name) for item in fields(self)}

    @property
    def keys(self) -> dict[str, Any]:
        """The keys of a `[[mode]]` that describe this rule, without those at their defaults."""
        values = ((item, getattr(self, item.name)) for item in fields(self))
        return {"rule": self.name} | {item.name: value for item, value in values if value != item.default}


@dataclass(frozen=True, kw_only=True)
class RangeEnds(Rule):
    """A rule that can be told what to do at the two ends of the formats' ranges."""

    flush_subnormals: bool = False
    """The next three together."""
    flush_inputs: bool = False
    flush_c: bool = False
    flush_results: bool = False
    ieee_overflow: bool = False
    """An overflow that is rounded toward zero gives the largest finite number, not infinity."""
    flush_keeps_sign: bool = False
    flush_before_underflow: bool = False
    """A result is flushed if it is below the normal range when rounded to full precision."""

    def flushes(self, place: Flush) -> bool:
        return self.flush_subnormals or bool(getattr(self, f"flush_{place}"))

    @property
    def flush_is_signed(self) -> bool:
        return self.flush_keeps_sign

    @property
    def underflow_is_signed(self) -> bool:
        return True

    @property
    def has_usual_ends(self) -> bool:
        return not (self.flushes("c") or self.flushes("results") or self.ieee_overflow)

    def plain_result(self, unit: Unit, x: int, rounding: Rounding, fraction_bits: int | None = None) -> float:
        """Round to the accumulator, with the rule's own overflow and underflow."""
        fmt = unit.accumulate
        result = plain.rounded(x, fmt, rounding, fraction_bits)
        if self.ieee_overflow and math.isinf(result) and rounding in ("truncate", "odd", "up" if x < 0 else "down"):
            result = math.copysign(plain.rounded(plain.exact(fmt.largest), fmt, "truncate", fraction_bits), result)
        if unit.flushes_results:
            kept = fraction_bits or fmt.fraction_bits
            is_tiny = self.flush_before_underflow and plain.exp(plain.to_precision(x, kept, rounding)) < fmt.emin
            result = plain.flushed(result * 0 if is_tiny else result, fmt, keep_sign=True)
        return result if self.underflow_is_signed else result + 0.0

    def plain_sum(self, unit: Unit, x: float, y: float, rounding: Rounding) -> float:
        """One addition. Special values and exact zeros are as Python's own."""
        if math.isfinite(x + y) and x != -y:
            return self.plain_result(unit, plain.exact(x) + plain.exact(y), rounding)
        return x + y


class BlockRule(RangeEnds):
    """A rule that rounds once for each block, and takes `c` before an instruction's blocks or after them."""

    skips_zeros = True

    if TYPE_CHECKING:

        @property
        def add_c(self) -> str: ...
        @property
        def c_rounding(self) -> Rounding: ...
        @property
        def signed_zero(self) -> bool: ...

    @property
    def underflow_is_signed(self) -> bool:
        return self.signed_zero

    def plain_instruction(self, unit: Unit, products: Sequence[plain.Product], c: float) -> float:
        if self.add_c != "last":
            return super().plain_instruction(unit, products, c)
        return self.plain_sum(unit, super().plain_instruction(unit, products, 0.0), c, self.c_rounding)
