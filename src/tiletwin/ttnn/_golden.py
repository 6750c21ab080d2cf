"""What each op means, in PyTorch: `get_golden_function`, and the correlation that tests score by."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tiletwin._arrays import as_array
from tiletwin._errors import NotModelledError
from tiletwin._extras import import_extra
from tiletwin.ttnn._configs import GeluVariant
from tiletwin.ttnn._refusals import require
from tiletwin.ttnn._tensor import Tensor

__all__ = ["get_golden_function", "pearson_correlation_coefficient"]


def _torch(name: str, *arguments: Any, **keywords: Any) -> Any:
    torch = import_extra("torch", "torch", f"ttnn's {name}")
    return (getattr(torch.nn.functional, name, None) or getattr(torch, name))(*arguments, **keywords)


def _unary(name: str) -> Callable[..., Any]:
    return lambda x: _torch(name, x)


def _binary(name: str) -> Callable[..., Any]:
    return lambda x, other: _torch(name, x, _torch("as_tensor", other, dtype=x.dtype))


def _gated(name: str) -> Callable[..., Any]:
    return lambda x, dim=-1: x.chunk(2, dim)[0] * _torch(name, x.chunk(2, dim)[1])


def _reduction(name: str) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False, scalar=1: _torch(name, x, () if dim is None else dim, keepdim) * scalar


def _linear(
    a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, bias: Any = None, activation: Any = None
) -> Any:
    product = (a.mT if transpose_a else a) @ (b.mT if transpose_b else b).to(a.dtype)
    total = product if bias is None else product + bias
    if activation is None:
        return total
    name = getattr(getattr(activation, "op_type", activation), "name", activation).lower().removesuffix("_approx")
    return GOLDEN[name](total)


def _norm(name: str) -> Callable[..., Any]:
    def norm(
        x: Any, weight: Any = None, bias: Any = None, epsilon: float = 1e-12, residual_input_tensor: Any = None
    ) -> Any:
        total = (x if residual_input_tensor is None else x + residual_input_tensor).float()
        scaled = _torch(name, total, x.shape[-1:], eps=epsilon) * (1 if weight is None else weight.reshape(-1))
        return (scaled + (0 if bias is None else bias.reshape(-1))).to(x.dtype)

    return norm


def _masked_softmax(x: Any, scale: float | None = None, mask: Any = None) -> Any:
    return (x.float() * (1 if scale is None else scale) + (0 if mask is None else mask)).softmax(-1)


def _attention(
    q: Any, k: Any, v: Any, attn_mask: Any = None, is_causal: bool = True, scale: float | None = None
) -> Any:
    return _torch("scaled_dot_product_attention", q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=True)


def _tanh_gelu(x: Any) -> Any:
    return _torch("gelu", x, approximate="tanh")


def _clamp(x: Any, min: float | None = None, max: float | None = None) -> Any:
    return x.clamp(min, max)


WITHOUT_MODEL: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in ("abs", "neg", "sign", "relu6", "hardsigmoid", "hardswish", "mish", "softsign")},
    **{name: _unary(name) for name in ("tanhshrink", "selu")},
    **{name: _binary(name) for name in ("maximum", "minimum", "eq", "ne", "gt", "ge", "lt", "le")},
    "log_sigmoid": _unary("logsigmoid"),
    "clip": _clamp,
    "clamp": _clamp,
    "elu": lambda x, alpha=1.0: _torch("elu", x, alpha),
    "celu": lambda x, alpha=1.0: _torch("celu", x, alpha),
    "leaky_relu": lambda x, negative_slope=0.01: _torch("leaky_relu", x, negative_slope),
    "prelu": lambda x, weight: _torch("prelu", x, _torch("as_tensor", weight, dtype=x.dtype).reshape(-1)),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: x.clamp(min_val, max_val),
    "hardshrink": lambda x, lambd=0.5: _torch("hardshrink", x, lambd),
    "softshrink": lambda x, lambd=0.5: _torch("softshrink", x, lambd),
    "threshold": lambda x, threshold, value: _torch("threshold", x, threshold, value),
    "heaviside": lambda x, value: _binary("heaviside")(x, value),
    "rdiv": lambda x, value: value / x,
}
"""Elementwise ops whose kernels are not modelled. The drop-in gives these values, rounded, and labels them."""

_MEANINGS: dict[str, Callable[..., Any]] = {
    **WITHOUT_MODEL,
    **{name: _unary(name) for name in ("exp", "log", "square", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tanh")},
    **{name: _unary(name) for name in ("erf", "sigmoid", "silu", "relu")},
    **{"swish": _unary("silu"), "sigmoid_accurate": _unary("sigmoid"), "gelu_tanh": _tanh_gelu},
    "gelu": lambda x, variant=None: _tanh_gelu(x) if variant is GeluVariant.Tanh else _torch("gelu", x),
    "softplus": lambda x, beta=1.0, threshold=20.0: _torch("softplus", x, beta, threshold),
    **{"glu": _gated("sigmoid"), "reglu": _gated("relu"), "geglu": _gated("gelu"), "swiglu": _gated("silu")},
    **dict.fromkeys(("add", "add_"), lambda a, b: a + b),
    **dict.fromkeys(("subtract", "subtract_"), lambda a, b: a - b),
    **dict.fromkeys(("multiply", "multiply_"), lambda a, b: a * b),
    **dict.fromkeys(("divide", "divide_"), lambda a, b: a / b),
    **dict.fromkeys(("matmul", "linear"), _linear),
    **dict.fromkeys(("softmax", "softmax_in_place"), lambda x, dim=-1: x.softmax(dim)),
    **dict.fromkeys(("scale_mask_softmax", "scale_mask_softmax_in_place"), _masked_softmax),
    **{"layer_norm": _norm("layer_norm"), "rms_norm": _norm("rms_norm"), "scaled_dot_product_attention": _attention},
    **{"sum": _reduction("sum"), "mean": _reduction("mean"), "max": _reduction("amax")},
    "reshape": lambda x, shape: x.reshape(tuple(shape)),
    "permute": lambda x, dims: x.permute(tuple(dims)),
    "transpose": lambda x, dim1, dim2: x.transpose(dim1, dim2),
    "concat": lambda tensors, dim=0: _torch("cat", tensors, dim),
    "embedding": lambda indices, weight: weight.reshape(weight.shape[-2:])[indices.long()],
}


def _lenient(meaning: Callable[..., Any]) -> Callable[..., Any]:
    """Tests pass a golden function the op's own keywords, such as `device` and `memory_config`."""
    known = inspect.signature(meaning).parameters
    return lambda *arguments, **keywords: meaning(*arguments, **{key: x for key, x in keywords.items() if key in known})


