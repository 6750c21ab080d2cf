"""The orders in which PyTorch 2.13's CUDA kernels add up a row, read from their source.

Threads are only accumulators here. `shift` counts the items by which a row starts past a whole vector in memory.
"""

import functools
from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array

WARP = 32
SOFTMAX_THREADS = 1024
_REMEMBERED = 32


@dataclass(frozen=True, eq=False)
class Order:
    takers: Array
    """The accumulator that takes each item. Every accumulator takes its items from first to last."""
    merges: Array
    """Pairs (lower, upper), in turn: the lower accumulator takes in the upper one. The result is in the first."""
    accumulators: int


class _Merging:
    """Lists the merges of a grid of accumulators, less those that could change nothing."""

    def __init__(self, takers: Array, *grid: int, keeps_empty: bool = False) -> None:
        self.takers, self.keeps_empty = takers.astype(np.int32), keeps_empty
        self.grid = np.arange(np.prod(grid), dtype=np.int32).reshape(grid)
        self.used = np.bincount(takers, minlength=self.grid.size) > 0
        self.merges = [np.empty((0, 2), np.int32)]

    def _merge(self, lower: Array, upper: Array) -> None:
        self.used[lower] |= self.used[upper]
        self.merges.append(np.stack([lower, upper], -1)[self.used[lower if self.keeps_empty else upper]])

    def in_turn(self, axis: int = -1) -> "_Merging":
        self.grid, *others = np.moveaxis(self.grid, axis, 0)
        for other in others:
            self._merge(self.grid, other)
        return self

    def by_halves(self, axis: int = -1) -> "_Merging":
        grid = np.moveaxis(self.grid, axis, 0)
        while len(grid) > 1:
            grid, upper = np.split(grid, 2)
            self._merge(grid, upper)
        self.grid = grid[0]
        return self

    def regrouped(self, *shape: int) -> "_Merging":
        """The remaining accumulators, and empty ones after them, as a grid of this shape."""
        spare = np.arange(np.prod(shape) - self.grid.size, dtype=np.int32) + len(self.used)
        self.used = np.pad(self.used, (0, len(spare)))
        self.grid = np.append(self.grid, spare).reshape(shape)
        return self

    def order(self) -> Order:
        merges = np.concatenate(self.merges)
        return Order(self.takers, merges, int(max(self.takers.max(initial=0), merges.max(initial=0))) + 1)


@functools.lru_cache(_REMEMBERED)
def strided(length: int, threads: int) -> Order:
    """Threads take items in turn, and are merged by halves."""
    return _Merging(np.arange(length) % threads, threads).by_halves().order()


@functools.lru_cache(_REMEMBERED)
def by_warps(length: int, threads: int, vector: int = 1, keeps_empty: bool = False) -> Order:
    """Threads take vectors in turn, and are merged by halves within each warp, and then the warps are."""
    takers = np.arange(length) // vector % threads
    return _Merging(takers, threads // WARP, WARP, keeps_empty=keeps_empty).by_halves().by_halves().order()


@functools.lru_cache(_REMEMBERED)
def long_softmax(length: int, vector: int, shift: int) -> Order:
    """Whole rounds of vectors, with single items before them if the row is misaligned, and after them."""
    head = np.arange(shift, SOFTMAX_THREADS)[: length if shift else 0]
    rounds, last = divmod(length - len(head), vector * SOFTMAX_THREADS)
    body = np.arange(rounds * vector * SOFTMAX_THREADS) // vector
    takers = np.concatenate([head, body, np.arange(last)]) % SOFTMAX_THREADS
    return _Merging(takers, SOFTMAX_THREADS // WARP, WARP).by_halves().by_halves().order()


@functools.lru_cache(_REMEMBERED)
def reduction(length: int, vector: int, shift: int, width: int, height: int, blocks: int) -> Order:
    """`sum` and `mean`, where `blocks` of `width` by `height` threads share one row."""
    threads = width * height * blocks
    if vector == 1:  # a thread deals its items to four accumulators
        own = 4
        turn, thread = np.divmod(np.arange(length), threads)
        takers = thread * own + turn % own
    else:  # one accumulator for each place in a vector; the loose items at both ends go to first places
        own = vector
        head = np.arange(shift, vector)[: length if shift else 0]
        vectors, last = divmod(length - len(head), vector)
        takers = np.concatenate([head * own, np.arange(vectors * vector) % (threads * own), np.arange(last) * own])
    merging = _Merging(takers, blocks, height, width, own).in_turn().by_halves().by_halves()
    # The block that finishes last deals the blocks' sums to its threads.
    merging.regrouped(-(-blocks // (width * height)), height, width)
    return merging.in_turn(0).by_halves(0).by_halves().order()


@functools.lru_cache(_REMEMBERED)
def quad(length: int) -> Order:
    """The four lanes that hold a row of an MMA's result, two columns at a time. They are not merged."""
    return _Merging(np.arange(length) // 2 % 4, 4).order()
