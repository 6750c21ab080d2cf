"""Sums, means and maxima along axes, which the result then lacks."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from tiletwin._arrays import Array
from tiletwin._devices.request import Step
from tiletwin._ops.execution import Execution
from tiletwin._ops.op import OpFunction, op
from tiletwin._ops.options import Axes
from tiletwin._ops.vector.drivers import Pooled, pool
from tiletwin._ops.vector.interpreter import SCALER, STAGES

Scaler = Annotated[float, SCALER]


def _pool(*steps: Step, across_rows: bool | None = None) -> Callable[[Callable[..., Any]], OpFunction]:
    def compute(execution: Execution, x: Array, axis: Axes, scaler: float = 1.0) -> Array:
        core, geometry = execution.core, Pooled({"x": x, "axis": axis}, across_rows)
        if "max" in steps:
            return pool(execution, geometry, core.max)
        factor = core.constant(1 / geometry.depth if "mean" in steps else scaler)
        return pool(execution, geometry, partial(core.sum, scaler=factor))

    return op(partial(Pooled, across_rows=across_rows), compute, *steps, stages=STAGES)


@_pool("row_sum", "column_sum")
def sum(x: Array, *, axis: Axes = -1, scaler: Scaler = 1.0) -> Any:
    """The sum of `x * scaler` along one axis, or a tuple of them."""
    return x.sum(axis) * scaler


@_pool("row_sum", "column_sum", "mean")
def mean(x: Array, *, axis: Axes = -1) -> Any:
    """The mean along one axis, or a tuple of them: a sum that is scaled by one over the count."""
    return x.mean(axis)


@_pool("max")
def max(x: Array, *, axis: Axes = -1) -> Any:
    """The maximum along one axis, or a tuple of them."""
    return x.max(axis)


@_pool("row_sum", across_rows=True)
def row_sum(x: Array, *, axis: Axes = -1, scaler: Scaler = 1.0) -> Any:
    """The sum of `x * scaler`, with `axis` laid along the rows of the device's tiles."""
    return x.sum(axis) * scaler


@_pool("column_sum", across_rows=False)
def column_sum(x: Array, *, axis: Axes = -2, scaler: Scaler = 1.0) -> Any:
    """The sum of `x * scaler`, with `axis` laid down the columns of the device's tiles."""
    return x.sum(axis) * scaler


@_pool("max", across_rows=True)
def row_max(x: Array, *, axis: Axes = -1) -> Any:
    """The maximum, with `axis` laid along the rows of the device's tiles."""
    return x.max(axis)


@_pool("max", across_rows=False)
def column_max(x: Array, *, axis: Axes = -2) -> Any:
    """The maximum, with `axis` laid down the columns of the device's tiles."""
    return x.max(axis)
