"""How this package compiles its loops."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from tiletwin._simd import cached_on_disk

Function = TypeVar("Function", bound=Callable[..., Any])
signed = cast(Callable[[Any], int], np.int64)
"""Numba joins signed and unsigned words as a float, so unsigned fields are widened before they are used."""


def compiled(function: Function) -> Function:
    """Cached on disk, and free of the GIL."""
    return cast(Function, cached_on_disk(numba.njit(nogil=True)(function)))


def compiled_in_place(function: Function) -> Function:
    """For a function that allocates nothing. Counting references to its arrays would cost more than its work."""
    return cast(
        Function, cached_on_disk(numba.njit(nogil=True, _nrt=False, forceinline=True, error_model="numpy")(function))
    )


@compiled_in_place
def at(index: int) -> Any:
    """An index that is known not to be negative, so that Numba does not test it."""
    return np.uintp(index)


@compiled_in_place
def popcount(bits: int) -> int:
    count = 0
    while bits:  # LLVM turns this loop into one instruction
        bits &= bits - 1
        count += 1
    return count


@compiled_in_place
def lowest_bit(bits: int) -> int:
    """The position of the lowest one in `bits`, which must have one."""
    return popcount((bits & -bits) - 1)
