"""One emulated chip, as ttnn's device."""

import os
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn

from tiletwin._devices import lookup
from tiletwin._devices.base import Device as Chip
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import OverridesLike
from tiletwin._models.report import RunReport
from tiletwin.ttnn._memory import CoreCoord, CoreGrid
from tiletwin.ttnn._refusals import missing
from tiletwin.ttnn._types import Shape

__all__ = [
    *("Arch", "CloseDevice", "CreateDevice", "Device", "DispatchCoreAxis", "DispatchCoreConfig", "DispatchCoreType"),
    *("GetDefaultDevice", "GetNumAvailableDevices", "MeshDevice", "MeshShape", "SetDefaultDevice", "SubDevice"),
    *("close_device", "close_mesh_device", "get_arch_name", "get_num_devices", "manage_device", "open_device"),
    *("open_mesh_device", "synchronize_device"),
]

Arch = Enum("Arch", "WORMHOLE_B0 BLACKHOLE")
DispatchCoreAxis = Enum("DispatchCoreAxis", "ROW COL")
DispatchCoreType = Enum("DispatchCoreType", "WORKER ETH")

_USUAL_CHIP = "n150"
_ARCHES = {"wormhole": Arch.WORMHOLE_B0, "blackhole": Arch.BLACKHOLE}
_DRAM_BANKS = {Arch.WORMHOLE_B0: 12, Arch.BLACKHOLE: 8}

standing_in: list[Ledger] = []
"""Those of the `emulate` blocks that are open, innermost last."""
_defaults: list["MeshDevice | None"] = [None]


def under_ttnn(chip: lookup.DeviceLike) -> Chip:
    found = lookup.device(chip)
    if found.architecture not in _ARCHES:
        raise DeviceError(f"ttnn runs on Tenstorrent's chips, such as n150 and p150, and not on {found.name}.")
    if found.settings.get("preset", "ttnn") != "ttnn":
        raise DeviceError(f"The drop-in runs ttnn's own kernels, so it cannot take preset={found.settings['preset']}.")
    return found.replace(preset="ttnn")


@dataclass
class DispatchCoreConfig:
    """On a card, this changes the grid. Here the chip's `grid` does."""

    type: DispatchCoreType | None = None
    axis: DispatchCoreAxis | None = None
    fabric_tensix_config: Any = None


@dataclass
class SubDevice:
    """A share of the cores."""

    cores: Any


def MeshShape(*lengths: Any) -> Shape:
    """The chips along each axis of a mesh."""
    return Shape(lengths[0] if len(lengths) == 1 and isinstance(lengths[0], Iterable) else lengths)


class MeshDevice:
    """One chip. Make it with `open_device`."""

    shape = Shape((1, 1))

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._programs: set[Hashable] = set()
        self._units: dict[Hashable, Any] = {}

    def report(self) -> RunReport:
        """tiletwin's own: the calls so far, with the reasons for those that were approximate."""
        return self._ledger.report()

    def arch(self) -> Arch:
        return _ARCHES[self._ledger.device.architecture]

    def compute_with_storage_grid_size(self) -> CoreCoord:
        return CoreCoord(*self._ledger.device._cores)  # type: ignore[attr-defined]

    @property
    def core_grid(self) -> CoreGrid:
        return CoreGrid(**self.compute_with_storage_grid_size()._asdict())

    def dram_grid_size(self) -> CoreCoord:
        return CoreCoord(_DRAM_BANKS[self.arch()], 1)

    def id(self) -> int:
        return 0

    def get_device_ids(self) -> list[int]:
        return [0]

    def get_num_devices(self) -> int:
        return 1

    def get_submeshes(self) -> list["MeshDevice"]:
        return []

    def num_program_cache_entries(self) -> int:
        """How many different calls did arithmetic. A card also counts those that only move data."""
        return len(self._programs)

    def clear_program_cache(self) -> None:
        self._programs.clear()

    disable_and_clear_program_cache = clear_program_cache

    def enable_program_cache(self) -> None:
        """It is always on."""

    def create_sub_device_manager(self, sub_devices: list[SubDevice], local_l1_size: int) -> list[SubDevice]:
        return sub_devices

    def load_sub_device_manager(self, sub_device_manager_id: object) -> None:
        self._ledger.assumed.add("a sub-device's ops are laid on the whole grid")

    def __getattr__(self, name: str) -> NoReturn:
        missing(f"ttnn.MeshDevice.{name}")

    def __repr__(self) -> str:
        return f"MeshDevice({self._ledger.device})"


