"""The two-level bitmap encoding."""

from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._parallel import ceil_div
from tiletwin.sparse_core._jit import at, compiled_in_place
from tiletwin.sparse_core._shapes import BITMAP_BYTES, LANES, STEPS, VALUE_BYTES


class Encoded(NamedTuple):
    """An operand in strips of 32 rows of A, or columns of B, batch after batch.

    A tile is 16 steps of a strip along K.
    """

    live: Array
    """The warp bitmap, (strips, tiles): whether the tile holds any non-zero."""
    bitmaps: Array
    """The element bitmaps, (strips, tiles, 16): bit i is the strip's row or column i."""
    starts: Array
    """Where each tile's values start, (strips, tiles)."""
    values: Array
    """The non-zeros, packed in the order of their bits."""

    @property
    def counts(self) -> Array:
        """The non-zeros at each step, (strips, K)."""
        return np.bitwise_count(self.bitmaps).reshape(len(self.bitmaps), -1)

    @property
    def tile_counts(self) -> Array:
        return np.diff(self.starts.ravel(), append=self.values.size).reshape(self.starts.shape)

    @property
    def stored_bytes(self) -> int:
        """An empty tile costs its warp bit and nothing more."""
        return self.live.size // 8 + int(self.live.sum()) * STEPS * BITMAP_BYTES + self.values.size * VALUE_BYTES


def pack_bits(mask: Array) -> Array:
    """Each 32 booleans of `mask`, in row-major order, as one word."""
    return np.packbits(mask, bitorder="little").view("<u4").astype(np.uint32, copy=False)


def count_before(bitmaps: Array) -> Array:
    """For each row of `bitmaps`, the number of ones in the rows before it."""
    counts = np.bitwise_count(bitmaps).sum(-1, dtype=np.int64)
    return np.asarray(counts.cumsum().reshape(counts.shape) - counts)


def from_parts(bitmaps: Array, values: Array) -> Encoded:
    return Encoded(np.asarray(bitmaps.any(-1)), bitmaps, count_before(bitmaps), values)


@compiled_in_place
def _pack(x: Array, bitmaps: Array, values: Array) -> int:
    total = 0
    for batch, strip, step in np.ndindex(*bitmaps.shape[:2], x.shape[2]):
        bits = 0
        for lane in range(min(LANES, x.shape[1] - strip * LANES)):
            value = values[at(total)] = x[at(batch), at(strip * LANES + lane), at(step)]
            bits |= (value != 0) << lane
            total += value != 0
        bitmaps[batch, strip, step] = bits
    return total


def encode(x: Array) -> Encoded:
    """Encode float32 A (batches, m, k), or B transposed. Edges are filled with zeros, and -0.0 is a zero."""
    batches, rows, k = x.shape
    bitmaps = np.zeros((batches, ceil_div(rows, LANES), ceil_div(k, STEPS) * STEPS), np.uint32)
    values = np.empty(x.size, np.float32)
    total = _pack(x, bitmaps, values)
    return from_parts(bitmaps.reshape(-1, ceil_div(k, STEPS), STEPS), values[:total])
