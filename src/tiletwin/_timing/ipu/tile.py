"""One IPU21 tile. Six workers take turns, so a kernel costs its set-up plus 6 cycles a bundle of its busiest worker."""

from typing import NamedTuple

from tiletwin._timing.model import ceil_div

HERTZ = 1.5e9
TILES = 1472
TENSOR_BYTES = 587_000
WORKERS = 6
TURN = 6
"""Cycles between two bundles of one worker."""


class TileShape(NamedTuple):
    rows: int
    cols: int
    k: int = 0
    parts: int = 1
    matrices: int = 1
    padded_rows: int = 0
    padded_cols: int = 0
    chunks: int = 1
    item_bytes: int = 2
    alignment: int = 8
    """Of the pointers, in bytes."""
    variant: frozenset[str] = frozenset()


def waves(count: int, grain: int = 1) -> int:
    """The busiest worker's steps, when `count` items are dealt out `grain` at a time."""
    return ceil_div(count, grain * WORKERS)


def word_bytes(size: int, alignment: int) -> int:
    """The widest access that suits both a run of `size` bytes and its pointers."""
    return min(size & -size, alignment, 8)
