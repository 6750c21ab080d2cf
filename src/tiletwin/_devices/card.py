"""What a GPU's driver says of it, for the frontends that stand in for one."""

from typing import NamedTuple

_SHARED_KIB = {(7, 0): 96, (7, 2): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
"""The most that a block may ask for, from CUDA's programming guide. Other NVIDIA cards have 99, and AMD's 64."""


class GpuCard(NamedTuple):
    name: str
    capability: tuple[int, int]
    gfx: str | None
    """AMD's target, or None for NVIDIA."""
    sms: int | None
    threads_per_sm: int | None

    @property
    def warp(self) -> int:
        return 64 if self.gfx and self.capability < (10, 0) else 32

    @property
    def shared_bytes(self) -> int:
        return 1024 * (64 if self.gfx else _SHARED_KIB.get(self.capability, 99))
