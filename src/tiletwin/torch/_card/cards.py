"""What answers the checks: a real card, or an emulated one in its place."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from tiletwin._arrays import Array
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._probing.dots import Multiply
from tiletwin._probing.targets import runner
from tiletwin._probing.targets.base import emulation
from tiletwin._probing.targets.cuda import cuda_target
from tiletwin._probing.targets.cuda.instructions import PtxInstruction
from tiletwin._probing.targets.devices import gpu_device
from tiletwin.testing import cuda_generator
from tiletwin.torch._card.calls import TorchCall
from tiletwin.torch._run import emulate
from tiletwin.torch._unit import Tensor

DRAWS = 400_000
"""More than any card holds threads, so that each thread draws again."""


def unit_of(card: Device, instruction: PtxInstruction) -> Multiply:
    formats, name = instruction.formats, f"{instruction.family}.k{instruction.k}"
    bare = card.replace(**dict.fromkeys(card.settings))
    return emulation(gpu_device(bare, dtype=formats.dtype, accumulate=formats.accumulate, instruction=name))


def draws_of(card: Device, seed: int) -> Array:
    draws = cuda_generator(seed, card)
    return np.stack([draws.rand(DRAWS), draws.randn(DRAWS)])


class CheckedCard(ABC):
    name: str
    model: str | None
    """The device that should give its bits, if that is known."""

    @abstractmethod
    def instruction(self, instruction: PtxInstruction) -> Multiply: ...

    @abstractmethod
    def result(self, call: TorchCall, inputs: list[Tensor]) -> Array: ...

    @abstractmethod
    def draws(self, seed: int) -> Array:
        """`rand` and then `randn`, after `manual_seed`."""


class RealCard(CheckedCard):
    def __init__(self, name: str) -> None:
        if not name and not torch.cuda.is_available():
            raise DeviceError(
                "PyTorch sees no CUDA or ROCm card. For its CPU matmul, use --target torch:cpu with a --device."
            )
        self._device = torch.device(name or "cuda")
        self._is_card = self._device.type == "cuda"
        if self._is_card and (self._device.index or 0) >= torch.cuda.device_count():
            raise DeviceError(f"PyTorch sees {torch.cuda.device_count()} cards, and none is {name}.")
        self.name = runner.describe(self._device)
        self.model = torch.cuda.get_device_name(self._device) if self._is_card else None

    def instruction(self, instruction: PtxInstruction) -> Multiply:
        if not self._is_card:
            raise NotModelledError(f"{self._device} runs no PTX")
        name = f"{instruction.family}.k{instruction.k}"
        return cuda_target(instruction.formats, name, str(self._device.index or 0)).multiply

    def result(self, call: TorchCall, inputs: list[Tensor]) -> Array:
        return np.asarray(call([x.to(self._device) for x in inputs]))

    def draws(self, seed: int) -> Array:
        options = {"generator": torch.Generator(self._device).manual_seed(seed), "device": self._device}
        return np.asarray(torch.stack([torch.rand(DRAWS, **options), torch.randn(DRAWS, **options)]).cpu())


class EmulatedCard(CheckedCard):
    def __init__(self, name: str) -> None:
        self._device = lookup.device(name, preset="pytorch")
        self.name, self.model = f"{self._device}, emulated", self._device.name

    def instruction(self, instruction: PtxInstruction) -> Multiply:
        return unit_of(self._device, instruction)

    def result(self, call: TorchCall, inputs: list[Tensor]) -> Array:
        with emulate(self._device):
            return np.asarray(call(inputs))

    def draws(self, seed: int) -> Array:
        return draws_of(self._device, seed)


def open_card(name: str) -> CheckedCard:
    """`name` is one of PyTorch's devices, or one of tiletwin's to stand in for a card."""
    return RealCard(name) if name.partition(":")[0] in ("", "cuda", "cpu") else EmulatedCard(name)
