"""A matmul on a floating-point unit: input casts, and the libraries' schedules around the instruction."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.settings import split_pair
from tiletwin._errors import InputError
from tiletwin._families.matrix.device import TF32X3, MatrixDevice, addend_format, element_format, mode_of
from tiletwin._families.matrix.ieee import arithmetic
from tiletwin._families.matrix.nans import with_nan
from tiletwin._families.matrix.schedules import GAP, KOrder, gathered, merged, slices_of, spans_of
from tiletwin._formats.blocks import BLOCK_FORMATS, holds_scales, quantize, spread
from tiletwin._formats.cast import cast, widen
from tiletwin._formats.catalogue import FP32, FP64, TF32, Format, Rounding, find_format
from tiletwin._ops.matmul.engine import Engine, Matrices
from tiletwin._ops.stages import is_observed, note, rounding
from tiletwin._parallel import ceil_div
from tiletwin._recording import traced
from tiletwin._units.cuda.chains import nan_word
from tiletwin._units.matrix.filter.decide import Filter
from tiletwin._units.matrix.kernels.multiply import multiply
from tiletwin._units.matrix.packing import cast_and_pack, casts_as_it_packs, in_place, narrow_type, pack, packed_type
from tiletwin._units.matrix.reading import widened
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import PANEL, Packed, Side

_STAGED_TILE = 16
"""The K of a tile in CUTLASS's own example of 3xTF32."""


