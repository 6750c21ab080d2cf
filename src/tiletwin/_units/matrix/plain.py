"""Exact arithmetic in Python integers, from which each rule's plain model is written.

The plain models are the specification that the kernels are tested against, and share no arithmetic with them. A
finite number is held as the integer `number * 2^POINT`, so sums and products are exact and rounding is a shift.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tiletwin._formats.catalogue import Format, Rounding

POINT = 2200  # below the last bit of a product of two fp64 subnormals


class Product(NamedTuple):
    a: float
    b: float
    scale_a: float = 1.0
    scale_b: float = 1.0


class Term(NamedTuple):
    value: int
    exponent: int


def exact(*factors: float) -> int:
    product, places = 1, 0
    for factor in factors:
        numerator, denominator = factor.as_integer_ratio()
        product *= numerator
        places += denominator.bit_length() - 1
    return product << (POINT - places)


def exp(x: int, fmt: Format | None = None) -> int:
    """`floor(log2|x|)`, but a subnormal of `fmt` counts at emin."""
    exponent = abs(x).bit_length() - 1 - POINT
    return max(exponent, fmt.emin) if fmt else exponent


def down(x: int, grid: int) -> int:
    """Round toward minus infinity, to a multiple of `2^grid`."""
    return x >> (grid + POINT) << (grid + POINT)


def to_grid(x: int, grid: int, rounding: Rounding) -> int:
    """Round to a multiple of `2^grid`."""
    units, half = abs(x) >> (grid + POINT), 1 << (grid + POINT - 1)
    rest = abs(x) & (2 * half - 1)
    units += {
        "nearest": rest > half or (rest == half and units % 2 == 1),
        "nearest_away": rest >= half,
        "truncate": False,
        "down": rest > 0 and x < 0,
        "up": rest > 0 and x > 0,
        "odd": rest > 0 and units % 2 == 0,
    }[rounding]
    return (-units if x < 0 else units) << (grid + POINT)


def to_precision(x: int, fraction_bits: int, rounding: Rounding = "nearest") -> int:
    """Round with no limit on the exponent."""
    return to_grid(x, exp(x) - fraction_bits, rounding) if x else 0


def rounded(x: int, fmt: Format, rounding: Rounding = "nearest", fraction_bits: int | None = None) -> float:
    """Round with gradual underflow, which keeps the sign. A result past the format's range is infinite."""
    grid = exp(x, fmt) - (fraction_bits or fmt.fraction_bits)
    size = abs(to_grid(x, grid, rounding))
    magnitude = math.inf if size > exact(fmt.largest) else math.ldexp(size >> (grid + POINT), grid)
    return -magnitude if x < 0 else magnitude


def flushed(x: float, fmt: Format, keep_sign: bool = False) -> float:
    """Anything below the normal range becomes +0, or a zero of its own sign."""
    if abs(x) < 2.0**fmt.emin:
        return math.copysign(0.0, x) if keep_sign else 0.0
    return x


def special(products: Iterable[Sequence[float]], c: float) -> float | None:
    """The result if any term is not finite: NaN for a NaN, `0 * inf` or opposite infinities."""
    total = sum(
        math.prod(x if x == 0 or not math.isfinite(x) else math.copysign(1, x) for x in factors)
        for factors in (*products, (c,))
        if not all(map(math.isfinite, factors))
    )
    return None if math.isfinite(total) else total


def fused_multiply_add(a: float, b: float, c: float, fmt: Format) -> float:
    """IEEE 754's, to nearest. With `b = 1` it is an addition, and with `c = -0` a multiplication."""
    if (result := special([(a, b)], c)) is not None:
        return result
    total = exact(a, b) + exact(c)
    if total == 0:
        both_negative = math.copysign(1, a) * math.copysign(1, b) < 0 and math.copysign(1, c) < 0
        return -0.0 if both_negative else 0.0
    return rounded(total, fmt)


def product_terms(products: Sequence[Product], formats: Sequence[Format], scale: Format | None = None) -> list[Term]:
    """Exact products, not normalised. Zeros take no part."""
    terms = []
    for product in products:
        if value := exact(*product):
            exponent = exp(exact(product.a), formats[0]) + exp(exact(product.b), formats[1])
            terms.append(Term(value, exponent + scale_exponent(product, scale)))
    return terms


def scale_exponent(product: Product, fmt: Format | None) -> int:
    return sum(exp(exact(scale), fmt) for scale in (product.scale_a, product.scale_b) if scale != 1)


def align_and_add(
    terms: Sequence[Term], align_bits: int, floor: int | None = None, rounding: Rounding = "truncate"
) -> Term:
    top = max(term.exponent for term in terms)
    if floor is not None:
        top = max(top, floor)
    return Term(sum(to_grid(term.value, top - align_bits, rounding) for term in terms), top)
