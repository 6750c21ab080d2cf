"""Elementwise ops of several operands, with broadcasting."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._ops.op import op
from tiletwin._ops.vector.core import Core, Operation
from tiletwin._ops.vector.drivers import Elementwise, elementwise

_arithmetic = partial(op, Elementwise, takes_numbers=True)


def _loaded(core: Core, a: Array, b: Array) -> tuple[Array, Array]:
    return core.load(a, "first", "input.a"), core.load(b, "second", "input.b")


def _of_two(piece: Callable[[Core, Array, Array], Array]) -> Callable[..., Array]:
    return lambda execution, a, b: elementwise(execution, piece, a, b)


def _instruction(operation: Operation) -> Callable[..., Array]:
    return _of_two(lambda core, a, b: core.output(core.binary(operation, *_loaded(core, a, b))))


@_arithmetic(_instruction("add"), "add")
def add(a: Array, b: Array) -> Any:
    """`a + b`, with broadcasting. On Tensix the smaller one is rounded at the larger one's eleventh bit."""
    return a + b


@_arithmetic(_instruction("sub"), "add")
def sub(a: Array, b: Array) -> Any:
    """`a - b`, with broadcasting."""
    return a - b


@_arithmetic(_instruction("mul"), "mul")
def mul(a: Array, b: Array) -> Any:
    """`a * b`, with broadcasting. On Tensix `a` goes to SrcA, so the order matters."""
    return a * b


def _quotient(core: Core, a: Array, b: Array) -> Array:
    a, b = core.load(a, "first", "input.a"), core.load(b, "second", "input.b", for_function=True)
    return core.output(core.divide(a, b))


@_arithmetic(
    _of_two(_quotient), "function", "mul", "buffer", stages={"spill.reciprocal": "the buffer that holds 1 / b"}
)
def div(a: Array, b: Array) -> Any:
    """`a / b`, with broadcasting. Tensix multiplies by the reciprocal."""
    return a / b


def _fused(core: Core, a: Array, b: Array, c: Array) -> Array:
    return core.output(core.fma(*_loaded(core, a, b), core.load(c, "second", "input.c")))


@_arithmetic(
    lambda execution, a, b, c: elementwise(execution, _fused, a, b, c),
    *("mul", "add", "buffer"),
    stages={"spill.product": "the buffer that holds a * b"},
)
def fma(a: Array, b: Array, c: Array) -> Any:
    """`a * b + c`, with broadcasting. A GPU rounds once, and Tensix's matrix unit after each step."""
    return a * b + c


def _gated(core: Core, a: Array, b: Array) -> Array:
    a, b = core.load(a, "first", "input.a", for_function=True), core.load(b, "second", "input.b")
    return core.output(core.binary("mul", core.spill(core.function("silu", a), "chain", "spill.silu"), b))


@_arithmetic(_of_two(_gated), "function", "mul", "buffer", stages={"spill.silu": "the buffer that holds silu(a)"})
def silu_mul(a: Array, b: Array) -> Any:
    """`silu(a) * b`. Tensix packs `silu(a)` before the multiply, and so rounds twice."""
    return a / (1 + np.exp(-a)) * b
