"""Which register, lane and warp holds each element along an axis, from a layout as TTGIR prints it."""

import ast
import re
from typing import Any

_LEVELS = ("register", "lane", "warp")
_Basis = tuple[str, int, int]
"""One bit of a register's, lane's or warp's number: its level, and the axis and distance by which it moves."""


def _field(layout: str, name: str) -> Any:
    return ast.literal_eval(re.findall(rf"\b{name} = (\[\[.*?\]\]|\[.*?\]|\d+)", layout)[0])


def _tiled(shape: list[int], counts: list[tuple[str, int, int]], order: list[int]) -> list[_Basis]:
    """Each count multiplies what is covered of its axis. Registers then repeat that until the shape is full."""
    covered, bases = [1] * len(shape), []
    for level, axis, count in [*counts, *(("register", axis, shape[axis]) for axis in order)]:
        for _ in range(count.bit_length() - 1):
            if covered[axis] < shape[axis]:
                bases.append((level, axis, covered[axis]))
                covered[axis] *= 2
    return bases


def _bases(layout: str, shape: list[int]) -> list[_Basis] | None:
    kind = re.findall(r"\w+(?=<)", layout)[0]
    if kind == "slice":
        gone = _field(layout, "dim")
        inner = _bases(layout.partition("parent = ")[2], [*shape[:gone], 1, *shape[gone:]])
        return inner and [(level, axis - (axis > gone), step) for level, axis, step in inner if axis != gone]
    if kind == "linear":
        moves = [(level, move) for level in _LEVELS for move in _field(layout, level)]
        return [(level, axis, step) for level, move in moves for axis, step in enumerate(move) if step]
    if kind == "blocked":
        order, names = _field(layout, "order"), ("sizePerThread", "threadsPerWarp", "warpsPerCTA")
        levels = zip(_LEVELS, names, strict=True)
        return _tiled(shape, [(level, x, _field(layout, name)[x]) for level, name in levels for x in order], order)
    if kind == "nvidia_mma" and len(shape) == 2:
        counts = [("register", 1, 2), ("lane", 1, 4), ("lane", 0, 8), ("register", 0, 2)]
        warps = [("warp", axis, count) for axis, count in enumerate(_field(layout, "warpsPerCTA"))]
        if _field(layout, "versionMajor") == 2:
            return _tiled(shape, counts + warps[::-1], [1, 0])
        return _tiled(shape, [*counts, ("register", 1, _field(layout, "instrShape")[1] // 8), *warps], [1, 0])
    return None


def holders(layout: str, shape: tuple[int, ...], axis: int) -> tuple[list[int], list[int], bool] | None:
    """The distances between a thread's own elements, and between threads' in the order in which they are combined.

    Then whether a thread's first two registers are neighbours along the axis. None if the layout is not understood.
    """
    if (bases := _bases(layout, list(shape))) is None:
        return None
    own, lanes, warps = ([step for at, along, step in bases if (at, along) == (level, axis)] for level in _LEVELS)
    if sorted(own + lanes + warps) != [1 << bit for bit in range(shape[axis].bit_length() - 1)]:
        return None
    first = next((along for level, along, _ in bases if level == "register"), None)
    return own, lanes[::-1] + warps[::-1], first == axis
