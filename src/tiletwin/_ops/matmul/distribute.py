"""Spreads one matmul over a Dask cluster: each job is a band of a's rows against all of b."""

from itertools import product

import numpy as np

from tiletwin._arrays import Array
from tiletwin._cluster import Client, Workers, capacity
from tiletwin._devices.base import Device
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._ops.matmul.engines import engine_of
from tiletwin._ops.matmul.tiling import TILE_ROWS, multiply_all
from tiletwin._parallel import Progress, ceil_div, spans
from tiletwin._units.panels import Packed

JOBS_PER_THREAD = 4
"""Enough that a lost job costs little, and few enough that packing b again for each does too."""


def _multiply_band(shared: tuple[Device, Matrices | Packed, int], job: tuple[slice, Matrices, Array | None]) -> Array:
    (device, b, columns), (batch, a, c) = shared, job
    return multiply_all(engine_of(device), a, b.part(batch), c, columns, threads=1)


def multiply_on_cluster(
    device: Device,
    a: Matrices,
    b: Matrices | Packed,
    c: Array | None,
    columns: int,
    client: Client,
    progress: Progress | None,
) -> Array:
    batches, rows, _ = a.values.shape
    result = np.empty((batches, rows, columns), engine_of(device).result_type)
    wanted = JOBS_PER_THREAD * capacity(client)
    band = max(ceil_div(batches * rows, wanted), TILE_ROWS)
    pieces = list(product(spans(batches, max(batches // wanted, 1)), spans(rows, band)))
    jobs = [(piece[0], a.part(*piece), None if c is None else c[piece]) for piece in pieces]

    def finished(index: int, values: Array) -> None:
        result[pieces[index]] = values

    Workers((device, b, columns), client).each(_multiply_band, jobs, finished, progress)
    return result
