"""The exponential, the logarithm, and the functions that are built on them."""

from __future__ import annotations

import numpy as np

from tiletwin._simd import Emitter, Value, Variable, maximum, minimum, where
from tiletwin._units.tensix.sfpmad import FRACTION, exponent_of
from tiletwin._units.tensix.sfpu.algebraic import herrera_reciprocal, refined_reciprocal
from tiletwin._units.tensix.sfpu.instructions import (
    NAN,
    ONE,
    Sfpu,
    above,
    absolute,
    approximate_reciprocal,
    at_least,
    at_most,
    from_hex,
    from_integer,
    halved,
    magnitude,
    nearest_integer,
    negated,
    rank,
    signed_integer,
    to_bf16,
    with_exponent,
    with_sign_of,
    word,
)

ROUNDER = 1.5 * 2**23
"""Adding this leaves the nearest integer in the low bits."""
STEPS_PER_UNIT = float(np.float32(256 / np.log(2)))
"""The approximate exponential writes a line straight into the top bits of its result. This is its slope."""
_STEPS_AT_ZERO = 32500.818359375
_LOG2_E = 1.4426950216293335
_LN_2 = 0.6931471805599453

_EXP = (1.37805939e-3, 8.37312452e-3, 4.16695364e-2, 0.166664720, 0.499999851, 1)
_TAYLOR = (0.000198412698, 0.00138888889, 0.00833333333, 0.0416666667, 0.166666667, 0.5, 1, 1)
_RESCALE = (0.041959439860014344, 0.16792157982882225, 0.49998365704615426, 0.9999622811704765, 1.000000151080618)
_RESCALE_BF16 = (0.5062836705674557, 1.0150876009852106, 0.9998487929243953)
_LOG = from_hex("-1.92cp-5 1.b84p-4 -1.0c4p-3 1.274p-3 -1.55p-3 1.998p-3 -1.00001ap-2 1.555572p-2 -1p-1")
_LOG_BF16 = from_hex("-1p-2 1.744p-2 -1.008p-1")
_EXPM1 = (1.974105835e-4, 1.393318176e-3, 8.331298828e-3, 4.166680202e-2, 1.666667163e-1, 0.5)
_TANH_BF16 = (5.87673392e-3, -6.66490197e-2, 0.281917632, -0.489065975, 3.08974385e-2, 0.999004364, 0)
_TANH_SLOPES = (0.96191406, 0.57617188, 0.28710938, 0.0964355469, 0.0390625, 0)
_TANH_OFFSETS = (0, 0.192871094, 0.48193359, 0.76806641, 0.8828125, 1)
_SOFTPLUS = (
    *(-4.8245715334e-7, 2.1285692128e-5, -3.4358495031e-4, 2.7290175203e-3, -1.0528374463e-2, 5.6753782555e-3),
    *(1.2186349183e-1, -4.9926245213e-1, 6.9310557842e-1),
)
_SOFTPLUS_BF16 = (
    *(-3.1273466851e-5, 5.0152968088e-4, -1.8627923291e-3, -1.3000584069e-2, 1.4279095486e-1, -5.0932420424e-1),
    6.9423984729e-1,
)


def exp(sfpu: Sfpu, x: Value) -> Value:
    if sfpu.approximate:
        line = sfpu.mad(at_least(x, -88.5), STEPS_PER_UNIT, _STEPS_AT_ZERO)
        return nearest_integer(line, 65535) << 15
    return _exp_fp32(sfpu, x) if sfpu.fp32_dst else to_bf16(exp2(sfpu, x, _LOG2_E, 1.001953125))


def _exp_fp32(sfpu: Sfpu, x: Value) -> Value:
    power = signed_integer(sfpu.mad(x, 1.442695), 32767)
    j = from_integer(power)
    f = sfpu.mad(j, -1.42860677e-6, sfpu.mad(j, -0.693145752, x))
    partial = sfpu.polynomial(f, _EXP)
    series = sfpu.mad(partial, f, 1)
    exponent = exponent_of(series) + power
    result = Variable(where(exponent < 1, 0, with_exponent(series, exponent)))
    with Emitter(x.builder).when((exponent >= 255).any(), likely=False):
        result.value = where(exponent >= 255, sfpu.mad(partial, np.inf), result.value)  # this keeps NaN
    return result.value


def exp2(sfpu: Sfpu, x: Value, factor: float, constant: float = 1.0017248) -> Value:
    """`2^(x * factor)`, good to bf16: the integer part becomes the exponent of a parabola in the rest."""
    z = minimum(maximum(sfpu.mad(x, factor, 127), 0), word(255))
    fixed_point = (z.view(np.float32) * 2.0**23).astype(np.int32)
    parabola = (4.791750143340323e-15, 7.839635491371155e-8, constant)
    return with_exponent(sfpu.polynomial(from_integer(fixed_point & FRACTION), parabola), fixed_point >> 23)


def _inline_exp(sfpu: Sfpu, x: Value) -> Value:
    return _exp_fp32(sfpu, x) if sfpu.fp32_dst else exp2(sfpu, x, _LOG2_E)


def score_exp(sfpu: Sfpu, x: Value, slope: Value) -> Value:
    """Attention's approximate exponential. It has no clamp: the packer's ReLU removes what falls below zero."""
    line = sfpu.mad(x, slope, _STEPS_AT_ZERO)
    return where(line < 0, 0, nearest_integer(line, 32767) << 15)


