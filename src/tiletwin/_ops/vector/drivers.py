"""Checks a vector op's operands, resolves its device, and spreads it over threads in cache-sized pieces."""

import functools
import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tiletwin._arrays import Array, as_array, like_inputs, require_size
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.matrix.core import IeeeCore
from tiletwin._families.matrix.device import MatrixDevice, resolved_for_vectors
from tiletwin._families.tensix import defaults as tensix_defaults
from tiletwin._families.tensix.core import TensixCore
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.catalogue import format_of
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.vector.core import Core
from tiletwin._ops.vector.interpreter import Constants, run_rows
from tiletwin._parallel import Task, ceil_div, run_all, spans, thread_count
from tiletwin.programs import Program

PIECE = 2**16


def resolve_vector(op: str, operands: Iterable[Array], device: Device) -> Device:
    own = tuple(format_of(x.dtype) for x in operands)
    if isinstance(device, TensixDevice):
        return tensix_defaults.resolved(device, op, own)
    if isinstance(device, MatrixDevice):
        return resolved_for_vectors(device, op in tensix_defaults.ACCUMULATED, own)
    raise NotModelledError(f"Only the timing of {device.name} is modelled, not its arithmetic.")


@functools.lru_cache(maxsize=1024)
def core_of(device: Device) -> Core:
    assert isinstance(device, TensixDevice | MatrixDevice)
    return TensixCore(device) if isinstance(device, TensixDevice) else IeeeCore(device)


def _start(
    op: str, operands: Iterable[Array], device: DeviceLike, settings: dict[str, Any]
) -> tuple[Core, Callable[[list[Task]], None]]:
    threads, progress = thread_count(settings.pop("threads", None)), settings.pop("progress", None)
    core = core_of(resolve_vector(op, operands, lookup.device(device, **settings)))
    return core, lambda tasks: run_all(tasks, threads, progress)


def _number(name: str, value: object) -> float:
    if isinstance(value, float) and math.isfinite(value):
        return value
    array = as_array(value, name)
    if array.size != 1 or not np.isfinite(array.astype(np.float64)).all():
        raise InputError(f"{name} must be one finite number, not {value!r}.")
    return float(array.item())


def elementwise_piece(core: Core, op: str, *operands: Array) -> Array:
    if len(operands) == 1:
        return core.output(core.function(op, core.load(operands[0], "first", "input.x", for_function=True)))
    a = core.load(operands[0], "first", "input.a", for_function=op == "silu_mul")
    b = core.load(operands[1], "second", "input.b")
    if op == "silu_mul":
        return core.output(core.binary("mul", core.spill(core.function("silu", a), "chain", "spill.silu"), b))
    return core.output(core.binary(op, a, b))  # type: ignore[arg-type]


def typed_operands(given: dict[str, object]) -> list[Array]:
    """The operands that decide a default dtype. As in NumPy, a Python number has no say."""
    arrays = {name: as_array(value, name) for name, value in given.items()}
    return [x for name, x in arrays.items() if not isinstance(given[name], int | float)] or list(arrays.values())


def elementwise(op: str, given: dict[str, object], device: DeviceLike, settings: dict[str, Any]) -> Any:
    operands = [as_array(value, name) for name, value in given.items()]
    shape = operands[0].shape
    try:
        shape = shape if operands[-1].shape == shape else np.broadcast_shapes(shape, operands[-1].shape)
    except ValueError:
        raise InputError(f"Shapes {' and '.join(str(x.shape) for x in operands)} cannot be broadcast.") from None
    require_size(shape, "The result")
    core, run = _start(op, typed_operands(given), device, settings)
    result = np.empty((math.prod(shape[:-1]), shape[-1] if shape else 1), core.result_type)
    matrices = [(x if x.shape == shape else np.broadcast_to(x, shape)).reshape(result.shape) for x in operands]

    def piece(*index: slice) -> None:
        result[index] = elementwise_piece(core, op, *(x[index] for x in matrices))

    rows, width = result.shape
    run([partial(piece, *index) for index in product(spans(rows, ceil_div(PIECE, width or 1)), spans(width, PIECE))])
    return like_inputs(result.reshape(shape), *given.values())


def _band(length: int) -> int:
    """How many lines of this length to take at once. A sum has one lane for each."""
    return ceil_div(PIECE, length * TILE) * TILE


