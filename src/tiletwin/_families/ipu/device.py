"""An IPU's settings."""

from dataclasses import dataclass

from tiletwin._devices.base import Device
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.settings import one_of, setting
from tiletwin._formats.catalogue import find_format, is_format


def _format(value: object) -> str:
    name = find_format(value).name if is_format(value) else value
    return one_of("fp16", "fp8")("fp8" if name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz") else name)


@dataclass(frozen=True, repr=False)
class IpuDevice(Device):
    _family = "ipu"
    dtype: str | None = setting(_format, "The operands' format: fp16 (the default) or fp8.")

    def _unit_evidence(self) -> Evidence:
        return Evidence("silicon", "kernel timings only")
