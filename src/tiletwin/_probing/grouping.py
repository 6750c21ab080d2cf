"""Finds how far along k a product must move before it is no longer added together with the first."""

import functools
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from tiletwin._probing.dots import BlackBox, Dot, Formats, same_value, spread_out
from tiletwin._probing.samples import numbers
from tiletwin._units.matrix.rule import LONGEST_BLOCK

# A whole block of zeros always follows, because one can shorten a result, and would pass for a boundary.
_LENGTH = 2 * LONGEST_BLOCK + 1
_AT_A_TIME = 16
_ENOUGH = 4


@functools.cache
def _trios(formats: Formats, with_c: bool) -> list[Dot]:
    """Three terms whose sum is likely to depend on their grouping. The first is c, or else a product."""
    rng = np.random.default_rng(4)
    fmt = formats.accumulate
    first_format = fmt if with_c else formats.b
    top = min(formats.highest - 1, 30)

    def number(exponent: int, first: bool = False) -> float:
        return abs(float(numbers(rng, first_format if first else formats.b, np.array(0)))) * 2.0**exponent

    def candidates() -> Iterator[tuple[float, float, float]]:
        for gap in range(1, fmt.fraction_bits + 24, 2):
            yield -(2.0**top), 2.0**top, number(top - gap)
            yield number(top - gap, first=True), 2.0**top, -(2.0**top)
        for gap in [*range(min(fmt.fraction_bits, 23) + 3)] * 2:
            high = min(gap, fmt.emax - 2) if with_c else top
            # The first sum carries into the next binade, where less of the last term is kept.
            yield (2 - 2.0**-first_format.fraction_bits) * 2.0**high, number(high - gap), number(high - gap)
        for gap in range(min(fmt.fraction_bits, 23) + 3):
            high = min(gap, fmt.emax - 2) if with_c else top
            yield number(high, first=True), -number(high - gap), number(high - gap + 1)

    dots = [formats.dot([y, z], x) if with_c else formats.dot([x, y, z]) for x, y, z in candidates()]
    return [dot for index in rng.permutation(len(dots)) if (dot := dots[index])]


def _moved(trio: Dot, position: int) -> Dot:
    return spread_out(trio, [*range(len(trio.a) - 1), position], _LENGTH)


def every_question(formats: Formats) -> Iterator[Dot]:
    """All that `group_length` might ask."""
    for trio in (*_trios(formats, True), *_trios(formats, False)):
        yield from (_moved(trio, position) for position in range(len(trio.a) - 1, LONGEST_BLOCK + 1))


def _scan(box: BlackBox, with_c: bool) -> int | None:
    def differing(far: dict[Dot, float], position: int) -> dict[Dot, float]:
        near = box.ask([_moved(trio, position) for trio in far])
        return {trio: y for (trio, y), x in zip(far.items(), near, strict=True) if not same_value(x, y)}

    trios, nearest = _trios(box.formats, with_c), 1 if with_c else 2
    telling: dict[Dot, float] = {}
    for start in range(0, len(trios), _AT_A_TIME):
        some = trios[start : start + _AT_A_TIME]
        far = dict(zip(some, box.ask([_moved(trio, LONGEST_BLOCK) for trio in some]), strict=True))
        telling |= differing(far, nearest)
        if len(telling) >= _ENOUGH:
            break
    if not telling:
        return None
    return bisect_left(range(LONGEST_BLOCK), True, nearest + 1, key=lambda position: not differing(telling, position))


def group_length(box: BlackBox) -> int | None:
    """The first position at which a product acts as it does far away, or None if all positions act alike.

    That is the length of a block, or of an instruction where c is added after all its blocks.
    """
    return _scan(box, with_c=True) or _scan(box, with_c=False)
