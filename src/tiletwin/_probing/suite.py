"""The 17 probes of Fasi, Higham, Mikaitis and Pranesh (PeerJ Computer Science 7:e330, 2021).

The ideas and the numbering follow their suite. The inputs are derived from the formats and from the fitted unit,
and come to the published sums on V100, T4 and A100.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tiletwin._formats.catalogue import FP16, FP64, Format
from tiletwin._probing.dots import BlackBox, Dot, Example, Formats, holds, is_subnormal, spread_out
from tiletwin._records import Record
from tiletwin._units.matrix.unit import Unit

GROUPS = {"A": "Subnormal numbers", "B": "Accuracy of the dot product", "C": "Rounding", "D": "The accumulator"}


@dataclass(frozen=True)
class Finding(Record):
    """What one probe shows."""

    probe: str
    """Its group and number, such as `D2`."""
    title: str
    finding: str
    results: tuple[float, ...] = ()
    """Divided by `scale`. There are none if the probe does not apply."""
    scale: float = 1.0
    """The power of two by which the sums were multiplied to bring them within the formats' range."""
    examples: tuple[Example, ...] = ()
    expected: tuple[float, ...] = ()
    """The results of the device that the target is held against, if there is one."""
    expected_from: str | None = None
    """`published` where the suite's authors give the results for that card, and otherwise `model`."""
    matches: bool | None = None
    """None unless there are both results and expected ones."""


class _Sum(NamedTuple):
    terms: Sequence[float | tuple[float, float]]
    """Products. In a pair of factors the first, from 1 to 2, is a's significand."""
    c: float = 0.0


class _Plan(NamedTuple):
    sums: Sequence[_Sum | Dot]
    read: Callable[[Sequence[float]], str]


class _Known:
    """The quantities from which the inputs are derived."""

    def __init__(self, formats: Formats, unit: Unit | None, is_fitted: bool) -> None:
        self.formats, self.unit, self.is_fitted = formats, unit, is_fitted
        facts = unit.rule.facts if unit else {}
        kept = facts.get("result_bits") or formats.accumulate.fraction_bits
        self.u = 2.0 ** -(min(kept, formats.accumulate.fraction_bits) + 1)
        self.block = unit.block if unit else 4
        self.is_chain = self.block == 1
        self.few = 2 if formats.a == FP64 else 4
        self.align_bits: int | None = facts.get("align_bits")
        # The largest power of two that vanishes beside 1, if one block holds enough of them to matter.
        self.lost = 2.0 ** -(self.align_bits + 1) if self.align_bits else self.u / 2
        if 2 * self.u / self.lost > max(self.block, 4):
            self.lost = self.u / 2

    def enough(self, total: float) -> int:
        """How many vanishing terms add up to `total`."""
        return max(self.few, math.ceil(total / self.lost)) if self.formats.a != FP64 else self.few


def _least(fmt: Format) -> float:
    return 2.0 ** (fmt.emin - fmt.fraction_bits)


def _whether(expected: Sequence[float], yes: str, no: str) -> Callable[[Sequence[float]], str]:
    return lambda results: yes if list(results) == list(expected) else no


def _subnormal_input(known: _Known) -> _Plan:
    formats = known.formats
    least = _least(formats.a)
    factor = max(4.0, min(2.0**formats.accumulate.emin / least, 2.0**formats.b.emax))  # a normal product
    factors = [4.0, factor] if formats.a == formats.accumulate == FP16 else [factor]
    dots = [Dot((least,), (x,), 0.0) for x in factors]
    return _Plan(dots, lambda results: "kept" if results[-1] == least * factor else "lost")


def _subnormal_c(known: _Known) -> _Plan:
    c = _least(known.formats.accumulate)
    return _Plan([_Sum([0], c)], _whether([c], "kept", "lost"))


def _subnormal_result(known: _Known) -> _Plan:
    formats = known.formats
    normal, note = 2.0**formats.accumulate.emin, ""
    if not formats.factors(normal / 2):
        normal, note = 2.0**formats.a.emin, f" (subnormal in {formats.a}; no product is in {formats.accumulate})"

    def read(results: Sequence[float]) -> str:
        words = ["kept" if result == normal / 2 else "lost" for result in results]
        return (words[0] if words[0] == words[1] else f"{words[0]} from a product, {words[1]} from a sum") + note

    return _Plan([_Sum([normal / 2]), _Sum([normal], -normal / 2)], read)


def _below_one(fmt: Format) -> float:
    return 1 - 2.0 ** -(fmt.fraction_bits + 1)


def _exact_products(known: _Known) -> _Plan | None:
    formats = known.formats
    if formats.a.fraction_bits + formats.b.fraction_bits + 2 > formats.accumulate.fraction_bits + 1:
        return None
    x, y = _below_one(formats.a), _below_one(formats.b)
    sums = [_Sum([(2 * x, y / 2)] * count) for count in (4, 1)]
    return _Plan(sums, _whether([4 * x * y, x * y], "exact", "not exact"))


