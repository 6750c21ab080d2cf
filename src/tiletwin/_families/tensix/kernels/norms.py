"""ttnn's layer norm and RMS norm, on rows. One kernel serves both, and a second one serves rows too long for memory."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._families.tensix.kernels.steps import ONE, Steps, as_rows, kernel, whole_tiles
from tiletwin._formats.catalogue import BF16, FP32
from tiletwin._ops.execution import Execution


class _Norm(NamedTuple):
    """What is the same for every row, as the arithmetic reads it."""

    centred: bool
    eps: Array
    inverse_width: Array
    gamma: Array | None
    beta: Array | None


def _mean(steps: Steps, norm: _Norm, x: Array) -> Array:
    """The scaler is 1, and the SFPU divides."""
    mean = steps.lanes("truncating.mul", "multiply.sum", steps.sum(x, 1, ONE), norm.inverse_width)
    return steps.spill(mean, "column", "spill.column.sum")


def _finish(steps: Steps, norm: _Norm, x: Array, squares: Array, width: int) -> Array:
    variance = _mean(steps, norm, steps.spill(squares, "map", "spill.map")[:, :width])
    factor = steps.function("rsqrt", steps.binary("add", variance, norm.eps, "eps"))
    dst = steps.binary("mul", x, steps.spill(factor, "column", "spill.column.rsqrt"), "scale")
    for name, row in (("gamma", norm.gamma), ("beta", norm.beta)):
        if row is not None:
            dst = steps.binary("mul" if name == "gamma" else "add", steps.spill(dst, "chain", "spill.chain"), row, name)
    return steps.output(dst)[:, :width]


def _operands(steps: Steps, x: Array, residual: Array | None) -> tuple[Array, Array | None]:
    """The padding is computed too, since it shares exponents in a bfp result."""
    x = whole_tiles(steps.load(x, "first", "input.x"), 1)
    return x, None if residual is None else whole_tiles(steps.load(residual, "second", "input.residual"), 1)


def _whole_rows(steps: Steps, norm: _Norm, x: Array, residual: Array | None = None) -> Array:
    width = x.shape[1]
    x, residual = _operands(steps, x, residual)
    if residual is not None:
        x = steps.spill(steps.binary("add", x, residual, "residual"), "chain", "spill.chain")
    if norm.centred:
        x = steps.spill(steps.binary("sub", x, _mean(steps, norm, x), "centre"), "chain", "spill.chain")
    return _finish(steps, norm, x, steps.binary("mul", x, x, "square"), width)


def _rows_in_passes(steps: Steps, norm: _Norm, x: Array, residual: Array | None = None) -> Array:
    """The residual is added after the centring, and the SFPU squares what is still in Dst."""
    width = x.shape[1]
    dst, residual = _operands(steps, x, residual)
    if norm.centred:
        summed = dst if residual is None else np.hstack([dst, residual])
        dst = steps.binary("sub", dst, _mean(steps, norm, summed), "centre")
    if residual is not None:
        # Blackhole cuts Dst to the format that SrcB last held, and Wormhole to SrcA's.
        fmt = steps.source("column" if norm.centred and not steps.tensix.wormhole else "second")
        dst = steps.binary("add", residual, steps.reused(dst, fmt, "spill.chain"), "residual")
    return _finish(steps, norm, steps.spill(dst, "chain", "spill.chain"), steps.function("square", dst), width)


def _run(
    rows: Callable[..., Array],
    centred: bool,
    execution: Execution,
    steps: Steps,
    x: Array,
    axis: int,
    eps: float,
    residual: Array | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
) -> Array:
    if eps < 0:
        raise InputError(f"eps must not be negative, but it is {eps}.")
    gamma, beta = (
        None if row is None else whole_tiles(steps.load(row.reshape(1, -1), "weight", stage), 1)
        for row, stage in ((gamma, "input.gamma"), (beta, "input.beta"))
    )
    norm = _Norm(centred, steps.argument(eps, BF16), steps.argument(1 / x.shape[axis], FP32), gamma, beta)
    return as_rows(execution, steps, axis, partial(rows, steps, norm), x, residual)


KERNELS = tuple(
    kernel(name, op, partial(_run, rows, op == "layer_norm"), {"accumulate.eps": "the rounding in the addition of eps"})
    for name, rows in (("ttnn", _whole_rows), ("ttnn_large", _rows_in_passes))
    for op in ("layer_norm", "rms_norm")
)
