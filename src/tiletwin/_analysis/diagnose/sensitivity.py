"""How far rounding can move each output of a call, whatever the kernel."""

import math
from functools import cached_property, reduce

import numpy as np

from tiletwin._analysis.diagnose.dump import Dump, printing_of
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.cast import widen
from tiletwin._formats.catalogue import BF16, FP32, FP64, find_format, is_format
from tiletwin._formats.tile_formats import FACE, SharedExponent, TileFormat
from tiletwin._ops.family import family_of
from tiletwin._ops.op_call import OpCall
from tiletwin._scoring.compare import last_place
from tiletwin._units.panels import SIDES, Side

_DRAWS = 16


def _normalised_squares(x: Array, side: Side) -> tuple[Array, Array]:
    """float32 is enough for a scale, and twice as fast, once each row or column has been brought into range."""
    peaks = np.abs(x).max(-1 - side, keepdims=True).astype(np.float64)
    return np.square(x / np.where(peaks > 0, peaks, 1).astype(x.dtype), dtype=np.float32), peaks


def scales(call: OpCall, result: Array) -> Array:
    """The size that a relative error of 1, in the inputs and in the result, would have in each output."""
    if call.geometry.factors and call.geometry.is_linear:
        squares, unit = zip(*(_normalised_squares(call.factor(side), side) for side in SIDES), strict=True)
        products = np.sqrt(squares[0] @ squares[1]) * (unit[0] * unit[1])
        moved = np.broadcast_to(products, (*call.geometry.batch, *call.shape[1:])).reshape(call.shape)
        for addend in call.addends().values():
            moved = np.hypot(moved, addend)
        return np.asarray(np.sqrt(np.square(moved) + np.square(result, dtype=np.float64)))
    given = {key: np.asarray(x) for key, x in call.arguments.items() if key in (*call.inputs, *call.op.operands)}
    rng, step = np.random.default_rng(0), 2.0**-20

    def movement() -> Array:
        jiggled = {
            key: x.astype(np.float64) * (1 + step * rng.uniform(-1, 1, x.shape))
            for key, x in given.items()
            if x.dtype != bool
        }
        return np.asarray(np.abs(call.changed(**jiggled).reference - call.reference))

    if call.geometry.factors:
        # A sum of many jiggled terms is normal, so a few draws would leave some outputs' scales far too small.
        moved = np.sqrt(2 * sum(np.square(movement()) for _ in range(_DRAWS)) / _DRAWS)
        # Noise in the sum can carry it off the flat part of an activation.
        moved = np.maximum(moved, np.nan_to_num(moved).mean(-1, keepdims=True) / 2)
    else:
        moved = reduce(np.maximum, (movement() for _ in range(4)))
    return np.asarray(moved / step + np.abs(result))


def _roundoff(fmt: TileFormat) -> float:
    """No kernel keeps its intermediate values in less than bf16."""
    bits = BF16.fraction_bits if isinstance(fmt, SharedExponent) else max(fmt.fraction_bits, BF16.fraction_bits)
    return 2.0 ** -(bits + 1)


class Precision:
    """What any sound kernel may lose on this call, though no setting models it. Figures are relative."""

    def __init__(self, call: OpCall, dump: Dump, fmt: TileFormat, device: Device) -> None:
        self.call, self.format, self.printing, self.device = call, fmt, dump.printing, device

    @cached_property
    def stored(self) -> float:
        """The roundoff of the values that a kernel keeps between its steps."""
        found = [_roundoff(self.format), family_of(self.device).diagnosing.least_noise(self.call, self.device) / 2]
        if "buffer" in self.call.op.steps or "function" in self.call.op.steps:
            names = self.call.operand_formats(self.device).values()
            found += (_roundoff(find_format(name) if is_format(name) else BF16) for name in names if name != "tf32x3")
        return max(found)

    @cached_property
    def summed(self) -> float:
        """Of fp32 arithmetic in its worst order. Matrix units truncate, so their errors add up in step."""
        call, in_inputs = self.call, 0.0
        for x in call.inputs.values() if self.printing else ():  # they may have been pasted as printed, too
            if printing := printing_of(values := widen(x.values)):
                in_inputs = max(in_inputs, float(np.median(printing.step(values)) / np.abs(values).mean()))
        length = call.shape[2] if call.geometry.whole == "n" else call.depth
        roundings = 4 + math.sqrt(length) + (call.geometry.cost / 4 if "product" in call.op.steps else 0)
        is_double = self.format == FP64 and self.device.settings["dtype"] == "fp64"
        return roundings * _roundoff(FP64 if is_double else FP32) + in_inputs

    def last_place(self, values: Array) -> Array:
        """One unit in the last place of the dump's format, or of its printed digits."""
        if isinstance(self.format, SharedExponent):
            peaks = np.maximum.reduceat(np.abs(values), np.arange(0, values.shape[-1], FACE), -1)
            steps = last_place(peaks, BF16) * 2 ** (BF16.fraction_bits + 1 - self.format.magnitude_bits)
            found = np.repeat(steps, FACE, -1)[..., : values.shape[-1]]
        else:
            found = last_place(values, self.format)
        return np.asarray(found + self.printing.step(values)) if self.printing else found

    def leeway(self, call: OpCall) -> Array | float:
        """What the op's other usual forms lose in each output. `call` may be a part."""
        if not call.op.leeway:
            return 0.0
        lost: Array = np.nan_to_num(call.op.leeway(self.stored, **call.op.widened(call.arguments)))
        return lost.reshape(call.shape)
