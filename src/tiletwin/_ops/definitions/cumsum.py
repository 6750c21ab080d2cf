"""`tiletwin.cumsum`."""

from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._ops.execution import Execution
from tiletwin._ops.geometry import Dependence
from tiletwin._ops.op import op
from tiletwin._ops.options import Axis
from tiletwin._ops.vector.drivers import Normalised, by_rows
from tiletwin._ops.vector.interpreter import STAGES


class Scanned(Normalised):
    """A line's items keep their places, so there is no reduction that could be taken in another order."""

    def inputs(self) -> dict[str, Dependence]:
        return {"x": Dependence(super().inputs()["x"].values, "mn")}


def _compute(execution: Execution, x: Array, axis: int) -> Array:
    core = execution.core

    def band(rows: Array) -> Array:
        sums = core.load(rows, "first", "input.x")
        for level in range((rows.shape[1] - 1).bit_length()):  # each item takes in the one 1, 2, 4 and so on before it
            earlier = np.pad(sums[:, : -(2**level)], ((0, 0), (2**level, 0)), constant_values=-0.0)
            sums = core.binary("add", sums, earlier, "sum")
        return core.output(sums)

    return by_rows(execution, x, axis, band)


@op(Scanned, _compute, "add", "buffer", stages=STAGES)
def cumsum(x: Array, *, axis: Axis = -1) -> Any:
    """The running sums along an axis. Without a library's kernel, they are added up in steps that double."""
    return x.cumsum(axis)
