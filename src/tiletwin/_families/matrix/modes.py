"""A GPU as a list of modes, each one instruction with its formats and its rule."""

from dataclasses import dataclass, field
from itertools import product

from tiletwin._devices.base import Chip
from tiletwin._devices.evidence import Evidence
from tiletwin._families.matrix.products import ChipProduct
from tiletwin._families.matrix.sheet import DataSheet
from tiletwin._formats.catalogue import Format
from tiletwin._units.matrix.rule import Rule
from tiletwin._units.matrix.unit import Unit

Pair = tuple[Format, Format]


@dataclass(frozen=True)
class Mode:
    instruction: str
    """The family, such as `wgmma`."""
    k: int
    inputs: tuple[Format, ...]
    mixed: bool
    """Whether the two operands may have different formats."""
    accumulate: Format
    c_format: Format
    scale: Format | None
    scale_block: int | None
    rule: Rule
    evidence: Evidence = field(compare=False)
    mixed_evidence: Evidence = field(compare=False)
    """For operands of two formats, which captures seldom cover."""

    def __post_init__(self) -> None:
        for fmt in self.inputs:
            self.unit((fmt, fmt))

    @property
    def pairs(self) -> list[Pair]:
        return [(a, b) for a, b in product(self.inputs, repeat=2) if self.mixed or a == b]

    def evidence_for(self, inputs: Pair) -> Evidence:
        return self.evidence if inputs[0] == inputs[1] else self.mixed_evidence

    def unit(self, inputs: Pair) -> Unit:
        return Unit(self.rule, self.k, inputs, self.accumulate, self.c_format, self.scale, self.scale_block)


@dataclass(frozen=True)
class MatrixChip(Chip):
    modes: tuple[Mode, ...] = field(hash=False)
    """In order of preference: the first that fits the settings is the default."""
    nan: str
    """`ones` if a NaN result has every fraction bit set, or `quiet` for the top one alone."""
    catalogue: tuple[ChipProduct, ...] = field(default=(), compare=False)
    """The usual product comes first."""
    sheet: DataSheet | None = None
    """A user's own figures, for the cost models."""

    def product(self, name: str) -> ChipProduct:
        """The figures for a device's name. A name that is no product's has those of the usual one."""
        usual = self.catalogue[0].called(name) if self.catalogue else ChipProduct(name)
        return next((product for product in self.catalogue if product.name == name), usual)
