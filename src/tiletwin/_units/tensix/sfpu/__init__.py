"""The SFPU's functions, as the sequences of its instructions that ttnn 0.81.1 issues.

Each `u * v + w` in ttnn's source is one SFPMAD. A name with a dot is a variant of the function after the dot.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tiletwin._arrays import Array
from tiletwin._recording import traced
from tiletwin._simd import LaneKernel, Value
from tiletwin._units.tensix.convert import words
from tiletwin._units.tensix.sfpu import algebraic, exponential, special
from tiletwin._units.tensix.sfpu.instructions import Sfpu

__all__ = ["FUNCTIONS", "Sfpu", "apply"]

_LEAST_FOR_TABLE = 2**13
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": algebraic.add,
    "sub": algebraic.sub,
    "mul": algebraic.mul,
    "div": algebraic.div,
    "truncating.add": Sfpu.add,
    "truncating.mul": Sfpu.mad,
    "square": algebraic.square,
    "ttnn.square": algebraic.ttnn_square,
    "relu": algebraic.relu,
    "narrow": algebraic.narrow,
    "reciprocal": algebraic.reciprocal,
    "ttnn.reciprocal": algebraic.ttnn_reciprocal,
    "inline.reciprocal": algebraic.inline_reciprocal,
    "rsqrt": algebraic.rsqrt,
    "sqrt": algebraic.sqrt,
    "exp": exponential.exp,
    "score.exp": exponential.score_exp,
    "rescaling.exp": exponential.rescaling_exp,
    "sigmoid": exponential.sigmoid,
    "silu": exponential.silu,
    "log": exponential.log,
    "tanh": exponential.tanh,
    "softplus": exponential.softplus,
    "erf": special.erf,
    "gelu": special.gelu,
    "tanh.gelu": special.gelu_tanh,
    "sin": special.sin,
    "cos": special.cos,
}


@dataclass(frozen=True)
class _Apply(LaneKernel):
    sfpu: Sfpu
    function: str

    def compute(self, *operands: Value) -> Value:
        return self.sfpu.stored(FUNCTIONS[self.function](self.sfpu, *(x.bits for x in operands))).view(np.float32)


@functools.cache
def _table(sfpu: Sfpu, function: str) -> Array:
    """The function of every bf16 value. Looking one up is quicker than most functions."""
    return _Apply.of(sfpu, function).apply(np.float32, (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32))


def apply(sfpu: Sfpu, function: str, *dst: Array) -> Array:
    """Dst after a function of one or more of its tiles, which are broadcast."""
    if sfpu.herrera_reciprocal and function not in ("reciprocal", "sigmoid", "silu"):  # to spare a compilation
        sfpu = replace(sfpu, herrera_reciprocal=False)
    operands = [words(x) for x in dst]
    if function == "div" and not sfpu.fp32_dst:  # apart, so that it can be looked up
        operands.append(apply(Sfpu(sfpu.wormhole, fp32_dst=True), "inline.reciprocal", operands[1]))
    if len(operands) == 1 and operands[0].size >= _LEAST_FOR_TABLE and traced(*operands) is None:
        bits = operands[0].view(np.uint32)
        if not np.bitwise_or.reduce(bits, None) & 0xFFFF:
            return _table(sfpu, function).take(bits >> 16, mode="wrap")
    return _Apply.of(sfpu, function).apply(np.float32, *operands)
