"""The rules by which a unit adds one block of products to its accumulator, as records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar, get_args

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import Format, Rounding

# Aligned sums are computed in float64: 44 bits, 2 integer bits of a product and 7 carries make 53.
MOST_ALIGN_BITS = 44
LONGEST_BLOCK = 64

Order = Literal["halves", "short_half_first", "neighbours", "strided", "forward", "backward"]
ORDERS: tuple[Order, ...] = get_args(Order)
_Term = TypeVar("_Term")


def require_range(name: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise DeviceError(f"{name} must be from {least} to {most}, not {value}.")


def _require_first_or_last(add_c: str) -> None:
    if add_c not in ("first", "last"):
        raise DeviceError(f'add_c = "{add_c}" needs rule = "aligned". Choices: first, last.')


@dataclass(frozen=True, kw_only=True)
class RangeEnds:
    """What a rule may do otherwise at the two ends of the formats' ranges."""

    flush_subnormals: bool = False
    """The next three together."""
    flush_inputs: bool = False
    flush_c: bool = False
    flush_results: bool = False
    ieee_overflow: bool = False
    """An overflow that is rounded toward zero gives the largest finite number, not infinity."""


@dataclass(frozen=True)
class Aligned(RangeEnds):
    """NVIDIA: chop every term at one position below the largest exponent, add exactly, round once."""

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

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)
        require_range("align_bits", self.align_bits, 1, MOST_ALIGN_BITS)
        require_range("floor", self.floor, -300, 0)
        require_range("result_bits", self.result_bits, 1, 23)
        for name, length in (("run", self.run), ("interleave", self.interleave or 1)):
            if length < 1 or self.block % length:
                raise DeviceError(f"{name} must divide block ({self.block}), but it is {length}.")
        if self.run > 1:  # a run of fp4 products has up to 8 more integer bits than one product
            require_range("With runs, align_bits", self.align_bits, 1, MOST_ALIGN_BITS - 8)
            if self.interleave or self.normalise_products:
                raise DeviceError("run cannot be combined with interleave or normalise_products.")


@dataclass(frozen=True)
class LateC:
    """CDNA3: align and add the products alone, then add `c`, rounding down on the way."""

    block: int
    align_bits: int = 24
    sum_bits: int = 31
    """Fraction bits of the sum before its final rounding. The products' sum joins it with one more."""
    lanes: int = 1
    """Interleaved subsets of the products that are aligned separately."""
    drop_c_bits: int | None = None
    """`c` is left out when its exponent is more than this far below the largest."""

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)
        require_range("sum_bits", self.sum_bits, 23, MOST_ALIGN_BITS - 1)
        require_range("align_bits", self.align_bits, 1, self.sum_bits)
        require_range("drop_c_bits", self.drop_c_bits, 0, 100)
        if self.lanes < 1 or self.block % self.lanes:
            raise DeviceError(f"lanes must divide block ({self.block}), but it is {self.lanes}.")


@dataclass(frozen=True)
class Exact(RangeEnds):
    """CDNA1: add the products and `c` exactly, and round once."""

    block: int
    rounding: Rounding = "nearest"
    add_c: Literal["first", "last"] = "first"
    c_rounding: Rounding = "nearest"
    signed_zero: bool = True

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)
        _require_first_or_last(self.add_c)


@dataclass(frozen=True)
class Pairwise(RangeEnds):
    """CDNA2: IEEE products, added as a balanced tree and then to `c`."""

    block: int
    flush_subnormals: bool = field(default=True, kw_only=True)
    rounding: Rounding = "nearest"
    order: Order = "halves"
    add_c: Literal["first", "last"] = "last"
    """With "first", `c` is the first term of the order."""
    exact_products: bool = False

    def __post_init__(self) -> None:
        require_range("block", self.block, 1, LONGEST_BLOCK)
        _require_first_or_last(self.add_c)

    def add_up(self, products: Sequence[_Term], c: _Term, add: Callable[[_Term, _Term], _Term]) -> _Term:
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

        ordered = products[::-1] if self.order == "backward" else products
        return tree([c, *ordered]) if self.add_c == "first" else add(tree(ordered), c)


@dataclass(frozen=True)
class FmaChain:
    """One IEEE fused multiply-add for each product, in order."""

    @property
    def block(self) -> int:
        return 1


Rule = Aligned | LateC | Exact | Pairwise | FmaChain
RULES: dict[str, type[Rule]] = {
    "aligned": Aligned,
    "late_c": LateC,
    "exact": Exact,
    "pairwise": Pairwise,
    "fma": FmaChain,
}
