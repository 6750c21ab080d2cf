"""Estimates a large product's cycles from some of its thread blocks.

The bitmaps give every block a rough cost, at little expense. Blocks from all along that scale are stepped, and the
others take the cycles per unit of cost of their neighbours on it.
"""

import functools

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin.sparse_core._assembly import BANK_BYTES
from tiletwin.sparse_core._chip import makespan
from tiletwin.sparse_core._config import Config
from tiletwin.sparse_core._shapes import BLOCK_SIDE, VALUE_BYTES
from tiletwin.sparse_core._workload import Workload

FEWEST_BLOCKS = 4
_DRAWS = 400
_START_CYCLES = 50
_OTHER_INSTRUCTIONS = 18  # for each tile, besides its OHMMAs


def default_sample(k: int) -> int:
    """As many blocks as take a few seconds."""
    return max(24, 2**17 // max(k, 128))


def _pairwise(a: Array, b: Array, batches: int) -> Array:
    """Sums over K for every warp, (batches, rows, columns). They stay below 2^24, so float32 holds them exactly."""
    a, b = (x.astype(np.float32).reshape(batches, -1, x.shape[1]) for x in (a, b))
    return np.asarray(a @ b.swapaxes(1, 2), np.float64)


def _groups(counts: Array, size: int) -> Array:
    return np.asarray((counts + (size - 1)) // size)


def count_ommas(workload: Workload, config: Config) -> Array:
    """How many OHMMAs each warp runs."""
    a, b = _groups(workload.a.counts, config.omma_rows), _groups(workload.b.counts, config.omma_columns)
    return _pairwise(a, b, workload.batches)


def rough_costs(workload: Workload, config: Config, ommas: Array) -> Array:
    """Each block's cycles, roughly: its start, and the busiest of its schedulers, buffers and shared memory."""
    a, b, (rows, columns) = workload.a, workload.b, workload.grid
    pairwise = functools.partial(_pairwise, batches=workload.batches)

    def by_block(warps: Array) -> Array:
        whole = padded(padded(warps, 1, BLOCK_SIDE), 2, BLOCK_SIDE)
        return np.asarray(whole.reshape(-1, rows, BLOCK_SIDE, columns, BLOCK_SIDE).sum((2, 4)).ravel())

    slots = ommas * max(1, config.omma_passes / config.tensor_units)
    issued = by_block(slots + _OTHER_INSTRUCTIONS * pairwise(a.live, b.live)) / config.schedulers
    merged = (
        by_block(pairwise(a.counts, _groups(b.counts, config.omma_columns))) / config.buffer_banks / config.schedulers
    )
    values = pairwise(a.tile_counts, b.live) + pairwise(a.live, b.tile_counts)
    loaded = by_block(values) * VALUE_BYTES / (config.shared_banks * BANK_BYTES)
    # A norm is a soft maximum: two demands that are nearly equal do not overlap fully.
    return np.asarray(_START_CYCLES + np.linalg.norm([issued, merged, loaded], 6, axis=0))


def choose(costs: Array, count: int, rng: np.random.Generator) -> Array:
    """One block from each of `count` bands of cost, cheapest first.

    The dearest block is among them, since it sets the time when every block has an SM to itself.
    """
    order = np.lexsort((rng.random(len(costs)), costs))
    if count >= len(costs):
        return order
    return np.array([*(rng.choice(band) for band in np.array_split(order[:-1], count - 1)), order[-1]])


def estimate(costs: Array, chosen: Array, cycles: Array, sms: int, rng: np.random.Generator) -> tuple[int, int, int]:
    """The low end of the 95% interval, the estimate and the high end, of the time at which the last SM finishes."""
    if len(chosen) == len(costs):
        exact = round(makespan(cycles[np.argsort(chosen)].astype(np.float64), sms))
        return exact, exact, exact
    rates = np.maximum(cycles, 1) / costs[chosen]
    # Neighbours on the scale differ by noise, and the sample's size limits how well that noise is known.
    jumps = np.diff(np.log(rates))
    noise = np.sqrt(np.average(jumps**2, weights=costs[chosen[:-1]]) / 2)
    freedom = 2 * len(jumps) / 3  # successive jumps share a block
    expected = costs * np.interp(costs, costs[chosen], rates)

    def finish(spread: float) -> float:
        """With an error for each block, and one that all share, since their rates come from one sample."""
        errors = rng.normal(0, spread, len(costs)) + rng.normal(0, spread / np.sqrt(len(chosen)))
        drawn = expected * np.exp(errors)
        drawn[chosen] = cycles
        return makespan(drawn, sms)

    draws = [finish(spread) for spread in noise * np.sqrt(freedom / rng.chisquare(freedom, _DRAWS))]
    (low, high), middle = np.percentile(draws, [2.5, 97.5]).tolist(), finish(0)
    return round(min(low, middle)), round(middle), round(max(high, middle))