def pool(op: str, given: object, scaler: object, device: DeviceLike, settings: dict[str, Any]) -> Any:
    x, across_rows = as_array(given, "x"), op.startswith("row")
    if x.ndim < (1 if across_rows else 2) or not x.shape[-1 if across_rows else -2]:
        raise InputError(f"x has shape {x.shape}, so there is nothing for {op} to pool.")
    core, run = _start(op, [x], device, settings)
    shape = x.shape[:-1] if across_rows else (*x.shape[:-2], x.shape[-1])
    matrices = x.reshape((1, -1, x.shape[-1]) if across_rows else (math.prod(x.shape[:-2]), *x.shape[-2:]))
    result = np.empty((len(matrices), matrices.shape[1 if across_rows else 2]), core.result_type)
    factor = None if op.endswith("max") else _constant(core, _number("scaler", scaler))

    def piece(batch: int, lines: slice) -> None:
        data = core.load(matrices[batch, lines] if across_rows else matrices[batch, :, lines], "first", "input.x")
        pooled = core.max(data, int(across_rows)) if factor is None else core.sum(data, int(across_rows), factor)
        result[batch, lines] = core.output(pooled).reshape(-1)

    bands = spans(result.shape[1], _band(matrices.shape[2 if across_rows else 1]))
    run([partial(piece, *index) for index in product(range(len(matrices)), bands)])
    return like_inputs(result.reshape(shape), given)


def _constant(core: Core, value: float) -> Array:
    return core.load(np.array([value]), "constant", "input.constants")


def _weights(name: str, given: object, program: Program, width: int) -> Array | None:
    if given is None:
        return None
    if name not in program.chain:
        raise InputError(f"{name} was given, but the program's chain has no such step.")
    weights = as_array(given, name)
    if weights.size != width or max(weights.shape, default=1) != width:
        raise InputError(f"{name} has shape {weights.shape}, but needs one value for each of x's {width} columns.")
    return weights.reshape(1, width)


def _constants(core: Core, program: Program, width: int, given: dict[str, object]) -> Constants:
    constant = partial(_constant, core)
    scaler = 1 / width if program.mean else 1.0
    if given.get("scaler") is not None:
        scaler = _number("scaler", given["scaler"])
    eps_tile = None
    if any(step.eps for step in program.passes):
        if given.get("eps_tile") is not None:
            eps_tile = constant(_number("eps_tile", given["eps_tile"]))
        else:
            eps = _number("eps", given.get("eps"))
            if eps < 0 or scaler == 0:
                raise InputError(f"eps must not be negative, nor the scaler 0, but they are {eps} and {scaler}.")
            eps_tile = constant(eps / scaler / TILE)
    gamma, beta = (_weights(name, given.get(name), program, width) for name in ("gamma", "beta"))
    folded = gamma if "fold_gamma" in core.what_ifs and beta is None else None
    return Constants(
        None if gamma is None or folded is not None else core.load(gamma, "weight", "input.gamma"),
        None if beta is None else core.load(beta, "weight", "input.beta"),
        constant(scaler),
        eps_tile,
        None if folded is None else folded.astype(np.float64),
    )


def row_function(
    op: str, program: Program, core: Core, width: int, given: dict[str, object]
) -> Callable[[Array], Array]:
    """The program with its constants, for any rows of this width."""
    if width % TILE and program.pad is None and isinstance(core, TensixCore) and core.tensix.device.preset == "herrera":
        raise NotModelledError(
            f"Herrera's kernel refuses {op} on rows of {width}, since no pad value suits both passes. "
            "Use a multiple of 32, or leave the preset out to mask the tail."
        )
    return partial(run_rows, core, program, constants=_constants(core, program, width, given))


def reduce_rows(
    op: str, program: Program, given: dict[str, object], device: DeviceLike, settings: dict[str, Any]
) -> Any:
    x = as_array(given["x"], "x")
    if not isinstance(program, Program):
        raise InputError(f"Expected a tiletwin.programs.Program, not {program!r}.")
    if not x.ndim or not x.shape[-1]:
        raise InputError(f"x has shape {x.shape}, so it has no rows to reduce.")
    width = x.shape[-1]
    core, run = _start(op, [x], device, settings)
    function = row_function(op, program, core, width, given)
    rows = x.reshape(-1, width)
    result = np.empty(rows.shape, core.result_type)

    def piece(band: slice) -> None:
        result[band] = function(rows[band])

    run([partial(piece, band) for band in spans(len(rows), _band(width))])
    return like_inputs(result.reshape(x.shape), *given.values())
