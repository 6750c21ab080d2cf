"""CUDA's float32 maths functions, and PyTorch's activations on top of them.

The constants are fp32 words, read from the PTX that NVRTC 12.9 and nvcc 13.0 print for a one-line kernel.
Arithmetic is IEEE's, to nearest with subnormals, and only `fma` is fused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add, mul, sub, truediv

import numpy as np

from tiletwin._arrays import Array
from tiletwin._simd import LaneKernel, Value, fma, maximum, minimum, where
from tiletwin._units.cuda import mufu
from tiletwin._units.cuda.mufu import LEAST_NORMAL, or_nan


def _floats(*words: int) -> list[float]:
    return [float(x) for x in np.array(words, np.uint32).view(np.float32)]


LOG2_E, LN_2 = _floats(0x3FB8AA3B, 0x3F317218)
_EXP_SQUEEZE, _EXP_LOG2_E_REST = _floats(0x3BBB989D, 0x32A57060)
_LOG = _floats(
    *(0xBE055027, 0x3E1039F6, 0xBDF8CDCC, 0x3E0F2955, 0xBE2AD8B9, 0x3E4CED0B, 0xBE7FFF22, 0x3EAAAA78, 0xBF000000)
)
_LOG2 = _floats(0x3DC6B27F, 0xBE2C7F30, 0x3E2FCF2A, 0xBE374E43, 0x3E520BF4)
_LOG2 += _floats(0xBE763C8B, 0x3E93BF99, 0xBEB8AA49, 0x3EF6384A, 0xBF38AA3B)
_TANH = _floats(0x3C80F082, 0xBD563CAE, 0x3E085941, 0xBEAAA9ED, 0)
_TANH_NEAR, _TANH_FLAT, _ERF_NEAR = _floats(0x3F19999A, 0x41102CB4, 0x3F8060FE)
_ERF_INNER = _floats(0x38B1E96A, 0xBA574D20, 0x3BAAD5EA, 0xBCDC1BE7, 0x3DE718AF, 0xBEC093AC, 0x3E0375D3)
_ERF_OUTER = _floats(0x38EB4C3A, 0xBAAE005B, 0x3C09919F, 0xBD24D99A, 0x3E235519, 0x3F69B4F9, 0x3F210A14)
_SIN = _floats(0xB94D4153, 0x3C0885E4, 0xBE2AAAA8)
_COS = _floats(0x37CBAC00, 0xBAB607ED, 0x3D2AAABB, 0xBEFFFFFF)
_TWO_OVER_PI, _FAR_ANGLE, *_MINUS_HALF_PI = _floats(0x3F22F983, 0x47CE4780, 0xBFC90FDA, 0xB3A22168, 0xA7C234C5)
_TWO_OVER_PI_DIGITS = (0x3C439041, 0xDB629599, 0xF534DDC0, 0xFC2757D1, 0x4E441529, 0xA2F9836E)  # the lowest first
_HALF_PI_PER_UNIT = float.fromhex("0x1.921fb54442d19p-64")
_POW_LOG2_E_REST, *_POW_LOG = _floats(0x32A55E34, 0x3A2C32E4, 0x3B52E7DB, 0x3C93BB73, 0x3DF6384F)
_POW_EXP = _floats(0x391FCB8E, 0x3AAF85ED, 0x3C1D9856, 0x3D6357BB, 0x3E75FDEC, 0x3F317218, 0x3F800000)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _split(x: Value, lowest_word: int) -> tuple[Value, Value]:
    """A positive x as `significand * 2^exponent`, with the significand in the binade that starts at this word."""
    is_tiny = x < LEAST_NORMAL
    bits = where(is_tiny, x * 2.0**24, x).bits
    exponent = bits - lowest_word >> 23
    return (bits - (exponent << 23)).view(np.float32), where(is_tiny, exponent - 24, exponent).astype(np.float32)


def exp(x: Value) -> Value:
    squeezed = minimum(maximum(fma(x, _EXP_SQUEEZE, 0.5), 0.0), 1.0)
    step = (squeezed * 252).floor()
    step = where(fma(squeezed, 252, -step) < 0, step - 1, step)  # the card floors the exact product
    fraction = fma(x, _EXP_LOG2_E_REST, fma(x, LOG2_E, 126 - step))
    return mufu.ex2(fraction) * (step.astype(np.int32) + 1 << 23).view(np.float32)


def exp2(x: Value) -> Value:
    is_tiny = x < -126
    result = mufu.ex2(where(is_tiny, x * 0.5, x))
    return result * where(is_tiny, result, 1.0)


def log(x: Value) -> Value:
    significand, exponent = _split(x, 0x3F2AAAAB)
    f = significand - 1
    return _logarithm_of(x, fma(exponent, LN_2, fma(f * _polynomial(f, _LOG), f, f)))


def log2(x: Value) -> Value:
    significand, exponent = _split(x, 0x3F3504F3)
    f = significand - 1
    return _logarithm_of(x, exponent + fma(f, LOG2_E, f * (f * _polynomial(f, _LOG2))))


def _logarithm_of(x: Value, result: Value) -> Value:
    return where(x.equals(0), -np.inf, where((x > 0) & x.is_finite(), result, x * np.inf + np.inf))


def rsqrt(x: Value) -> Value:
    is_tiny = abs(x) < LEAST_NORMAL
    result = mufu.rsqrt(where(is_tiny, x * 2.0**24, x))
    return where(is_tiny, result * 2.0**12, result)


def tanh(x: Value) -> Value:
    size = abs(x)
    far = where(size >= _TANH_FLAT, 1.0, fma(mufu.rcp(mufu.ex2(size * (2 * LOG2_E)) + 1), -2, 1))
    return where(size >= _TANH_NEAR, far.with_sign_of(x), fma(_polynomial(x * x, _TANH), x, x))


def erf(x: Value) -> Value:
    size = abs(x)
    far = 1 - mufu.ex2(fma(_polynomial(size, _ERF_OUTER), -size, -size))
    return where(size >= _ERF_NEAR, far.with_sign_of(x), fma(_polynomial(x * x, _ERF_INNER), x, x))


def _far_angle(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: the quadrant, and the angle within it, from 192 bits of 2/pi."""
    exponent = ((x.bits >> 23 & 255) - 128).astype(np.uint64)
    significand = (x.view(np.uint32) << 8 | 1 << 31).astype(np.uint64)
    carry, digits = significand.like(0), []
    for digit in _TWO_OVER_PI_DIGITS:
        product = significand * digit + carry
        digits.append(product & 0xFFFFFFFF)
        carry = product >> 32
    digits.append(carry)
    low, middle, high = digits[4:]
    for skipped in (1, 2, 3):
        pairs = zip(digits[4 - skipped :], (low, middle, high), strict=False)
        low, middle, high = (where((exponent >> 5).equals(skipped), new, old) for new, old in pairs)
    shift = exponent & 31
    window = (high << 32 | middle) << shift | low >> 32 - shift
    rest = (window << 2).view(np.int64)
    quadrant = ((window >> 62).view(np.int64) - (rest >> 63)).astype(np.int32)
    angle = ((rest ^ rest >> 63).astype(np.float64) * _HALF_PI_PER_UNIT).astype(np.float32)
    return where(x < 0, -quadrant, quadrant), where((x < 0) ^ (rest < 0), -angle, angle)


