"""Things to probe: the built-in modes, and black boxes in exact fractions that share no code with tiletwin."""

import math
import random
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from quicktions import Fraction  # the standard library's class, compiled: these boxes are asked millions of sums

from tiletwin._devices.lookup import architectures
from tiletwin._devices.settings import spell
from tiletwin._families.matrix.modes import MatrixChip

# fraction bits, least normal exponent, largest exponent
FORMATS = {
    "fp32": (23, -126, 127),
    "tf32": (10, -126, 127),
    "bf16": (7, -126, 127),
    "fp16": (10, -14, 15),
    "e5m2": (2, -14, 15),
    "e4m3": (3, -6, 8),
    "e2m1": (1, 0, 2),
}
TO_INTEGER = {
    "truncate": math.trunc,
    "down": math.floor,
    "up": math.ceil,
    "nearest": round,
    "nearest_away": lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2)),
}


@cache
def two_to(exponent):
    return Fraction(2) ** exponent


def log2(x):
    return abs(x.numerator).bit_length() - x.denominator.bit_length()  # the denominator is a power of two


@dataclass(frozen=True)
class Box:
    """It has no answer to infinities or NaN, and its zeros are all +0."""

    dtype: str = "fp16"
    accumulate: str = "fp32"
    block: int = 4
    order: str = "together"
    align_bits: int | None = None
    align_rounding: str = "truncate"
    normalise_products: bool = False
    rounding: str = "truncate"
    add_c: str = "first"
    flush_inputs: bool = False
    flush_c: bool = False
    flush_results: bool = False
    floor: int | None = None

    def __call__(self, a, b, c):
        rows = [[self.read(x, self.dtype, self.flush_inputs) for x in row] for row in a.tolist()]
        columns = [[self.read(x, self.dtype, self.flush_inputs) for x in column] for column in b.T.tolist()]
        return np.array(
            [[self.dot(row, column, float(c[i, j])) for j, column in enumerate(columns)] for i, row in enumerate(rows)]
        )

    def read(self, x, fmt, flush):
        return 0 if x == 0 or (flush and abs(x) < 2.0 ** FORMATS[fmt][1]) else Fraction(x)

    def rounded(self, x, rounding=None):
        if not x:
            return 0
        fraction_bits, emin, _ = FORMATS[self.accumulate]
        unit = two_to(max(log2(x), emin) - fraction_bits)
        x = TO_INTEGER[rounding or self.rounding](x / unit) * unit
        return 0 if self.flush_results and abs(x) < two_to(emin) else x

    def dot(self, row, column, c):
        pairs = list(zip(row, column, strict=True))
        pairs += [(0, 0)] * (-len(pairs) % self.block)
        total = 0 if self.add_c == "end" else c
        for start in range(0, len(pairs), self.block):
            total = self.step(pairs[start : start + self.block], self.read(total, self.accumulate, self.flush_c))
        if self.add_c == "end":
            total = self.rounded(total + Fraction(c), "nearest")
        return float(total) if abs(total) < 2 ** (FORMATS[self.accumulate][2] + 1) else math.copysign(math.inf, total)

    def step(self, pairs, c):
        if self.order != "together":
            return self.rounded(self.in_order([self.rounded(x * y) for x, y in pairs]) + c)
        if self.add_c == "last":
            return self.rounded(self.rounded(self.aligned(pairs, 0)) + c, "nearest")
        return self.rounded(self.aligned(pairs, 0) + c if self.add_c == "unaligned" else self.aligned(pairs, c))

    def in_order(self, terms):
        while len(terms) > 1:
            if self.order == "neighbours":
                terms = [self.rounded(sum(terms[i : i + 2])) for i in range(0, len(terms), 2)]
            elif self.order == "strided":
                half = len(terms) // 2
                terms = [self.rounded(x + y) for x, y in zip(terms[:half], terms[half:], strict=True)]
            elif self.order == "forward":
                terms = [self.rounded(terms[0] + terms[1]), *terms[2:]]
            else:
                terms = [*terms[:-2], self.rounded(terms[-1] + terms[-2])]
        return terms[0]

    def aligned(self, pairs, c):
        emin = FORMATS[self.dtype][1]
        terms = [
            (x * y, log2(x * y) if self.normalise_products else max(log2(x), emin) + max(log2(y), emin))
            for x, y in pairs
            if x and y
        ]
        terms += [(c, max(log2(c), FORMATS[self.accumulate][1]))] if c else []
        if not terms or self.align_bits is None:
            return sum(value for value, _ in terms)
        unit = two_to(max(self.floor or -1000, *(exponent for _, exponent in terms)) - self.align_bits)
        return sum(TO_INTEGER[self.align_rounding](value / unit) for value, _ in terms) * unit


