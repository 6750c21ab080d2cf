"""A call as ttnn's host sees it."""

from typing import Any, NamedTuple

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.request import Request
from tiletwin._devices.settings import split_pair
from tiletwin._families.tensix.defaults import dtype_of, stored_as
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.tile_formats import find_tile_format, tile_bytes

RELEASE = "0.81.1"
_CONFIG = ("math_fidelity", "math_approx_mode", "fp32_dest_acc_en", "packer_l1_acc")


class CoreMemory(NamedTuple):
    """A core's L1 in bytes, as ttnn reports it on a device that holds no tensor there."""

    size: int
    reserved: int

    @property
    def free(self) -> int:
        return self.size - self.reserved


_MEMORY = {"wormhole": CoreMemory(1_499_136, 105_824), "blackhole": CoreMemory(1_572_864, 111_744)}


def tile_size(fmt: object) -> int:
    return tile_bytes(find_tile_format(fmt))


def buffer_format(wide: bool) -> str:
    return "fp32" if wide else "bf16"


def unlike_ttnn(reason: str) -> Evidence:
    return Evidence("document", f"the settings of ttnn {RELEASE}, which {reason}", approximate=True)


class HostCall:
    def __init__(self, device: TensixDevice, request: Request) -> None:
        self.device, self.request, self.op = device, request, request.op
        self.first, self.second = map(stored_as, split_pair(dtype_of(device, request)))
        self.out = device.out_dtype or self.first
        self.weight = device.weight_dtype or buffer_format(self.second == "fp32")
        self.wormhole = device.architecture == "wormhole"
        self.memory = _MEMORY["wormhole" if self.wormhole else "blackhole"]
        self.has_config = any(name in device.settings for name in _CONFIG)

    def given(self, name: str, default: Any) -> Any:
        return self.device.settings.get(name, default)

    def has(self, *arguments: str) -> bool:
        return any(self.request.get(name) is not None for name in arguments)

    def best_fidelity(self, fp32_dst: bool = True) -> str:
        """ttnn steers round Wormhole's erratum."""
        return "HiFi3" if self.wormhole and fp32_dst else "HiFi4"
