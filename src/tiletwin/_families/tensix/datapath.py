"""A resolved Tensix device as formats and units: what its matmul and its vector ops share."""

import functools

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.settings import split_pair
from tiletwin._families.tensix.device import FIDELITIES, TensixDevice
from tiletwin._formats.catalogue import BF16, FP16, FP32, TF32, Format
from tiletwin._formats.tile_formats import TileFormat, find_tile_format
from tiletwin._ops.stages import rounding
from tiletwin._units.tensix import convert
from tiletwin._units.tensix.matrix_unit import SOURCE_BITS, MatrixUnit


class Tensix:
    def __init__(self, device: TensixDevice) -> None:
        assert device.dtype
        assert device.math_fidelity
        self.device, self.exact = device, device.exact
        self.what_ifs = frozenset((device.what_if or "").split("+"))
        self.wormhole = device.architecture == "wormhole"
        self.inputs = [find_tile_format(name) for name in split_pair(device.dtype)]
        self.dst = FP32 if device.fp32_dest_acc_en else FP16 if device.dtype == "fp16" else BF16
        self.phases = range(FIDELITIES.index(device.math_fidelity) + 1)
        self.out_format = find_tile_format(device.out_dtype)
        self.result_type = np.dtype(np.float64 if covers(self.exact, "output") else np.float32)
        self.unit = functools.cache(self._unit)

    def source_format(self, fmt: TileFormat) -> Format:
        """What the unpacker makes of a format. With a 16-bit Dst, tt-metal reads Float32 as bf16."""
        if fmt == FP32:
            return TF32 if self.dst == FP32 else BF16
        return fmt if isinstance(fmt, Format) else BF16

    def _unit(self, multiply: str | None, align: str, round_: str, first_is_srca: bool = True) -> MatrixUnit:
        """The matrix unit for a step whose three roundings belong to these stages."""
        a, b = (self.source_format(fmt).fraction_bits if self.exact else SOURCE_BITS for fmt in self.inputs)
        fault = self.wormhole if self.device.renormalisation_fault is None else self.device.renormalisation_fault
        return MatrixUnit(
            self.dst,
            self.phases if multiply else range(1),
            fp16_sources=FP16 in self.inputs,
            renormalisation_fault=fault and self.dst == FP32,
            multiplied_bits=(10 if "srca_10_bits" in self.what_ifs else 9, 9 if "srcb_9_bits" in self.what_ifs else 10),
            stored_bits=(a, b) if first_is_srca else (b, a),
            exact_multiply=multiply is not None and covers(self.exact, multiply),
            exact_align=covers(self.exact, align),
            exact_round=covers(self.exact, round_),
        )

    def to_memory(self, x: Array, fmt: TileFormat) -> Array:
        mode = self.device.input_rounding
        if fmt in (FP32, TF32):
            return convert.from_host(x, self.source_format(fmt) if mode == "nearest" else FP32)
        return convert.from_host(x, fmt, "truncate" if mode == "truncate" else "nearest")

    def unpack(self, x: Array, fmt: TileFormat, to_dst: bool = False) -> Array:
        if fmt not in (FP32, TF32) or (to_dst and self.device.unpack_to_dest and self.dst == FP32):
            return x
        if "fp32_unpack" in self.what_ifs:
            with np.errstate(invalid="ignore"):
                return x.astype(np.float64)
        return convert.unpack(x, self.source_format(fmt))

    def pack(self, x: Array, fmt: TileFormat) -> Array:
        return convert.pack(x, self.dst, fmt, bool(self.device.bfp8_pack_precise))

    def output(self, x: Array) -> Array:
        return rounding(self.exact, "output", x, lambda x: self.pack(x, self.out_format))
