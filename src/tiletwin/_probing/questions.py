"""The dots from which a device is fitted and by which it is checked.

They depend on the formats and the shape, never on an answer, so they can all be written down for a card elsewhere.
"""

import math
from collections.abc import Iterator

import numpy as np

from tiletwin._probing import scaled_questions
from tiletwin._probing.dots import Dot, Formats, holds, spread_out
from tiletwin._probing.samples import as_dots, carrying, lowest, numbers, operands, safe_top, with_specials
from tiletwin._units.matrix.rule import MOST_ALIGN_BITS

CHECKS = 3
"""Sets of fresh data. A later one is needed only if an earlier one has refuted a fit."""
_RUNGS = range(MOST_ALIGN_BITS + 4)


def _ladders(formats: Formats) -> Iterator[Dot | None]:
    """One small term steps down a binade at a time, beside terms that cancel or that sit on a tie."""
    big = 2.0 ** min(formats.highest, 40)
    half_ulp = big * 2.0 ** -(formats.accumulate.fraction_bits + 1)
    # Narrow operands cannot reach half a unit of their own largest product, but they can of a larger c.
    big_c = big * 2.0 ** min(formats.accumulate.fraction_bits + 1, formats.accumulate.emax - 2 - formats.highest + 40)
    for rung in _RUNGS:
        for sign in (1, -1):
            small = sign * big * 2.0**-rung
            yield formats.dot([big, -big, small])
            yield formats.dot([big, small])
            yield formats.dot([big, half_ulp, small])
            yield formats.dot([big, -big], small)
            yield formats.dot([big, small], -big)
            yield formats.dot([big, half_ulp], small)
            yield formats.dot([half_ulp, small], big)
            yield formats.dot([big, small], big_c)
        if dot := formats.dot([big, half_ulp, big * 2.0**-rung]):  # for blocks that are interleaved
            yield from (spread_out(dot, positions) for positions in ((0, 2, 3), (0, 2, 4)))


def _as_last_bit(formats: Formats, base: float, tipping: float) -> Dot | None:
    """`base + tipping` from larger operands, for units that flush small ones: (1 + e)^2 - (1 + 2e) is e^2."""
    e = 2.0 ** -min(formats.a.fraction_bits, formats.b.fraction_bits)
    scale = tipping / e**2
    dot = formats.dot([base, (1 + e) * scale, -(1 + 2 * e) * scale])
    if dot is None or not holds(formats.a, factor := dot.a[1] * (1 + e)):
        return None
    return dot._replace(a=(dot.a[0], factor, dot.a[2]))


def _underflows(formats: Formats, rng: np.random.Generator) -> Iterator[Dot | None]:
    """Lone terms all the way down, and terms far below the least subnormal that tip its rounding."""
    fmt = formats.accumulate
    least = fmt.emin - fmt.fraction_bits
    exponents = sorted({*range(least, least + 80), *range(max(least, -160), 0)})
    for c in numbers(rng, fmt, np.array(exponents)).tolist():
        yield formats.dot([0.0], c)
    for exponent in exponents:
        yield formats.dot([math.ldexp(1.5 if exponent % 2 else -1, exponent)])
    for rung in _RUNGS:
        for tipping in (math.ldexp(1, least - rung), math.ldexp(-1, least - rung)):
            for base in (2.0**least, 2.0 ** (least - 1), 2.0**fmt.emin):
                yield formats.dot([base, tipping])
                yield _as_last_bit(formats, base, tipping)
    normal = 2.0**fmt.emin
    yield formats.dot([normal], normal / 2)
    yield formats.dot([2 * normal], -1.5 * normal)
    for product in (1.0, -1.0):  # a directed rounding shows whether a subnormal c was there
        yield from (formats.dot([product], c) for c in (normal / 2, -normal / 2))


