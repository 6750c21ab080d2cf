"""Stands in for a compiled kernel: takes a launch's arguments, runs the programs and counts what they did."""

import gc
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from triton.runtime.jit import TensorWrapper

from tiletwin._errors import InputError
from tiletwin._models.ledger import Ledger
from tiletwin.torch._hooks import current_run
from tiletwin.triton._access import TileDescriptor
from tiletwin.triton._compiler import Compilation
from tiletwin.triton._ir import dtype_of
from tiletwin.triton._memory import CardMemory
from tiletwin.triton._program import KernelProgram


def _flattened(types: Sequence[Any], arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Those that were not compiled in as constants."""
    for kind, argument in zip(types, arguments, strict=False):
        if isinstance(kind, tuple):
            yield from _flattened(kind, argument)
        elif kind != "constexpr":
            yield kind, argument


def _storage(tensor: Any) -> Any:
    tensor = tensor.base if isinstance(tensor, TensorWrapper) else tensor
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cpu:
        where = getattr(tensor, "device", type(tensor).__name__)
        raise InputError(f"An emulated kernel takes PyTorch's CPU tensors, and was given one of {where}.")
    return tensor.untyped_storage()


def _every_storage() -> list[Any]:
    tensors = (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor))
    return [x.untyped_storage() for x in tensors if x.is_cpu and torch._C._has_storage(x)]


class EmulatedKernel:
    """What a launch or `warmup` returns. Attributes such as `asm` and `metadata` are the real compiled kernel's."""

    def __init__(self, code: Compilation, types: Sequence[Any], ledger: Ledger) -> None:
        self._code, self._types, self._ledger = code, types, ledger
        self._program = KernelProgram(code, ledger)
        self._parameters = re.findall(r"%arg\d+: (!tt\.\w+|\w+)", self._program.entry.text)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._code.binary, name)

    def _init_handles(self) -> None:
        """On a card, this loads the binary."""

    def _usage(self, nvidia: str, amd: str) -> int:
        if self._code.is_nvidia:
            return int(re.findall(rf"{nvidia}:(\d+)", self._code.inspected("cuobjdump", "-res-usage"))[0])
        return int(re.findall(rf"{amd}:\s*(\d+)", self._code.binary.asm["amdgcn"])[0])

    @property
    def n_regs(self) -> int:
        return self._usage("REG", "vgpr_count")

    @property
    def n_spills(self) -> int:
        return self._usage("STACK", "private_segment_fixed_size") // 4

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._launch(grid, arguments)

    def _launch(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        extents = [operator.index(x) for x in (*grid, 1, 1)[:3]]
        if len(grid) > 3 or min(extents) < 0 or (self._code.is_nvidia and max(extents[1:]) > 65535):
            raise InputError(f"The card cannot launch a grid of {tuple(grid)}.")
        with torch._C.DisableTorchFunction():  # which would say that a stand-in's tensors are on the card
            values, storages = self._values(arguments)
            memory = CardMemory(storages + (_every_storage() if self._program.follows_pointers else []))
        if run := current_run():  # it keeps copies of weights, and cannot see a kernel's stores
            for storage in storages:
                run._weights.pop(storage, None)
        ran = self._program.launch(extents, values, memory)
        for name in sorted({name for name, _ in ran}):
            self._ledger.count(f"tl.{name}", [f"{self._code.name}: {why}" for of, why in ran if of == name and why])

    def _values(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """One for each parameter of the IR, and the tensors' storages."""
        flat: list[Any] = []
        storages = []
        for kind, x in _flattened(self._types, arguments):
            if kind.startswith("tensordesc"):
                storages.append(_storage(x.base))
                parts = TileDescriptor(x.base.data_ptr(), x.shape, x.strides, x.padding == "nan", x.round_f32_to_tf32)
                is_whole = self._parameters[len(flat)] == "!tt.tensordesc"  # older cards get its parts
                flat += [parts] if is_whole else [parts.base, *x.shape, *x.strides, *parts[3:]]
                flat += [*x.shape, *x.strides]
            elif kind.startswith("*"):
                storages.append(_storage(x))
                flat.append(x.data_ptr())
            else:
                flat.append(x)
        pairs = zip(flat, self._parameters, strict=True)
        return [x if kind == "!tt.tensordesc" else np.array(x).astype(dtype_of(kind)) for x, kind in pairs], storages
