"""The hypotheses that are tried, as families of independent choices. Usual values come first."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from tiletwin._formats.catalogue import E2M1, FP16, FP32, FP64, ROUNDINGS, UE8M0, Format
from tiletwin._probing.dots import Answers, Dot, Formats, exponent_of, is_subnormal
from tiletwin._probing.hypothesis import ALL_OF_K
from tiletwin._units.matrix.rule import LONGEST_BLOCK, MOST_ALIGN_BITS, Rule
from tiletwin._units.matrix.rules.aligned import Aligned
from tiletwin._units.matrix.rules.exact import Exact
from tiletwin._units.matrix.rules.fma import FmaChain
from tiletwin._units.matrix.rules.late_c import LateC
from tiletwin._units.matrix.rules.pairwise import ORDERS, Pairwise
from tiletwin._units.matrix.unit import LONGEST_INSTRUCTION

Option = dict[str, Any]
"""Some arguments of `Hypothesis.build`."""

HIGHEST_FLOOR = -8
_SHORT = 3
_BLOCK_ROUNDINGS = [rounding for rounding in ROUNDINGS if rounding != "odd"]  # only separate additions round to odd
_ALIGN_ROUNDINGS = list(dict.fromkeys(["truncate", "down", *_BLOCK_ROUNDINGS]))
_LEAST_DROP = 10
BETWEEN_BLOCKS = frozenset(("c_last", "drop_c_bits"))
"""The choices that also act on the sum which one block hands to the next."""


@dataclass(frozen=True)
class RuleSpace:
    fixed: Option
    choices: dict[str, list[Option]]
    together: int = 0
    """Every layout of the family treats a dot of up to this many products alike."""


def bystanders(dot: Dot, formats: Formats) -> frozenset[str]:
    """The choices that have no say in this dot's result, so that trying their other options is futile."""
    live = [(x, y, s * t) for x, y, (s, t) in zip(dot.a, dot.b, formats.scales(dot), strict=True) if x and y and s * t]
    products = [(x, y) for x, y, _ in live]
    tops = [exponent_of(x) + exponent_of(y) + exponent_of(scale) for x, y, scale in live]
    if formats.scale:  # a run stands at its scales' exponent
        tops = [min(top, exponent_of(scale) - 1) for top, (_, _, scale) in zip(tops, live, strict=True)]
    fmt = formats.accumulate
    last_bit = min((_last_bit(x) + _last_bit(y) + _last_bit(scale) for x, y, scale in live), default=0)
    idle = set()
    if not any(is_subnormal(formats.a, x) or is_subnormal(formats.b, y) for x, y in products):
        idle |= {"flush_inputs", "widen_to"}
    if min(last_bit, _last_bit(dot.c or 1.0)) >= fmt.emin:
        idle |= {"flush_c", "flush_results"}
    if max(tops, default=exponent_of(dot.c)) >= HIGHEST_FLOOR:
        idle.add("floor")
    if len(products) + bool(dot.c) <= 2:
        idle |= {"order", "add_c", "pads"}
    if dot.c == 0:
        idle.add("c_last")
    if dot.c == 0 or max(tops, default=0) - exponent_of(dot.c) <= _LEAST_DROP:
        idle.add("drop_c_bits")
    return frozenset(idle)


def _last_bit(x: float) -> int:
    numerator, denominator = x.as_integer_ratio()
    return (numerator & -numerator).bit_length() - denominator.bit_length()


def _each(name: str, values: Iterable[object]) -> dict[str, list[Option]]:
    return {name: [{name: value} for value in dict.fromkeys(values)]}


def _either(*names: str) -> dict[str, list[Option]]:
    return {name: [{name: False}, {name: True}] for name in names}


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]


def _layouts(group: int, step: int) -> Iterator[Option]:
    """The group is one block of a longer span, or a span of several blocks. A span may be a kernel's fixed k."""
    for block in _divisors(group):
        yield {"block": block, "span": group}
    own = [step] * (group < step <= LONGEST_INSTRUCTION)
    for span in (*own, ALL_OF_K, *range(2 * group, min(8 * group, LONGEST_INSTRUCTION) + 1, group), 128, 256):
        if span == ALL_OF_K or span % group == 0:
            yield {"block": group, "span": span}
    for block in _divisors(group)[1:]:
        for turn in _divisors(block)[1:]:
            yield {"block": block, "span": group, "interleave": turn}


def _alike(layouts: list[Option]) -> dict[tuple[int, bool], list[Option]]:
    """By how many of the first products share a block, and by whether a block of zeros then follows."""
    classes: dict[tuple[int, bool], list[Option]] = defaultdict(list)
    for layout in layouts:
        together = min(int(layout.get("interleave") or layout["block"]), _SHORT)
        classes[together, layout["block"] < layout["span"] < ALL_OF_K].append(layout)
    return classes


def _kept_bits(answers: Answers, fmt: Format) -> list[int | None]:
    """A block's result has all its fraction bits, or as many as were ever seen."""

    def most(results: Iterable[float]) -> int:
        return max((exponent_of(x) - _last_bit(x) for x in results if x and math.isfinite(x)), default=0)

    seen = most(answers.values()), most(x for dot, x in answers.items() if dot.c == 0 and len(dot.a) <= _SHORT)
    return [None, *(bits for bits in seen if 0 < bits < fmt.fraction_bits)]