def _wave(x: Value, quadrants_ahead: int) -> Value:
    is_near = abs(x) < _FAR_ANGLE
    nearest = (where(is_near, x, 0.0) * _TWO_OVER_PI).round_even().astype(np.int32)
    angle = x
    for part in _MINUS_HALF_PI:
        angle = fma(nearest.astype(np.float32), part, angle)
    far_quadrant, far_angle = _far_angle(x)
    quadrant, angle = where(is_near, nearest, far_quadrant) + quadrants_ahead, where(is_near, angle, far_angle)
    square = angle * angle
    sine = fma(_polynomial(square, _SIN), fma(square, angle, 0.0), angle)
    result = where((quadrant & 1) > 0, fma(_polynomial(square, _COS), square, 1), sine)
    return or_nan(~x.is_finite(), where((quadrant & 2) > 0, 0 - result, result))


def _log2_in_two_parts(x: Value) -> tuple[Value, Value]:
    significand, exponent = _split(x, 0x3F3504F3)
    f, inverse = significand - 1, mufu.rcp(significand + 1)
    u = (f + f) * inverse
    u_rest = inverse * fma(-u, f, (f - u) * 2)
    series = _polynomial(u * u, _POW_LOG) * (u * u)
    high = fma(u, LOG2_E, exponent)
    low = fma(u, _POW_LOG2_E_REST, fma(u_rest, LOG2_E, fma(u, LOG2_E, exponent - high)))
    low = fma(series, u, fma(series * 3, u_rest, low))
    total = high + low
    return total, low - (total - high)


def power(x: Value, y: Value) -> Value:
    high, low = _log2_in_two_parts(abs(x))
    product = high * y
    whole = where(abs(product) <= 152, product, 0.0).round_even()
    size = _polynomial(fma(low, y, fma(high, y, -product)) + (product - whole), _POW_EXP)
    first = where(whole > 0, whole.like(127), -123)  # two factors reach past the range of one
    for factor in (first, whole - first):
        size *= (factor.astype(np.int32) + 127 << 23).view(np.float32)
    size = where(abs(product) > 152, where(product < 0, x.like(0), np.inf), size)
    at_an_end = x.equals(0) | ~x.is_finite()
    size = where(at_an_end, where(x.equals(0) ^ (y < 0), x.like(0), np.inf), size)
    result = where(abs(y - (y * 0.5).trunc() * 2).equals(1), size.with_sign_of(x), size)
    result = or_nan(x.is_nan() | y.is_nan() | (x < 0) & ~at_an_end & (y.floor() < y), result)
    return where(x.equals(1) | y.equals(0) | x.equals(-1) & abs(y).equals(np.inf), 1.0, result)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{f"mufu.{f.__name__}": f for f in (mufu.ex2, mufu.lg2, mufu.rcp, mufu.rsqrt, mufu.sqrt, mufu.sin, mufu.cos)},
    **{f.__name__: f for f in (exp, exp2, log, log2, rsqrt, tanh, erf)},
    "sin": lambda x: _wave(x, 0),
    "cos": lambda x: _wave(x, 1),
    "pow": power,
    "sqrt": Value.sqrt,
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": truediv,
    "reciprocal": lambda x: x.like(1) / x,
    "sigmoid": lambda x: x.like(1) / (1 + exp(-x)),
    "silu": lambda x: x / (1 + exp(-x)),
    "gelu": lambda x: (x * 0.5) * (1 + erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: (x * 0.5) * (1 + tanh(fma(x * x * x, 0.044715, x) * (2 / np.pi) ** 0.5)),
    "fma": fma,
}


@dataclass(frozen=True)
class _Evaluate(LaneKernel):
    function: str

    def compute(self, *operands: Value) -> Value:
        result = FUNCTIONS[self.function](*operands)
        return or_nan(result.is_nan(), result)


def evaluate(function: str, *operands: Array) -> Array:
    """One of `FUNCTIONS` on float32 arrays, which are broadcast."""
    return _Evaluate.of(function).apply(np.float32, *operands)
