"""Single dot products, which are the questions that a black box is asked, and its answers to them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array, as_array, padded
from tiletwin._devices.settings import join_pair, pair_of, split_pair
from tiletwin._errors import DeviceError, InputError
from tiletwin._formats.blocks import BLOCK_FORMATS, BlockFormat
from tiletwin._formats.catalogue import BF16, FP16, FP32, FP64, Format, find_format, spelling
from tiletwin._parallel import ceil_div
from tiletwin._records import Record

Multiply = Callable[..., object]
"""`fn(a, b, c)` gives `a @ b + c` for 2-D arrays. With block scales it is `fn(a, b, c, scale_a, scale_b)`."""

ONE_SHAPE = "If it takes only one shape, name that as shape (--shape), such as 16x16x16."


class Dot(NamedTuple):
    a: tuple[float, ...]
    b: tuple[float, ...]
    c: float
    scale_a: tuple[float, ...] = ()
    """One for each block of a. None at all stands for ones."""
    scale_b: tuple[float, ...] = ()


Answers = dict[Dot, float]


class UnrecordedError(InputError):
    """A recording was asked something that it does not hold."""


def exponent_of(x: float) -> int:
    return math.frexp(x)[1] - 1


def holds(fmt: Format, x: float) -> bool:
    return abs(x) <= fmt.largest and math.ldexp(x, fmt.fraction_bits - max(exponent_of(x), fmt.emin)).is_integer()


def is_subnormal(fmt: Format, x: float) -> bool:
    return 0 < abs(x) < 2.0**fmt.emin


@dataclass(frozen=True)
class Formats:
    a: Format
    b: Format
    accumulate: Format
    scale: Format | None = None
    scale_block: int | None = None

    @staticmethod
    def named(dtype: object, accumulate: object = None) -> Formats:
        """`dtype` may be another record, which gives all but the accumulator."""
        given = dtype if isinstance(dtype, Formats) else _operand_formats(dtype)
        choices = (FP64,) if FP64 in (given.a, given.b) else (FP32, FP16, BF16, FP64)
        try:
            return replace(given, accumulate=find_format(accumulate or choices[0], choices))
        except DeviceError as error:
            raise DeviceError(f"accumulate: {error}") from None

    @property
    def dtype(self) -> str:
        """By the block formats' names, where they have any."""
        names = [_block_name(fmt, self) for fmt in (self.a, self.b)]
        return join_pair(*names) if all(names) else join_pair(self.a, self.b)

    @property
    def settings(self) -> dict[str, object]:
        """Those of a device that takes these operands."""
        scales: dict[str, object] = {"scale_dtype": self.scale, "scale_block": self.scale_block}
        return {"dtype": join_pair(self.a, self.b), **(scales if self.scale else {})}

    def scales(self, dot: Dot) -> list[tuple[float, float]]:
        """The two scales of each product."""
        block = self.scale_block or 1
        return [
            (dot.scale_a[i // block], dot.scale_b[i // block]) if dot.scale_a else (1, 1) for i in range(len(dot.a))
        ]

    @property
    def highest(self) -> int:
        """The largest exponent of a product that leaves the accumulator room for a few more."""
        return min(self.a.emax + self.b.emax, self.accumulate.emax - 2)

    def factors(self, product: float) -> tuple[float, float] | None:
        """A power of two and a number whose product this is, normal ones where possible.

        The first is one of few values, so that many dots share a row of a and go in one call.
        """
        if product == 0:
            return 0.0, 0.0
        exponent, a, b = exponent_of(product), self.a, self.b
        for below_a, below_b in ((0, 0), (a.fraction_bits, 0), (a.fraction_bits, b.fraction_bits)):
            low = max(a.emin - below_a, exponent - b.emax)
            high = min(a.emax, exponent - b.emin + below_b)
            for first in (min(max(exponent // 32 * 16, low), high), low, low + 1):
                if low <= first <= high and holds(b, second := math.ldexp(product, -first)):
                    return math.ldexp(1, first), second
        return None

    def dot(self, products: Sequence[float], c: float = 0.0) -> Dot | None:
        """A dot with these products, or None if the formats cannot express it."""
        pairs = [pair for product in products if (pair := self.factors(product))]
        if len(pairs) < len(products) or not holds(self.accumulate, c):
            return None
        a, b = zip(*pairs, strict=True)
        return Dot(a, b, c)

    def __str__(self) -> str:
        is_unnamed = self.scale and self.dtype == join_pair(self.a, self.b)
        scales = f" with {self.scale} scales for each {self.scale_block}" if is_unnamed else ""
        return f"{self.dtype}{scales} into {self.accumulate}"


def _operand_formats(dtype: object) -> Formats:
    def read(name: object) -> str:
        return spelling(name) if spelling(name) in BLOCK_FORMATS else find_format(name).name

    names = split_pair(pair_of(read)(dtype))
    a, b = map(BLOCK_FORMATS.get, names)
    if not (a or b):
        return Formats(find_format(names[0]), find_format(names[1]), FP32)
    if not (a and b and (a.scale, a.block) == (b.scale, b.block)):
        raise DeviceError(f"Both operands must have the same kind of block scales, and {' and '.join(names)} do not.")
    return Formats(a.element, b.element, FP32, a.scale, a.block)


def _block_name(element: Format, formats: Formats) -> str | None:
    wanted = formats.scale and formats.scale_block and BlockFormat(element, formats.scale, formats.scale_block)
    return next((name for name, fmt in BLOCK_FORMATS.items() if fmt == wanted), None)


def spread_out(dot: Dot, positions: Sequence[int], length: int | None = None) -> Dot:
    """The same products at other positions along k, with zeros between them."""
    a, b = ([0.0] * (length or positions[-1] + 1) for _ in range(2))
    for position, x, y in zip(positions, dot.a, dot.b, strict=True):
        a[position], b[position] = x, y
    return Dot(tuple(a), tuple(b), dot.c)


def filled(dot: Dot, step: int) -> Dot:
    """With zeros, to a multiple of `step` products."""
    zeros = (0.0,) * (-len(dot.a) % step)
    return dot._replace(a=dot.a + zeros, b=dot.b + zeros)


def calls(dots: Sequence[Dot], formats: Formats) -> list[tuple[list[int], list[Array]]]:
    """The indices and arrays of each call. Dots that share a row of a go together, so no product is wasted."""
    rows: defaultdict[tuple[bytes, bytes], list[int]] = defaultdict(list)
    for index, dot in enumerate(dots):
        rows[np.array(dot.a).tobytes(), np.array(dot.scale_a).tobytes()].append(index)

    def arrays(some: list[Dot]) -> list[Array]:
        carrier, first = formats.accumulate.carrier, some[0]
        a, b = np.array([first.a], carrier), np.array([dot.b for dot in some], carrier).T.copy()
        c = np.array([[dot.c for dot in some]], carrier)
        if not (block := formats.scale_block):
            return [a, b, c]
        ones = (1.0,) * ceil_div(len(b), block)
        scale_b = np.array([dot.scale_b or ones for dot in some], carrier).T.copy()
        return [padded(a, 1, block), padded(b, 0, block), c, np.array([first.scale_a or ones], carrier), scale_b]

    return [(indices, arrays([dots[index] for index in indices])) for indices in rows.values()]


def checked_call(fn: Multiply, a: Array, b: Array, c: Array, *scales: Array) -> Array:
    """`fn`'s result as float64. It gets copies, since it may well accumulate in place."""
    with np.errstate(all="ignore"):
        result = as_array(fn(*(x.copy() for x in (a, b, c, *scales))), "The target's result")
        if result.shape != c.shape:
            raise InputError(
                f"The target must return a @ b + c. For shapes {a.shape}, {b.shape} and {c.shape} "
                f"it returned shape {result.shape}." + f" {ONE_SHAPE}" * (result.ndim == 2)
            )
        return result.astype(np.float64)


class BlackBox:
    def __init__(self, fn: Multiply, formats: Formats, step: int = 1) -> None:
        self.fn, self.formats = fn, formats
        self.step = step
        """It fills K with zeros to a multiple of this."""
        self.products = 0
        """How many it has been asked for."""

    def ask(self, dots: Sequence[Dot]) -> list[float]:
        results = np.empty(len(dots))
        for indices, arrays in calls(dots, self.formats):
            results[indices] = checked_call(self.fn, *arrays)[0]
            self.products += arrays[1].size
        return list(results.tolist())

    def answers(self, dots: Sequence[Dot]) -> Answers:
        return dict(zip(dots, self.ask(dots), strict=True))

    def answers_if_held(self, dots: Sequence[Dot]) -> Answers:
        """For questions that an earlier release's kit did not ask."""
        try:
            return self.answers(dots)
        except UnrecordedError:
            return {}


def same_value(x: float, y: float) -> bool:
    return x == y or (math.isnan(x) and math.isnan(y))


def same_bits(x: float, y: float) -> bool:
    """The sign of zero counts. A NaN's payload does not, since most ways of calling a unit lose it."""
    return x.hex() == y.hex()


def in_hex(x: float, fmt: Format) -> str:
    """The bit pattern in `fmt`, or a hexadecimal float for a value that it does not have."""
    if math.isfinite(x) and not holds(fmt, x):
        return x.hex()
    size = fmt.storage.itemsize
    return f"{int(np.array(x).astype(fmt.storage).view(f'u{size}')):0{2 * size}x}"


@dataclass(frozen=True)
class Example(Record):
    """One dot product and the target's result, as bit patterns in hex."""

    a: tuple[str, ...]
    b: tuple[str, ...]
    c: str
    target: str
    model: str | None = None
    """The result of the device that the target is being compared with, if there is one."""
    scale_a: tuple[str, ...] = ()
    """One for each block, unless they are all 1."""
    scale_b: tuple[str, ...] = ()

    @staticmethod
    def of(dot: Dot, formats: Formats, target: float, model: float | None = None) -> Example:
        return Example(
            a=tuple(in_hex(x, formats.a) for x in dot.a),
            b=tuple(in_hex(x, formats.b) for x in dot.b),
            c=in_hex(dot.c, formats.accumulate),
            target=in_hex(target, formats.accumulate),
            model=None if model is None else in_hex(model, formats.accumulate),
            scale_a=tuple(in_hex(x, formats.scale or FP32) for x in dot.scale_a),
            scale_b=tuple(in_hex(x, formats.scale or FP32) for x in dot.scale_b),
        )

    def __str__(self) -> str:
        results = f"target {self.target}" + (f", model {self.model}" if self.model else "")
        operands = {"a": self.a, "b": self.b, "scale_a": self.scale_a, "scale_b": self.scale_b}
        lines = [f"{name} {' '.join(words)}" for name, words in operands.items() if words]
        return "\n".join([*lines, f"c {self.c} gives {results}"])
