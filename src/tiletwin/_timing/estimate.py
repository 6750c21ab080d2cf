"""`tiletwin.estimate`."""

import math
from dataclasses import dataclass

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.settings import spell, word
from tiletwin._ops.geometry import Geometry
from tiletwin._records import Record
from tiletwin._tables import Block, Table, duration
from tiletwin._timing.calibration import THIN_BELOW, CalibrationLike, load
from tiletwin._timing.families import make_job
from tiletwin._timing.model import Parts, percent


def product_extents(geometry: Geometry) -> tuple[int, int, int, int]:
    """A matrix product's batch, m, k and n. Matrices that share a right operand count as more rows."""
    batches, rows, columns = geometry.shape
    own = math.prod(geometry.arguments[geometry.factors[1]].shape[:-2]) or 1
    return own, batches * rows // own, geometry.depth, columns


def shares(heading: str, parts: Parts) -> Table:
    whole = sum(parts.values())
    rows = [(name, f"{cycles:,.0f}", f"{cycles / whole:.1%}") for name, cycles in parts.items() if cycles >= 0.5]
    return Table((heading, "cycles", "share"), rows)


@dataclass(frozen=True)
class Estimate(Record):
    """The predicted time of one kernel call."""

    kernel: str
    device: Device
    seconds: float
    cycles: float
    breakdown: dict[str, float]
    """Cycles by cause, largest first. They add up to `cycles`."""
    limit: str
    """The largest cause."""
    settings: dict[str, object]
    """What was priced, with the defaults filled in."""
    family: str
    """The card, the model, and the kernel revision or timer whose parameters were used."""
    error: float | None
    """The family's mean relative error under cross-validation. None if this card has fewer than four timings."""
    measured_rows: int
    thinly_measured: bool
    outside: tuple[str, ...]
    """Each way in which the call lies beyond the measurements. `error` holds only if there is none."""
    notes: tuple[str, ...]
    transfer_error: float | None = None
    """For a card priced from its data sheet: the mean error of doing so for the timed cards, each left out in turn."""

    def _tables(self) -> list[Block]:
        audit = f"error not known, with {self.measured_rows or 'no'} timing(s) of this card"
        if self.error is not None:
            audit = f"{self.error:.1%} mean error on {self.measured_rows:,} timing(s) from silicon, cross-validated"
        transfer = f"{percent(self.transfer_error)} mean error where timed cards are left out and priced this way"
        fields = [
            ("predicted", f"{duration(self.seconds)}, {self.cycles:,.0f} cycles"),
            ("device", self.device),
            ("settings", spell(self.settings)),
            ("family", self.family),
            ("audit", audit + "; thinly measured" * self.thinly_measured),
            *[("transfer", transfer)] * (self.transfer_error is not None),
            *[("outside", reason) for reason in self.outside or ["no, it is within what was measured"]],
            *[("note", note) for note in self.notes],
        ]
        return [Table(None, fields), shares("cause", self.breakdown)]


def estimate(
    kernel: str, *, device: lookup.DeviceLike, calibration: CalibrationLike = None, **keywords: object
) -> Estimate:
    """Predict how long a kernel takes on a device.

    `matmul` takes `m`, `k`, `n`, and `batch` for products that each have their own operands. `attention` takes
    `batch`, `heads`, `kv_heads`, `head_dim`, `queries`, `keys`, `causal` (true by default), `window` and
    `cache_dtype`. The vector ops take `rows` and `cols`, as do the IPU's kernels on one tile. Other keywords select a
    variant or override the device's settings. `calibration` is a file from `tiletwin.audit`.

    A GPU that was never timed is priced from its data sheet. What has no basis at all raises `NotModelledError`.
    """
    chosen = lookup.device(device)
    job = make_job(kernel, chosen, keywords)
    family = load(calibration).family_of(job)
    parts = job.model.price(job.shape, family.parameters)
    breakdown = {
        name: float(parts[name]) for name in sorted(parts, key=parts.__getitem__, reverse=True) if parts[name] > 0
    }
    cycles = sum(breakdown.values())
    schedule = job.model.schedule(job.shape, family.parameters) if job.model.schedule else {}
    own = family.key.card == job.card
    return Estimate(
        kernel=word(kernel),
        device=chosen,
        seconds=cycles / job.hertz,
        cycles=cycles,
        breakdown=breakdown,
        limit=next(iter(breakdown)),
        settings=job.settings | schedule,
        family=str(family.key),
        error=family.error if own else None,
        measured_rows=family.rows * own,
        thinly_measured=family.rows * own < THIN_BELOW,
        outside=family.outside(job),
        notes=job.notes,
        transfer_error=None if own else family.transfer_error,
    )
