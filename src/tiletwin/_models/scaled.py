"""Products of fp8 and fp4 operands under scales, as cuBLAS and CUTLASS apply those."""

import numpy as np

from tiletwin._arrays import Array
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._parallel import ceil_div, spans
from tiletwin._units.ieee.lanes import fused_multiply_add

BLOCK = 128


def by_tensor_or_row(unit: Arithmetic, a: Array, b: Array, scale_a: Array, scale_b: Array) -> Array:
    """A library multiplies the sum by one scale for the row and then by one for the column."""
    product = unit.matmul(a, b)
    if scale_a.size == scale_b.size == 1 or not unit.is_library:
        return unit.follow("mul", product, np.atleast_1d(scale_a * scale_b))
    unit.ledger.assumed.add("the row's scale is applied before the column's, which a transposed launch would swap")
    return unit.follow("mul", unit.follow("mul", product, scale_a), scale_b)


def by_blocks(unit: Arithmetic, a: Array, b: Array, scale_a: Array, scale_b: Array) -> Array:
    """The scales are (m, k / 128) and (k / 128, n). Each block's sum is scaled as it is promoted."""
    unit.ledger.assumed.add("each block of 128 joins the total as fma(sum, scale_a * scale_b, total)")
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for number, block in enumerate(spans(len(b), BLOCK)):
        with np.errstate(all="ignore"):
            scales = scale_a[:, number, None] * scale_b[number]
            total = fused_multiply_add(unit.matmul(a[:, block], b[block]), scales, total, total.dtype)
    return total


def unswizzled(scales: Array, lines: int, blocks: int) -> Array:
    """(lines, blocks), from cuBLAS's tiles of 128 lines by 4 blocks, which interleave four runs of 32 lines."""
    tiles = scales.reshape(ceil_div(lines, 128), ceil_div(blocks, 4), 32, 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(len(tiles) * 128, -1)[:lines, :blocks]
