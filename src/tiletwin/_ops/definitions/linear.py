"""`tiletwin.linear`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._ops.definitions.matmul import exact_product
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import engine_of
from tiletwin._ops.geometry import Arguments, Dependence, Geometry
from tiletwin._ops.matmul.product import multiply
from tiletwin._ops.matmul.shapes import matmul_shapes
from tiletwin._ops.mistake import Mistake
from tiletwin._ops.op import op
from tiletwin._ops.options import choice
from tiletwin._ops.vector.core import Core, true_function
from tiletwin._ops.vector.drivers import elementwise

_STAGES = {
    "input.a": "the cast of x",
    "input.b": "the cast of w",
    "input.bias": "the cast of the bias",
    "spill.sum": "the buffer that holds the sum",
    "accumulate.bias": "the rounding in the addition of the bias",
}


Activation = Annotated[
    str | None, choice("A function of the result.", "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
]


def activation_function(activation: str) -> tuple[str, dict[str, str]]:
    """The op, and its options."""
    return ("gelu", {"approximate": "tanh"}) if activation == "gelu_tanh" else (activation, {})


class Layer(Geometry):
    """Each output depends on a row of x, a row of w and one bias."""

    factors = ("x", "w")

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        x, w, bias = arguments["x"].shape, arguments["w"].shape, arguments.get("bias")
        if len(w) != 2 or x[-1:] != w[1:]:
            hint = " Is w transposed?" if len(w) == 2 and x[-1:] == w[:1] else ""
            raise InputError(f"x has shape {x} and w {w}, but they must be (..., in) and (out, in).{hint}")
        if bias is not None and bias.shape not in (w[:1], (1, w[0])):
            raise InputError(f"bias has shape {bias.shape}, but needs one value for each of w's {w[0]} rows.")
        shapes = matmul_shapes(x, w[::-1])
        self.result_shape, self.batch, self.rows, self.columns = shapes.result, shapes.batch, shapes.m, shapes.n
        self.depth = self.cost = shapes.k
        self.is_linear = "activation" not in arguments

    def inputs(self) -> dict[str, Dependence]:
        given = self.arguments
        bias = {"bias": Dependence(given["bias"].reshape(-1), "n")} if "bias" in given else {}
        rows = given["x"].reshape(*self.batch, self.rows, self.depth)
        return {"x": Dependence(rows, "mk"), "w": Dependence(given["w"], "nk"), **bias}


def _compute(
    execution: Execution, x: Array, w: Array, bias: Array | None = None, activation: str | None = None
) -> Array:
    if bias is None and activation is None:
        return multiply(execution, x, w.T)
    engine = engine_of(execution.device)
    if bias is not None and activation is None and (device := engine.adding_bias()):
        return multiply(replace(execution, device=device), x, w.T, bias.reshape(-1))

    def epilogue(core: Core, sums: Array, bias: Array | None = None) -> Array:
        if bias is not None:
            held = core.spill(sums, "partial", "spill.sum")
            sums = core.binary("add", held, core.load(bias, "bias", "input.bias"), "bias")
        if activation is not None:
            name, options = activation_function(activation)
            sums = core.function(name, sums, **options)
        return engine.finish(sums)

    sums = multiply(execution, x, w.T, finished=False)
    return elementwise(execution, epilogue, sums, *([] if bias is None else [bias.reshape(-1)]))


def _activated(total: Array, activation: str) -> Array:
    name, options = activation_function(activation)
    return true_function(name, total, **options)


def _mistakes(given: Arguments) -> Iterator[Mistake]:
    def too_early(x: Array, w: Array, bias: Array, activation: str) -> Any:
        return _activated(x @ w.T, activation) + bias

    def twice(x: Array, w: Array, activation: str, bias: Array | float = 0) -> Array:
        return _activated(_activated(x @ w.T + bias, activation), activation)

    if "activation" in given:
        yield Mistake("activation applied twice", formula=twice)
        if "bias" in given:
            yield Mistake("activation before the bias", formula=too_early)


def _approximated(given: Arguments) -> str | None:
    return f"{given['activation']} on the finished sum; libraries' epilogues differ" if "activation" in given else None


@op(Layer, _compute, "product", "add", stages=_STAGES, spreads=True, mistakes=_mistakes, approximated=_approximated)
def linear(x: Array, w: Array, bias: Array | None = None, *, activation: Activation = None) -> Any:
    """`x @ w.T + bias`, with `w` of shape (out, in) as in PyTorch.

    The bias is added after the whole sum and before the last rounding, where `matmul`'s `c` starts the sum.
    """
    product = exact_product(x, w.T)
    total = product if bias is None else product + bias.reshape(-1)
    return total if activation is None else _activated(total, activation)
