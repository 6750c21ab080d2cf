"""What a model's run reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tiletwin._devices.base import Device
from tiletwin._errors import TiletwinError
from tiletwin._records import Record
from tiletwin._tables import Block, Table, duration
from tiletwin._timing.estimate import estimate

MatmulKind = tuple[Device, int, int, int, int]
"""A device, then the batch, m, k and n."""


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

    def _worded(self) -> str:
        if self.seconds is None:
            return f"not predicted. {self.not_modelled}"
        outside = f", of which {self.outside} lie outside the measured shapes" if self.outside else ""
        return f"{duration(self.seconds)} predicted on the card, for {self.calls} calls{outside}"


@dataclass(frozen=True)
class MemoryUse(Record):
    """The most that a framework has allocated on the device, against what the card has."""

    needed_bytes: int
    """Weights, cache and working buffers, in the framework's own formats. The driver's own memory is not counted."""
    card_bytes: int | None
    fits: bool | None
    """None if the card's memory is not known, or if it might not fit with the weights that the device rejected."""

    def _worded(self) -> str:
        needed = f"{self.needed_bytes / 2**30:,.2f} GiB needed"
        if self.card_bytes is None:
            return f"{needed}; the card's memory is not known"
        card = f"the card's {self.card_bytes / 2**30:,.4g} GiB"
        if self.fits is None:
            return f"{needed} of {card}, without the weights that were rejected, so it may not fit"
        verdict = "fits" if self.fits else "DOES NOT FIT"
        return f"{needed}, which {verdict} in {card}"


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
    assumed: list[str]
    """The libraries' choices that could not be known, and what was taken for each."""
    copies: Copies
    matmul_time: MatmulTime
    saved: list[Saved]
    unused_selectors: list[str]
    """Selectors of overrides, or of inputs to save, that matched no op."""
    calls: dict[str, int] = field(default_factory=dict)
    """How many calls on the device were `exact`, and how many `approximate`."""
    why_approximate: dict[str, list[str]] = field(default_factory=dict)
    """The reasons by op, where they are known."""
    memory: MemoryUse | None = None
    """Where the framework allocates through the device, as llama.cpp does."""
    warnings: list[str] = field(default_factory=list)
    """Settings that spoil the result, with their cure."""

    def _remark(self, op: str) -> str:
        if op in self.rejected:
            return f"rejected: {'; '.join(self.rejected[op])}"
        return "; ".join(["approximate"] * (op in self.approximate) + ["left on the CPU"] * (op in self.ops["cpu"]))

    def _tables(self) -> list[Block]:
        on_device, on_cpu, copies = self.ops["device"], self.ops["cpu"], self.copies
        ops = [(x, on_device.get(x, 0), on_cpu.get(x, 0), self._remark(x)) for x in on_device | on_cpu | self.rejected]
        fields = [
            ("device", self.device),
            *[("copies", f"{copies.count} of views, {copies.bytes:,} bytes; {copies.skipped} skipped")]
            * (copies != Copies()),
            ("matmuls", self.matmul_time._worded()),
            *([("memory", self.memory._worded())] if self.memory else []),
            *(("approximate", f"{op}: {why}") for op, reasons in self.why_approximate.items() for why in reasons),
            *(("assumed", choice) for choice in self.assumed),
            *(("saved for", saved.command) for saved in self.saved),
            *(("warning", warning) for warning in self.warnings),
            *(("warning", f"{selector} matched no op") for selector in self.unused_selectors),
            ("calls", ", ".join(f"{count} {kind}" for kind, count in self.calls.items())),
        ]
        return [Table(("op", "device", "CPU", "remark"), ops), Table(None, fields)]


def predict_time(matmuls: Mapping[MatmulKind, int]) -> MatmulTime:
    calls, seconds, outside = sum(matmuls.values()), [], 0
    for (device, batch, m, k, n), count in matmuls.items():
        try:
            cost = estimate("matmul", batch=batch, m=m, k=k, n=n, device=device)
        except TiletwinError as error:
            return MatmulTime(None, calls, 0, str(error))
        seconds.append(count * cost.seconds)
        outside += count * bool(cost.outside)
    return MatmulTime(math.fsum(seconds), calls, outside, None)  # a replay counts in another order
