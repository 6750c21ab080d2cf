"""Makes a matmul of any shape from a kernel of one. Kits carry a copy, so it needs only NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def tiled(kernel: Callable[..., Any], shape: Sequence[int]) -> Callable[..., Any]:
    """`kernel(a, b, c)` takes only this m, n and k. Block scales may follow c.

    Operands are filled with zeros, and scales with ones. Along K, each result is the next call's c.
    """
    m, n, k = map(int, shape)

    def tile(x: Any, row: int, column: int, rows: int, columns: int, fill: int = 0) -> Any:
        whole, part = np.full((rows, columns), fill, x.dtype), x[row : row + rows, column : column + columns]
        whole[: part.shape[0], : part.shape[1]] = part
        return whole

    def multiply(a: Any, b: Any, c: Any, *scales: Any) -> Any:
        result = np.empty(c.shape)
        for i in range(0, c.shape[0], m):
            for j in range(0, c.shape[1], n):
                rows, columns = result[i : i + m, j : j + n].shape
                total = c[i : i + m, j : j + n]
                for start in range(0, len(b), k):
                    tiles = [tile(a, i, start, m, k), tile(b, start, j, k, n), tile(total.astype(c.dtype), 0, 0, m, n)]
                    if scales:
                        block = len(b) // len(scales[1])
                        first, count = start // block, k // block
                        tiles += [tile(scales[0], i, first, m, count, 1), tile(scales[1], first, j, count, n, 1)]
                    total = np.asarray(kernel(*tiles))[:rows, :columns]  # the filling may have made NaN of an infinity
                result[i : i + m, j : j + n] = total
        return result

    return multiply