GOLDEN = {name: _lenient(meaning) for name, meaning in _MEANINGS.items()}


def get_golden_function(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The op in PyTorch, on torch tensors."""
    if (golden := getattr(operation, "golden_function", None)) is None:
        raise NotModelledError(f"A golden function is not modelled for {getattr(operation, '__name__', operation)}.")
    return golden  # type: ignore[no-any-return]


def pearson_correlation_coefficient(expected: Any, actual: Any) -> float:
    """Of torch or ttnn tensors, as ttnn scores it: in `expected`'s dtype, and with what is not finite as zero."""
    expected, actual = (x.to_torch() if isinstance(x, Tensor) else x for x in (expected, actual))
    require(expected.numel() == actual.numel(), f"Shapes {expected.shape} and {actual.shape} differ in size.")
    pair = np.stack([as_array(x.to(expected.dtype).double(), "A tensor").ravel() for x in (expected, actual)])
    if (are_nan := np.isnan(pair).all(1)).any():
        return float(are_nan.all())
    pair[~np.isfinite(pair)] = 0
    if not np.ptp(pair, 1).all():
        return float(np.allclose(pair[0], pair[1], rtol=1e-5, atol=1e-4))
    return 1.0 if np.array_equal(*pair) else float(np.corrcoef(pair)[0, 1])
