"""The dots that only block scales can make. All the other questions are put with scales of 1."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tiletwin._probing.dots import Dot, Formats, filled, holds
from tiletwin._probing.samples import as_dots, carrying, numbers, operands, safe_top, with_scales
from tiletwin._units.matrix.rule import MOST_ALIGN_BITS

_RUNGS = range(MOST_ALIGN_BITS + 4)
_Block = tuple[Dot | None, int]
"""Products, and the power of two that scales them."""


def _joined(formats: Formats, blocks: Sequence[_Block], c: float = 0.0) -> Dot | None:
    """Each in a block of its own, or None if the formats cannot express that. a's scales are 1 where they can be."""
    fmt, length = formats.scale, formats.scale_block
    assert fmt
    assert length
    dot, least = Dot((), (), c), fmt.emin - fmt.fraction_bits
    for part, exponent in blocks:
        if part is None or not 2 * least <= exponent <= 2 * fmt.emax:
            return None
        first = 0 if least <= exponent <= fmt.emax else least if exponent < 0 else fmt.emax
        a, b, _, scale_a, scale_b = filled(dot, length)
        dot = Dot(a + part.a, b + part.b, c, (*scale_a, 2.0**first), (*scale_b, 2.0 ** (exponent - first)))
    return dot if holds(formats.accumulate, c) else None


def _ladders(formats: Formats, rng: np.random.Generator) -> Iterator[Dot | None]:
    """A block steps down a binade at a time, beside one that cancels or that sits on a tie."""
    assert formats.scale
    top = min(2 * formats.scale.emax, formats.accumulate.emax - 10, 40)
    big, half_ulp = 2.0**top, 2.0 ** (top - formats.accumulate.fraction_bits - 1)
    one, nothing, length = (formats.dot([1]), top), (formats.dot([1, -1]), top), formats.scale_block or 1
    row = tuple(numbers(rng, formats.a, rng.integers(-1, 3, length)).tolist())
    for rung in _RUNGS:
        for sign in (1, -1):
            small = formats.dot([sign]), top - rung
            yield _joined(formats, [nothing, small])
            yield from (_joined(formats, [one, small], c) for c in (0, -big, half_ulp))
            yield _joined(formats, [one], sign * big * 2.0**-rung)
        # How a whole block is cut shows which of its products were summed first.
        for column in numbers(rng, formats.b, rng.integers(-1, 3, (3, length))).tolist():
            block = Dot(row, tuple(column), 0.0), top - rung
            yield _joined(formats, [nothing, block])
            yield _joined(formats, [block], big)


def _underflows(formats: Formats) -> Iterator[Dot | None]:
    """Lone terms around the subnormals, and terms far below the least that tip its rounding."""
    fmt = formats.accumulate
    least, high = fmt.emin - fmt.fraction_bits, formats.a.emax + formats.b.emax
    for exponent in range(least - 2, least + 80):
        yield _joined(formats, [(formats.dot([1.5 if exponent % 2 else -1]), exponent)])
    for rung in _RUNGS:
        for sign in (1, -1):
            for base in (least, least - 1, fmt.emin):
                yield _joined(formats, [(formats.dot([1]), base), (formats.dot([sign]), least - rung)])
                pair = [2.0**high, math.ldexp(sign, high + least - rung - base)]
                yield _joined(formats, [(formats.dot(pair), base - high)])


def _random(formats: Formats, rng: np.random.Generator, sizes: dict[int, int]) -> Iterator[Dot]:
    """`sizes` gives the number of columns for each length."""
    normal, high = formats.accumulate.emin, min(formats.accumulate.emax - 14, 30)
    for k, n in sizes.items():
        top = safe_top(formats, k)
        for level, spread in ((high, 0), (high, 8), (high, 24), (high, 44), (normal + 2, 10), (normal - 12, 30)):
            elements = operands(rng, formats, (1, k, n), top, 12, subnormal=True)
            yield from as_dots(with_scales(rng, formats, elements, level - top, spread))
        yield from as_dots(with_scales(rng, formats, carrying(rng, formats, (1, k, n), top), high - top, 16))


def for_fitting(formats: Formats, rng: np.random.Generator) -> list[Dot]:
    designed = filter(None, (*_ladders(formats, rng), *_underflows(formats)))
    return [*designed, *_random(formats, rng, {32: 6, 64: 12, 160: 4})]


def for_checking(formats: Formats, rng: np.random.Generator) -> list[Dot]:
    return list(_random(formats, rng, {32: 32, 64: 64, 128: 24, 320: 6}))


def overflows(formats: Formats, rng: np.random.Generator) -> list[Dot]:
    top = safe_top(formats, 64)
    elements = operands(rng, formats, (2, 64, 12), top, 2)
    return as_dots(with_scales(rng, formats, elements, formats.accumulate.emax - top - 2, 2))


def non_finite(formats: Formats, rng: np.random.Generator) -> list[Dot]:
    """NaN scales, over numbers and over zeros."""
    a, b, c, scale_a, scale_b = with_scales(rng, formats, operands(rng, formats, (2, 64, 4), 0, 4), 0, 2)
    scale_a[0, 0] = scale_b[-1, ::2] = math.nan
    b[:, :2] = 0
    return as_dots((a, b, c, scale_a, scale_b))