Device = MeshDevice


def open_device(
    device_id: int = 0,
    *,
    chip: lookup.DeviceLike | None = None,
    overrides: OverridesLike = None,
    save: str | Iterable[str] = (),
    save_to: str | os.PathLike[str] = ".",
    threads: int | None = None,
    dispatch_core_config: DispatchCoreConfig | None = None,
    **memory_sizes: object,
) -> MeshDevice:
    """`chip` is a name such as "p150" or "wormhole:grid=8x9". The default is `emulate`'s chip, or else n150.

    `overrides`, `save`, `save_to` and `threads` are as for `emulate`. With any of these or `chip`, the device keeps a
    report of its own. ttnn's other keywords, such as `l1_small_size`, are accepted.
    """
    if device_id != 0:
        raise NotModelledError(f"device_id={device_id} is not modelled: there is one chip, whose id is 0.")
    if standing_in and not (chip or overrides or save or threads):
        ledger = standing_in[-1]
    else:
        ledger = Ledger(under_ttnn(chip or _current_chip()), overrides, save, save_to, threads)
    device = MeshDevice(ledger)
    asked = dispatch_core_config or DispatchCoreConfig()
    usual = DispatchCoreAxis.COL if device.arch() is Arch.BLACKHOLE else DispatchCoreAxis.ROW
    if asked.type is DispatchCoreType.ETH or asked.axis not in (None, usual):
        columns, rows = device.compute_with_storage_grid_size()
        ledger.assumed.add(f"the other dispatch cores leave a grid of {columns}x{rows}. Set grid= if not")
    return device


CreateDevice = open_device


def open_mesh_device(mesh_shape: Iterable[int] | None = None, **keywords: Any) -> MeshDevice:
    """A mesh of one chip. The keywords are `open_device`'s."""
    if any(length != 1 for length in mesh_shape or ()):
        raise NotModelledError(f"A mesh of {mesh_shape} is not modelled: there is one chip.")
    return open_device(**keywords)


def close_device(device: MeshDevice) -> None:
    """Its report can still be read."""
    device._units.clear()


CloseDevice = close_mesh_device = close_device


@contextmanager
def manage_device(device_id: int = 0, **keywords: Any) -> Iterator[MeshDevice]:
    """`open_device` for a `with` block."""
    device = open_device(device_id, **keywords)
    try:
        yield device
    finally:
        close_device(device)


def synchronize_device(device: MeshDevice, *queue: object, **sub_devices: object) -> None:
    """Every call has finished by the time that it returns."""


def SetDefaultDevice(device: MeshDevice | None) -> None:
    """For `GetDefaultDevice` to give back."""
    _defaults[0] = device


def GetDefaultDevice() -> MeshDevice | None:
    """What `SetDefaultDevice` was last given."""
    return _defaults[0]


def _current_chip() -> Chip:
    return standing_in[-1].device if standing_in else lookup.device(_USUAL_CHIP)


def get_arch_name() -> str:
    """`wormhole_b0` or `blackhole`: that of `emulate`'s chip, or else of an n150."""
    return _ARCHES[_current_chip().architecture].name.lower()


def is_wormhole_b0(device: MeshDevice | None = None) -> bool:
    return (device.arch().name.lower() if device else get_arch_name()) == "wormhole_b0"


def is_blackhole(device: MeshDevice | None = None) -> bool:
    return not is_wormhole_b0(device)


def get_num_devices() -> int:
    """One chip is modelled."""
    return 1


GetNumAvailableDevices = get_num_devices
