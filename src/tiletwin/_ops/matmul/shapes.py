"""numpy.matmul's shapes, reduced to one batch axis."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array, require_size
from tiletwin._errors import InputError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Shapes:
    """Batch axes over which b is broadcast become further rows of a, so that b is packed only once."""

    result: Shape
    batch: Shape
    order: tuple[int, ...]
    """The batch axes, those that b has first."""
    batches: int
    m: int
    k: int
    n: int

    @functools.cached_property
    def rows(self) -> int:
        return self.m * math.prod(self.batch) // max(self.batches, 1)

    @functools.cached_property
    def _is_reordered(self) -> bool:
        long_axes = [axis for axis in self.order if self.batch[axis] > 1]
        return long_axes != sorted(long_axes)

    def fold_rows(self, x: Array) -> Array:
        """(..., m, columns) as (batches, rows, columns)."""
        if x.shape[:-2] != self.batch or self._is_reordered:
            x = np.broadcast_to(x, self.batch + x.shape[-2:]).transpose(*self.order, -2, -1)
        return x.reshape(self.batches, self.rows, x.shape[-1])

    def stretched(self, x: Array, name: str) -> Array:
        """What broadcasts to the result, as (..., m, n)."""
        try:
            return np.broadcast_to(x, self.result).reshape(*self.batch, self.m, self.n)
        except ValueError:
            raise InputError(f"{name} has shape {x.shape}, which does not fit the result's {self.result}.") from None

    def unfold(self, result: Array) -> Array:
        if self._is_reordered:
            result = result.reshape(*(self.batch[axis] for axis in self.order), self.m, self.n)
            result = result.transpose(*np.argsort(self.order), -2, -1)
        return np.ascontiguousarray(result, like=result).reshape(self.result)


def matmul_shapes(a: Shape, b: Shape) -> Shapes:
    shapes = shapes_of_any_size(a, b)
    require_size(shapes.result, "The result")
    return shapes


@functools.lru_cache(maxsize=1024)
def shapes_of_any_size(a: Shape, b: Shape) -> Shapes:
    """For a product that is only described or priced."""
    if not a or not b:
        raise InputError(f"matmul needs at least one axis in each operand, but the shapes are {a} and {b}.")
    m, k = (1, *a)[-2:]
    depth, n = b[-2:] if len(b) > 1 else (b[0], 1)
    if k != depth:
        hint = " Is b transposed?" if len(b) > 1 and n == k else ""
        raise InputError(f"Shapes {a} and {b} do not fit: a has {k} columns but b has {depth} rows.{hint}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    except ValueError:
        raise InputError(f"Shapes {a} and {b} do not fit: their batch axes cannot be broadcast.") from None
    result = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    b_batch = (1,) * (len(batch) - len(b[:-2])) + b[:-2]
    order = sorted(range(len(batch)), key=lambda axis: b_batch[axis] == 1)
    return Shapes(result, batch, tuple(order), math.prod(b_batch), m, k, n)
