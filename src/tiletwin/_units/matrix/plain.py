"""The plain model: each rule as docs/arithmetic.md states it, in Python integers.

It is the specification that the kernels are tested against, and shares no arithmetic with them. A finite
number is held as the integer `number * 2^POINT`, so sums and products are exact and rounding is a shift.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tiletwin._formats.catalogue import FP32, Format, Rounding
from tiletwin._units.matrix.rules import Aligned, Exact, FmaChain, LateC, Pairwise
from tiletwin._units.matrix.unit import Unit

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
    }[rounding]
    return (-units if x < 0 else units) << (grid + POINT)


def rounded(x: int, fmt: Format, rounding: Rounding = "nearest", fraction_bits: int | None = None) -> float:
    """Round with gradual underflow, which keeps the sign. A result past the format's range is infinite."""
    grid = exp(x, fmt) - (fraction_bits or fmt.fraction_bits)
    size = abs(to_grid(x, grid, rounding))
    magnitude = math.inf if size > exact(fmt.largest) else math.ldexp(size >> (grid + POINT), grid)
    return -magnitude if x < 0 else magnitude


def flushed(x: float, fmt: Format) -> float:
    """Anything below the normal range becomes +0."""
    return 0.0 if abs(x) < 2.0**fmt.emin else x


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


def _result(
    unit: Unit, rule: Aligned | Exact | Pairwise, x: int, rounding: Rounding, fraction_bits: int | None = None
) -> float:
    """Round to the accumulator, with the rule's own overflow and underflow."""
    fmt = unit.accumulate
    result = rounded(x, fmt, rounding, fraction_bits)
    if rule.ieee_overflow and math.isinf(result) and rounding in ("truncate", "up" if x < 0 else "down"):
        result = math.copysign(rounded(exact(fmt.largest), fmt, "truncate", fraction_bits), result)
    if unit.flushes_results:
        result = math.copysign(flushed(result, fmt), result)
    return result if isinstance(rule, Pairwise) or rule.signed_zero else result + 0.0


def _add(unit: Unit, rule: Aligned | Exact | Pairwise, x: float, y: float, rounding: Rounding) -> float:
    """One addition. Special values and exact zeros are as Python's own."""
    return _result(unit, rule, exact(x) + exact(y), rounding) if math.isfinite(x + y) and x != -y else x + y


def _product_terms(unit: Unit, products: Sequence[Product]) -> list[Term]:
    """Exact products, not normalised. Zeros take no part."""
    terms = []
    for product in products:
        if value := exact(*product):
            exponent = exp(exact(product.a), unit.exponent_format(0)) + exp(exact(product.b), unit.exponent_format(1))
            terms.append(Term(value, exponent + _scale_exponent(unit, product)))
    return terms


def _run_terms(unit: Unit, products: Sequence[Product], run: int) -> list[Term]:
    """Exact sums of runs, at their scales' exponent. A run that merely cancels to zero stays in."""
    terms = []
    for start in range(0, len(products), run):
        values = [exact(*product) for product in products[start : start + run]]
        if any(values):
            terms.append(Term(sum(values), _scale_exponent(unit, products[start])))
    return terms


def _scale_exponent(unit: Unit, product: Product) -> int:
    return sum(exp(exact(scale), unit.scale) for scale in (product.scale_a, product.scale_b) if scale != 1)


def _align_and_add(
    terms: Sequence[Term], align_bits: int, floor: int | None = None, rounding: Rounding = "truncate"
) -> Term:
    top = max(term.exponent for term in terms)
    if floor is not None:
        top = max(top, floor)
    return Term(sum(to_grid(term.value, top - align_bits, rounding) for term in terms), top)


def _aligned_block(unit: Unit, rule: Aligned, products: Sequence[Product], c: float) -> float:
    if (result := special(products, c)) is not None:
        return result
    terms = _run_terms(unit, products, rule.run) if rule.run > 1 else _product_terms(unit, products)
    if rule.normalise_products:
        terms = [Term(term.value, exp(term.value)) for term in terms]
    if c != 0 and rule.add_c != "unaligned":
        terms.append(Term(exact(c), exp(exact(c), unit.c_format)))
    total = _align_and_add(terms, rule.align_bits, rule.floor, rule.align_rounding).value if terms else 0
    if rule.add_c == "unaligned":
        total += exact(c)
    return _result(unit, rule, total, rule.rounding, rule.result_bits)


def _late_c_block(unit: Unit, rule: LateC, products: Sequence[Product], c: float) -> float:
    overflowing = [Product(p.a, p.b * math.inf) for p in products if abs(p.a * p.b) >= 2.0**128]
    if (result := special([*products, *overflowing], c)) is not None:
        return result
    lane_terms = [_product_terms(unit, products[lane :: rule.lanes]) for lane in range(rule.lanes)]
    lanes = [_align_and_add(terms, rule.align_bits) for terms in lane_terms if terms]
    product_top = max((lane.exponent for lane in lanes), default=FP32.emin)
    product_sum = sum(down(lane.value, product_top - rule.align_bits) for lane in lanes)

    c_exponent = exp(exact(c), FP32)  # a zero counts at emin
    top = max(product_top, c_exponent)
    total = down(product_sum, top - rule.sum_bits - 1)
    if rule.drop_c_bits is None or c_exponent >= top - rule.drop_c_bits:
        total += down(exact(c), top - rule.align_bits)
    return rounded(down(total, exp(total, FP32) - rule.sum_bits), FP32)


def _exact_block(unit: Unit, rule: Exact, products: Sequence[Product], c: float) -> float:
    if (result := special(products, c)) is not None:
        return result
    return _result(unit, rule, sum(exact(*product) for product in products) + exact(c), rule.rounding)


def _pairwise_block(unit: Unit, rule: Pairwise, products: Sequence[Product], c: float) -> float:
    def add(x: float, y: float) -> float:
        return _add(unit, rule, x, y, rule.rounding)

    values = [product.a * product.b for product in products]  # exact: neither factor is wider than fp32
    return rule.add_up(values if rule.exact_products else [add(value, -0.0) for value in values], c, add)


def instruction(unit: Unit, products: Sequence[Product], c: float) -> float:
    """One instruction on `unit.k` products whose factors are exact in their formats."""
    rule = unit.rule
    if unit.flushes_inputs:
        a_format, b_format = unit.inputs
        products = [p._replace(a=flushed(p.a, a_format), b=flushed(p.b, b_format)) for p in products]
    if unit.flushes_c:
        c = flushed(c, unit.c_format)

    count = unit.k // unit.block
    turn = (isinstance(rule, Aligned) and rule.interleave) or unit.block
    c_last = rule if isinstance(rule, Aligned | Exact) and rule.add_c == "last" else None
    acc = 0.0 if c_last else c
    for number in range(count):
        block = [product for i, product in enumerate(products) if i // turn % count == number]
        match rule:
            case Aligned():
                acc = _aligned_block(unit, rule, block, acc)
            case LateC():
                acc = _late_c_block(unit, rule, block, acc)
            case Exact():
                acc = _exact_block(unit, rule, block, acc)
            case Pairwise():
                acc = _pairwise_block(unit, rule, block, acc)
            case FmaChain():
                acc = fused_multiply_add(block[0].a, block[0].b, acc, unit.accumulate)
    return _add(unit, c_last, acc, c, c_last.c_rounding) if c_last else acc
