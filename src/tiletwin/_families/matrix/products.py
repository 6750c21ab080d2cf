"""The products that carry a chip, with the figures on which libraries' kernels depend."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class ChipProduct:
    name: str
    """The canonical one, which a device is called by however it was spelt."""
    sms: int | None = None
    """The SMs or compute units of one device, if they are known."""
    capability: tuple[int, int] | None = None
    """NVIDIA's compute capability, or the first two numbers of AMD's gfx version."""
    threads_per_sm: int | None = None
    also: tuple[str, ...] = ()
    """Other names for the same product, such as those that drivers print."""
    lacks: tuple[str, ...] = ()
    """The instructions, formats and settings of its chip that it does not have."""
    stands_for: str | None = None
    """For an architecture or a compiler's target, the product whose figures are assumed."""

    def called(self, name: str) -> Self:
        return replace(self, name=name, also=(), stands_for=self.stands_for or self.name or None)
