"""ATen's kernels along an axis: softmax, the norms, sums and scans. Tensors are contiguous and start aligned."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._devices.evidence import Evidence
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.matrix.ieee import arithmetic
from tiletwin._families.matrix.kernel_settings import read_threads
from tiletwin._families.matrix.kernels.aten_elementwise import SOURCE
from tiletwin._families.matrix.kernels.steps import CudaSteps, Link
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import LibraryKernel
from tiletwin._ops.stages import note
from tiletwin._ops.vector.drivers import Pooled
from tiletwin._parallel import ceil_div, spans
from tiletwin._recording import traced
from tiletwin._units.cuda import orders
from tiletwin._units.cuda.orders import SOFTMAX_THREADS, WARP, Order

INTERPRETED = Evidence("simulator", "PyTorch 2.13's sm_80 machine code, interpreted on a CPU")
_SOFTMAX_CACHE_BYTES = 48 * 1024 - 128
_launch = cache(read_threads)
_BAND = 2**18
"""Elements. With fewer, threads wait for one another in the Python between the kernels."""
_Band = Callable[[Array, Array], Array]
"""Given some rows as the kernel reads them, and their numbers within the tensor. It ends with the output stage."""


def _in_bands(
    execution: Execution, steps: CudaSteps, rows: Array, width: int, compute: _Band, are_columns: bool = False
) -> Array:
    numbers = np.arange(len(rows)) if execution.row_numbers is None else execution.row_numbers

    def computed(band: slice) -> Array:
        with np.errstate(all="ignore"):
            x = steps.load("input.x", rows[band].T).T if are_columns else steps.load("input.x", rows[band])
            return compute(x, numbers[band])

    bands = spans(len(rows), 8 * ceil_div(_BAND, 8 * rows.shape[1]))
    if len(bands) == 1 and not execution.progress:
        return computed(bands[0])
    result = np.empty((len(rows), width), execution.core.result_type)
    execution.run([partial(lambda band: np.copyto(result[band], computed(band)), band) for band in bands])
    return result


def _along(execution: Execution, steps: CudaSteps, x: Array, axis: int, compute: _Band) -> Array:
    lines = np.moveaxis(x, axis, -1)
    result = _in_bands(execution, steps, lines.reshape(-1, x.shape[axis]), x.shape[axis], compute)
    return np.ascontiguousarray(np.moveaxis(result.reshape(lines.shape), -1, axis), like=traced(x))


def _sums(steps: CudaSteps, x: Array, numbers: Array, vector: int, order: Callable[[int], Order]) -> Array:
    """A column. `order` is given the items by which a row starts past a whole vector."""
    if not x.shape[1] % vector:
        return note("accumulate.sum", steps.fold("sum", x, order(0))[0].T)
    shifts, totals = numbers * x.shape[1] % vector, np.empty((len(x), 1), steps.precision("accumulate.sum"))
    for shift in np.unique(shifts).tolist():
        totals[shifts == shift] = steps.fold("sum", x[shifts == shift], order(shift))[0].T
    return note("accumulate.sum", totals)


def _refuse(given: dict[str, Any]) -> None:
    for name in given:
        raise NotModelledError(f"ATen's kernels take no {name}.")


def _threads(steps: CudaSteps) -> int:
    return math.prod(_launch(steps.needed("row_threads"))[:2])


def _softmax(is_log: bool, execution: Execution, x: Array, axis: int, **others: object) -> Array:
    _refuse(others)
    steps, length = CudaSteps(execution), x.shape[axis]
    threads = _threads(steps)
    vector = steps.needed("row_vector") if threads == SOFTMAX_THREADS else 1

    def order(shift: int) -> Order:
        if threads < SOFTMAX_THREADS:
            return orders.strided(length, threads)
        if vector == 1 or (length % vector == 0 and length < _SOFTMAX_CACHE_BYTES * vector // 16):
            return orders.by_warps(length, threads, vector)
        return orders.long_softmax(length, vector, shift)

    def band(x: Array, numbers: Array) -> Array:
        shift: Link = "accumulate.subtract", "sub", [x.max(1, keepdims=True)]
        powers = steps.chain(x, shift, ("function.exp", "exp", []))
        total = _sums(steps, powers, numbers, vector, order)
        if is_log:
            offset = steps.apply("function.log", "log", total)
            return steps.chain(x, shift, ("accumulate.centre", "sub", [offset]), ends=True)
        return steps.chain(powers, ("accumulate.divide", "div", [total]), ends=True)

    return _along(execution, steps, x, axis, band)


def _moments(steps: CudaSteps, x: Array, centres: bool) -> tuple[Array, Array]:
    """Columns: the mean, and the mean square about it or about zero."""
    length, threads, vector = x.shape[1], _threads(steps), steps.needed("row_vector")
    if threads < WARP:
        raise NotModelledError(f"ATen's norms have at least {WARP} threads to a row, not row_threads={threads}.")
    order = orders.by_warps(length, threads, vector, keeps_empty=vector > 1)
    fields = steps.fold("divided_moments" if vector == 1 else "moments" if centres else "squares", x, order)[
        0, ..., None
    ]
    mean, square = fields[0], arithmetic("div", fields[min(len(fields) - 1, 1)], np.array([length], fields.dtype))
    if vector == 1 and not centres:
        return mean, steps.apply("accumulate.sum", "fma", mean, mean, square)
    return mean, note("accumulate.sum", square)


def _norm(
    centres: bool,
    execution: Execution,
    x: Array,
    axis: int,
    eps: float,
    gamma: Array | None = None,
    beta: Array | None = None,
    **others: object,
) -> Array:
    _refuse(others if centres or beta is None else {"beta in rms_norm": beta})
    if eps < 0:
        raise InputError(f"eps must not be negative, but it is {eps}.")
    steps = CudaSteps(execution)
    in_vectors = steps.needed("row_vector") > 1
    gamma = None if gamma is None else steps.load("input.gamma", gamma.reshape(1, -1))
    beta = None if beta is None else steps.load("input.beta", beta.reshape(1, -1))
    if beta is None and centres and not in_vectors:
        beta = np.zeros(1, np.float32)
    addend = note("input.constants", steps.constant(eps))

    def band(x: Array, _: Array) -> Array:
        mean, square = _moments(steps, x, centres)
        total = steps.apply("accumulate.eps", "add", square, addend)
        factor = steps.apply("function.rsqrt", "rsqrt", total)
        links: list[Link] = [("accumulate.centre", "sub", [mean])] if centres else []
        if gamma is None and beta is not None:
            centred = steps.chain(x, *links)
            result = steps.apply("accumulate.beta", "fma", centred, factor, beta)
            if in_vectors and not steps.is_exact("accumulate.beta"):  # the compiler left each vector's first unfused
                result[:, ::4] = centred[:, ::4] * factor + beta[:, ::4]
            return steps.output(result)
        links.append(("accumulate.scale", "mul", [factor]))
        if gamma is not None:
            links.append(
                ("accumulate.gamma", "mul", [gamma]) if beta is None else ("accumulate.beta", "fma", [gamma, beta])
            )
        return steps.chain(x, *links, ends=True)

    return _along(execution, steps, x, axis, band)


def _pooled(execution: Execution, steps: CudaSteps, geometry: Pooled, compute: _Band) -> Array:
    rows = geometry.matrices().swapaxes(-1, -1 if geometry.across_rows else -2).reshape(-1, geometry.depth)
    return _in_bands(execution, steps, rows, 1, compute, not geometry.across_rows).reshape(geometry.result_shape)


def _sum(is_mean: bool, execution: Execution, x: Array, axis: int | tuple[int, ...], scaler: float = 1) -> Array:
    steps, geometry = CudaSteps(execution), Pooled({"x": x, "axis": axis})
    vector, threads = steps.needed("row_vector"), _launch(steps.needed("row_threads"))
    if threads[0] < vector:
        raise NotModelledError(f"A sum with row_vector={vector} needs row_threads at least that wide.")
    factor = steps.constant(1 / geometry.depth if is_mean else scaler)

    def band(x: Array, numbers: Array) -> Array:
        total = _sums(steps, x, numbers, vector, lambda shift: orders.reduction(x.shape[1], vector, shift, *threads))
        if factor != 1:
            total = steps.apply("accumulate.scale", "mul", total, note("input.constants", factor))
        return steps.output(total)

    return _pooled(execution, steps, geometry, band)


def _maximum(execution: Execution, x: Array, axis: int | tuple[int, ...]) -> Array:
    steps, geometry = CudaSteps(execution), Pooled({"x": x, "axis": axis})
    return _pooled(execution, steps, geometry, lambda x, _: steps.output(x.max(1, keepdims=True)))


def _cumulative_sum(execution: Execution, x: Array, axis: int) -> Array:
    """Every addition rounds to the tensor's own format. One thread runs through a row; more use Sklansky's tree."""
    steps = CudaSteps(execution)
    block = 2 * _threads(steps)

    def band(x: Array, _: Array) -> Array:
        own = np.float64 if steps.is_exact("accumulate.sum") else steps.format.storage
        sums = padded(x.astype(own), 1, block)
        carried = np.zeros(len(x), own)
        if block == 2:
            sums = np.add.accumulate(sums + carried[:, None], 1)
        for part in spans(sums.shape[1], block) if block > 2 else ():
            sums[:, part.start] += carried
            for level in range(block.bit_length() - 1):
                halves = sums[:, part].reshape(len(x), -1, 2, 2**level)
                halves[:, :, 1] += halves[:, :, 0, -1:]
            carried = sums[:, part.stop - 1]
        return steps.output(note("accumulate.sum", sums[:, : x.shape[1]].astype(steps.precision("accumulate.sum"))))

    return _along(execution, steps, x, axis, band)


_DIVISION = {"accumulate.divide": "the rounding in the division by the sum"}
_NORM_STAGES = {"accumulate.eps": "the rounding in the addition of eps"}
KERNELS = [
    LibraryKernel("aten", "softmax", partial(_softmax, False), INTERPRETED, _DIVISION),
    LibraryKernel("aten", "log_softmax", partial(_softmax, True), INTERPRETED),
    LibraryKernel("aten", "layer_norm", partial(_norm, True), INTERPRETED, _NORM_STAGES),
    LibraryKernel("aten", "rms_norm", partial(_norm, False), INTERPRETED, _NORM_STAGES),
    *(LibraryKernel("aten", op, partial(_sum, False), SOURCE) for op in ("sum", "row_sum", "column_sum")),
    *(LibraryKernel("aten", op, _maximum, SOURCE) for op in ("max", "row_max", "column_max")),
    LibraryKernel("aten", "mean", partial(_sum, True), SOURCE),
    LibraryKernel("aten", "cumsum", _cumulative_sum, SOURCE),
]