def rescaling_exp(sfpu: Sfpu, x: Value, scale: Value) -> Value:
    """Attention's `exp(x * scale)` when a row's maximum moves. `exp_approx_mode` picks the usual exponential."""
    x = sfpu.mad(x, scale)
    if sfpu.approximate:
        return sfpu.for_dst(_inline_exp(sfpu, x))
    power = signed_integer(sfpu.mad(x, _LOG2_E), 127)
    rest = sfpu.polynomial(sfpu.mad(from_integer(power), -_LN_2, x), _RESCALE if sfpu.fp32_dst else _RESCALE_BF16)
    return sfpu.for_dst(where(power.equals(-127), 0, sfpu.mad(rest, (power + 127) << 23)))


def sigmoid(sfpu: Sfpu, x: Value) -> Value:
    if not sfpu.approximate:
        return sfpu.for_dst(_sigmoid(sfpu, x))
    line = sfpu.lines(x, (0.2265625, 0.265625, 0), (0, -0.046875, 0.5), breaks=(1, 2))
    return sfpu.add(with_sign_of(line, x), 0.5)


def _sigmoid(sfpu: Sfpu, x: Value) -> Value:
    denominator = sfpu.add(_inline_exp(sfpu, negated(x)), 1)
    if sfpu.herrera_reciprocal:
        return herrera_reciprocal(sfpu, denominator)
    return refined_reciprocal(sfpu, denominator, 2 if sfpu.fp32_dst else 1)


def silu(sfpu: Sfpu, x: Value) -> Value:
    """ttnn's silu uses the accurate sigmoid in approximate mode too."""
    return sfpu.for_dst(sfpu.mad(x, _sigmoid(sfpu, x)))


def log(sfpu: Sfpu, x: Value) -> Value:
    """A series in `m - 1`, for `x = m * 2^e` with `m` from 0.75 to 1.5."""
    if not sfpu.approximate:
        x = sfpu.add(x, 0)
    power = (x - word(0.75)) & ~FRACTION
    m = sfpu.add(x - power, -1)
    series = sfpu.mad(sfpu.polynomial(m, _LOG if sfpu.fp32_dst else _LOG_BF16), sfpu.mad(m, m), m)
    result = sfpu.mad(from_integer(power), _LN_2 * 2.0**-23, series)
    half = halved(x)  # zero wraps round to infinity
    result = where(exponent_of(half).equals(255), sfpu.mad(result, half), result)
    return sfpu.for_dst(where(x < 0, NAN, result))


def tanh(sfpu: Sfpu, x: Value) -> Value:
    if sfpu.approximate:
        return with_sign_of(sfpu.lines(x, _TANH_SLOPES, _TANH_OFFSETS), x)
    if sfpu.fp32_dst:
        return tanh_fp32(sfpu, x)
    return to_bf16(with_sign_of(at_most(sfpu.polynomial(absolute(x), _TANH_BF16), 1), x))


def tanh_fp32(sfpu: Sfpu, x: Value) -> Value:
    """`h / (h + 1)`, where `h` is half of `expm1(2|x|)`."""
    power = nearest_integer(sfpu.mad(x, 2 * 1.442695), 255)
    twice = magnitude(sfpu.add(x, x))
    f = sfpu.mad(from_integer(power), -_LN_2, twice)
    scale = with_exponent(x.like(0), power + 126)
    top = sfpu.mad(sfpu.mad(sfpu.polynomial(f, _EXPM1), sfpu.mad(f, f), f), scale, sfpu.add(scale, -0.5))
    bottom = sfpu.add(top, 1)
    if sfpu.wormhole:  # its first guess is negative
        inverse = (0xFEF30000 - 2**32) - bottom
    else:
        inverse, bottom = approximate_reciprocal(bottom), negated(bottom)
    error = sfpu.mad(bottom, inverse, 1)
    inverse = sfpu.mad(inverse, sfpu.mad(error, error, error) if sfpu.wormhole else error, inverse)
    quotient = sfpu.mad(top, inverse)
    y = where(exponent_of(x) >= 115, sfpu.mad(sfpu.mad(bottom, quotient, top), inverse, quotient), x)
    one_or_nan = sfpu.mad(twice - 1, 0.0, 1)
    return with_sign_of(where(power < 61, y, one_or_nan), x)


def softplus(sfpu: Sfpu, x: Value, beta: Value, inverse_beta: Value, threshold: Value) -> Value:
    t = where(beta.equals(ONE), x, sfpu.mad(x, beta))  # the compiler drops a factor of 1
    size = magnitude(t)
    near = sfpu.polynomial(size, _SOFTPLUS if sfpu.fp32_dst else _SOFTPLUS_BF16)
    residual = where(above(size, 5), _softplus_tail(sfpu, negated(size)) if sfpu.fp32_dst else 0, near)
    result = sfpu.for_dst(sfpu.mad(sfpu.add(maximum(t, 0), residual), inverse_beta))
    return where(rank(t) <= rank(threshold), result, x)


def _softplus_tail(sfpu: Sfpu, x: Value) -> Value:
    shifted = sfpu.mad(x, _LOG2_E, ROUNDER)
    k = sfpu.add(shifted, -ROUNDER)
    series = sfpu.polynomial(sfpu.mad(k, -3.19461832987e-5, sfpu.mad(k, -0.693115234375, x)), _TAYLOR)
    exponent = exponent_of(series) + shifted - word(ROUNDER)
    e = where(exponent > 0, with_exponent(series, exponent), 0)
    return sfpu.mad(e, sfpu.polynomial(e, (0.333333343, -0.5, 1)))
