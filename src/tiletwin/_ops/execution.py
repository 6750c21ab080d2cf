"""What an op's stages are given besides their arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tiletwin._arrays import Array
from tiletwin._cluster import Client
from tiletwin._devices.base import Device
from tiletwin._ops.family import core_of
from tiletwin._ops.peaks import Peaks
from tiletwin._parallel import Progress, Task, run_all

if TYPE_CHECKING:
    from tiletwin._ops.vector.core import Core


@dataclass(frozen=True)
class Execution:
    device: Device
    """Resolved for this call."""
    threads: int
    progress: Progress | None = None
    client: Client | None = None
    row_numbers: Array | None = None
    """For a part of a call, where its lines stand among the whole call's. A kernel may go by their addresses."""
    peaks: Peaks | None = None
    """For a part of a product, those of the whole call."""

    @cached_property
    def core(self) -> "Core":
        return core_of(self.device)

    def run(self, tasks: Sequence[Task]) -> None:
        run_all(tasks, self.threads, self.progress)
