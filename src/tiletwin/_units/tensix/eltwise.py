"""ELWADD, ELWSUB, ELWMUL and GMPOOL on whole arrays."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import BF16, FP16, FP32, Format
from tiletwin._formats.rounding import round_significand
from tiletwin._formats.tile_formats import FACE
from tiletwin._recording import as_one_step
from tiletwin._simd import Buffer, CompiledKernel, Emitter, LaneKernel, Value, Variable
from tiletwin._units.tensix import general, quick
from tiletwin._units.tensix.convert import packers_sum, round_away_and_flush
from tiletwin._units.tensix.matrix_unit import SOURCE_BITS, MatrixUnit

Operation = Literal["add", "sub", "mul"]


@dataclass(frozen=True)
class _Eltwise(LaneKernel):
    unit: MatrixUnit
    operation: Operation

    def compute(self, srca: Value, srcb: Value, start: Value | None = None) -> Value:
        unit, program = self.unit, Emitter(srca.builder)
        if start is not None or not unit.is_real or unit.fp16_sources or np.float64 in (srca.dtype, srcb.dtype):
            return self._general(srca, srcb, start)
        if self.operation == "mul":
            result = Variable(quick.multiply(unit, srca, srcb))
        else:
            result = Variable(quick.add(unit, srca, -srcb if self.operation == "sub" else srcb))
        with program.when((~(quick.is_moderate(srca) & quick.is_moderate(srcb))).any(), likely=False):
            result.value = self._general(srca, srcb, None)
        return result.value

    def _general(self, srca: Value, srcb: Value, start: Value | None) -> Value:
        unit = self.unit
        a, b = general.read(unit, srca, 0), general.read(unit, srcb, 1)
        dst = a.value.like(0) if start is None else general.decode(start, unit.dst == FP16)
        if self.operation == "mul":
            return general.encode(unit, general.multiply(unit, a, b, dst))
        return general.encode(unit, general.add(unit, a, b, -1 if self.operation == "sub" else 1, dst))


@dataclass(frozen=True)
class _Rescale(CompiledKernel):
    unit: MatrixUnit
    fmt: Format

    def emit(self, program: Emitter, totals: Buffer, parts: Buffer, factors: Buffer, counts: Buffer) -> None:
        with (
            program.loop(0, totals.shape[0]) as head,
            program.loop(0, totals.shape[1]) as row,
            program.loop(1, counts.at(row).load()) as step,
            program.loop(0, totals.shape[2], FACE) as column,
        ):
            total, factor = totals.at(head, row) + column, factors.at(head, row, step - 1).load().broadcast(FACE)
            total.store(self._step(total.load(FACE), factor, (parts.at(head, row, step) + column).load(FACE)))

    def _step(self, held: Value, factor: Value, part: Value) -> Value:
        multiply, add = _Eltwise(self.unit, "mul").compute, _Eltwise(self.unit, "add").compute
        if self.fmt == BF16:
            return packers_sum(part, round_away_and_flush(multiply(held, factor), BF16.fraction_bits), BF16)
        unpacked = partial(round_significand, fraction_bits=SOURCE_BITS, rounding="truncate")
        return add(unpacked(part), unpacked(multiply(unpacked(held), factor)))


@dataclass(frozen=True)
class _DecodeSource(LaneKernel):
    fp16: bool

    def compute(self, x: Value) -> Value:
        return general.decode(x, self.fp16)


def eltwise(unit: MatrixUnit, operation: Operation, srca: Array, srcb: Array, *dst: Array) -> Array:
    """Dst after the instruction. It starts from zero unless it is given."""
    if 8 in (srca.itemsize, srcb.itemsize) or not unit.is_real:  # one kernel then serves every mix of types
        srca, srcb = (_DecodeSource(unit.fp16_sources).apply(np.float64, x) for x in (srca, srcb))
    return _Eltwise.of(unit, operation).apply(np.float64 if unit.exact_round else np.float32, srca, srcb, *dst)


def rescaled_sum(unit: MatrixUnit, fmt: Format, parts: Array, factors: Array, counts: Array) -> Array:
    """Flash attention's running sum. ELWMUL scales it, and the packer adds the next part, or for Float32 ELWADD does.

    `parts` is (head, row, step, whole faces), and `factors` has one step fewer. Each row takes `counts[row]` parts.
    """
    assert parts.shape[3] % FACE == 0
    assert parts.strides[3] == parts.itemsize
    assert counts.max() <= min(parts.shape[2], factors.shape[2] + 1)
    totals = parts[:, :, 0].copy()
    _Rescale.of(unit, fmt)(totals, parts, factors, counts.astype(np.intp))
    return totals


@as_one_step
def largest(x: Array, axis: int) -> Array:
    """GMPOOL orders words as sign and magnitude, so +NaN beats everything and -NaN nothing. Subnormals are +0."""
    words = x.view(f"i{x.itemsize}")
    magnitude = np.iinfo(words.dtype).max
    best = words.max(axis, keepdims=True)
    if (best < 0).any():  # as integers, negative floats order the wrong way round
        best = np.where(best < 0, words.min(axis, keepdims=True), best)
    if x.dtype == np.float32:
        best[(best & magnitude) < 1 << FP32.fraction_bits] = 0
    return np.asarray(best.view(x.dtype))