class MatrixEngine(Engine):
    def __init__(self, device: MatrixDevice, *, swapped: bool = False) -> None:
        assert device.dtype
        self.device, self.swapped = device, swapped
        self.operand_formats = split_pair(device.dtype)[:: -1 if swapped else 1]
        a, b = map(element_format, self.operand_formats)
        self.exact = exact = device.exact
        self.mode = mode_of(device)
        self.first_unit = replace(
            self.mode.unit((a, b)),
            exact_align=covers(exact, "accumulate.align"),
            exact_round=covers(exact, "accumulate.round"),
        )
        self.unit = replace(self.first_unit, c_format=self.first_unit.accumulate)
        self.rounding = device.input_rounding or "nearest"
        self.output = find_format(device.out_dtype)
        self.depth_step = self.unit.k
        self.expansion = 3 if device.dtype == TF32X3 else 1
        self.scale_block = self.unit.scale_block or 1
        self.result_type = (FP64 if covers(exact, "output") else self.output).carrier
        self.acc_type = (FP64 if self.unit.exact_round else self.unit.accumulate).carrier
        self.total_type = (FP64 if covers(exact, "spill.partial") else self.unit.accumulate).carrier
        self.sum_type = np.result_type(self.acc_type, self.total_type)
        self.layout = self.operand_formats, self.unit, self.rounding, device.saturate, exact
        k = self.unit.k
        self.depth: int | None = None
        self.order = KOrder(
            k,
            device.split_k or 1,
            device.split_step or k,
            device.short_first or 1,
            device.k_lanes or 1,
            device.lane_run,
        )
        is_staged = self.expansion > 1 and not (device.unstaged or device.promote_every)
        # CUTLASS empties its accumulator after each tile's first instruction, not after its last.
        self.promotion = ceil_div(_STAGED_TILE, k) * k if is_staged else device.promote_every
        self.first_promotion = k if is_staged else device.promote_every
        partial_format = find_format(device.partial_dtype or FP32.name)
        self._partial_filter = self._filter(partial_format, "nearest")
        self._output_filter = None
        if partial_format == FP32:
            self._output_filter = self._filter(self.output, device.output_rounding or "nearest")

    def _filter(self, fmt: Format, mode: Rounding) -> Filter | None:
        """For sums that are next rounded so, if the schedule is one that the filter's proof covers."""
        is_plain = self.order.keeps_instructions and self.first_unit == self.unit and self.expansion == 1
        saturates_partials = self.device.partial_dtype and self.device.saturate
        if not is_plain or self.promotion or self.exact or saturates_partials or fmt.holds(FP32):
            return None
        return Filter.of(self.unit, fmt, mode)

    def adding_bias(self) -> MatrixDevice | None:
        return self._with_late_c if self._output_filter and not is_observed() else None

    @functools.cached_property
    def _with_late_c(self) -> MatrixDevice:
        return self.device.replace(c_after_sum=True)

    def for_depth(self, depth: int) -> MatrixEngine:
        if self.order.keeps_instructions:
            return self
        engine = copy.copy(self)
        engine.depth = depth
        return engine

    def transposed(self) -> MatrixEngine:
        return MatrixEngine(self.device, swapped=not self.swapped)

    def admit(self, side: Side, operand: Matrices) -> Matrices:
        name, scale = "ab"[side], self.unit.scale
        self.mode.require_depth(operand.values.shape[-1 - side])
        if scale is None:
            return operand
        if operand.scales is not None:
            if not holds_scales(scale, operand.scales):
                raise InputError(
                    f"scale_{name} holds values that are not {scale} scales. Pass values rather than codes, "
                    "as tiletwin.quantize gives them."
                )
            return Matrices(operand.values, widen(operand.scales))
        block_format = BLOCK_FORMATS.get(self.operand_formats[side])
        if block_format is None:
            raise InputError(
                f"This instruction needs scale_{name}. Pass it, or have the inputs quantised with a dtype "
                f"from {', '.join(BLOCK_FORMATS)}."
            )
        elements, scales = quantize(operand.values, block_format, -1 - side, self.rounding)
        if covers(self.exact, self._input_stage(side)):
            scales = np.where(scales > 0, scales, np.float32(1))
            depth = elements.shape[-1 - side]
            elements = operand.values.astype(np.float64) / spread(scales, block_format.block, depth, -1 - side)
        return Matrices(elements, scales)

    def _input_stage(self, side: Side) -> str:
        return f"input.{'ab'[side ^ self.swapped]}"

    def packed_type(self, side: Side, operand: Matrices) -> np.dtype[Any]:
        is_exact = covers(self.exact, self._input_stage(side))
        return FP64.carrier if is_exact else packed_type(self.unit, side, operand.scales)

    def narrow_type(self, b: Matrices) -> np.dtype[Any]:
        wide = self.packed_type(1, b)
        return narrow_type(self.unit) if wide == np.float32 else wide

    def widened(self, b: Packed) -> Packed:
        return widened(self.unit, b) if b.holds_codes else b

    def in_place(self, b: Matrices) -> Packed | None:
        is_unchanged = self.packs_in_one_pass(1, b) and not self.device.saturate
        return in_place(self.unit, b.values) if is_unchanged else None

    def packs_in_one_pass(self, side: Side, operand: Matrices) -> bool:
        is_plain = operand.scales is None and self.expansion == 1 and not (self.exact or is_observed())
        return is_plain and casts_as_it_packs(self.unit, side, operand.values.dtype)

    def pack(self, side: Side, piece: Matrices, target: Packed) -> None:
        if self.packs_in_one_pass(side, piece):
            cast_and_pack(self.unit, side, piece.values, self.rounding, bool(self.device.saturate), target)
            return

        def convert(x: Array) -> Array:
            fmt = FP32 if self.expansion > 1 else self.unit.inputs[side]
            return cast(x, fmt, "nearest" if self.expansion > 1 else self.rounding, bool(self.device.saturate))

        values = rounding(self.exact, self._input_stage(side), piece.values, convert)
        values = padded(values, 2 - side, self.unit.k, 0 if side else self.unit.rule.padding)
        if self.expansion > 1:
            values = self._split_in_three(side, values)
        scales = piece.scales
        if scales is not None:
            scales = padded(scales, 2 - side, self.unit.k // self.scale_block, 1)
        pack(self.unit, side, values, scales, target)

    def _split_in_three(self, side: Side, x: Array) -> Array:
        """CUTLASS's 3xTF32: each instruction runs for small * big, big * small and then big * big."""
        big = x if covers(self.exact, self._input_stage(side)) else cast(x, TF32, self.rounding)
        with np.errstate(invalid="ignore"):
            small = np.zeros_like(x) if big is x else cast(x - big, TF32, "nearest_away")
        parts = (big, small, big) if bool(side) != self.swapped else (small, big, big)
        axis = 2 - side
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        by_instruction = [part.reshape(*before, -1, self.unit.k, *after) for part in parts]
        return np.stack(by_instruction, axis + 1).reshape(*before, -1, *after)

    def run(self, a: Packed, b: Packed, c: Array | None) -> Array:
        device, total, is_carried = self.device, None, self.device.split_merge == "carried"
        first, last = (None, c) if device.c_after_sum else (c, None)
        with np.errstate(all="ignore"):
            for where in slices_of(self.order, self.depth or a.depth // self.expansion):
                start = first if total is None else total if is_carried else None
                part = self._run_slice(a, b, where, start, total if device.split_merge == "running" else None)
                if is_carried or device.split_merge == "running":
                    part = part if total is None or is_carried else arithmetic("add", total, part)
                    part = note("spill.partial", self._stored(part))
                elif device.partial_dtype:
                    part = self._stored(part)
                    part = note("spill.partial", part if total is None else arithmetic("add", total, part))
                total = part
            assert total is not None
            if last is not None:
                addend = rounding(self.exact, "input.c", last, lambda x: cast(x, addend_format(device)))
                total = note("accumulate.round", arithmetic("add", total, addend).astype(self.sum_type))
        return total

    def run_finished(self, a: Packed, b: Packed, c: Array | None) -> Array:
        deciding, device = self._output_filter, self.device
        if deciding is None or not deciding.suits(a, b, self.order.split_k) or is_observed():
            return self.finish(self.run(a, b, c))
        # An accumulator that is carried in its own format runs on as if K were not split.
        slices = [slice(0, a.depth)] if device.split_merge == "carried" else spans_of(self.order, a.depth)
        with np.errstate(all="ignore"):
            if c is None or not device.c_after_sum:
                return self.finish(deciding.sums(a, b, slices, None if c is None else cast(c, FP32), None))
            addend = np.ascontiguousarray(cast(c, addend_format(device)))
            return self.finish(deciding.sums(a, b, slices, None, addend) + addend)

    def _stored(self, sums: Array) -> Array:
        if not covers(self.exact, "spill.partial"):
            sums = cast(sums, find_format(self.device.partial_dtype), saturate=bool(self.device.saturate))
        return sums.astype(self.total_type, copy=False)

    def finish(self, sums: Array) -> Array:
        mode, saturate = self.device.output_rounding or "nearest", bool(self.device.saturate)
        return self._with_chip_nan(rounding(self.exact, "output", sums, lambda x: cast(x, self.output, mode, saturate)))

    def _run_slice(self, a: Packed, b: Packed, where: slice | Array, c: Array | None, joins: Array | None) -> Array:
        """`joins` is the total, if any, that the slice's sums are added to before they are stored."""
        if isinstance(where, slice):
            span = slice(where.start * self.expansion, where.stop * self.expansion)
            a, b = a.along_k(span), b.along_k(span)
            if self._partial_filter and self._partial_filter.suits(a, b) and not is_observed():
                return self._partial_filter.sums(a, b, [slice(0, a.depth)], None if c is None else cast(c, FP32), joins)
            return self._run_chain(a, b, c, where.start)
        k, lanes = self.unit.k, len(where)
        by_instruction = where.reshape(lanes, -1, 1, k)
        packed = (by_instruction // k * self.expansion + np.arange(self.expansion)[:, None]) * k + by_instruction % k
        positions = np.where(by_instruction == GAP, GAP, packed).reshape(lanes, -1)
        has_exponents = self.unit.rule.reads_exponents(self.unit)
        sums = self._run_chain(
            gathered(0, a, positions, self.unit.rule.padding, has_exponents),
            gathered(1, b, positions, 0, has_exponents),
            c,
            None,
        )
        if lanes == 1:
            return sums
        by_lane = sums.reshape(lanes, -1, *sums.shape[1:]).astype(self.total_type, copy=False)
        return note("spill.partial", merged(by_lane, self.device.lane_merge))

    def _run_chain(self, a: Packed, b: Packed, c: Array | None, origin: int | None) -> Array:
        """One accumulator for each output. c starts the first batches. `origin` is the first k, if K is in order."""
        every, depth = self.promotion, a.depth
        shape = (*a.values.shape[:2], b.values.shape[1] * PANEL)
        c_format: Format = FP32 if every else self.first_unit.c_format
        total = np.zeros(shape, self.total_type if every else self.acc_type, like=traced(a.values, b.values))
        if c is not None:
            if not every:
                self.unit.require_known_c(c)
            total[: len(c)] = rounding(self.exact, "input.c", c, lambda x: cast(x, c_format))
        if every and self.first_promotion:
            cuts = range(self.first_promotion * self.expansion, depth, every * self.expansion)
            for start, stop in pairwise((0, *cuts, depth)):
                acc = np.zeros(shape, self.acc_type)
                self._accumulate(self.unit, a, b, slice(start, stop), acc, origin)
                total += acc
                note("spill.partial", total)
        elif self.first_unit != self.unit:  # only the first instruction reads c in its narrower format
            second = min(self.unit.k, depth)
            self._accumulate(self.first_unit, a, b, slice(0, second), total, origin)
            self._accumulate(self.unit, a, b, slice(second, depth), total, origin)
        else:
            self._accumulate(self.unit, a, b, slice(0, depth), total, origin)
        return total

    def _accumulate(self, unit: Unit, a: Packed, b: Packed, span: slice, acc: Array, origin: int | None) -> None:
        if not is_observed():
            multiply(unit, a.along_k(span), b.along_k(span), acc)
            return
        for start in range(span.start, span.stop, unit.k):
            step = slice(start, start + unit.k)
            multiply(unit, a.along_k(step), b.along_k(step), acc)
            first = (origin or 0) + start // (unit.k * self.expansion) * unit.k
            for stage in ("accumulate.align", "accumulate.round")[not unit.aligns :]:
                note(stage, acc, None if origin is None else slice(first, first + unit.k))

    def _with_chip_nan(self, result: Array) -> Array:
        is_ones = self.device._chip.nan == "ones" and result.dtype == np.float32
        return with_nan(result, nan_word(self.output) if is_ones else None)