def _exact_narrow_products(known: _Known) -> _Plan:
    x, y = _below_one(known.formats.a), _below_one(known.formats.b)
    # A rounded x * y would give x as well, but only the exact one leaves its low bits beside an opposite c.
    low_bits = (1 - x) * (1 - y)
    sums = [_Sum([(2 * x, y / 2), (2 * x, (1 - y) / 2)]), _Sum([(2 * x, y / 2)], low_bits - x * y)]
    return _Plan(sums, _whether([x, low_bits], "exact until they meet c", "rounded before they meet c"))


def _sum_precision(known: _Known) -> _Plan:
    count, size = known.enough(2 * known.u), _power(known.lost)
    # The second sum tells a narrow accumulator, which loses the first one's terms too, from a full one.
    sums = [_Sum([known.lost] * count, 1), _Sum([2 * known.u], 1)]

    def read(results: Sequence[float]) -> str:
        small = f"{count} terms of {size} {'vanish' if results[0] == 1 else 'add up'} beside 1"
        return f"{small}; one of {_power(2 * known.u)} {'is kept' if results[1] > 1 else 'vanishes'}"

    return _Plan(sums, read)


def _largest_leads(known: _Known) -> _Plan:
    count = max(4, math.ceil(known.u / known.lost) + 1)
    sums = [_Sum([1 if index == place else known.lost for index in range(count)], known.u) for place in range(4)]

    def read(results: Sequence[float]) -> str:
        if len(set(results)) > 1:
            return "the result depends on where the largest term stands"
        return f"small terms {'vanish' if results[0] == 1 else 'count'} wherever the largest stands"

    return _Plan(sums, read)


def _direction(above_half: bool, below_half: bool) -> str:
    """From whether three quarters of a unit, and one quarter, raised the magnitude."""
    return "away from zero" if below_half else "to nearest" if above_half else "toward zero"


def _rounding(known: _Known, sign: int) -> _Plan:
    u = known.u
    sums = [_Sum([sign * 2, sign * 3 * u]), _Sum([sign * 2, sign * u])]
    if known.block >= 3:  # alignment may cut those before any rounding, but it cuts nothing from these
        sums += [_Sum([sign] * 3, sign * (1 + units * u)) for units in (6, 2)]

    def read(results: Sequence[float]) -> str:
        small_term = _direction(*(abs(x) > 2 for x in results[:2]))
        final = _direction(*(abs(x) > 4 for x in results[2:])) if results[2:] else small_term
        return final if final == small_term else f"a small term goes {small_term}, and a whole sum {final}"

    return _Plan(sums, read)


def _nearest(known: _Known) -> _Plan:
    formats, u = known.formats, known.u
    if formats.accumulate == FP64:
        sums = [_Sum([2, 2 * u]), _Sum([2 + 4 * u, 2 * u])]
        return _Plan(sums, _whether([2, 2 + 8 * u], "ties go to even", "ties do not go to even"))
    least = _least(formats.accumulate)
    base, unit = (0, least) if formats.factors(least / 4) else (1, 2 * u)
    sums = [_Sum([unit / 2, unit / 4], base), _Sum([unit / 4], base)]
    return _Plan(sums, lambda results: _direction(*(x > base for x in results)))


def _guard_digits(known: _Known) -> _Plan:
    fitted = f" (alignment keeps {known.align_bits} bits)" if known.align_bits and known.is_fitted else ""
    read = _whether([known.u], f"a bit below the result's last is kept{fitted}", f"none{fitted}")
    return _Plan([_Sum([1], known.u - 1)], read)


def _normalising_sums(known: _Known) -> _Plan:
    return _Plan(
        [_Sum([known.u] * known.few, 1 - known.u)],
        lambda results: "partial sums are not normalised and rounded" if results[0] > 1 else "small terms are lost",
    )


def _normalising_differences(known: _Known) -> _Plan:
    read = _whether([0], "the difference is exact", "terms are cut before they cancel, with no normalising between")
    return _Plan([_Sum([1, -known.u], known.u - 1)], read)


def _carries(known: _Known) -> _Plan:
    u = known.u
    if known.is_chain:
        sums = [_Sum(terms, 1 + 6 * u) for terms in ([1, 2 * u], [2 * u, 1])]
        return _Plan(sums, _whether([2 + 8 * u] * 2, "each sum carries, and is rounded", "a carry costs a low bit"))
    sums = [_Sum([2 * u if index == place else 1 for index in range(4)], 1 + 6 * u) for place in range(4)]
    sums += [_Sum([1, 1.5, 1.75, (1.25, 1.5)], 1.875), _Sum([1] * 4, 1 + 6 * u), _Sum([-1] * 4, -1 - 6 * u)]

    def read(results: Sequence[float]) -> str:
        if any(x != 4 + 8 * u for x in results[:4]):
            return "a carry costs low bits"
        return f"at least {3 if results[4] == 8 else 2} carry bits, at no cost in low bits"

    return _Plan(sums, read)


