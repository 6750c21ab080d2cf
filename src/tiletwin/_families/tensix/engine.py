"""A matmul on Tensix: a goes to SrcB and b to SrcA, and partial sums may spill between blocks of K."""

from __future__ import annotations

from typing import Any

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._devices.counterfactuals import covers
from tiletwin._errors import NotModelledError
from tiletwin._families.tensix.datapath import Tensix
from tiletwin._families.tensix.device import NO_BFP_ADDITION, TensixDevice
from tiletwin._formats.catalogue import BF16, FP16, FP32, Format
from tiletwin._formats.tile_formats import TILE, SharedExponent, find_tile_format
from tiletwin._ops.family import core_of
from tiletwin._ops.matmul.engine import Engine, Matrices
from tiletwin._ops.stages import is_observed, note, rounding
from tiletwin._parallel import spans
from tiletwin._recording import traced
from tiletwin._units.panels import PANEL, Packed, Side, place
from tiletwin._units.tensix import convert
from tiletwin._units.tensix.mvmul import Schedule, multiply
from tiletwin._units.tensix.packing import TilePacker

_STAGES = "multiply.products", "accumulate.align", "accumulate.round"
_FLOATS = frozenset(fmt.storage for fmt in (FP32, BF16, FP16))


class TensixEngine(Engine):
    depth_step = TILE

    def __init__(self, device: TensixDevice, *, swapped: bool = False) -> None:
        self.device, self.swapped = device, swapped
        self.tensix = tensix = Tensix(device)
        a_is_srca = bool(device.swap_operands)
        self.schedule = Schedule(tensix.unit(*_STAGES, a_is_srca), scalars_are_srca=swapped != a_is_srca)
        self.partial = find_tile_format(device.partial_dtype or tensix.dst)
        self.result_type = tensix.result_type
        self.dst_type = np.float64 if self.schedule.unit.exact_round else np.float32
        is_wide = any(covers(device.exact, stage) for stage in ("accumulate.round", "spill.partial", "input.c"))
        self.sum_type = np.dtype(np.float64 if is_wide else np.float32)
        right = tensix.inputs[1]
        self.layout = right, tensix.source_format(right), device.input_rounding, device.exact, tensix.what_ifs

    def transposed(self) -> TensixEngine | None:
        if any(isinstance(fmt, SharedExponent) for fmt in (*self.tensix.inputs, self.partial, self.tensix.out_format)):
            return None  # exponents are shared along rows
        return TensixEngine(self.device, swapped=not self.swapped)

    def packed_type(self, side: Side, operand: Matrices) -> np.dtype[Any]:
        which = side ^ self.swapped
        if covers(self.device.exact, f"input.{'ab'[which]}") or "fp32_unpack" in self.tensix.what_ifs:
            return np.dtype(np.float64)
        return np.dtype(np.uint16 if self.tensix.source_format(self.tensix.inputs[which]) == BF16 else np.float32)

    def packs_in_one_pass(self, side: Side, operand: Matrices) -> bool:
        is_plain = not (self.device.exact or self.device.what_if or is_observed())
        return is_plain and self.tensix.inputs[side ^ self.swapped] in (BF16, FP16) and operand.values.dtype in _FLOATS

    def pack(self, side: Side, piece: Matrices, target: Packed) -> None:
        tensix, which = self.tensix, side ^ self.swapped
        fmt = tensix.inputs[which]
        values, size = piece.values, target.values.itemsize
        if self.packs_in_one_pass(side, piece):
            mode = "truncate" if self.device.input_rounding == "truncate" else "nearest"
            TilePacker.fill(side, values, target, size == 2, (fmt, mode))
            return
        stage = f"input.{'ab'[which]}"
        values = rounding(tensix.exact, stage, values, lambda x: tensix.unpack(tensix.to_memory(x, fmt), fmt))
        if size < 8:
            TilePacker.fill(side, values, target, size == 2)
        else:
            place(side, padded(values, 2 - side, TILE), target.values, 0)

    def run(self, a: Packed, b: Packed, c: Array | None) -> Array:
        tensix = self.tensix
        if c is not None and self.device.c_after_sum:
            core = core_of(self.device)
            sums = core.spill(self.run(a, b, None), "partial", "spill.partial")
            return core.binary("add", sums, core.load(c, "bias", "input.c"))
        shape = (*a.values.shape[:2], b.values.shape[1] * PANEL)
        dst = np.zeros(shape, self.dst_type, like=traced(a.values, b.values))
        if c is not None:
            dst = self._as_dst(rounding(tensix.exact, "input.c", c, lambda x: convert.from_host(x, tensix.dst)))
        if not self.device.in0_block_w and not is_observed():
            multiply(self.schedule, a.values, b.values, dst)
            return dst
        *early, last = spans(a.depth, (self.device.in0_block_w or a.depth or 1) * TILE) or [slice(0, 0)]
        held, adds_last = None, self.device.packer_l1_acc and self.device.spill_last_block
        for block in early:
            self._accumulate(a, b, block, dst)
            held = self._spill(held if self.device.packer_l1_acc else None, dst)
            starts_afresh = adds_last or (self.device.packer_l1_acc and block != early[-1])
            dst = np.zeros_like(dst) if starts_afresh else self._reload(held)
        self._accumulate(a, b, last, dst)
        return self._spill(held, dst) if adds_last and early else dst

    def finish(self, sums: Array) -> Array:
        return self.tensix.output(sums)

    def _as_dst(self, x: Array) -> Array:
        """A copy that the kernel may change. It stays float64 after an exact stage."""
        return x.astype(np.result_type(x, self.dst_type), order="C")

    def _accumulate(self, a: Packed, b: Packed, block: slice, dst: Array) -> None:
        if not is_observed():
            multiply(self.schedule, a.along_k(block).values, b.along_k(block).values, dst)
            return
        for start in range(block.start, block.stop, TILE):
            tile = slice(start, start + TILE)
            multiply(self.schedule, a.along_k(tile).values, b.along_k(tile).values, dst)
            for stage in _STAGES:
                note(stage, dst, tile)

    def _spill(self, held: Array | None, dst: Array) -> Array:
        """`held` is the sum in memory, if the packer is to add to one."""
        if covers(self.device.exact, "spill.partial"):
            return note("spill.partial", dst.astype(np.float64) + (0 if held is None else held))
        packed = self.tensix.pack(dst, self.partial)
        if held is not None:
            if not isinstance(self.partial, Format):  # ttnn itself spills in one only where nothing is added
                raise NotModelledError(NO_BFP_ADDITION)
            packed = convert.add_in_memory(held, packed, self.partial)
        return note("spill.partial", packed)

    def _reload(self, held: Array) -> Array:
        if self.partial == FP32 and not covers(self.device.exact, "spill.partial"):
            held = self.tensix.unpack(held, FP32, to_dst=True)
        return self._as_dst(held)
