"""Turns operands into what MVMUL reads: bf16 in two bytes, and any other format as float32."""

from dataclasses import dataclass

import numpy as np

from tiletwin._formats.catalogue import BF16, Format, Rounding
from tiletwin._simd import Emitter, Value, Variable
from tiletwin._units.layout.codes import decoded, nearest_bf16
from tiletwin._units.layout.packer import Packer
from tiletwin._units.tensix.convert import host_cast


@dataclass(frozen=True)
class TilePacker(Packer):
    is_bf16: bool
    cast: tuple[Format, Rounding] | None = None
    """The host's conversion, unless it has been done."""

    def convert(self, program: Emitter, codes: Value) -> list[Value]:
        x = decoded(codes, self.source, keeps_payloads=True)
        if self.cast != (BF16, "nearest") or self.source == BF16:
            return [self._stored(x)]
        stored = Variable(nearest_bf16(x))
        with program.when(x.is_nan().any(), likely=False):
            stored.value = self._stored(x)
        return [stored.value]

    def _stored(self, x: Value) -> Value:
        if self.cast and self.cast[0] != self.source:
            x = host_cast(x, *self.cast)
        return (x.view(np.uint32) >> 16).astype(np.uint16) if self.is_bf16 else x
