"""Seeded random operands that aim at cuts, ties, carries, cancellation and the ends of the range."""

import math
from collections.abc import Sequence

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._formats.catalogue import Format
from tiletwin._probing.dots import Dot, Formats

Operands = tuple[Array, Array, Array]


def _truncated(x: Array, fmt: Format) -> Array:
    grid = np.maximum(np.frexp(x)[1] - 1, fmt.emin) - fmt.fraction_bits
    with np.errstate(under="ignore"):
        return np.asarray(np.clip(np.ldexp(np.trunc(np.ldexp(x, -grid)), grid), -fmt.largest, fmt.largest) + 0.0)


def numbers(rng: np.random.Generator, fmt: Format, exponents: Array) -> Array:
    """Values of either sign. Most have random fractions, and the rest no bits set or all of them."""
    fractions = np.choose(
        rng.integers(0, 6, exponents.shape).clip(0, 2), [0, 1 - 2.0**-52, rng.random(exponents.shape)]
    )
    signs = rng.choice([-1.0, 1.0], exponents.shape)
    with np.errstate(under="ignore"):
        return _truncated(np.ldexp(signs * (1 + fractions), exponents.clip(max=fmt.emax)), fmt)


def operands(
    rng: np.random.Generator,
    formats: Formats,
    shape: tuple[int, int, int],
    top: int,
    spread: int,
    *,
    subnormal: bool = False,
    cancel: float = 0.3,
) -> Operands:
    """a, b and c of shape (m, k, n), with products from about `2^top` down `spread` binades.

    A share `cancel` of the columns hold two opposite products, and that share of c is nearly minus the sum.
    """
    m, k, n = shape
    a_format, b_format, sum_format = formats.a, formats.b, formats.accumulate
    least_a, least_b, least_c = (fmt.emin - subnormal * fmt.fraction_bits for fmt in (a_format, b_format, sum_format))
    top_b = min(max(top // 2, top - a_format.emax, least_b), b_format.emax)
    top_a = min(max(top - top_b, least_a), a_format.emax)
    a = numbers(rng, a_format, rng.integers(max(top_a - spread // 2, least_a), top_a + 1, (m, k)))
    b = numbers(rng, b_format, rng.integers(max(top_b - (spread + 1) // 2, least_b), top_b + 1, (k, n)))
    if k > 2:
        first, second = rng.choice(k, 2, replace=False)
        a[:, first] = a[:, second] = numbers(rng, a_format, np.full(m, top_a))
        b[second] = np.where(rng.random(n) < cancel, 0 - b[first], b[second])

    reach = sum_format.fraction_bits + 5
    offsets = np.where(rng.random((m, n)) < 0.5, rng.integers(-3, 4, (m, n)), rng.integers(-reach, reach, (m, n)))
    c = numbers(rng, sum_format, (top_a + top_b + offsets).clip(least_c, sum_format.emax - 2))
    with np.errstate(all="ignore"):
        total = np.nan_to_num(np.cumsum(a[:, None, :] * b.T, -1)[..., -1])  # in order, so the same on every host
    c = np.where(rng.random((m, n)) < cancel, _truncated(-total, sum_format), c) * (rng.random((m, n)) < 0.8) + 0.0
    carrier = sum_format.carrier
    return a.astype(carrier), b.astype(carrier), c.astype(carrier)


def carrying(rng: np.random.Generator, formats: Formats, shape: tuple[int, int, int], top: int) -> Operands:
    """Large terms of one sign, and a few small ones. Only such sums fill the top bits and the bottom ones at once."""
    a, b, c = operands(rng, formats, shape, top, 0, cancel=0)
    small_a, small_b, _ = operands(rng, formats, shape, top, 26, cancel=0)
    is_small, signs = np.arange(shape[1]) % 8 == 1, rng.choice([-1, 1], shape[2])

    def raised(x: Array, fmt: Format) -> Array:
        fraction, exponent = np.frexp(np.abs(x.astype(np.float64)))
        return _truncated(np.ldexp(0.875 + fraction / 8, exponent), fmt)

    a = np.where(is_small, small_a, raised(a, formats.a))
    b = np.where(is_small[:, None], small_b, raised(b, formats.b) * signs)
    c = np.where(np.abs(c) < 2.0 ** (top + 1), np.abs(c) * signs, 0) + 0.0
    return a.astype(small_a.dtype), b.astype(small_a.dtype), c.astype(small_a.dtype)


def safe_top(formats: Formats, k: int) -> int:
    """A large but ordinary exponent, at which `k` products cannot overflow."""
    return min(formats.a.emax + formats.b.emax, formats.accumulate.emax - 3 - math.ceil(math.log2(k)), 40)


def lowest(formats: Formats) -> int:
    """The exponent below which products cannot be made, or lie well under the accumulator's least number."""
    a, b, total = (fmt.emin - fmt.fraction_bits for fmt in (formats.a, formats.b, formats.accumulate))
    return max(a + b, total - 6)


def with_specials(rng: np.random.Generator, formats: Formats, arrays: Operands, share: float) -> Operands:
    """Sprinkle in the zeros, infinities and NaN that each format has."""
    for values, fmt in zip(arrays, (formats.a, formats.b, formats.accumulate), strict=True):
        specials = [0.0] + [-0.0] * fmt.has_negative_zero + [math.nan] * fmt.has_nan
        specials += [math.inf, -math.inf] * fmt.has_infinity
        chosen = rng.random(values.shape) < share
        values[chosen] = rng.choice(specials, chosen.sum())
    return arrays


def with_scales(
    rng: np.random.Generator, formats: Formats, arrays: Operands, shift: int, spread: int
) -> tuple[Array, ...]:
    """a, b, c and block scales whose products are from about `2^shift` down `spread` binades. c moves with them."""
    fmt, block = formats.scale, formats.scale_block
    assert fmt
    assert block
    a, b, c = padded(arrays[0], 1, block), padded(arrays[1], 0, block), arrays[2]
    least, blocks = fmt.emin - fmt.fraction_bits, len(b) // block
    shift = min(max(shift, 2 * least), 2 * fmt.emax)

    def scales(top: int, below: int, shape: tuple[int, int]) -> Array:
        values = np.abs(numbers(rng, fmt, (top - rng.integers(0, below + 1, shape)).clip(least)))
        return np.asarray(values * ((rng.random(shape) > 0.02) | (not fmt.fraction_bits)), a.dtype)  # ue8m0 has no 0

    scale_a = scales(shift // 2, spread // 2, (len(a), blocks))
    scale_b = scales(shift - shift // 2, (spread + 1) // 2, (blocks, b.shape[1]))
    with np.errstate(all="ignore"):
        moved = np.where(np.isfinite(c), _truncated(np.ldexp(c.astype(np.float64), shift), formats.accumulate), c)
    return a, b, moved.astype(c.dtype), scale_a, scale_b


def as_dots(arrays: Sequence[Array]) -> list[Dot]:
    """From a, b and c, and then any block scales."""
    a, b, c, *scales = arrays
    scale_a, scale_b = scales or (a[:, :0], b[:0])
    rows, columns = (
        list(zip(map(tuple, values.tolist()), map(tuple, factors.tolist()), strict=True))
        for values, factors in ((a, scale_a), (b.T, scale_b.T))
    )
    return [
        Dot(row, column, start, of_row, of_column)
        for (row, of_row), starts in zip(rows, c.tolist(), strict=True)
        for (column, of_column), start in zip(columns, starts, strict=True)
    ]