def random_box(seed):
    pick = random.Random(seed)
    dtype = pick.choice(["fp16", "fp16", "bf16", "bf16", "tf32", "e4m3", "e5m2"])
    accumulate = "fp16" if dtype == "fp16" and pick.random() < 0.4 else "fp32"
    flushes = pick.choice([(), (), ("inputs",), ("results",), ("inputs", "c"), ("inputs", "c", "results")])
    settings = {f"flush_{place}": True for place in flushes}
    settings |= {"block": pick.randint(1, 64), "rounding": pick.choice(["truncate", "nearest", *TO_INTEGER])}
    kind = pick.random()
    if kind < 0.2:
        settings["order"] = pick.choice(["neighbours", "forward", "backward", "strided"])
        settings["block"] = 2 ** pick.randint(2, 5) if settings["order"] == "strided" else pick.randint(5, 24)
        return Box(dtype, accumulate, add_c="last", **settings)
    settings["add_c"] = pick.choice(["first", "first", "last"])
    if kind > 0.3:
        settings |= {"align_bits": pick.randint(12, 30), "normalise_products": pick.random() < 0.4}
        settings["align_rounding"] = pick.choice(["truncate"] * 4 + ["down", "nearest"])
        settings["add_c"] = pick.choice(["first", "first", "last", "unaligned"] + ["end"] * (not flushes))
        if pick.random() < 0.5:
            settings["floor"] = FORMATS[accumulate][1] - pick.randint(-4, 8)
    return Box(dtype, accumulate, **settings)


def built_in_modes():
    """One spelling for each distinct arithmetic and pair of formats."""
    seen = {}
    for bare in architectures():
        name, chip = bare.name, bare._chip
        for mode in chip.modes if isinstance(chip, MatrixChip) else ():
            if mode.accumulate.is_integer or mode.longest_k:
                continue
            pairs = [(x, x) for x in mode.inputs] + [mode.inputs[:2]] * mode.mixed
            for a, b in pairs if mode.scale is None and mode.c_format == mode.accumulate else ():
                rule = mode.rule if mode.k >= mode.rule.block else replace(mode.rule, block=mode.k)
                text = f"{name}:dtype={a}/{b},accumulate={mode.accumulate},instruction={mode.instruction}.k{mode.k}"
                seen.setdefault((rule, a, b, mode.accumulate), ",".join(filter(None, (text, spell(mode.switches)))))
    return list(seen.values())


def of_one_shape(fn, m, n, k):
    """As a hardware author's kernel is."""

    def kernel(a, b, c, *scales):
        assert (a.shape, b.shape, c.shape) == ((m, k), (k, n), (m, n))
        return fn(a, b, c, *scales)

    return kernel


@dataclass(frozen=True)
class ScaledBox(Box):
    """Each `run` products are one term. In a run above 1, the elements' exponents do not count."""

    run: int = 1
    least_scale: int = -127
    """The least normal exponent of a scale."""

    def __call__(self, a, b, c, scale_a, scale_b):
        def with_scales(lines, scales):
            spread = scales.repeat(lines.shape[1] // scales.shape[1], 1)
            pairs = map(zip, lines.tolist(), spread.tolist())
            return [[(Fraction(x), Fraction(scale)) if x and scale else 0 for x, scale in line] for line in pairs]

        rows, columns = with_scales(a, scale_a), with_scales(b.T, scale_b.T)
        return np.array([[self.dot(x, y, float(c[i, j])) for j, y in enumerate(columns)] for i, x in enumerate(rows)])

    def aligned(self, pairs, c):
        terms = [(c, max(log2(c), -126))] if c else []
        for start in range(0, len(pairs), self.run):
            if live := [(*x, *y) for x, y in pairs[start : start + self.run] if x and y]:
                x, s, y, t = live[0]
                own = sum(max(log2(z), FORMATS[self.dtype][1]) for z in (x, y)) if self.run == 1 else 0
                terms.append((sum(map(math.prod, live)), own + sum(max(log2(z), self.least_scale) for z in (s, t))))
        if not terms:
            return 0
        unit = two_to(max(self.floor or -1000, *(exponent for _, exponent in terms)) - self.align_bits)
        return sum(TO_INTEGER[self.align_rounding](value / unit) for value, _ in terms) * unit
