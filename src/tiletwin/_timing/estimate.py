"""`tiletwin.estimate`."""

from collections.abc import Mapping
from dataclasses import dataclass

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.settings import word
from tiletwin._errors import NotModelledError
from tiletwin._families.ipu.device import IpuDevice
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._records import Record
from tiletwin._timing import gpu, tensix
from tiletwin._timing.calibration import THIN_BELOW, CalibrationLike, load
from tiletwin._timing.ipu import kernels
from tiletwin._timing.keywords import Keywords
from tiletwin._timing.model import Job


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
    """The family's mean relative error under cross-validation. None if it has no timing."""
    measured_rows: int
    thinly_measured: bool
    outside: tuple[str, ...]
    """Each way in which the call lies beyond the measurements. `error` holds only if there is none."""
    notes: tuple[str, ...]


def make_job(kernel: str, device: Device, given: Mapping[str, object]) -> Job:
    keywords = Keywords(word(kernel), given)
    if isinstance(device, IpuDevice):
        job = kernels.job(device, keywords)
    elif keywords.kernel not in ("matmul", "gemm"):
        raise NotModelledError(f"{kernel} has no cost model on {device.name}. Choices: matmul.")
    elif isinstance(device, TensixDevice):
        job = tensix.job(device, keywords)
    else:
        assert isinstance(device, MatrixDevice)
        job = gpu.job(device, keywords)
    keywords.refuse_rest()
    return job


def estimate(
    kernel: str, *, device: lookup.DeviceLike, calibration: CalibrationLike = None, **keywords: object
) -> Estimate:
    """Predict how long a kernel takes on a device.

    `matmul` takes `m`, `k` and `n`. The IPU's kernels take `rows` and `cols` on one tile. Other keywords
    select a variant or override the device's settings. `calibration` is a file from `tiletwin audit --fit`.
    A card or format with no basis in any timing raises `NotModelledError`.
    """
    chosen = lookup.device(device)
    job = make_job(kernel, chosen, keywords)
    family = load(calibration).find(job.card, job.model, job.edition)
    parts = job.model.price(job.shape, family.parameters)
    breakdown = {
        name: float(parts[name]) for name in sorted(parts, key=parts.__getitem__, reverse=True) if parts[name] > 0
    }
    cycles = sum(breakdown.values())
    schedule = job.model.schedule(job.shape, family.parameters) if job.model.schedule else {}
    return Estimate(
        kernel=word(kernel),
        device=chosen,
        seconds=cycles / job.hertz,
        cycles=cycles,
        breakdown=breakdown,
        limit=next(iter(breakdown)),
        settings=job.settings | schedule,
        family=str(family.key),
        error=family.mean_error,
        measured_rows=family.rows,
        thinly_measured=family.rows < THIN_BELOW,
        outside=family.outside(job),
        notes=job.notes,
    )
