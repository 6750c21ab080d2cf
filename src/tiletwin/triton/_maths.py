"""Casts, products, quotients and functions, as Triton lowers them."""

import functools
import re
from dataclasses import dataclass

import numpy as np
from scipy import special

from tiletwin._arrays import Array
from tiletwin._errors import NotModelledError
from tiletwin._formats.cast import cast, widen
from tiletwin._formats.catalogue import Format, Rounding, format_of
from tiletwin._simd import LaneKernel, Value, fma
from tiletwin._units.cuda import maths
from tiletwin.triton._ir import FLOATS, Operation
from tiletwin.triton._steps import Function, KernelState, Translation, Translator
from tiletwin.triton._tensors import EXTREMES, signed, unsigned

_ON_CARD = {"exp2": "mufu.ex2", "sqrt": "mufu.sqrt", "rsqrt": "mufu.rsqrt", "fast_log2": "mufu.lg2"}
_ON_CARD |= {name: name for name in ("exp", "log", "log2", "sin", "cos", "tanh", "erf", "pow")}
"""Triton builds libdevice to flush subnormals, which leaves the first three as bare instructions."""
_IEEE: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "fabs", "fmod", "copysign", "ldexp")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "signbit")},
    **{"nearbyint": np.rint, "llrint": np.rint, "finite": np.isfinite, "isfinite": np.isfinite, "abs": np.abs},
    "round": lambda x: np.trunc(x) + np.trunc(2 * (x - np.trunc(x))),
    "fmax": EXTREMES["arith.maxnumf"],
    "fmin": EXTREMES["arith.minnumf"],
    **{"fadd_rn": np.add, "fsub_rn": np.subtract, "fmul_rn": np.multiply, "fdiv_rn": np.divide},
    **{"fsqrt_rn": np.sqrt, "frcp_rn": np.reciprocal, "float2int_rn": np.rint},
}
_NEARLY: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "pow")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfcx", "erfinv", "erfcinv", "exp10", "j0", "j1")},
    **{"lgamma": special.gammaln, "tgamma": special.gamma, "normcdf": special.ndtr, "fdivide": np.divide},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "powi": np.pow,
}
_ASSEMBLY = {"ex2.approx.ftz.f32": "mufu.ex2", "ex2.approx.f32": "exp2", "lg2.approx.ftz.f32": "mufu.lg2"}
_ASSEMBLY |= {f"{name}.approx.ftz.f32": f"mufu.{name}" for name in ("rcp", "sqrt", "rsqrt")}


def rounded(x: Array, fmt: Format, rounding: Rounding = "nearest", saturate: bool = False) -> Array:
    """In the format's own storage."""
    return cast(np.atleast_1d(x), fmt, rounding, saturate).astype(fmt.storage, copy=False).reshape(np.shape(x))


def _on_card(function: str) -> Function:
    return lambda *operands: maths.evaluate(function, *map(np.asarray, operands))


@dataclass(frozen=True)
class _WideFma(LaneKernel):
    def compute(self, a: Value, b: Value, c: Value) -> Value:
        return fma(a, b, c)


