"""What `emulate` changes in PyTorch for the whole process. All of it is undone when the last block ends."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.utils.checkpoint

from tiletwin.torch._autocast import as_on_cuda, autocast_ops
from tiletwin.torch._higher_order import run_plainly
from tiletwin.torch._unit import tensors_in
from tiletwin.torch._whole_ops import SDPA, WHOLE_OPS

if TYPE_CHECKING:
    from tiletwin.torch._run import Run

_KEY = torch._C.DispatchKey.AutocastIPU
"""It comes before autograd and the CPU's autocast, and no op has a kernel for it. A block's thread turns it on."""
_CPU_AUTOCAST = torch._C.DispatchKey.AutocastCPU


class _Running(threading.local):
    def __init__(self) -> None:
        self.runs: list[Run] = []


_running = _Running()
_lock, _patches = threading.Lock(), ExitStack()
_blocks: list["Run"] = []


def current_run() -> "Run | None":
    return _running.runs[-1] if _running.runs else None


def whole_ops_seen(are_seen: bool) -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(_KEY, not are_seen)


def _before_autograd(op: Any, *args: Any, **kwargs: Any) -> Any:
    if (run := current_run()) and not run._owns(tensors_in(args, kwargs)):
        run = None
    call = functools.partial(WHOLE_OPS[op], run) if run and op in WHOLE_OPS else op
    with whole_ops_seen(False):
        # Under another preset the CPU's own lists hold, and those too narrow attention.
        if not (run and (run._stands_for_cuda or op is SDPA)):
            return call(*args, **kwargs)
        is_on, dtype = torch.is_autocast_enabled(run._autocast_type), torch.get_autocast_dtype(run._autocast_type)
        with torch._C._SetExcludeDispatchKeyGuard(_CPU_AUTOCAST, True):
            return as_on_cuda(op, call, dtype, args, kwargs) if is_on else call(*args, **kwargs)


@functools.cache
def _kernels() -> tuple[Any, Any]:
    """They stay registered, since nothing reaches them outside a block."""
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY.name)
    for op in {*autocast_ops(), *WHOLE_OPS}:
        own.impl(op, functools.partial(_before_autograd, op), _KEY.name)
    return others, own


def _autocast(
    original: Callable[..., None], run: "Run", self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    """The tensors that stand for the card's are the CPU's, and models ask their tensors which autocast is theirs."""
    if run._is_native and device_type == "cuda":
        device_type, dtype = run._autocast_type, dtype or torch.get_autocast_dtype("cuda")
    original(self, device_type, dtype, *args, **kwargs)


def _enter_autocast(original: Callable[..., Any], run: "Run", self: Any) -> Any:
    """Code that asks whether CUDA's autocast is on gets the same answer."""
    entered = original(self)
    if run._is_native and self.device == run._autocast_type == "cpu":
        self._cuda_before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        _set_cuda_autocast(self._enabled, self.fast_dtype if self._enabled else self._cuda_before[1])
    return entered


def _exit_autocast(original: Callable[..., Any], run: "Run", self: Any, *error: object) -> Any:
    if before := vars(self).pop("_cuda_before", None):
        _set_cuda_autocast(*before)
    return original(self, *error)


def _set_cuda_autocast(is_enabled: bool, dtype: object) -> None:
    torch.set_autocast_enabled("cuda", is_enabled)
    torch.set_autocast_dtype("cuda", dtype)


def _higher_order(original: Callable[..., Any], run: "Run", op: Any, *args: Any, **kwargs: Any) -> Any:
    has_plain_form = torch._C.DispatchKey.CompositeExplicitAutograd in op.py_kernels
    return run_plainly(run, op, args, kwargs) if has_plain_form else original(op, *args, **kwargs)


def _checkpoint(original: Callable[..., Any], run: "Run", state: Any, function: Callable[..., Any], *args: Any) -> Any:
    return original(state, run._places.pinned(function), *args)


def _patch(owner: type, name: str, change: Callable[..., Any]) -> Any:
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return change(original, run, *args, **kwargs) if (run := current_run()) else original(*args, **kwargs)

    return mock.patch.object(
        owner, name, staticmethod(patched) if isinstance(vars(owner)[name], staticmethod) else patched
    )


def _install(stack: ExitStack) -> None:
    _kernels()
    # PyTorch has whole transformer layers and LSTMs as single ops, and compiled code has its own, which hide matmuls.
    stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(_patch(torch.autocast, "__init__", _autocast))
    stack.enter_context(_patch(torch.autocast, "__enter__", _enter_autocast))
    stack.enter_context(_patch(torch.autocast, "__exit__", _exit_autocast))
    stack.enter_context(_patch(torch._ops.HigherOrderOperator, "__call__", _higher_order))
    stack.enter_context(_patch(torch.utils.checkpoint.CheckpointFunction, "forward", _checkpoint))
    stack.enter_context(_patch(torch.utils.checkpoint._CheckpointFrame, "__init__", _checkpoint))


@contextmanager
def on_this_thread(run: "Run") -> Iterator[None]:
    _running.runs.append(run)
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY), whole_ops_seen(True):
            yield
    finally:
        _running.runs.pop()


@contextmanager
def hooked(run: "Run") -> Iterator[None]:
    with _lock:
        if not _blocks:
            _install(_patches)
        _blocks.append(run)
    try:
        with on_this_thread(run):
            yield
    finally:
        with _lock:
            _blocks.remove(run)
            if not _blocks:
                _patches.close()
