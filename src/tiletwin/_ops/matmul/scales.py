"""Operands with their block scales."""

import numpy as np

from tiletwin._arrays import Array, as_array
from tiletwin._errors import InputError
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._parallel import ceil_div
from tiletwin._units.panels import Side


def as_operand(side: Side, values: Array, scales: object) -> Matrices:
    """The operand as matrices, with its scales broadcast over all but the k axis."""
    if scales is None and values.ndim > 1:
        return Matrices(values)
    name = f"scale_{'ab'[side]}"
    operand = Matrices(values, None if scales is None else as_array(scales, name))
    if values.ndim == 1:
        operand = operand.map(lambda x: np.expand_dims(x, side) if x.ndim == 1 else x)
    if operand.scales is None:
        return operand
    given, shape = operand.scales.shape, list(operand.values.shape)
    try:
        shape[-1 - side] = given[-1 - side]
        return Matrices(operand.values, np.broadcast_to(operand.scales, shape))
    except (ValueError, IndexError):
        expected = "(k / block, n)" if side else "(m, k / block)"
        raise InputError(f"{name} has shape {given}, but {values.shape} needs {expected}.") from None


def scale_block(depth: int, count: int) -> int:
    """The length of `count` blocks along k. A ragged last block hides it, so the standard ones are tried first."""
    return next((length for length in (32, 16) if ceil_div(depth, length) == count), ceil_div(depth, max(count, 1)))