def fused(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once."""
    if c.dtype == np.float32:
        return maths.evaluate("fma", *map(np.asarray, (a, b, c)))
    result = _WideFma.of().apply(np.float64, *(np.asarray(x, np.float64) for x in (a, b, c)))
    return rounded(result, format_of(c.dtype))


def factors_of(operation: Operation, state: KernelState) -> Function | None:
    """If it ends in a multiplication, which an addition can absorb: the two factors as a function of its operands."""
    if operation.name == "arith.mulf":
        return lambda a, b: (a, b)
    if operation.name != "arith.divf" or operation.element != "f32" or not state.code.is_nvidia:
        return None
    is_folded = (divisor := operation.sources[1]) is not None and divisor.name == "arith.constant"
    reciprocal = np.reciprocal if is_folded else _on_card("mufu.rcp")  # the assembler rounds a constant's correctly

    def of_quotient(a: Array, b: Array) -> tuple[Array, Array]:
        """`div.full`, as the assembler expands it."""
        scale = np.where(abs(b) > 2.0**126, 0.25, np.where(abs(b) < 2.0**-126, 2.0**24, 1)).astype(np.float32)
        return a * scale, reciprocal(b * scale)

    return of_quotient


def _quotient(operation: Operation, state: KernelState) -> Translation:
    if factors := factors_of(operation, state):
        return Translation(lambda a, b: np.multiply(*factors(a, b)), "div")
    return Translation(np.divide, "div", "AMD's division is taken as IEEE's" * (operation.element == "f32"))


def _cast(operation: Operation, state: KernelState) -> Translation:
    """Casts to a byte saturate."""
    fmt = FLOATS[operation.element]
    rounding: Rounding = "truncate" if operation.attribute("rounding") == "rtz" else "nearest"
    is_byte = fmt.storage.itemsize == 1
    doubt = "AMD's casts to fp8 are taken to saturate, infinities too" * (is_byte and not state.code.is_nvidia)
    return Translation(lambda x: rounded(x, fmt, rounding, is_byte), "cast", doubt)


def _from_integer(view: Function) -> Translator:
    def translate(operation: Operation, state: KernelState) -> Translation:
        fmt = FLOATS[operation.element]
        if fmt.storage.itemsize >= 4:
            return Translation(lambda x: view(x).astype(fmt.storage), "cast")
        return Translation(lambda x: rounded(view(x).astype(np.float64), fmt), "cast")

    return translate


def _to_integer(kind: str, operation: Operation, state: KernelState) -> Translation:
    """`cvt.rzi` saturates and sends NaN to 0. It has no form narrower than 16 bits, so a byte then wraps."""
    dtype = operation.dtype
    limits = np.iinfo(f"{kind}{max(dtype.itemsize, 2 if state.code.is_nvidia else 4)}")

    def convert(x: Array) -> Array:
        wide = np.maximum(np.nan_to_num(widen(x).astype(np.float64)), limits.min)
        return np.where(wide >= limits.max, limits.max, wide.astype(limits.dtype)).astype(dtype)

    return Translation(convert, "cast")


def _function(name: str, operation: Operation, state: KernelState) -> Translation:
    dtype, is_single = operation.dtype, operation.element == "f32" and state.code.is_nvidia
    if name in ("fma", "fmaf_rn", "fma_rn"):
        return Translation(fused, "fma")
    if name in _IEEE:
        return Translation(lambda *operands: _IEEE[name](*operands).astype(dtype), name)
    if name == "sqrt" and operation.element == "f64":
        return Translation(np.sqrt, name)
    if is_single and name in _ON_CARD:
        return Translation(_on_card(_ON_CARD[name]), name)
    if (plain := _NEARLY.get(name.removeprefix("fast_"))) is None:
        raise NotModelledError(f"libdevice's {name} is not modelled")
    return Translation(
        lambda *operands: plain(*(x.astype(np.float64) for x in operands)).astype(dtype),
        name,
        "the card's own steps are not modelled, so this is the correctly rounded value",
    )


def _exponential(operation: Operation, state: KernelState) -> Translation:
    if operation.element != "f32" or not state.code.is_nvidia:
        return _function("exp", operation, state)
    return Translation(lambda x: _on_card("exp2")(x * np.float32(maths.LOG2_E)), "exp")


def _external(operation: Operation, state: KernelState) -> Translation:
    """Such as `__nv_erff`, `__nv_erf` and `__ocml_erf_f32`."""
    name = re.sub(r"^__(nv|ocml|triton_hip)_|_f\d\d$", "", operation.attribute("symbol"))
    is_known = name in _NEARLY or name in _IEEE
    return _function(name if is_known else re.sub(r"[fd]$", "", name), operation, state)


def _assembly(operation: Operation, state: KernelState) -> Translation:
    text = re.sub(r"\\0[9A]", " ", re.findall(r'"([^"]*)"', operation.text)[0]).strip()
    name = re.sub(r"\s+\$0,\s*\$1\s*;$", "", text)
    if name in _ASSEMBLY:
        return Translation(_on_card(_ASSEMBLY[name]), name)
    if name == "tanh.approx.f32":
        return Translation(np.tanh, name, "MUFU.TANH is not modelled, so this is far more accurate than the card")
    if name.startswith("griddepcontrol"):  # launches never overlap here
        return Translation(lambda: None)
    raise NotModelledError(f"The inline assembly {text[:80]!r} is not modelled")


def _counted(function: Function, name: str) -> Translator:
    return lambda operation, state: Translation(function, name)


TRANSLATORS: dict[str, Translator] = {
    "arith.mulf": _counted(np.multiply, "mul"),
    "arith.divf": _quotient,
    "arith.remf": _counted(np.fmod, "mod"),
    "tt.precise_divf": _counted(np.divide, "div_rn"),
    "tt.precise_sqrt": _counted(np.sqrt, "sqrt_rn"),
    "tt.approx_divf": functools.partial(_function, "fdivide"),
    **dict.fromkeys(("arith.extf", "arith.truncf", "tt.fp_to_fp"), _cast),
    "arith.sitofp": _from_integer(signed),
    "arith.uitofp": _from_integer(unsigned),
    "arith.fptosi": functools.partial(_to_integer, "i"),
    "arith.fptoui": functools.partial(_to_integer, "u"),
    **{
        f"math.{name}": functools.partial(_function, name)
        for name in ("exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf", "fma")
    },
    "math.exp": _exponential,
    "tt.extern_elementwise": _external,
    "tt.elementwise_inline_asm": _assembly,
}
