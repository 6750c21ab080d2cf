"""Turns operands into what MVMUL reads: bf16 in two bytes, and any other format as float32."""

from dataclasses import dataclass

import numpy as np

from tiletwin._formats.catalogue import Format, Rounding
from tiletwin._simd import Value
from tiletwin._units.layout.codes import decoded
from tiletwin._units.layout.packer import Packer
from tiletwin._units.tensix.convert import host_cast


@dataclass(frozen=True)
class TilePacker(Packer):
    is_bf16: bool
    cast: tuple[Format, Rounding] | None = None
    """The host's conversion, unless it has been done."""

    def convert(self, codes: Value) -> list[Value]:
        x = decoded(codes, self.source, keeps_payloads=True)
        if self.cast and self.cast[0] != self.source:
            x = host_cast(x, *self.cast)
        return [(x.view(np.uint32) >> 16).astype(np.uint16) if self.is_bf16 else x]
