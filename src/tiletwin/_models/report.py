"""What a model's run reports."""

from collections.abc import Mapping
from dataclasses import dataclass

from tiletwin._devices.base import Device
from tiletwin._errors import TiletwinError
from tiletwin._records import Record
from tiletwin._timing.estimate import estimate

MatmulKind = tuple[Device, int, int, int]
"""A device, then m, k and n."""


@dataclass(frozen=True)
class Copies(Record):
    """The copies that Tensix makes of views, since tiles have no strides."""

    count: int = 0
    bytes: int = 0
    """With the padding to whole tiles."""
    skipped: int = 0
    """Uses of a view for which the graph shows that no copy is needed."""


@dataclass(frozen=True)
class MatmulTime(Record):
    """The time that the card is predicted to spend in the matmuls alone."""

    seconds: float | None
    calls: int
    outside: int
    """Calls that lie beyond the timings that the cost model was fitted to."""
    not_modelled: str | None
    """Why there are no `seconds`."""


@dataclass(frozen=True)
class Saved(Record):
    """An op's real inputs."""

    file: str
    command: str
    """The `tiletwin explain` command that reads them."""


@dataclass(frozen=True)
class RunReport(Record):
    device: Device
    ops: dict[str, dict[str, int]]
    """Counts by op name under `device` and `cpu`. Views are left out."""
    rejected: dict[str, list[str]]
    """For the ops that the device turned down, the reasons. Other ops on the CPU were never offered to it."""
    approximate: list[str]
    """Ops that ran, whose bits are not those of a modelled unit."""
    copies: Copies
    matmul_time: MatmulTime
    saved: list[Saved]
    unused_selectors: list[str]
    """Selectors of overrides, or of inputs to save, that matched no op."""


def predict_time(matmuls: Mapping[MatmulKind, int]) -> MatmulTime:
    calls, seconds, outside = sum(matmuls.values()), 0.0, 0
    for (device, m, k, n), count in matmuls.items():
        try:
            cost = estimate("matmul", m=m, k=k, n=n, device=device)
        except TiletwinError as error:
            return MatmulTime(None, calls, 0, str(error))
        seconds += count * cost.seconds
        outside += count * bool(cost.outside)
    return MatmulTime(seconds, calls, outside, None)
