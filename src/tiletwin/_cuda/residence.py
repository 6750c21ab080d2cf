"""Every tensor is really the CPU's. One is on the card if its storage bears a mark, so views follow their base."""

import weakref
from typing import Any

import torch

from tiletwin.torch._unit import Tensor

CARD = torch.device("cuda", 0)
_MARK = "_is_on_emulated_card"
_GRAIN = 512
"""Bytes. CUDA's caching allocator rounds each block up to this."""


def storage_of(x: Tensor) -> Any:
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    if x.layout != torch.strided and not x.is_nested and not x.is_mkldnn:
        x = x._values() if x.is_sparse else x.values()
    return x.untyped_storage() if torch._C._has_storage(x) and not x.is_meta else None


def is_marked(storage: Any) -> bool:
    return hasattr(storage, _MARK)


def is_on_card(x: Tensor) -> bool:
    return is_marked(storage_of(x))


def names_card(device: Any) -> bool:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"CUDA error: invalid device ordinal. tiletwin stands in for one card, not for {device}.")
    return bool(device.type == "cuda")


class Allocations:
    """The bytes of the tensors that are on the card."""

    def __init__(self) -> None:
        self.now = self.peak = 0

    def place(self, storage: Any) -> None:
        if storage is not None and not is_marked(storage):
            setattr(storage, _MARK, True)
            size = -(-storage.nbytes() // _GRAIN) * _GRAIN
            weakref.finalize(storage, self._add, -size).atexit = False
            self._add(size)

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def reset_peak(self) -> None:
        self.peak = self.now
