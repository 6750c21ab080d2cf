"""`tiletwin.triton.emulate`: takes over Triton's launches, its autotuner's choice and its driver."""

import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn, TypeAlias
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
import triton
from triton.runtime import Autotuner, JITFunction, driver
from triton.runtime.interpreter import InterpretedFunction

from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError, NotModelledError
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import OverridesLike
from tiletwin._models.run import FrontendRun
from tiletwin.triton._compiler import Compilation, require_known_release
from tiletwin.triton._driver import StandInDriver
from tiletwin.triton._kernel import EmulatedKernel

ConfigChoice: TypeAlias = int | Mapping[str, object] | triton.Config | Callable[[str, list[Any]], Any]
_TUNE, _PRUNE = Autotuner.run, Autotuner.prune_configs
_compiled: WeakKeyDictionary[Any, dict[str, Compilation]] = WeakKeyDictionary()


def refuse_interpreter() -> NoReturn:
    raise NotModelledError("TRITON_INTERPRET was set, so Triton's own interpreter would run this kernel. Unset it.")


def settings_of(config: Any) -> dict[str, Any]:
    return {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}


def _picked(choice: ConfigChoice, kernel: str, configs: list[Any]) -> Any:
    if callable(choice):
        return choice(kernel, configs)
    if isinstance(choice, triton.Config):
        return choice
    if isinstance(choice, Mapping):
        found = [x for x in configs if all(x.all_kwargs().get(key) == value for key, value in choice.items())]
    else:
        found = [configs[choice]] if isinstance(choice, int) and -len(configs) <= choice < len(configs) else []
    if not found:
        listed = "; ".join(f"{index}: {settings_of(config)}" for index, config in enumerate(configs))
        raise InputError(f"{kernel} has no config {choice!r}. Choices: {listed}.")
    return found[0]


class TritonRun(FrontendRun):
    """The kernels that ran within a `with` block. Make one with `tiletwin.triton.emulate`.

    An op counts once for each launch in which it ran, and the report lists the configs that were taken.
    """

    def __init__(self, ledger: Ledger, config: ConfigChoice = 0, tensors_on: str = "cpu") -> None:
        if (card := ledger.device._card) is None:
            raise NotModelledError(f"Triton has no target for {ledger.device.name}. Choose an NVIDIA or AMD GPU.")
        super().__init__(ledger)
        self._choice, self._driver = config, StandInDriver(card, torch.device(tensors_on))
        self._binders: dict[Any, Any] = {}
        self._kernels: dict[Compilation, EmulatedKernel] = {}
        self._tuned: defaultdict[Any, dict[Any, Any]] = defaultdict(dict)
        self._one_at_a_time = threading.RLock()

    def _take_over(self, stack: ExitStack) -> None:
        for owner, name, value in (
            (driver, "_active", self._driver),
            (JITFunction, "run", lambda *args, **kwargs: self._launch(*args, **kwargs)),
            (InterpretedFunction, "run", lambda *args, **kwargs: refuse_interpreter()),
            (Autotuner, "run", lambda *args, **kwargs: self._tune(*args, **kwargs)),
            (Autotuner, "prune_configs", lambda tuner, kwargs: self._chosen_first(tuner, kwargs)),
            (Autotuner, "_bench", lambda *args, **kwargs: [0.0]),  # of equal times, Triton takes the first
        ):
            stack.enter_context(patch.object(owner, name, value))

    def _chosen_first(self, tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        name, configs = tuner.base_fn.__name__, list(_PRUNE(tuner, kwargs))
        chosen = _picked(self._choice, name, configs)
        self._ledger.assumed.add(f"autotune picks {settings_of(chosen)} for {name}")
        return [chosen, *(config for config in configs if config is not chosen)]

    def _tune(self, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Triton's own tuner runs the hooks. Its memory of real timings is neither read nor changed."""
        with self._one_at_a_time, patch.multiple(tuner, cache=self._tuned[tuner], cache_results=False):
            return _TUNE(tuner, *args, **kwargs)

    def _launch(self, function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> EmulatedKernel:
        for hook in function.pre_run_hooks:
            hook(*args, **kwargs)
        with self._one_at_a_time:
            kernel, arguments = self._specialised(function, args, kwargs)
            if not warmup:
                kernel._launch(grid(arguments) if callable(grid) else grid, list(arguments.values()))
        return kernel

    def _specialised(self, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[EmulatedKernel, dict[str, Any]]:
        """As on a card, a kernel is compiled anew for its arguments' types and alignments."""
        if function not in self._binders:
            require_known_release()
            if function.is_gluon():
                raise NotModelledError(f"{function.__name__} is a Gluon kernel, and those are not modelled.")
            self._binders[function] = function.create_binder()[3:]
        backend, binder = self._binders[function]
        kwargs["debug"] = kwargs.get("debug", function.debug) or triton.knobs.runtime.debug
        arguments, specialisation, given = binder(*args, **kwargs)
        key = str((backend.target, specialisation, given, triton.knobs.language.default_fp_fusion))
        if (code := _compiled.setdefault(function, {}).get(key)) is None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # news of a later release
                options, *signature = function._pack_args(backend, kwargs, arguments, specialisation, given)
            code = _compiled[function][key] = Compilation(function.ASTSource(function, *signature), backend, options)
        for (name, _), (value, scope) in function.used_global_vals.items():
            if scope.get(name) != value:
                raise InputError(f"The global {name} has changed since {code.name} was compiled, which Triton forbids.")
        if code not in self._kernels:
            self._kernels[code] = EmulatedKernel(code, [kind for kind, _ in specialisation], self._ledger)
        return self._kernels[code], arguments


def emulate(
    device: DeviceLike,
    *,
    config: ConfigChoice = 0,
    overrides: OverridesLike = None,
    save: str | Iterable[str] = (),
    save_to: str | os.PathLike[str] = ".",
    threads: int | None = None,
) -> TritonRun:
    """Within `with emulate(device) as run:`, every launch of a `@triton.jit` kernel runs on the device, on CPU tensors.

    Triton compiles each kernel for the card, so one that the card would refuse raises Triton's own error.

    `config` stands for `triton.autotune`'s choice: an index, a mapping such as `{"BLOCK_K": 64}` for the first config
    that agrees with it, a `triton.Config`, or a function of the kernel's name and its configs that returns one.
    `overrides` maps selectors, such as a kernel's name, to settings for its `tl.dot`. The first tiles of the dots that
    `save` selects go to `save_to`. `threads` defaults to every core.
    """
    require_known_release()
    return TritonRun(Ledger(device, overrides, save, save_to, threads), config)
