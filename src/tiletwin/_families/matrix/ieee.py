"""IEEE's arithmetic on arrays, in a form that can be replayed."""

from collections.abc import Callable

import numpy as np

from tiletwin._arrays import Array
from tiletwin._recording import traced
from tiletwin._units.cuda import maths
from tiletwin._units.ieee.lanes import fused_multiply_add

OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fused_multiply_add,
}


def arithmetic(function: str, *operands: Array, least: type[np.floating] = np.float32) -> Array:
    """In the widest of the types. NumPy needs no compiling, but a recording can follow only a kernel."""
    wide = np.result_type(*operands, least)
    if wide == np.float32 and traced(*operands) is not None:
        return maths.evaluate(function, *(x.astype(wide, copy=False) for x in operands))
    return OPERATIONS[function](*operands, dtype=wide)
