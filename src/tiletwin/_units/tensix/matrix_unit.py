"""One configuration of the matrix unit."""

from dataclasses import dataclass

from tiletwin._formats.catalogue import FP16, FP32, Format
from tiletwin._formats.tile_formats import TILE

SOURCE_BITS = 10
"""Fraction bits of a datum in SrcA or SrcB."""
HIGH_BITS = (4, 6)
"""Fraction bits in the first slice of SrcA and of SrcB."""
GROUP = 8
"""Products that are aligned together, and make one term."""


@dataclass(frozen=True)
class MatrixUnit:
    dst: Format
    phases: range = range(4)
    """Bit 0 of a phase selects SrcA's second slice, and bit 1 SrcB's."""
    fp16_sources: bool = False
    renormalisation_fault: bool = False
    """Wormhole turns a sum of -1 in an fp32 Dst's last place into a number 2^27 times too large."""

    # The rest describe units that do not exist, for finding out where an error comes from.
    multiplied_bits: tuple[int, int] = (9, 10)
    """Fraction bits of SrcA and SrcB that reach the multiplier."""
    stored_bits: tuple[int, int] = (SOURCE_BITS, SOURCE_BITS)
    """Fraction bits of the operands' formats. A float64 operand's further bits pass through unharmed."""
    exact_multiply: bool = False
    exact_align: bool = False
    exact_round: bool = False

    @property
    def source_emin(self) -> int:
        return (FP16 if self.fp16_sources else FP32).emin

    @property
    def is_real(self) -> bool:
        return self.multiplied_bits == (9, 10) and not (self.exact_multiply or self.exact_align or self.exact_round)


@dataclass(frozen=True)
class Schedule:
    unit: MatrixUnit
    scalars_are_srca: bool = False
    step: int = TILE
    """Values of K that each phase covers before the next phase starts: a tile for MVMUL, a face for GAPOOL."""

    @property
    def registers(self) -> tuple[int, int]:
        """Which source register the scalars go to, and which the lanes."""
        return (0, 1) if self.scalars_are_srca else (1, 0)
