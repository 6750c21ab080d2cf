"""Keeps PyTorch's idle threads off the kernels' cores."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from tiletwin.torch._unit import Tensor

_WORTH_SHARING = 1 << 20
"""Elements. After a shared op, PyTorch's threads spin for milliseconds on the cores that the next matmul needs."""

_LIBRARY = ctypes.PyDLL(torch._C.__file__)
_SETTERS = [getattr(_LIBRARY, x) for x in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local") if hasattr(_LIBRARY, x)]
"""These bind the calling thread alone. `torch.set_num_threads` also sets the count that any thread adopts, for good,
at its first op."""


def alone_if_small(tensors: list[Tensor], function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function of these tensors, on one of PyTorch's threads unless one of them is large."""
    threads = torch.get_num_threads()
    if threads == 1 or max(map(torch.Tensor.numel, tensors), default=0) >= _WORTH_SHARING:
        return function(*arguments)
    try:
        for set_threads in _SETTERS:
            set_threads(1)
        return function(*arguments)
    finally:
        for set_threads in _SETTERS:
            set_threads(threads)
