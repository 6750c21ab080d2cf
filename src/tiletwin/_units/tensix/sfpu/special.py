"""erf, GELU, the sine and the cosine."""

from __future__ import annotations

import math

from tiletwin._simd import Value, where
from tiletwin._units.tensix.sfpu.algebraic import refined_reciprocal
from tiletwin._units.tensix.sfpu.exponential import ROUNDER, exp2, tanh_fp32
from tiletwin._units.tensix.sfpu.instructions import (
    Sfpu,
    above,
    absolute,
    at_least,
    at_most,
    below,
    from_hex,
    to_bf16,
    with_sign_of,
    word,
)

# erf is x times a ratio of polynomials in x * x.
_ERF = (
    (
        *(-2.8632063387e-10, 2.7384647439e-8, 1.7678321456e-5, 6.1307044234e-4, 5.6230435148e-3, 6.2133435160e-2),
        *(2.1477432549e-1, 1.1283791065),
    ),
    (
        *(-6.7350725691e-12, -3.5153888689e-9, 1.3156344494e-6, 1.3179056987e-4, 1.9545555115e-3, 1.9642570987e-2),
        *(1.2961706519e-1, 5.2367275953e-1, 1),
    ),
)
_ERF_BF16 = (
    (7.4481184425e-4, 4.5400281738e-2, 2.7609212279e-1, 1.1280932447),
    (2.4813862145e-5, 8.2844606784e-3, 1.3675764810e-1, 5.7439188334e-1, 1),
)
_GELU_CORE = (
    *(7.9821413868e-8, -3.8082057209e-6, 8.1812159812e-5, -1.0717806322e-3, 9.7720050615e-3, -6.6361041488e-2),
    3.9894227818e-1,
)
_GELU_TAIL = (7.5950479368e-4, 1.3809983619e-2, 9.5413386822e-2, 3.0369991064e-1)
_GELU_SLOPES = (0.1928, 0.4939, 0.6188, 0.6099, 0.5402, 0.5)
_GELU_VANISHES = -5.54259443
_PI_IN_PARTS = from_hex("1.92p+1 1.fbp-11 1.51p-21 1.0b4612p-33")
_SINE = from_hex("1.5dc908p-19 -1.9f70fp-13 1.110edap-7 -1.55554cp-3")
_SINE_BF16 = from_hex("-1.8b10a4p-13 1.10c2a2p-7 -1.5554a4p-3")


def _erf(sfpu: Sfpu, x: Value) -> Value:
    squared = sfpu.mad(x, x)
    top, bottom = (sfpu.polynomial(squared, series) for series in (_ERF if sfpu.fp32_dst else _ERF_BF16))
    ratio = sfpu.mad(sfpu.mad(top, x), refined_reciprocal(sfpu, bottom, 0 if sfpu.approximate else 2))
    return at_most(at_least(ratio, -1), 1)


def erf(sfpu: Sfpu, x: Value) -> Value:
    """Nothing rounds the result, so a 16-bit Dst truncates it."""
    return _erf(sfpu, with_sign_of(at_most(absolute(x), 10), x))


def gelu(sfpu: Sfpu, x: Value) -> Value:
    if sfpu.approximate:
        offsets = (-0.00010443, -0.1604, -0.2796 if sfpu.wormhole else -0.2795, -0.2635, -0.1194, 0)
        return sfpu.mad(x, 0.5, sfpu.lines(x, _GELU_SLOPES, offsets))
    return _gelu_fp32(sfpu, x) if sfpu.fp32_dst else to_bf16(_gelu_bf16(sfpu, x))


def _gelu_fp32(sfpu: Sfpu, x: Value) -> Value:
    error = _erf(sfpu, at_most(sfpu.mad(x, math.sqrt(0.5)), 10))
    share = where(error.equals(word(-1)), word(2.0**-25), sfpu.mad(error, 0.5, 0.5))
    return where(above(x, _GELU_VANISHES), sfpu.mad(x, share), sfpu.mad(x, -1, x))


def _gelu_bf16(sfpu: Sfpu, x: Value) -> Value:
    """In the tail, the normal distribution's share is rounded to the grid on which float32's `1 + erf` falls."""
    squared = sfpu.mad(x, x)
    tail = sfpu.add(sfpu.mad(exp2(sfpu, squared, -0.72134752044), sfpu.polynomial(x, _GELU_TAIL), 0.375), -0.375)
    core = sfpu.mad(x, sfpu.polynomial(squared, _GELU_CORE), 0.5)
    result = where(below(x, 2.78125), sfpu.mad(x, where(below(x, -3.125), tail, core)), x)
    return where(above(x, _GELU_VANISHES), result, 0)


def gelu_tanh(sfpu: Sfpu, x: Value) -> Value:
    inner = sfpu.mad(sfpu.mad(x, sfpu.mad(sfpu.mad(x, x), 0.044715, 1)), math.sqrt(2 / math.pi))
    half = sfpu.mad(x, 0.5)
    return sfpu.for_dst(sfpu.mad(half, tanh_fp32(sfpu, inner), half))


def _sine(sfpu: Sfpu, x: Value, turns: Value, turn: float, parity: Value) -> Value:
    """The sine of `x - turns * turn * pi`, negated where `parity` is odd."""
    for part in _PI_IN_PARTS:
        x = sfpu.mad(turns, -part * turn, x)
    squared = sfpu.mad(x, x)
    x ^= parity << 31
    series = sfpu.polynomial(squared, _SINE if sfpu.fp32_dst else _SINE_BF16)
    return sfpu.for_dst(sfpu.mad(series, sfpu.mad(x, squared), x))


def sin(sfpu: Sfpu, x: Value) -> Value:
    shifted = sfpu.mad(x, 1 / math.pi, ROUNDER)
    return _sine(sfpu, x, sfpu.add(shifted, -ROUNDER), 1, shifted)


def cos(sfpu: Sfpu, x: Value) -> Value:
    shifted = sfpu.add(sfpu.mad(x, 1 / math.pi, 0.5), ROUNDER)
    return _sine(sfpu, x, sfpu.mad(sfpu.add(shifted, -ROUNDER), 2, -1), 0.5, shifted)
