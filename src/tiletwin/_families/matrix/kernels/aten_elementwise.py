"""ATen's elementwise kernels. They work in float32 and round once, and a Python number stays a float32."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.evidence import Evidence
from tiletwin._families.matrix.kernels.steps import CudaSteps
from tiletwin._formats.catalogue import FP32, Format
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import LibraryKernel
from tiletwin._ops.geometry import Shape
from tiletwin._ops.vector.drivers import elementwise
from tiletwin._parallel import ceil_div
from tiletwin._recording import traced
from tiletwin._simd.kernel import LANES
from tiletwin._units.cuda.chains import fits_chain, run_chain

SOURCE = Evidence("document", "PyTorch 2.13's CUDA source and machine code")
_FUNCTIONS = ("exp", "exp2", "log", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tanh", "erf", "sigmoid", "silu")
_Operand = Array | float
_ONE = np.ones(1, np.float32)
_WORTH_COMPILING = 2**14
"""Elements. Each function needs a kernel for each format and kind of operands to run in one pass."""
_PIECE = 2**18


def _is_number(x: _Operand) -> bool:
    return not isinstance(x, np.ndarray)


def _in_one_pass(execution: Execution, function: str, operands: list[Array], shape: Shape, out: Format) -> Array:
    result, axis = np.empty(shape, np.float32, like=traced(*operands)), shape.index(max(shape)) - len(shape)
    length, after = shape[axis], (slice(None),) * (-1 - axis)
    count = min(ceil_div(result.size, _PIECE), max(length // LANES, 1))

    def piece(number: int) -> None:
        index: Any = ..., slice(length * number // count, length * (number + 1) // count), *after
        target, first, *others = (x[index] if x.ndim >= -axis and x.shape[axis] > 1 else x for x in (result, *operands))
        run_chain(target, first, [(function, others)], out)

    execution.run([partial(piece, number) for number in range(count)])
    return result


def _run(
    execution: Execution,
    compute: Callable[..., Array],
    numbers: Format | None = FP32,
    same_as: Sequence[str] = (),
    **given: _Operand,
) -> Array:
    """`compute` is given the steps, and a piece of each operand as the kernel reads it. Numbers take this format.

    If all that it does is one of `maths.FUNCTIONS`, `same_as` names that function and then its operands.
    """
    steps = CudaSteps(execution)
    arrays = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    read = {
        name: steps.round(f"input.{name}", np.array([given[name]], float), numbers) for name in given.keys() - arrays
    }
    if same_as and steps.may_fuse and all(x.dtype == steps.format.storage for x in arrays.values()):
        shape = np.broadcast_shapes(*(x.shape for x in arrays.values()))
        if fits_chain(shape) and math.prod(shape) >= _WORTH_COMPILING:
            function, *names = same_as
            return _in_one_pass(execution, function, [(read | arrays)[x] for x in names], shape, steps.out_format)

    def piece(_: object, *pieces: Array) -> Array:
        operands = read | {name: steps.load(f"input.{name}", x) for name, x in zip(arrays, pieces, strict=True)}
        with np.errstate(all="ignore"):
            return steps.output(compute(steps, *(operands[name] for name in sorted(given))))

    return elementwise(execution, piece, *arrays.values())


def _call(op: str, steps: CudaSteps, x: Array) -> Array:
    return steps.apply(f"function.{op}", op, x)


def _function(op: str, execution: Execution, x: Array, **options: str) -> Array:
    name = "gelu_tanh" if options.get("approximate") == "tanh" else op
    return _run(execution, lambda steps, x: steps.apply(f"function.{op}", name, x), same_as=(name, "x"), x=x)


def _binary(operation: str, steps: CudaSteps, a: Array, b: Array) -> Array:
    return steps.apply("accumulate.round", operation, a, b)


_multiply = partial(_binary, "mul")


def _kernel(compute: Callable[..., Array], *same_as: str) -> Callable[..., Array]:
    return lambda execution, **operands: _run(execution, compute, FP32, same_as, **operands)


def _divide(execution: Execution, a: _Operand, b: _Operand) -> Array:
    """Python's `a / b`. With a number on either side it multiplies by a reciprocal."""

    def by_reciprocal(steps: CudaSteps, x: Array, y: Array) -> Array:
        inverse = steps.apply("function.reciprocal", "div", _ONE, y)
        return _multiply(steps, x, steps.round("spill.reciprocal", inverse) if _is_number(a) else inverse)

    if _is_number(a) or _is_number(b):
        return _run(execution, by_reciprocal, a=a, b=b)
    return _run(execution, partial(_binary, "div"), same_as=("div", "a", "b"), a=a, b=b)


def _power(execution: Execution, a: _Operand, b: _Operand) -> Array:
    """Some exponents have kernels of their own. Here alone, a number is rounded to the tensor's format."""
    if _is_number(b) and (root := {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(float(b))):
        return _run(execution, partial(_call, root), same_as=(root, "a"), a=a)

    def compute(steps: CudaSteps, x: Array, y: Array) -> Array:
        exponent = y[0] if _is_number(b) else None
        if exponent == 1:
            return x.copy()
        if exponent not in (2, 3, -2):
            return steps.apply("function.pow", "pow", x, y)
        square = _multiply(steps, x, x)
        if exponent == 2:
            return square
        square = steps.round("spill.square", square)
        return _multiply(steps, square, x) if exponent == 3 else _call("reciprocal", steps, square)

    return _run(execution, compute, None, ("mul", "a", "a") if _is_number(b) and b == 2 else (), a=a, b=b)


def _gated(steps: CudaSteps, a: Array, b: Array) -> Array:
    return _multiply(steps, steps.round("spill.silu", _call("silu", steps, a)), b)


_RUNS: dict[str, Callable[..., Array]] = {
    **{op: partial(_function, op) for op in (*_FUNCTIONS, "gelu")},
    "square": _kernel(lambda steps, x: steps.apply("function.square", "mul", x, x), "mul", "x", "x"),
    "relu": _kernel(lambda steps, x: np.maximum(x, 0) + 0),  # the card's maximum prefers +0
    "typecast": _kernel(lambda steps, x: x.copy()),
    **{op: _kernel(partial(_binary, op), op, "a", "b") for op in ("add", "sub", "mul")},
    "fma": _kernel(lambda steps, a, b, c: steps.apply("accumulate.round", "fma", a, b, c), "fma", "a", "b", "c"),
    "silu_mul": _kernel(_gated),
    "div": _divide,
    "pow": _power,
}
KERNELS = [
    LibraryKernel("aten", op, run, SOURCE, {"spill.square": "the rounding of a * a"} if op == "pow" else {})
    for op, run in _RUNS.items()
]
