"""ttnn's submodules, and the little else that tt-metal's own conftest files ask for. None of it changes bits."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

from tiletwin.ttnn import _device
from tiletwin.ttnn._products import scaled_dot_product_attention
from tiletwin.ttnn._refusals import Namespace

__all__ = [
    "CONFIG",
    "CONFIG_OVERRIDES",
    "CONFIG_PATH",
    "Config",
    "FabricTensixConfig",
    "GetPCIeDeviceID",
    "get_pcie_device_ids",
    "manage_config",
    "using_distributed_env",
]

CONFIG = Namespace(__name__="ttnn.CONFIG", enable_fast_runtime_mode=True, enable_logging=False, report_name=None)
CONFIG_PATH = CONFIG_OVERRIDES = None
Config = copy.copy
FabricTensixConfig = Enum("FabricTensixConfig", "DISABLED MUX")
ClusterType = Enum("ClusterType", "N150 N300 T3K GALAXY TG P100 P150")


@contextmanager
def manage_config(name: str, value: object) -> Iterator[None]:
    """Sets a field of `CONFIG` within a `with` block."""
    before = getattr(CONFIG, name)
    setattr(CONFIG, name, value)
    try:
        yield
    finally:
        setattr(CONFIG, name, before)


def GetPCIeDeviceID(device_id: int) -> int:
    """The same number."""
    return device_id


def get_pcie_device_ids() -> list[int]:
    """That of the one chip."""
    return [0]


def using_distributed_env() -> bool:
    """There is one host."""
    return False


def _cluster_type() -> ClusterType:
    return ClusterType.P150 if _device.is_blackhole() else ClusterType.N150


def _already_off() -> None:
    """No kernel is cached on disk, and nothing is traced."""


_CONTENTS: dict[str, dict[str, Any]] = {
    "transformer": {"scaled_dot_product_attention": scaled_dot_product_attention},
    "device": {
        **{name: getattr(_device, name) for name in (*_device.__all__, "is_blackhole", "is_wormhole_b0")},
        "DisablePersistentKernelCache": _already_off,
    },
    "distributed": {"get_num_pcie_devices": _device.get_num_devices},
    "cluster": {"ClusterType": ClusterType, "get_cluster_type": _cluster_type},
    "database": {"SQLITE_CONNECTION": None},
    "tracer": {"disable_tracing": _already_off},
}
SUBMODULES = {name: Namespace(__name__=f"ttnn.{name}", **contents) for name, contents in _CONTENTS.items()}
