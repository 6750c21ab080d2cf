"""Functions, arithmetic and typecast."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from tiletwin._arrays import Array, padded
from tiletwin._errors import NotModelledError
from tiletwin._formats.tile_formats import FACE
from tiletwin.ttnn._call import formats, label, on_device, operation, run
from tiletwin.ttnn._configs import Activation, GeluVariant, SigmoidMode, UnaryOpType, UnaryWithParam
from tiletwin.ttnn._golden import WITHOUT_MODEL
from tiletwin.ttnn._refusals import RefusedCallError, require
from tiletwin.ttnn._tensor import Tensor, stored
from tiletwin.ttnn._types import BLOCK_FORMATS, INTEGERS, TILE_LAYOUT, DataType, float32, shares_with_padding

__all__ = ["gelu", "sigmoid", "sigmoid_accurate", "softplus", "typecast"]

Operand = Tensor | float
_ALL_FACES = 4


def _each(
    op: str, operands: Sequence[Operand], dtype: DataType | None, fast: bool | None = None, **options: Any
) -> Tensor:
    """The kernels work on whole tiles, so what they make of the padding can take a block's exponent."""
    tensors = on_device(*operands)
    require(all(isinstance(x, Tensor | Real) for x in operands), "An operand must be a ttnn tensor or a number.")
    first, dtype = tensors[0], dtype or tensors[0].dtype
    settings = formats(first, tensors[-1], dtype) | ({} if fast is None else {"fast_and_approximate_mode": bool(fast)})
    width = max((1, *x.shape)[-1] for x in tensors)
    with_padding = shares_with_padding(dtype, [width]) and all(x.shape for x in tensors)

    def values(x: Operand) -> Array | float:
        if not isinstance(x, Tensor):
            return float(x)
        if not with_padding or x.shape[-1] != width:
            return x._values
        if x._holding.padding is None:
            label("the last values of each row share an exponent with padding that an earlier op filled")
        return padded(x._values, -1, FACE, x._holding.padding or 0)

    result = run(op, settings, *map(values, operands), **options)
    layout = TILE_LAYOUT if dtype in BLOCK_FORMATS or any(x.layout is TILE_LAYOUT for x in tensors) else first.layout
    padding = first._holding.padding if op == "typecast" else None
    return first._with(
        result[..., :width].copy() if with_padding else result, dtype=dtype, layout=layout, padding=padding
    )


@operation
def typecast(input_tensor: Tensor, dtype: DataType, output_dtype: DataType | None = None) -> Tensor:
    """In another format: by the device's kernel, or on the host by the host's conversion."""
    x, dtype = input_tensor, output_dtype or dtype
    has_integers = x.dtype in INTEGERS or dtype in INTEGERS
    if x.device() and not has_integers:
        return _each("typecast", [x], dtype)
    if x.device() and x.dtype is not dtype:
        label("the kernels for integers are not modelled")
    layout = TILE_LAYOUT if dtype in BLOCK_FORMATS else x.layout
    return x._with(stored(x._values, dtype, x._holding.padding), dtype=dtype, layout=layout)


def _function(name: str, op: str) -> Callable[..., Tensor]:
    def function(input_tensor: Tensor, *, fast_and_approximate_mode: bool = False) -> Tensor:
        return _each(op, [input_tensor], None, fast_and_approximate_mode)

    function.__doc__ = f"`tiletwin.{op}`, by ttnn's kernel."
    return operation(function, name)


@operation
def gelu(
    input_tensor: Tensor, *, variant: GeluVariant = GeluVariant.Accurate, fast_and_approximate_mode: bool = False
) -> Tensor:
    """`tiletwin.gelu`, by ttnn's kernel."""
    is_fast = fast_and_approximate_mode or variant is GeluVariant.FastLut
    return _each("gelu", [input_tensor], None, is_fast, approximate="tanh" if variant is GeluVariant.Tanh else "none")


@operation
def sigmoid(
    input_tensor: Tensor,
    *,
    vector_mode: int = _ALL_FACES,
    mode: SigmoidMode = SigmoidMode.Accurate,
    fast_and_approximate_mode: bool = False,
) -> Tensor:
    """`tiletwin.sigmoid`, by ttnn's kernel."""
    if vector_mode != _ALL_FACES:
        raise NotModelledError(f"vector_mode={vector_mode} is not modelled for ttnn.sigmoid. Only {_ALL_FACES} is.")
    if mode is SigmoidMode.AccurateWithFastExp:
        label("the sigmoid by a fast exp is not modelled")
    return _each("sigmoid", [input_tensor], None, fast_and_approximate_mode or mode is SigmoidMode.FastApproximate)


@operation
def sigmoid_accurate(input_tensor: Tensor, fast_and_approximate_mode: bool = False) -> Tensor:
    """`sigmoid` in one of its accurate modes."""
    return sigmoid(
        input_tensor, mode=SigmoidMode.AccurateWithFastExp if fast_and_approximate_mode else SigmoidMode.Accurate
    )


