"""Finds the slices of K whose products, taken away or added again, come nearest to a matrix product's error."""

from collections.abc import Callable, Iterator

import numpy as np

from tiletwin._analysis.diagnose.suspicions import Suspicion
from tiletwin._analysis.diagnose.yardstick import Yardstick
from tiletwin._arrays import Array, padded
from tiletwin._formats.cast import widen
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div, spans
from tiletwin._units.panels import SIDES

LOST, TWICE = "K block lost", "K block counted twice"
_MOST_BLOCKS = 256


def worded(block: slice) -> str:
    return f"k {block.start}" + (f" to {block.stop - 1}" if block.stop - block.start > 1 else "")


def weighing(call: OpCall, block: slice, factor: float) -> OpCall:
    """The call in which these products count so many times."""
    name = call.geometry.factors[0]
    values = widen(call.inputs[name].values).astype(np.float64)
    values[..., block] *= factor
    return call.changed(**{name: values})


def _slopes(call: OpCall, sums: Array) -> Array | float:
    """How the result follows the sum."""
    if call.geometry.is_linear:
        return 1.0
    step = 2.0**-20
    moved = weighing(call, slice(None), 1 + step).reference - call.reference
    return np.asarray(np.nan_to_num(moved / (step * sums.reshape(call.shape)), posinf=0, neginf=0))


def k_slices(yardstick: Yardstick, error: Array, without_bias: Callable[[Array], Array]) -> Iterator[Suspicion]:
    """`error` is weighted. Biased rounding shrinks a sum of positive terms much as a lost block does."""
    part, depth = yardstick.sample.call, yardstick.sample.call.depth
    step = max(8, 1 << (ceil_div(depth, _MOST_BLOCKS) - 1).bit_length())
    a, b = (np.nan_to_num(part.factor(side).astype(np.float64), posinf=0, neginf=0) for side in SIDES)
    weights = yardstick.weights * _slopes(part, a @ b)
    pieces = [weights * (a[..., k] @ b[..., k, :]) for k in spans(depth, step)]
    running = np.cumsum(padded(without_bias(np.array(pieces))[::-1], 0, len(pieces) + 1)[::-1], 0)
    running = running.reshape(len(running), -1)
    gram, along = running @ running.T, running @ error.reshape(-1)
    sizes = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram

    each_along = ((weights * error) @ b.mT * a).sum((0, 1))
    each_score = np.nan_to_num(each_along / np.sqrt((np.square(weights) @ np.square(b.mT) * np.square(a)).sum((0, 1))))
    tails = {*range(1, 9), *(depth % length for length in (16, TILE, 64))}
    for sign, pattern in ((-1, LOST), (1, TWICE)):
        gains = np.tril(np.triu(2 * sign * (along - along[:, None]) - sizes, 1), max(3 * len(pieces) // 4, 1))
        first, last = (int(index) * step for index in np.unravel_index(gains.argmax(), gains.shape))
        single = int((sign * each_score).argmax())
        blocks = [(first, min(last, depth)), (single, single + 1), *((depth - tail, depth) for tail in sorted(tails))]
        for block in (slice(*ends) for ends in dict.fromkeys(blocks) if 0 < ends[1] - ends[0] < depth):
            if part.geometry.is_linear:
                change = sign * (a[..., block] @ b[..., block, :]).reshape(part.shape)
            else:
                change = weighing(part, block, 1 + sign).reference - part.reference
            yield Suspicion(pattern, worded(block), change, weighing(part, block, 0) if sign < 0 else None)