def _monotonicity(known: _Known) -> _Plan:
    # Below 1 the terms survive alignment and make 3u. Beside 1 they vanish.
    count = math.ceil(3 * known.u / known.lost)
    if known.is_chain:
        terms = [known.u / 2, 1.5 * known.u]
    else:
        terms = [known.lost] * 4 if count <= 4 else [known.lost] * (count - 3) + [3 * known.lost]
    return _Plan(
        [_Sum(terms, 1 - known.u), _Sum(terms, 1)],
        lambda results: (
            "not monotonic: d falls as c rises" if results[1] < results[0] else "d does not fall as c rises"
        ),
    )


def _power(x: float) -> str:
    return f"2^{round(math.log2(x))}"


class _Probe(NamedTuple):
    name: str
    title: str
    plan: Callable[[_Known], _Plan | None]
    narrow: bool = False
    """It needs the unit's mode with a 16-bit result."""


_PROBES = (
    _Probe("A1", "subnormal input, fp16 result", _subnormal_input, narrow=True),
    _Probe("A2", "subnormal input", _subnormal_input),
    _Probe("A3", "subnormal c", _subnormal_c),
    _Probe("A4", "subnormal fp16 result", _subnormal_result, narrow=True),
    _Probe("A5", "subnormal result", _subnormal_result),
    _Probe("B1", "products", _exact_products),
    _Probe("B2", "products, fp16 result", _exact_narrow_products, narrow=True),
    _Probe("B3", "precision of the sum", _sum_precision),
    _Probe("B4", "place of the largest term", _largest_leads),
    _Probe("C1", "positive sums", lambda known: _rounding(known, 1)),
    _Probe("C2", "negative sums", lambda known: _rounding(known, -1)),
    _Probe("C3", "fp16 results, or ties in fp64", _nearest, narrow=True),
    _Probe("D1", "guard digits", _guard_digits),
    _Probe("D2", "normalisation when adding", _normalising_sums),
    _Probe("D3", "normalisation when subtracting", _normalising_differences),
    _Probe("D4", "carry digits", _carries),
    _Probe("D5", "monotonicity", _monotonicity),
)


def _dot(known: _Known, total: _Sum | Dot, scale: float) -> Dot | None:
    if isinstance(total, Dot):
        return total
    pairs = [term if isinstance(term, tuple) else (1, term) for term in total.terms]
    dot = known.formats.dot([rest * scale for _, rest in pairs], total.c * scale)
    if dot is None:
        return None
    a = tuple(significand * x for (significand, _), x in zip(pairs, dot.a, strict=True))
    if not all(holds(known.formats.a, x) for x in a):
        return None
    unit, places = known.unit, range(len(a))
    in_one_block = [unit.position(0, place) for place in places] if unit and len(a) <= unit.block else places
    return spread_out(dot._replace(a=a), in_one_block)  # type: ignore[arg-type]


def _scaled(known: _Known, plan: _Plan, may_scale: bool) -> tuple[float, list[Dot]] | None:
    """The plan's dots at the least scale that expresses them, without subnormal operands if that can be."""
    formats, found = known.formats, []
    for exponent in range(max(formats.highest, 0) + 1 if may_scale else 1):
        dots = [dot for total in plan.sums if (dot := _dot(known, total, 2.0**exponent))]
        if len(dots) == len(plan.sums):
            found.append((2.0**exponent, dots))
            factors = (pair for dot in dots for pair in zip(dot.a, dot.b, strict=True))
            if not any(is_subnormal(formats.a, x) or is_subnormal(formats.b, y) for x, y in factors):
                return found[-1]
    return found[0] if found else None


def run_probes(box: BlackBox, narrow: BlackBox | None, unit: Unit | None, is_fitted: bool = True) -> Iterator[Finding]:
    """`narrow` is the same target with fp16 results. `unit` has been fitted to `box`, or else is expected of it."""
    for name, title, make_plan, needs_narrow in _PROBES:
        asked = narrow if needs_narrow and (name, box.formats.accumulate) != ("C3", FP64) else box
        if asked is None:
            yield Finding(name, title, "does not apply: it needs fp16 results")
            continue
        known = _Known(asked.formats, unit, is_fitted)
        plan = make_plan(known)
        scaled = plan and _scaled(known, plan, may_scale=not name.startswith("A"))
        if not plan or not scaled:
            yield Finding(name, title, f"does not apply: its sums cannot be made with {asked.formats}")
            continue
        scale, dots = scaled
        if unit and unit.rule.is_partly_known and any(dot.c for dot in dots):
            yield Finding(name, title, "does not apply: this unit's rule is known only for c = 0")
            continue
        answers = asked.ask(dots)
        results = tuple(answer / scale for answer in answers)
        examples = tuple(Example.of(dot, asked.formats, x) for dot, x in zip(dots, answers, strict=True))
        yield Finding(name, title, plan.read(results), results, scale, examples)
