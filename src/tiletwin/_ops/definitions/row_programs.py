"""Softmax, the norms, and users' own reduce programs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np

from tiletwin import programs
from tiletwin._arrays import Array
from tiletwin._devices.request import Step
from tiletwin._errors import InputError
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.execution import Execution
from tiletwin._ops.geometry import Arguments
from tiletwin._ops.mistake import Mistake
from tiletwin._ops.op import OpFunction, op
from tiletwin._ops.options import Axis, OpOption, array, number
from tiletwin._ops.vector.core import Core
from tiletwin._ops.vector.drivers import Normalised, additive, by_rows, elementwise
from tiletwin._ops.vector.interpreter import SCALER, STAGES, read_constants, run_rows
from tiletwin.programs import Program

Eps = Annotated[float, number("A norm's eps.")]
Scaler = Annotated[float | None, SCALER]
EpsTile = Annotated[float | None, number("The value that fills the eps tile, in place of eps.")]
Residual = Annotated[Array | None, array("Added to x first.")]
_BEFORE_SOFTMAX = {
    "input.mask": "the cast of the mask",
    "multiply.logits": "the multiplier's lost bits in the product with the scale",
    "accumulate.logits": "the accumulator's rounding of the product with the scale",
    "accumulate.mask": "the rounding in the addition of the mask",
}
_BEFORE_NORM = {
    "input.residual": "the cast of the residual",
    "accumulate.residual": "the rounding in the addition of the residual",
}


def _run(execution: Execution, x: Array, axis: int, program: Program, **given: Any) -> Array:
    core = execution.core
    constants = read_constants(core, program, x.shape[axis], **given)
    return by_rows(execution, x, axis, partial(run_rows, core, program, constants=constants))


def _softmax(
    execution: Execution, x: Array, mask: Array | None = None, scale: float | None = None, **given: Any
) -> Array:
    def logits(core: Core, x: Array, mask: Array | None = None) -> Array:
        x = core.load(x, "first", "input.x")
        if scale is not None:
            x = core.spill(core.binary("mul", x, core.constant(scale), "logits"), "chain", "spill.chain")
        return x if mask is None else core.binary("add", x, core.load(additive(mask), "weight", "input.mask"), "mask")

    if mask is not None or scale is not None:
        x = elementwise(execution, logits, x, *([] if mask is None else [mask]))
    return _run(execution, x, program=programs.SOFTMAX, **given)


def _norm(execution: Execution, x: Array, program: Program, residual: Array | None = None, **given: Any) -> Array:
    def add(core: Core, x: Array, residual: Array) -> Array:
        x, residual = core.load(x, "first", "input.x"), core.load(residual, "second", "input.residual")
        return core.binary("add", x, residual, "residual")

    if "beta" in given and "beta" not in program.chain:
        program = replace(program, chain=(*program.chain, "beta"))
    return _run(
        execution, x if residual is None else elementwise(execution, add, x, residual), program=program, **given
    )


def _rows(
    compute: Callable[..., Array], *steps: Step, stages: dict[str, str] | None = None, **more: Any
) -> Callable[[Callable[..., Any]], OpFunction]:
    return op(
        Normalised, compute, "function", "mul", "row_sum", "buffer", *steps, stages=STAGES | (stages or {}), **more
    )


def _sum(
    x: Array, axis: int, scaler: float | None, eps: float = 0, eps_tile: float | None = None, mean: bool = False
) -> Array:
    """A line's sum or mean plus eps, with a host's own scaler and tile of eps terms if it supplies them."""
    factor = scaler if scaler is not None else 1 / max(x.shape[axis], 1) if mean else 1
    return np.asarray(x.sum(axis, keepdims=True) * factor + (eps if eps_tile is None else TILE * eps_tile * factor))


def _affine(x: Array, axis: int, gamma: Array | None, beta: Array | None = None) -> Array:
    shape = (-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return x * (1 if gamma is None else gamma.reshape(shape)) + (-0.0 if beta is None else beta.reshape(shape))


def _softmax_mistakes(given: Arguments) -> Iterator[Mistake]:
    yield Mistake("exp2 in place of exp", changes={"scale": given.get("scale", 1) * math.log(2)})


@_rows(_softmax, "max", "add", stages=_BEFORE_SOFTMAX, mistakes=_softmax_mistakes)
def softmax(
    x: Array,
    *,
    axis: Axis = -1,
    scale: Annotated[float | None, number("A factor on the values, before the mask and the softmax.")] = None,
    mask: Annotated[Array | None, array("Added to the values. A boolean one is True where a value is seen.")] = None,
    scaler: Scaler = None,
) -> Any:
    """`exp(x - max(x))`, over its sum."""
    x = x * (1 if scale is None else scale) + (0 if mask is None else additive(mask))
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / _sum(powers, axis, scaler)


def _log_softmax(execution: Execution, x: Array, axis: int) -> Array:
    core = execution.core

    def band(rows: Array) -> Array:
        x = core.load(rows, "first", "input.x")
        shifted = core.binary("sub", x, core.spill(core.max(x, 1), "column", "spill.column.max"), "subtract")
        total = core.sum(core.spill(core.function("exp", shifted), "map", "spill.map"), 1, core.constant(1.0))
        offset = core.spill(core.function("log", total), "column", "spill.column.log")
        return core.output(core.binary("sub", core.spill(shifted, "chain", "spill.chain"), offset, "centre"))

    return by_rows(execution, x, axis, band)


@_rows(_log_softmax, "max", "add", "centre", stages={"function.log": "the log", "spill.column.log": "the log's column"})
def log_softmax(x: Array, *, axis: Axis = -1) -> Any:
    """`x - max(x)`, minus the logarithm of the sum of its exponentials."""
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@_rows(partial(_run, program=programs.ROUTER_NORMALIZE))
def router_normalize(x: Array, *, axis: Axis = -1, scaler: Scaler = None) -> Any:
    """`x / sum(x)`."""
    return x / _sum(x, axis, scaler)


@_rows(partial(_run, program=programs.L2_NORM))
def l2_norm(x: Array, *, axis: Axis = -1, eps: Eps = 1e-12, scaler: Scaler = None, eps_tile: EpsTile = None) -> Any:
    """`x / sqrt(sum(x * x) + eps)`."""
    return x / np.sqrt(_sum(x * x, axis, scaler, eps, eps_tile))


def _norm_mistakes(centres: bool, _: Arguments) -> Iterator[Mistake]:
    def computing(centres: bool, spread: Callable[[Array, int, float], Array]) -> Callable[..., Array]:
        def formula(x: Array, axis: int, eps: float, residual: Array | float = 0, **rest: Any) -> Array:
            x = x + residual - ((x + residual).mean(axis, keepdims=True) if centres else 0)
            divisor = spread(np.square(x).sum(axis, keepdims=True), x.shape[axis], eps)
            return _affine(x / divisor, axis, rest.get("gamma"), rest.get("beta"))

        return formula

    other_centring = "mean not subtracted" if centres else "mean subtracted"
    yield Mistake(other_centring, formula=computing(not centres, lambda total, n, eps: np.sqrt(total / n + eps)))
    yield Mistake(
        "variance over n - 1", formula=computing(centres, lambda total, n, eps: np.sqrt(total / (n - 1) + eps))
    )
    yield Mistake("eps outside the root", formula=computing(centres, lambda total, n, eps: np.sqrt(total / n) + eps))


def _in_one_pass(_: float, x: Array, axis: int, eps: float, residual: Array | float = 0, **rest: Any) -> Array:
    """`mean(x * x) - mean(x) ** 2` cancels. Kernels take it in fp32, whatever their format."""
    x = x + residual
    mean, variance = x.mean(axis, keepdims=True), x.var(axis, keepdims=True) + eps
    lost = 2.0**-24 * (4 + math.sqrt(x.shape[axis])) * mean * mean / variance
    return np.abs(_affine(lost * (x - mean) / np.sqrt(variance), axis, rest.get("gamma")))


@_rows(partial(_norm, program=programs.RMS_NORM), "mean", stages=_BEFORE_NORM, mistakes=partial(_norm_mistakes, False))
def rms_norm(
    x: Array,
    gamma: Array | None = None,
    *,
    axis: Axis = -1,
    eps: Eps = 1e-5,
    scaler: Scaler = None,
    eps_tile: EpsTile = None,
    beta: Annotated[Array | None, array("Added to the result.")] = None,
    residual: Residual = None,
) -> Any:
    """`x * gamma / sqrt(mean(x * x) + eps)`. Without gamma, its step is left out."""
    x = x if residual is None else x + residual
    return _affine(x / np.sqrt(_sum(x * x, axis, scaler, eps, eps_tile, True)), axis, gamma, beta)


@_rows(
    partial(_norm, program=programs.LAYER_NORM),
    "add",
    "mean",
    "centre",
    stages=_BEFORE_NORM,
    mistakes=partial(_norm_mistakes, True),
    leeway=_in_one_pass,
)
def layer_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    axis: Axis = -1,
    eps: Eps = 1e-5,
    scaler: Scaler = None,
    eps_tile: EpsTile = None,
    residual: Residual = None,
) -> Any:
    """`(x - mean(x)) * gamma / sqrt(variance(x) + eps) + beta`, with the variance in a second pass."""
    x = x if residual is None else x + residual
    centred = x - _sum(x, axis, scaler, mean=True)
    return _affine(centred / np.sqrt(_sum(centred * centred, axis, scaler, eps, eps_tile, True)), axis, gamma, beta)


def _read_program(value: object, name: str) -> Program:
    if not isinstance(value, Program):
        raise InputError(f"Expected a tiletwin.programs.Program, not {value!r}.")
    return value


def _decoded(words: str) -> Program:
    try:
        first, second, final = (int(word, 0) for word in words.replace(",", " ").split())
    except ValueError:
        raise InputError(f"--program takes three descriptor words, such as 2,0x10201,0x40102, not {words!r}.") from None
    return Program.decode((first, second, final))


_PROGRAM = OpOption(
    "A `tiletwin.programs.Program`, or as --program its three descriptor words.", _read_program, _decoded, "W0,W1,W2"
)


def _run_own(execution: Execution, program: Program, **given: Any) -> Array:
    for name in ("gamma", "beta"):
        if name in program.chain and name not in given:
            raise InputError(f"The program's chain has the step {name}, so {name} must be given.")
        if name in given and name not in program.chain:
            raise InputError(f"{name} was given, but the program's chain has no such step.")
    return _run(execution, program=program, **given)


@_rows(_run_own, "max", "add", "centre")
def run_program(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    program: Annotated[Program, _PROGRAM],
    axis: Axis = -1,
    eps: Eps = 1e-5,
    scaler: Scaler = None,
    eps_tile: EpsTile = None,
) -> Any:
    """Run a reduce program of your own on each row.

    `scaler` multiplies each term of a sum, and `eps_tile` is the value of the 32 further terms that add eps. They
    default to 1 or 1 / width, and to `eps / scaler / 32`. Pass the host's real ones to score a padded row.
    """
    columns: list[Array] = []
    for step in program.passes:
        mapped = x - columns[0] if step.map in ("sub_exp", "sub_square") else x
        if step.map:
            mapped = np.exp(mapped) if step.map == "sub_exp" else mapped * mapped
        if step.pool == "max":
            column = mapped.max(axis, keepdims=True)
        else:
            column = _sum(mapped, axis, scaler, eps * step.eps, eps_tile if step.eps else None, program.mean)
        columns.append(column ** {None: 1, "reciprocal": -1, "rsqrt": -0.5}[step.function])
    running = (mapped if program.from_map else x) - (columns[0] if "centre" in program.chain else 0)
    return _affine(running * (columns[-1] if "scale" in program.chain else 1), axis, gamma, beta)
