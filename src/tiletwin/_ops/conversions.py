"""`tiletwin.cast` and `tiletwin.quantize`."""

from typing import Any

import numpy as np

from tiletwin._arrays import as_array, like_inputs
from tiletwin._errors import DeviceError, InputError, NotModelledError, unknown
from tiletwin._formats import blocks
from tiletwin._formats.cast import cast as cast_array
from tiletwin._formats.catalogue import find_format, find_rounding, spelling
from tiletwin._formats.tile_formats import SHARED_EXPONENTS, find_tile_format
from tiletwin._units.tensix.convert import from_host


def cast(x: object, dtype: object, *, rounding: str = "nearest", saturate: bool = False) -> Any:
    """Round `x` to a number format, and return the values as float32 (float64 for fp64).

    `rounding` is nearest (ties to even), nearest_away, truncate, down or up. Overflow gives infinity, or NaN
    in a format that has no infinity. It gives the largest value in fp6 and fp4, or with `saturate`.
    Tenstorrent's `bfp8_b` and `bfp4_b` are converted as its host does, with one exponent for each 16 values along the
    last axis, and take no other `rounding`.
    """
    if spelling(dtype) in SHARED_EXPONENTS:
        if find_rounding(rounding) != "nearest" or saturate:
            raise NotModelledError(f"{dtype} is converted in one way only, so it takes no rounding or saturate.")
        values = as_array(x, "x")
        return like_inputs(from_host(np.atleast_1d(values), find_tile_format(dtype)).reshape(values.shape), x)
    return like_inputs(cast_array(as_array(x, "x"), find_format(dtype), find_rounding(rounding), saturate), x)


def quantize(x: object, dtype: object, axis: int = -1, *, rounding: str = "nearest") -> tuple[Any, Any]:
    """Split `x` into unscaled elements and block scales, both float32, for `matmul` and its `scale_a`.

    `dtype` is mxfp8, mxfp8_e5m2, mxfp6, mxfp6_e3m2, mxfp4 or nvfp4. Blocks run along `axis`, which is -1 for
    a and -2 for b. Elements are rounded by `rounding`, as in `cast`, and saturate. A block that holds NaN or
    infinity gets a NaN scale.
    """
    values, fmt = as_array(x, "x"), blocks.BLOCK_FORMATS.get(spelling(dtype))
    if fmt is None:
        raise DeviceError(unknown("block format", dtype, blocks.BLOCK_FORMATS))
    if not -values.ndim <= axis < values.ndim:
        raise InputError(f"x has shape {values.shape}, which has no axis {axis}.")
    elements, scales = blocks.quantize(values, fmt, axis, find_rounding(rounding))
    return like_inputs(elements, x), like_inputs(scales, x)