def _subnormal_inputs(formats: Formats, rng: np.random.Generator, k: int, n: int) -> Iterator[Dot]:
    """A subnormal times a large number, so that the product is ordinary and sets the alignment."""
    for side, (small, large) in enumerate(((formats.a, formats.b), (formats.b, formats.a))):
        high = min(large.emax, safe_top(formats, k) - small.emin)
        shapes = ((1, k), (k, n))
        tiny = numbers(rng, small, small.emin - rng.integers(0, small.fraction_bits + 1, shapes[side]))
        other = numbers(rng, large, (high - rng.integers(0, 22, shapes[1 - side])).clip(min=large.emin))
        c = numbers(rng, formats.accumulate, small.emin + high - rng.integers(0, 22, (1, n))) * (np.arange(n) % 2)
        yield from as_dots((other, tiny, c + 0.0) if side else (tiny, other, c + 0.0))


def _random(formats: Formats, rng: np.random.Generator, sizes: dict[int, int]) -> Iterator[Dot]:
    """`sizes` gives the number of columns for each length."""
    for k, n in sizes.items():
        top = safe_top(formats, k)
        for spread in (2, 12, 30):
            yield from as_dots(operands(rng, formats, (1, k, n), top, spread))
        if k < 100:
            yield from as_dots(carrying(rng, formats, (1, k, max(n, 12)), top))
            yield from _subnormal_inputs(formats, rng, k, n)
            normal = formats.accumulate.emin
            for low in (lowest(formats) + 6, normal - 8, normal + 2, int(rng.integers(max(normal, -100), 0))):
                yield from as_dots(operands(rng, formats, (1, k, n // 2), low, 10, subnormal=True))


def for_fitting(formats: Formats) -> list[Dot]:
    rng = np.random.default_rng(0)
    designed = filter(None, (*_ladders(formats), *_underflows(formats, rng)))
    dots = [*designed, *_random(formats, rng, {1: 12, 2: 24, 3: 24, 7: 8, 24: 6, 70: 4, 300: 1})]
    return list(dict.fromkeys(dots + (scaled_questions.for_fitting(formats, rng) if formats.scale else [])))


def for_checking(formats: Formats, number: int) -> list[Dot]:
    rng = np.random.default_rng([1, number])
    sizes = {1: 24, 2: 48, 3: 48, 4: 48, 5: 24, 8: 32, 16: 24, 33: 12, 64: 8, 130: 6, 520: 2}
    return [*_random(formats, rng, sizes), *(scaled_questions.for_checking(formats, rng) if formats.scale else [])]


def to_the_end(formats: Formats, k: int) -> list[Dot]:
    """For a kernel of one shape: dots that end with its tile, so that no zeros follow and shorten their sums."""
    if k == 1 or formats.scale:  # the dots with scales fill their blocks already
        return []
    dots = _random(formats, np.random.default_rng(7), {2: 16, min(k, 4): 16})
    return [spread_out(dot, range(k - len(dot.a), k)) for dot in dots]


def from_zero(formats: Formats) -> list[Dot]:
    """Long dots with no c, which tell apart the schedules of the units that are known only that far."""
    rng = np.random.default_rng(6)
    dots = _random(formats, rng, {4: 120, 16: 48, 128: 12, 256: 12, 512: 12})
    return [dot._replace(c=0.0) for dot in dots]


def overflows(formats: Formats) -> list[Dot]:
    rng = np.random.default_rng(2)
    largest = formats.accumulate.largest
    dots = [formats.dot([sign * 2.0**formats.highest], sign * largest) for sign in (1, -1)]
    for k in (1, 4):
        dots += as_dots(operands(rng, formats, (2, k, 12), formats.accumulate.emax, 2))
    return [*filter(None, dots), *(scaled_questions.overflows(formats, rng) if formats.scale else [])]


def non_finite(formats: Formats) -> list[Dot]:
    rng = np.random.default_rng(3)
    dots = as_dots(with_specials(rng, formats, operands(rng, formats, (8, 3, 12), 0, 4), 0.15))
    return dots + (scaled_questions.non_finite(formats, rng) if formats.scale else [])
