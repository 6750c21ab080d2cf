"""What each family of chips can price and plan."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tiletwin._devices.base import Device
from tiletwin._devices.settings import word
from tiletwin._errors import NotModelledError, unknown
from tiletwin._timing.calibration import Calibration
from tiletwin._timing.gpu import calls, sheets
from tiletwin._timing.ipu import kernels
from tiletwin._timing.ipu.partitions import IpuSpace
from tiletwin._timing.keywords import Keywords
from tiletwin._timing.model import Job
from tiletwin._timing.planning.space import PlannedGemm, Space
from tiletwin._timing.tensix import layout
from tiletwin._timing.tensix.placements import TensixSpace
from tiletwin._timing.vector import vector_ops

JobReader = Callable[[Any, Keywords], Job]
BATCHED = ("bmm", "batched_matmul")
_MATMULS = ("matmul", "gemm", "linear", *BATCHED)


class Pricing(NamedTuple):
    kernels: Mapping[str, JobReader]
    vector: JobReader | None
    """For every vector op alike."""
    plans: Callable[[Any, Sequence[PlannedGemm], Keywords, Calibration], Space[Any]] | None = None
    memory_bytes: Callable[[Any], float] = lambda device: 0


PRICING = {
    "matrix": Pricing(
        {**dict.fromkeys(_MATMULS, calls.matmul_job), "attention": calls.attention_job},
        calls.vector_job,
        memory_bytes=lambda device: sheets.card_of(device).memory_bytes,
    ),
    "tensix": Pricing(
        dict.fromkeys(_MATMULS, layout.matmul_job),
        layout.vector_job,
        TensixSpace,
        lambda device: layout.card_of(device).dram_bytes,
    ),
    "ipu": Pricing(dict.fromkeys((*kernels.KERNELS, *kernels.ALIASES), kernels.job), None, IpuSpace),
}


def memory_of(device: Device) -> int | None:
    """The card's bytes of memory, if a data sheet gives them."""
    try:
        return round(PRICING[device._family].memory_bytes(device)) or None
    except NotModelledError:
        return None


def make_job(kernel: str, device: Device, given: Mapping[str, object]) -> Job:
    keywords, pricing = Keywords(word(kernel), given), PRICING[device._family]
    read = pricing.kernels.get(keywords.kernel)
    if read is None:
        others = vector_ops() if pricing.vector else {}
        if pricing.vector is None or keywords.kernel not in others:
            raise NotModelledError(unknown(f"{device.name} kernel", kernel, [*pricing.kernels, *sorted(others)]))
        read = pricing.vector
    job = read(device, keywords)
    keywords.refuse_rest()
    return job
