"""Vector ops on Tensix, with a rounding at every buffer."""

from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._errors import InputError
from tiletwin._families.tensix.datapath import Tensix
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import FP32, TF32
from tiletwin._formats.tile_formats import FACE, TILE, SharedExponent, TileFormat, find_tile_format
from tiletwin._ops.stages import note, rounding
from tiletwin._ops.vector.core import Core, Operation, Role, true_function
from tiletwin._parallel import ceil_div, spans
from tiletwin._units.panels import PANEL, place
from tiletwin._units.tensix import convert, sfpu
from tiletwin._units.tensix.eltwise import eltwise, largest
from tiletwin._units.tensix.mvmul import Schedule, multiply


def _staggered(rows: Array) -> Array:
    """Rows that lie a multiple of 2 KiB apart compete for the same cache lines, which makes transposing them slow."""
    if rows.strides[0] % 2048:
        return rows
    apart = np.empty((len(rows), rows.shape[1] + FACE), rows.dtype, like=rows)[:, :-FACE]
    apart[...] = rows
    return apart


class TensixCore(Core):
    def __init__(self, device: TensixDevice) -> None:
        self.tensix = tensix = Tensix(device)
        self.exact, self.what_ifs, self.result_type = tensix.exact, tensix.what_ifs, tensix.result_type
        first, second = tensix.inputs
        default = device.buffer_dtype or ("bf16" if isinstance(first, SharedExponent) else first)
        self.formats: dict[Role, TileFormat] = {
            "first": first,
            "second": second,
            "weight": find_tile_format(device.weight_dtype or second),
            "bias": find_tile_format(device.weight_dtype or ("bf16" if isinstance(first, SharedExponent) else first)),
            "partial": find_tile_format(device.partial_dtype or tensix.dst),
            "constant": find_tile_format(device.constant_dtype or default),
            "map": find_tile_format(device.map_dtype or default),
            "column": find_tile_format(device.column_dtype or default),
            "chain": find_tile_format(device.chain_dtype or default),
        }
        self.sfpu = sfpu.Sfpu(
            tensix.wormhole, tensix.dst == FP32, bool(device.math_approx_mode), device.reciprocal == "herrera"
        )

    def store(self, x: Array, role: Role, stage: str) -> Array:
        return rounding(self.exact, stage, x, lambda x: self.tensix.to_memory(x, self.formats[role]))

    def read(self, x: Array, stage: str) -> Array:
        fmt = self.formats["first"]
        return rounding(self.exact, stage, x, lambda x: self.tensix.unpack(x, fmt)) if fmt in (FP32, TF32) else x

    def load(self, x: Array, role: Role, stage: str, *, for_function: bool = False) -> Array:
        tensix, fmt = self.tensix, self.formats[role]
        return rounding(self.exact, stage, x, lambda x: tensix.unpack(tensix.to_memory(x, fmt), fmt, for_function))

    def spill(self, x: Array, role: Role, stage: str) -> Array:
        tensix, fmt = self.tensix, self.formats[role]
        packed_as = TF32 if fmt == FP32 and "round_before_pack" in self.what_ifs else fmt
        return rounding(self.exact, stage, x, lambda x: tensix.unpack(tensix.pack(x, packed_as), fmt))

    def binary(self, operation: Operation, a: Array, b: Array, step: str | None = None) -> Array:
        align, round_ = f"accumulate.{step or 'align'}", f"accumulate.{step or 'round'}"
        multiplying = f"multiply.{step or 'products'}" if operation == "mul" else None
        swapped = operation == "mul" and step is None and bool(self.tensix.device.swap_operands)
        result = eltwise(
            self.tensix.unit(multiplying, align, round_, not swapped), operation, *((b, a) if swapped else (a, b))
        )
        note(multiplying or align, result)
        return note(round_, result)

    def function(self, name: str, x: Array, **options: Any) -> Array:
        stage = f"function.{name}"
        if covers(self.exact, stage):
            result = true_function(name, x, **options)
        elif name == "softplus":
            beta = np.array([options.get("beta", 1)], np.float32)
            threshold = np.array([options.get("threshold", 20)], np.float32)
            if not beta:
                raise InputError("softplus divides by beta, so it cannot be 0.")
            result = sfpu.apply(self.sfpu, name, x, beta, 1 / beta, threshold)
        elif name in sfpu.FUNCTIONS:
            result = sfpu.apply(self.sfpu, "tanh.gelu" if options.get("approximate") == "tanh" else name, x)
        else:
            result = cast(true_function(name, x, **options), self.tensix.dst)
        if name == "rsqrt" and "wrong_rsqrt" in self.what_ifs:
            result = result * result.dtype.type(1.001)
        return note(stage, result)

    def sum(self, x: Array, axis: int, scaler: Array, extra: Array | None = None) -> Array:
        """The data lies across the lanes, against one row that is filled with the scaler."""
        data = x if axis == 0 else _staggered(x).T
        length, width = data.shape
        depth = (ceil_div(length, TILE) + (extra is not None)) * TILE
        dtype = np.result_type(x, scaler if extra is None else extra)
        panels = np.zeros((1, ceil_div(width, PANEL), depth, PANEL), dtype, like=x)
        place(1, data[None], panels[:, :, :length], 0)
        if extra is not None:
            panels[:, :, -TILE:] = extra
        scalers = np.full((1, 1, depth), scaler, panels.dtype)

        unit = self.tensix.unit("multiply.sum", "accumulate.sum", "accumulate.sum")
        dst = np.zeros((1, 1, panels.shape[1] * PANEL), np.float64 if unit.exact_round else np.float32, like=x)
        if axis == 0:
            multiply(Schedule(unit, step=FACE), scalers, panels, dst)
        elif self.tensix.device.row_sum == "gapool":
            for tile in spans(depth, TILE):
                multiply(Schedule(unit, step=FACE), scalers[:, :, tile], panels[:, :, tile], dst)
                dst = self._transposed(dst, "accumulate.sum")
        else:
            multiply(Schedule(unit, scalars_are_srca=True), scalers, panels, dst)
        total = dst[0, :, :width] if axis == 0 else dst[0, :, :width].T
        return note("accumulate.sum", note("multiply.sum", total))

    def _cut(self, x: Array) -> Array:
        """To the width of the sources, and no wider than Dst."""
        fmt = self.tensix.source_format(self.formats["first"])
        return convert.unpack(x, min(fmt, self.tensix.dst, key=lambda fmt: fmt.fraction_bits))

    def _transposed(self, dst: Array, stage: str) -> Array:
        """A row's running value goes back through a source register and ELWADD after each tile."""
        if covers(self.exact, stage):
            return dst
        return eltwise(self.tensix.unit(None, stage, stage), "add", self._cut(dst), np.zeros(dst.shape, np.float32))

    def max(self, x: Array, axis: int) -> Array:
        def finish(best: Array) -> Array:
            return self._transposed(best, "accumulate.max") if axis else self._cut(best)

        return rounding(self.exact, "accumulate.max", largest(x, axis), finish)

    def output(self, x: Array) -> Array:
        return self.tensix.output(x)
