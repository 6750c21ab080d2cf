"""The few calls of the CUDA driver that run a kernel."""

import ctypes
import sys
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import DeviceError

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_WITHOUT_A_CARD = "To probe a card elsewhere, write a kit with --kit. To emulate one, name it, as in --target h100."


def load_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class CudaCard:
    def __init__(self, number: int) -> None:
        try:
            self._library = load_library()
            self._call("cuInit", 0)
        except (OSError, DeviceError) as error:
            raise DeviceError(f"No NVIDIA GPU was found ({str(error).rstrip('.')}). {_WITHOUT_A_CARD}") from None
        device, major, minor, name = c_int(), c_int(), c_int(), ctypes.create_string_buffer(256)
        self._call("cuDeviceGet", byref(device), number)
        self._call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
        self._call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, device)
        self._call("cuDeviceGetName", name, len(name), device)
        self.name, self.capability = name.value.decode(), 10 * major.value + minor.value
        self._context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            message = c_char_p()
            self._library.cuGetErrorString(status, byref(message))
            raise DeviceError(f"CUDA's {function} failed: {(message.value or b'unknown error').decode()}.")

    def load(self, cubin: bytes, name: str) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", byref(module), cubin)
        self._call("cuModuleGetFunction", byref(function), module, name.encode())
        return function

    def launch(self, function: c_void_p, threads: int, a: Array, b: Array, c: Array) -> Array:
        """Run one block for each tile of `c`. The arrays are contiguous."""
        self._call("cuCtxSetCurrent", self._context)
        with ExitStack() as allocations:
            pointers = [c_uint64() for _ in range(3)]
            for pointer, x in zip(pointers, (a, b, c), strict=True):
                self._call("cuMemAlloc_v2", byref(pointer), c_size_t(x.nbytes))
                allocations.callback(self._library.cuMemFree_v2, pointer)
                self._call("cuMemcpyHtoD_v2", pointer, c_void_p(x.ctypes.data), c_size_t(x.nbytes))
            steps = c_int(a.shape[1])
            parameters = (c_void_p * 4)(*map(ctypes.addressof, pointers), ctypes.addressof(steps))
            self._call("cuLaunchKernel", function, *c.shape[:2], 1, threads, 1, 1, 0, None, parameters, None)
            d = np.empty_like(c)
            self._call("cuMemcpyDtoH_v2", c_void_p(d.ctypes.data), pointers[2], c_size_t(d.nbytes))  # waits
        return d