def is_searched(rule: Rule, fmt: Format) -> bool:
    """Whether `families` holds this rule, and no simpler one with its bits."""
    kinds = (Exact, Pairwise, LateC, Aligned, *[FmaChain] * fmt.holds(FP32))
    return type(rule) in kinds and rule.keys.keys().isdisjoint(("flush_keeps_sign", "exact_products"))


def _scaled_layouts(formats: Formats) -> dict[tuple[bool, bool], list[Option]]:
    """Powers of two, by whether products are first summed in runs, and by whether a block of zeros follows a block."""
    length = formats.scale_block or 1
    runs = [run for run in (16, 32, 8, 4) if length % run == 0] * (formats.a == formats.b == E2M1)
    classes: dict[tuple[bool, bool], list[Option]] = defaultdict(list)
    for span, block, run in product((16, 32, 64, 128, ALL_OF_K), (64, 32, 16, 8, 4), [*runs, 1]):
        k = block if span == ALL_OF_K else span
        if k % length == k % block == block % run == 0 and (run > 1 or formats.scale == UE8M0):
            classes[run > 1, block < k].append({"block": block, "span": span, "run": run})
    return classes


def _scaled_families(formats: Formats, fmt: Format, sums: dict[str, list[Option]]) -> Iterator[RuleSpace]:
    """Only `aligned` takes scales. A run's floor shows only in long dots, so the layout is settled before it."""
    for rounding in _ALIGN_ROUNDINGS:
        for (has_runs, _), layouts in _scaled_layouts(formats).items():
            choices = ({} if has_runs else _either("normalise_products")) | sums | {"layout": layouts} | _floors(fmt)
            yield RuleSpace({"accumulate": fmt, "kind": Aligned, "align_rounding": rounding}, choices, _SHORT)


def _floors(fmt: Format) -> dict[str, list[Option]]:
    return _each("floor", [None, *range(HIGHEST_FLOOR, fmt.emin - fmt.fraction_bits - 4, -1)])


def families(formats: Formats, fmt: Format, group: int | None, step: int, answers: Answers) -> Iterator[RuleSpace]:
    """Every family that accumulates in `fmt`, the simplest first, so that the simplest fit is the one found."""
    layouts = [layout for length in ([group] if group else [1, 2, LONGEST_BLOCK]) for layout in _layouts(length, step)]
    in_order = [layout for layout in layouts if "interleave" not in layout]
    flushes = _either("flush_inputs", "flush_results", "flush_c")
    c_last: list[Option] = [{}, *({"c_last": True, "c_rounding": rounding} for rounding in _BLOCK_ROUNDINGS)]
    common = {"accumulate": fmt}
    sums = (
        _each("rounding", ["truncate", *_BLOCK_ROUNDINGS])
        | _each("result_bits", _kept_bits(answers, fmt))
        | _each("align_bits", range(1, MOST_ALIGN_BITS + 1))
        | {"c_last": [*c_last[:2], {"add_c": "unaligned"}, *c_last[2:]]}
        | flushes
    )
    if formats.scale:
        yield from _scaled_families(formats, fmt, sums)
        return

    if fmt in (FP32, FP64):
        spans = [{"span": layout["span"]} for layout in in_order if layout["block"] == 1]
        yield RuleSpace(common | {"kind": FmaChain, "span": 1}, {})
        if fmt == FP32:
            yield RuleSpace(common | {"kind": FmaChain, "c_last": True}, {"layout": spans})
    if fmt == FP64:
        return

    for (together, _), some in _alike(in_order).items():
        choices = _each("rounding", _BLOCK_ROUNDINGS) | {"c_last": c_last} | flushes | {"layout": some}
        yield RuleSpace(common | {"kind": Exact}, choices, together)

    whole_blocks = [layout for layout in in_order if layout["block"] == layout["span"]]
    pairwise = common | {"kind": Pairwise, "flush_subnormals": False}
    trees = _each("rounding", ROUNDINGS) | _either("exact_products") | _each("order", ORDERS) | flushes
    trees |= _each("add_c", ["last", "first"]) | _each("pads", [True, False])
    yield RuleSpace(pairwise, trees | {"layout": whole_blocks})

    if fmt == FP32:
        for layout in whole_blocks:
            for lanes in (count for count in (1, 2, 4) if layout["block"] % count == 0):
                widths = _each("align_bits", [24, *range(10, 32)]) | _each("sum_bits", [31, *range(23, 44)])
                drops = _each("drop_c_bits", [None, *range(_LEAST_DROP, 48)])
                fixed = common | layout | {"kind": LateC, "lanes": lanes}
                yield RuleSpace(fixed, widths | drops, min(layout["block"], _SHORT))

    wider = [x for x in (FP16, FP32) if x.holds(formats.a) and x.holds(formats.b)]
    aligned = _either("normalise_products") | sums | _each("widen_to", [None, *wider]) | _floors(fmt)
    every_aligned = [
        RuleSpace(common | {"kind": Aligned, "align_rounding": rounding}, aligned | {"layout": some}, together)
        for rounding in _ALIGN_ROUNDINGS
        for (together, _), some in _alike(layouts).items()
    ]
    # Products that form a group yet are aligned one by one are improbable, and slow to rule out.
    yield from (family for family in every_aligned if family.together > 1 or not group)
    yield RuleSpace(pairwise | {"c_last": True}, trees | {"layout": in_order})
    yield from (family for family in every_aligned if family.together == 1 and group)
