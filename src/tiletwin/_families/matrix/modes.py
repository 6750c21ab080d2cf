"""A chip as a list of modes, each one instruction with its formats and its rule."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self

from tiletwin._devices.base import Chip
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.settings import Reader, Setting, count, flag, one_of
from tiletwin._errors import NotModelledError
from tiletwin._families.matrix.products import ChipProduct
from tiletwin._families.matrix.sheet import DataSheet
from tiletwin._formats.catalogue import Format
from tiletwin._units.matrix.rule import Rule
from tiletwin._units.matrix.unit import Unit

Pair = tuple[Format, Format]
SWITCHES: dict[str, Reader] = {"clamp": flag, "ebf16": flag, "schedule": one_of("wide", "dual"), "wave_size": count}
"""The device settings that choose among modes of the same instruction and formats."""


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
    when: tuple[tuple[str, tuple[Setting, ...]], ...] = ()
    """The values of `SWITCHES` that select it."""
    longest_k: int | None = None
    """Of a whole matmul."""

    def __post_init__(self) -> None:
        for fmt in self.inputs:
            self.unit((fmt, fmt))

    @property
    def pairs(self) -> list[Pair]:
        return [(a, b) for a, b in product(self.inputs, repeat=2) if self.mixed or a == b]

    @property
    def switches(self) -> dict[str, Setting]:
        """The settings that tell it from its neighbours."""
        return {key: values[0] for key, values in self.when if len(values) == 1}

    def switch_values(self, key: str) -> tuple[Setting, ...]:
        """A flag that the mode does not name is off."""
        return dict(self.when).get(key, (False,) if SWITCHES[key] is flag else ())

    def require_depth(self, depth: int) -> None:
        if self.longest_k and depth > self.longest_k:
            raise NotModelledError(
                f"K is {depth}, and above {self.longest_k} the bits depend on a schedule that the compiler picks. "
                "Name it: schedule=wide or schedule=dual."
            )

    def involves(self, names: tuple[str, ...]) -> bool:
        """Whether it has one of these instructions or accumulators, or needs one of these settings."""
        return not {self.instruction, self.accumulate.name, *dict(self.when)}.isdisjoint(names)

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

    def of_product(self, name: str) -> Self:
        own = self.product(name)
        kept = (mode for mode in self.modes if not mode.involves(own.lacks))
        modes = (
            replace(x, inputs=inputs) for x in kept if (inputs := tuple(f for f in x.inputs if f.name not in own.lacks))
        )
        return replace(self, modes=tuple(modes) if own.lacks else self.modes, catalogue=(own, *self.catalogue))

    def product(self, name: str) -> ChipProduct:
        """The figures for a device's name. A name that is no product's has those of the usual one."""
        usual = self.catalogue[0].called(name) if self.catalogue else ChipProduct(name)
        return next((product for product in self.catalogue if product.name == name), usual)
