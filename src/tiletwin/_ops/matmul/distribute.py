"""Spreads one matmul over a Dask cluster: each job is a band of a's rows against all of b."""

from itertools import product

import numpy as np

from tiletwin._arrays import Array
from tiletwin._cluster import Workers, capacity
from tiletwin._devices.base import Device
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import engine_of
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._ops.matmul.tiling import FEW_ROWS, multiply_all
from tiletwin._parallel import ceil_div, spans
from tiletwin._units.panels import Packed

JOBS_PER_THREAD = 4
"""Enough that a lost job costs little, and few enough that packing b again for each does too."""


def _multiply_band(
    shared: tuple[Device, Matrices | Packed, int, bool], job: tuple[slice, Matrices, Array | None]
) -> Array:
    (device, b, columns, finished), (batch, a, c) = shared, job
    return multiply_all(engine_of(device), a, b.part(batch), c, columns, finished, threads=1)


def multiply_on_cluster(
    execution: Execution,
    a: Matrices,
    b: Matrices | Packed,
    c: Array | None,
    columns: int,
    finished: bool,
) -> Array:
    batches, rows, _ = a.values.shape
    device, client, engine = execution.device, execution.client, engine_of(execution.device)
    result = np.empty((batches, rows, columns), engine.result_type if finished else engine.sum_type)
    wanted = JOBS_PER_THREAD * capacity(client)
    band = max(ceil_div(batches * rows, wanted), 2 * FEW_ROWS)
    pieces = list(product(spans(batches, max(batches // wanted, 1)), spans(rows, band)))
    jobs = [(piece[0], a.part(*piece), None if c is None else c[piece]) for piece in pieces]

    def keep(index: int, values: Array) -> None:
        result[pieces[index]] = values

    Workers((device, b, columns, finished), client).each(_multiply_band, jobs, keep, execution.progress)
    return result
