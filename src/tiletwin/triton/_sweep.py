"""`tiletwin.triton.sweep`: which of `autotune`'s configs change the bits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from triton.compiler.errors import CompilationError

from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._records import Record
from tiletwin._tables import Block, Table
from tiletwin.triton._run import emulate, settings_of


@dataclass(frozen=True)
class ConfigResult(Record):
    """What one config gave, beside the result with every kernel's first."""

    kernel: str
    config: dict[str, Any]
    group: int | None
    """Configs with the same number gave the same bits, and 0 is the first config's. None if it does not compile."""
    changed: int
    """Elements whose bits differ."""
    max_abs: float
    approximate: list[str]
    """The operations whose bits may not be the card's."""


@dataclass(frozen=True)
class ConfigSweep(Record):
    """The results of `tiletwin.triton.sweep`."""

    results: list[ConfigResult]
    changes_bits: bool

    def _tables(self) -> list[Block]:
        rows = [
            (
                x.kernel,
                ", ".join(f"{key}={value}" for key, value in x.config.items()),
                *(("does not compile", "", "") if x.group is None else (x.group, x.changed, f"{x.max_abs:.3g}")),
                " ".join(x.approximate),
            )
            for x in self.results
        ]
        verdict = "The config changes the bits." if self.changes_bits else "Every config gives the same bits."
        return [Table(("kernel", "config", "group", "changed", "max abs", "approximate"), rows), verdict]


def _bits(result: object) -> Any:
    """Float64 tells apart all values of the narrower types."""
    tensors = [x.detach().flatten().double() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
    if not tensors:
        raise InputError("The function to sweep must return the tensors that its kernels wrote.")
    return torch.cat(tensors).view(torch.int64)


def sweep(function: Callable[[], object], device: DeviceLike, *, threads: int | None = None) -> ConfigSweep:
    """Call `function` under `emulate` once for each config of each autotuned kernel that it launches.

    It takes no arguments, must use the same inputs each time, and returns the tensors to compare. One kernel's config
    is varied at a time, and the others keep their first. `threads` defaults to every core.
    """
    met: dict[str, list[Any]] = {}

    def outcome(kernel: str = "", config: Any = None) -> tuple[Any, list[str]]:
        def choose(name: str, configs: list[Any]) -> Any:
            met.setdefault(name, configs)
            return config if name == kernel and config in configs else configs[0]

        with emulate(device, config=choose, threads=threads) as run:
            return _bits(function()), sorted(run._ledger.approximate)

    first = outcome()
    if not met:
        raise InputError("The function launched no kernel with several autotune configs.")
    groups, results = [first[0]], []
    for kernel, config in [(kernel, config) for kernel, configs in met.items() for config in configs]:
        try:
            bits, approximate = first if config is met[kernel][0] else outcome(kernel, config)
        except CompilationError:
            results.append(ConfigResult(kernel, settings_of(config), None, 0, 0.0, []))
            continue
        groups += [bits] * (not any(map(bits.equal, groups)))
        differs = bits != first[0]
        distance = (bits.view(torch.float64) - first[0].view(torch.float64))[differs].abs()
        size = int(differs.sum()), float(distance.max()) if len(distance) else 0.0
        group = list(map(bits.equal, groups)).index(True)
        results.append(ConfigResult(kernel, settings_of(config), group, *size, approximate))
    return ConfigSweep(results, len(groups) > 1)
