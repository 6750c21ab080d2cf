"""Which products of K each accumulator takes, and in what order."""

import functools
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._parallel import ceil_div, spans
from tiletwin._units.panels import ZERO_EXPONENT, Packed, Side

GAP = -1
"""A place in an instruction that holds no product."""
_ZERO_EXPONENTS = (ZERO_EXPONENT << 16 | ZERO_EXPONENT & 0xFFFF, ZERO_EXPONENT)


class KOrder(NamedTuple):
    """A device's settings of these names, for an instruction of `k` products."""

    k: int
    split_k: int
    split_step: int
    short_first: int
    k_lanes: int
    lane_run: int | None

    @property
    def keeps_instructions(self) -> bool:
        """Whether each instruction has the products that it would have without a schedule, whatever K is."""
        return self.split_step % self.k == 0 and self.short_first == self.k_lanes == 1


def _dealt(order: KOrder, span: slice) -> Array:
    positions, short = np.arange(span.start, span.stop), (span.stop - span.start) % order.short_first
    if short:
        first = padded(padded(positions[:short], 0, order.short_first, GAP), 0, order.k, GAP)
        positions = np.concatenate([first, positions[short:]])
    run = order.lane_run or ceil_div(len(positions), order.k_lanes)
    rounds = padded(positions, 0, run * order.k_lanes, GAP).reshape(-1, order.k_lanes, run)
    return padded(rounds.swapaxes(0, 1).reshape(order.k_lanes, -1), 1, order.k, GAP)


def _slice_length(order: KOrder, depth: int) -> int:
    return max(ceil_div(depth, order.split_k * order.split_step), 1) * order.split_step


def spans_of(order: KOrder, depth: int) -> list[slice]:
    """The slices of an order that keeps its instructions."""
    return spans(ceil_div(depth, order.k) * order.k, _slice_length(order, depth)) or [slice(0, 0)]


@functools.lru_cache(maxsize=256)
def slices_of(order: KOrder, depth: int) -> list[slice] | list[Array]:
    """Each slice as a range of whole instructions, or else as positions of shape (lane, place)."""
    if order.keeps_instructions or not depth:
        return spans_of(order, depth)
    return [_dealt(order, span) for span in spans(depth, _slice_length(order, depth))]


def gathered(side: Side, operand: Packed, positions: Array, zero: float, has_exponents: bool) -> Packed:
    """The operand at these positions of K, with each lane as further batches."""

    def take(x: Array, filler: float) -> Array:
        lanes = np.empty((len(positions), *x.shape[:2], positions.shape[1], *x.shape[3:]), x.dtype)
        if x is operand.values or (has_exponents and x.size):
            lanes[...] = np.moveaxis(x[:, :, positions], 2, 0)
            np.moveaxis(lanes, 3, 1)[positions < 0] = filler
        return lanes.reshape(len(positions) * len(x), *lanes.shape[2:])

    return Packed(take(operand.values, zero), take(operand.exponents, _ZERO_EXPONENTS[side]))


def merged(lanes: Array, how: str | None) -> Array:
    """The sum over the first axis, which is overwritten."""
    while how == "halving" and len(lanes) > 1:
        lanes = np.add(*np.split(lanes, 2))
    for lane in lanes[1:]:
        lanes[0] += lane
    return np.asarray(lanes[0])
