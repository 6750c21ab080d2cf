"""ttnn's elementwise kernels: its functions, its arithmetic on the matrix unit or the SFPU, and typecast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._families.tensix.kernels.steps import Steps, kernel
from tiletwin._formats.catalogue import BF16, FP32
from tiletwin._ops.execution import Execution
from tiletwin._ops.vector.core import Operation, Role
from tiletwin._ops.vector.drivers import elementwise
from tiletwin._units.tensix import sfpu

FUNCTIONS = (
    *("exp", "log", "square", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tanh", "erf"),
    *("sigmoid", "silu", "softplus", "gelu", "relu"),
)


def _function(name: str, execution: Execution, steps: Steps, x: Array, **options: Any) -> Array:
    def piece(_: object, x: Array) -> Array:
        dst = steps.load(x, "first", "input.x", for_function=True)
        return steps.output(steps.function(name, dst, **options))

    return elementwise(execution, piece, x)


def _on_matrix_unit(operation: Operation, steps: Steps, a: Array, b: Array) -> Array:
    return steps.binary(operation, a, b)


def _by_reciprocal(steps: Steps, a: Array, b: Array) -> Array:
    return steps.binary("mul", a, steps.spill(steps.reciprocal(b, approximate=False), "second", "spill.reciprocal"))


def _on_sfpu(operation: str, steps: Steps, a: Array, b: Array) -> Array:
    return steps.lanes(operation, "function.arithmetic", a, b, approximate=False)


def _gated(compute: Callable[..., Array], steps: Steps, a: Array, b: Array) -> Array:
    return compute(steps, steps.packed(steps.function("silu", a), steps.formats["first"], "spill.silu"), b)


def _arithmetic(
    compute: Callable[..., Array], to_dst: bool, execution: Execution, steps: Steps, a: Array | float, b: Array | float
) -> Array:
    """A number fills a tile, which is bf16 unless the other operand is Float32."""
    first: Role = "first" if isinstance(a, np.ndarray) else "constant"
    second: Role = "second" if isinstance(b, np.ndarray) else "constant"

    def piece(_: object, a: Array, b: Array) -> Array:
        a = steps.load(a, first, "input.a", for_function=to_dst)
        return steps.output(compute(steps, a, steps.load(b, second, "input.b", for_function=to_dst)))

    return elementwise(execution, piece, a, b)


def _typecast(execution: Execution, steps: Steps, x: Array) -> Array:
    """The SFPU rounds Float32 to bf16, with ties to even. The packer does the rest."""
    narrows = steps.sfpu.fp32_dst and steps.formats["first"] == FP32 and steps.tensix.out_format == BF16

    def piece(_: object, x: Array) -> Array:
        dst = steps.load(x, "first", "input.x", for_function=True)
        if narrows and not covers(steps.exact, "output"):
            dst = sfpu.apply(steps.sfpu, "narrow", dst)
        return steps.output(dst)

    return elementwise(execution, piece, x)


_STAGES = {"function.arithmetic": "the rounding of the SFPU's arithmetic"}
_OPERATIONS: tuple[Operation, ...] = ("add", "sub", "mul")
KERNELS = (
    *(kernel("ttnn", name, partial(_function, name)) for name in FUNCTIONS),
    *(kernel("ttnn", op, partial(_arithmetic, partial(_on_matrix_unit, op), False)) for op in _OPERATIONS),
    *(
        kernel("ttnn_sfpu", op, partial(_arithmetic, partial(_on_sfpu, op), True), _STAGES)
        for op in (*_OPERATIONS, "div")
    ),
    kernel("ttnn", "div", partial(_arithmetic, _by_reciprocal, False)),
    kernel("ttnn", "silu_mul", partial(_arithmetic, partial(_gated, partial(_on_matrix_unit, "mul")), False)),
    kernel("ttnn_sfpu", "silu_mul", partial(_arithmetic, partial(_gated, partial(_on_sfpu, "mul")), True)),
    kernel("ttnn", "typecast", _typecast),
)
