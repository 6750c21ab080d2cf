"""The engine of each resolved device."""

import functools

from tiletwin._devices.base import Device
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.engine import MatrixEngine
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._families.tensix.engine import TensixEngine
from tiletwin._ops.matmul.engine import Engine


@functools.lru_cache(maxsize=1024)
def engine_of(device: Device) -> Engine:
    assert isinstance(device, MatrixDevice | TensixDevice)
    return MatrixEngine(device) if isinstance(device, MatrixDevice) else TensixEngine(device)