@operation
def softplus(input_tensor: Tensor, *, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`tiletwin.softplus`, by ttnn's kernel."""
    return _each("softplus", [input_tensor], None, beta=beta, threshold=threshold)


def _true_function(name: str) -> Callable[..., Tensor]:
    def function(
        input_tensor: Tensor, *arguments: Any, fast_and_approximate_mode: bool = False, **keywords: Any
    ) -> Tensor:
        x = on_device(input_tensor, *arguments, *keywords.values())[0]
        label(f"the true {name} stands in for its kernel")

        def wide(item: Any) -> Any:
            return item._with(item._values, dtype=float32).to_torch() if isinstance(item, Tensor) else item

        result = WITHOUT_MODEL[name](
            wide(x), *map(wide, arguments), **{key: wide(item) for key, item in keywords.items()}
        )
        return x._with(stored(result.float().numpy(), x.dtype), padding=None)

    function.__doc__ = f"PyTorch's {name}, rounded to the input's format and labelled approximate."
    return operation(function, name)


_SAME_NAME = ("exp", "log", "square", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tanh", "erf", "silu", "relu")
FUNCTIONS = {
    **{name: _function(name, name) for name in _SAME_NAME},
    **{name: _true_function(name) for name in WITHOUT_MODEL},
    "swish": _function("swish", "silu"),
}
_FAST_BY_NAME = ("exp", "log")
_HAVE_FAST_FLAG = ("exp", "log", "gelu", "tanh", "erf", "sigmoid")


def read_activation(activation: Activation) -> tuple[str, bool, tuple[float, ...]]:
    """Its function's name, whether that runs in its fast mode, and its other parameters."""
    if isinstance(activation, str):
        name, params = activation.removesuffix("_approx"), ()
        is_fast = name != activation or name in _FAST_BY_NAME
        if name.upper() not in UnaryOpType.__members__ or (is_fast and name not in _HAVE_FAST_FLAG):
            raise NotModelledError(
                f"The activation {activation!r} is not modelled. ttnn.UnaryOpType lists those that are."
            )
        return name, is_fast, params
    given = activation if isinstance(activation, UnaryWithParam) else UnaryWithParam(activation)
    name = given.op_type.name.lower()
    if name not in _HAVE_FAST_FLAG:
        return name, False, given.params
    return name, any(given.params[name == "sigmoid" :]), ()  # sigmoid's first is its vector mode


def activate(x: Tensor, activation: Activation) -> Tensor:
    name, is_fast, params = read_activation(activation)
    if name == "gelu_tanh":
        return gelu(x, variant=GeluVariant.Tanh)
    if name == "softplus":
        return softplus(x, **dict(zip(("beta", "threshold"), params, strict=False)))
    function = {**FUNCTIONS, "gelu": gelu, "sigmoid": sigmoid, "recip": FUNCTIONS["reciprocal"]}[name]
    return function(x, *(params if name in WITHOUT_MODEL else ()), fast_and_approximate_mode=is_fast)  # type: ignore[operator,no-any-return]


def _after(x: Any, activations: Sequence[Activation] | None) -> Any:
    for activation in activations or ():
        label("its activations run as calls of their own, and not within the kernel")
        x = activate(x, activation)
    return x


def _arithmetic(name: str, op: str) -> dict[str, Callable[..., Tensor]]:
    def function(
        input_tensor_a: Operand,
        input_tensor_b: Operand,
        *,
        fast_and_approximate_mode: bool | None = None,
        dtype: DataType | None = None,
        activations: Sequence[Activation] | None = None,
        input_tensor_a_activations: Sequence[Activation] | None = None,
        input_tensor_b_activations: Sequence[Activation] | None = None,
    ) -> Tensor:
        before = [read_activation(activation)[0] for activation in input_tensor_a_activations or ()]
        is_gated = op == "mul" and before == ["silu"]
        a = input_tensor_a if is_gated else _after(input_tensor_a, input_tensor_a_activations)
        operands = a, _after(input_tensor_b, input_tensor_b_activations)
        result: Tensor = _after(
            _each("silu_mul" if is_gated else op, operands, dtype, fast_and_approximate_mode), activations
        )
        return result

    def in_place(input_tensor_a: Tensor, input_tensor_b: Operand, **keywords: Any) -> Tensor:
        return call(input_tensor_a, input_tensor_b, output_tensor=input_tensor_a, **keywords)

    function.__doc__ = f"`tiletwin.{op}` by ttnn's kernel, with broadcasting. An operand may be a number."
    in_place.__doc__ = f"`{name}`, into the first operand."
    call: Callable[..., Tensor] = operation(function, name)
    named = {name: call, f"{name}_": operation(in_place, f"{name}_")}
    return named | {op + key.removeprefix(name): x for key, x in named.items()}


ARITHMETIC = {
    **_arithmetic("add", "add"),
    **_arithmetic("subtract", "sub"),
    **_arithmetic("multiply", "mul"),
    **_arithmetic("divide", "div"),
}


def _gated(name: str, gate: str) -> Callable[..., Tensor]:
    def function(input_tensor: Tensor, dim: int = -1) -> Tensor:
        shape = on_device(input_tensor)[0].shape
        if shape.rank != 4 or dim not in (-1, 3) or shape[-1] % 64:
            raise RefusedCallError(
                f"{name} halves the last of four axes into whole tiles, which {shape} does not allow."
            )
        half = shape[-1] // 2
        return ARITHMETIC["multiply"](input_tensor[..., :half], activate(input_tensor[..., half:], gate))

    function.__doc__ = f"The first half of each row, times the {gate} of the second."
    return operation(function, name)


GATED = {
    name: _gated(name, gate)
    for name, gate in {"glu": "sigmoid", "reglu": "relu", "geglu": "gelu", "swiglu": "silu"}.items()
}
