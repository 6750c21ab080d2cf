"""The few calls of the CUDA driver that run a kernel."""

from contextlib import ExitStack
from ctypes import c_int, c_void_p
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import DeviceError, TiletwinError
from tiletwin._extras import import_extra

_LONGEST_NAME = 256
_WITHOUT_A_CARD = "To probe a card elsewhere, write a kit with --kit. To emulate one, name it, as in --target h100."


class CudaCard:
    def __init__(self, number: int) -> None:
        try:
            self._driver = import_extra("cuda.bindings.driver", "cuda", "The cuda target")
            self._call("cuInit", 0)
        except (RuntimeError, TiletwinError) as error:
            raise DeviceError(f"No NVIDIA GPU was found ({str(error).rstrip('.')}). {_WITHOUT_A_CARD}") from None
        device, keys = self._call("cuDeviceGet", number), self._driver.CUdevice_attribute
        major = self._call("cuDeviceGetAttribute", keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self._call("cuDeviceGetAttribute", keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.capability: int = 10 * major + minor
        self.name: str = self._call("cuDeviceGetName", _LONGEST_NAME, device).partition(b"\0")[0].decode()
        self._context = self._call("cuDevicePrimaryCtxRetain", device)

    def _call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if status:
            raise DeviceError(f"CUDA's {function} failed: {status.name}.")
        return results[0] if results else None

    def load(self, cubin: bytes, name: str) -> object:
        self._call("cuCtxSetCurrent", self._context)
        return self._call("cuModuleGetFunction", self._call("cuModuleLoadData", cubin), name.encode())

    def launch(self, function: object, threads: int, a: Array, b: Array, c: Array) -> Array:
        """Run one block for each tile of `c`. The arrays are contiguous."""
        self._call("cuCtxSetCurrent", self._context)
        with ExitStack() as allocations:
            pointers = []
            for x in (a, b, c):
                pointers.append(self._call("cuMemAlloc", x.nbytes))
                allocations.callback(self._driver.cuMemFree, pointers[-1])
                self._call("cuMemcpyHtoD", pointers[-1], x.ctypes.data, x.nbytes)
            parameters = (*map(int, pointers), a.shape[1]), (c_void_p, c_void_p, c_void_p, c_int)
            self._call("cuLaunchKernel", function, *c.shape[:2], 1, threads, 1, 1, 0, 0, parameters, 0)
            d = np.empty_like(c)
            self._call("cuMemcpyDtoH", d.ctypes.data, pointers[2], d.nbytes)  # waits
        return d
