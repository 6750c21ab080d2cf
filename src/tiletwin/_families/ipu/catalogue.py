"""The IPU chips."""

from collections.abc import Iterator

from tiletwin._devices.base import Chip
from tiletwin._families.ipu.device import IpuDevice


def devices() -> Iterator[IpuDevice]:
    yield IpuDevice("ipu21", Chip("ipu21", "Graphcore", ("c600",)))


def modes(device: IpuDevice) -> Iterator[dict[str, object]]:
    yield {"evidence": "timing only", "source": device.evidence.source}
