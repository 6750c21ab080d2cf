"""Answers the questions that scripts put to `triton.runtime.driver.active`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton.testing
from triton.backends.compiler import GPUTarget

from tiletwin._devices.card import GpuCard
from tiletwin._models.host_clock import HostEvent


class StandInDriver:
    def __init__(self, card: GpuCard, tensors_on: torch.device) -> None:
        self._card, self._tensors_on = card, tensors_on
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def _properties(self, device: object = 0) -> dict[str, int | None]:
        card = self._card
        return {
            "multiprocessor_count": card.sms,
            "max_shared_mem": card.shared_bytes,
            "max_num_regs": 65536,
            "warpSize": card.warp,
            "max_threads_per_sm": card.threads_per_sm,
        }

    def get_current_target(self) -> Any:
        major, minor = self._card.capability
        gfx, warp = self._card.gfx, self._card.warp
        return GPUTarget("hip", gfx, warp) if gfx else GPUTarget("cuda", 10 * major + minor, warp)

    def get_active_torch_device(self) -> torch.device:
        return self._tensors_on

    def get_device_capability(self, device: object = 0) -> tuple[int, int]:
        return self._card.capability

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: object) -> None:
        """There is one."""

    def get_current_stream(self, device: object = 0) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., Any]:
        return triton.testing.do_bench  # type: ignore[no-any-return]

    def get_device_interface(self) -> object:
        return SimpleNamespace(Event=HostEvent, synchronize=lambda: None)

    def get_empty_cache_for_benchmark(self) -> None:
        """There is no cache to flush."""

    def clear_cache(self, cache: None) -> None:
        """There is no cache to flush."""
