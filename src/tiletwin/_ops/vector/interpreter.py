"""Runs a reduce program on a band of rows, on any device's core.

A ragged row is handled by leaving its tail out of each pool. For a program that has a pad value this gives the
bits of the padded row, since the pad's terms are exact zeros or lose the maximum. For layer norm it is the mask.
"""

from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.options import number
from tiletwin._ops.vector.core import Core, Operation
from tiletwin.programs import Pass, Program

STAGES = {
    "input.map_read": "the map's read of x",
    "input.pool_read": "the pool's read of x",
    "input.chain_read": "the chain's second read of x",
    "input.gamma": "the cast and read of gamma",
    "input.beta": "the cast and read of beta",
    "input.constants": "the rounding of the scaler and eps",
    "multiply.square": "the multiplier's lost bits in x * x",
    "multiply.sum": "the multiplier's lost bits in the sum's scaling",
    "multiply.gamma": "the multiplier's lost bits in the product with gamma",
    "multiply.scale": "the multiplier's lost bits in the product with the column",
    "accumulate.square": "the accumulator's rounding of x * x",
    "accumulate.subtract": "the rounding in the map's subtraction",
    "accumulate.sum": "the rounding in the sum",
    "accumulate.max": "the truncation of the maximum",
    "accumulate.centre": "the rounding in the centring",
    "accumulate.gamma": "the accumulator's rounding of the product with gamma",
    "accumulate.scale": "the accumulator's rounding of the product with the column",
    "accumulate.beta": "the rounding in the addition of beta",
    "spill.map": "the map's buffer, as the sum reads it",
    "spill.column.max": "the maximum's column",
    "spill.column.sum": "the sum's column",
    "spill.column.reciprocal": "the reciprocal's column",
    "spill.column.rsqrt": "the rsqrt column",
    "spill.chain": "the chain's scratch round trip",
    **{f"function.{name}": f"the {name}" for name in ("exp", "reciprocal", "rsqrt", "square")},
}
SCALER = number("The factor on each term of a sum, in place of 1 or 1 / width.")


class Constants(NamedTuple):
    """What is the same for every row, as the arithmetic reads it."""

    gamma: Array | None
    beta: Array | None
    scaler: Array
    eps_tile: Array | None
    folded_gamma: Array | None = None
    """gamma as it was given, where it is applied after the program instead."""


def read_constants(
    core: Core,
    program: Program,
    width: int,
    gamma: Array | None = None,
    beta: Array | None = None,
    eps: float = 0.0,
    scaler: float | None = None,
    eps_tile: float | None = None,
) -> Constants:
    if scaler is None:
        scaler = 1 / width if program.mean else 1.0
    if not any(step.eps for step in program.passes):
        eps_tile = None
    elif eps_tile is None:
        if eps < 0 or scaler == 0:
            raise InputError(f"eps must not be negative, nor the scaler 0, but they are {eps} and {scaler}.")
        eps_tile = eps / scaler / TILE
    tile = None if eps_tile is None else core.constant(eps_tile)
    folded = gamma if "fold_gamma" in core.what_ifs and beta is None else None
    return Constants(
        None if gamma is None or folded is not None else core.load(gamma.reshape(1, -1), "weight", "input.gamma"),
        None if beta is None else core.load(beta.reshape(1, -1), "weight", "input.beta"),
        core.constant(scaler),
        tile,
        None if folded is None else folded.reshape(1, -1).astype(np.float64),
    )


def _mapped(core: Core, kind: str, x: Array, columns: list[Array]) -> Array:
    if kind == "square":
        return core.binary("mul", x, x, "square")
    return core.function(kind.removeprefix("sub_"), core.binary("sub", x, columns[0], "subtract"))


def _column(core: Core, step: Pass, x: Array, constants: Constants) -> Array:
    if step.pool == "max":
        pooled = core.max(x, 1)
    else:
        pooled = core.sum(x, 1, constants.scaler, constants.eps_tile if step.eps else None)
    if step.function:
        pooled = core.function(step.function, pooled)
    return core.spill(pooled, "column", f"spill.column.{step.function or step.pool}")


def run_rows(core: Core, program: Program, rows: Array, constants: Constants) -> Array:
    x = core.store(rows, "first", "input.x")
    columns: list[Array] = []
    for step in program.passes:
        running = core.read(x, "input.map_read" if step.map else "input.pool_read")
        if step.map:
            running = core.spill(_mapped(core, step.map, running, columns), "map", "spill.map")
        columns.append(_column(core, step, running, constants))
    if not program.from_map:
        running = core.read(x, "input.chain_read")

    gamma, scale = constants.gamma, columns[-1]
    if "gamma_times_column" in core.what_ifs and gamma is not None and "scale" in program.chain:
        scale = core.spill(core.binary("mul", gamma, scale, "gamma"), "chain", "spill.chain")
        gamma = None
    steps: dict[str, tuple[Operation, Array | None]] = {
        "centre": ("sub", columns[0]),
        "gamma": ("mul", gamma),
        "scale": ("mul", scale),
        "beta": ("add", constants.beta),
    }
    is_in_dst = False
    for name in program.chain:
        operation, operand = steps[name]
        if operand is not None:
            source = core.spill(running, "chain", "spill.chain") if is_in_dst else running
            running, is_in_dst = core.binary(operation, source, operand, name), True
    result = core.output(running)
    return result if constants.folded_gamma is None else result * constants.folded_gamma
