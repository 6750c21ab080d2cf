"""`tiletwin.torch.emulate`: takes ops from PyTorch's dispatcher, below autograd, so that gradients flow."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import OverridesLike, Site
from tiletwin._models.report import RunReport
from tiletwin.torch._ops import EVERY_OP, MATRIX_OPS, OTHER_MATRIX_OPS, name_of
from tiletwin.torch._places import Places
from tiletwin.torch._results import blank_results, filled
from tiletwin.torch._unit import RejectedError, Tensor, TensorSite, TorchArithmetic, Weights

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]
_WORTH_SHARING = 1 << 20
"""Elements. A smaller op gains less from PyTorch's threads than their spinning costs the next matmul."""


def _tensors(*trees: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


@contextmanager
def _unfused() -> Iterator[None]:
    """PyTorch has whole transformer layers and LSTMs as single ops, which would hide their matmuls."""
    before = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before[0])
        torch.backends.mkldnn.enabled = before[1]


@contextmanager
def _serial_if_small(tensors: list[Tensor]) -> Iterator[None]:
    """After a shared op, PyTorch's threads spin for milliseconds on the cores that the kernels need."""
    threads = torch.get_num_threads()
    if all(x.numel() < _WORTH_SHARING for x in tensors):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Dispatch(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, run: "Run") -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: object, args: _Arguments = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._can_decompose():  # such as linear, which arrives whole in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **kwargs)
        with _serial_if_small(_tensors(args)):
            return self._run._dispatch(func, args, kwargs)


class _WholeRmsNorm(TorchFunctionMode):  # type: ignore[misc]
    """PyTorch breaks this norm into steps before they reach the dispatcher."""

    def __init__(self, run: "Run") -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: object, args: _Arguments = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.rms_norm, torch.nn.functional.rms_norm):
            return func(*args, **kwargs)
        with _disable_current_modes():
            result = func(*args, **kwargs)  # autograd keeps this one's steps, and the device gives the values
            with torch.no_grad():
                self._run._offer("rms_norm", args, kwargs, lambda: result, result.data)
        return result


class Run:
    """The ops that ran within a `with` block. Make one with `tiletwin.torch.emulate`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._places = ledger, Places()
        self._ops = EVERY_OP if ledger.hosting.takes_vector_ops(ledger.device) else MATRIX_OPS
        self._weights: Weights = WeakIdKeyDictionary()
        self._units: dict[Site, TensorSite | None] = {}
        self._exits: list[ExitStack] = []

    @property
    def ops(self) -> dict[str, dict[str, int]]:
        """Counts by op name under `device` and `cpu`. Views are left out."""
        return self._ledger.ops

    def report(self) -> RunReport:
        """The counts, the ops that were rejected or approximate, and the predicted time of the matmuls."""
        return self._ledger.report()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self._weights.clear)  # a change to a parameter is seen only within the block
            stack.enter_context(_unfused())
            stack.enter_context(self._places.following())
            if "rms_norm" in self._ops:
                stack.enter_context(_WholeRmsNorm(self))
            stack.enter_context(_Dispatch(self))
            self._exits.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()

    def _dispatch(self, func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        writes = func._schema.is_mutable
        target = kwargs.get("out", args[0]) if writes and args else None
        inputs = {key: value for key, value in kwargs.items() if key != "out"}
        result = self._offer(name_of(func), args, inputs, lambda: blank_results(func, args, kwargs), target)
        if result is None:
            result = func(*args, **kwargs)
        if writes and self._weights:
            for x in _tensors(args, kwargs):
                if x.layout == torch.strided:
                    self._weights.pop(x.untyped_storage(), None)
        return result

    def _offer(self, op: str, args: _Arguments, kwargs: _Keywords, blank: Callable[[], Any], target: Tensor) -> Any:
        """The device's result, or None if the op is left to the CPU."""
        ledger = self._ledger
        try:
            if op in OTHER_MATRIX_OPS:
                raise RejectedError("the op is not modelled")
            if op in self._ops and self._is_arithmetic(op, _tensors(args, kwargs)):
                unit = self._unit(op)
                result = filled(blank(), self._ops[op](unit, *args, **kwargs), target)
                ledger.on_device[op] += 1
                return result
        except RejectedError as reason:
            ledger.rejected[op].add(str(reason))
        ledger.on_cpu[op] += 1
        return None

    @staticmethod
    def _is_arithmetic(op: str, tensors: list[Tensor]) -> bool:
        """Ops on indices, and on nothing, have no rounding to predict."""
        if any(x.is_complex() or x.layout != torch.strided or x.is_nested for x in tensors):
            raise RejectedError("complex, sparse and nested tensors are not modelled")
        if any(x.is_meta or not x.numel() for x in tensors):
            return False
        for x in tensors:
            if not x.is_cpu:
                raise InputError(f"{op} was given a tensor on {x.device}. Move the model and its inputs to the CPU.")
        is_float = any(x.is_floating_point() for x in tensors)
        if not is_float and op in MATRIX_OPS:
            raise RejectedError("integer products are not modelled")
        return is_float

    def _unit(self, op: str) -> TensorSite:
        place = self._places.current()
        if place.kind.endswith("RotaryEmbedding"):  # a position times a frequency needs far more than bf16's bits
            raise RejectedError("the host makes the tables of a RotaryEmbedding")
        site = Site(op, *place)
        if site not in self._units:
            device = self._ledger.device_at(site)
            self._units[site] = (
                TensorSite(TorchArithmetic(self._ledger, site, device), self._weights) if device else None
            )
        if (unit := self._units[site]) is None:
            raise RejectedError("an override leaves it to the CPU")
        return unit


def emulate(
    device: DeviceLike,
    *,
    overrides: OverridesLike = None,
    save: str | Iterable[str] = (),
    save_to: str | os.PathLike[str] = ".",
    threads: int | None = None,
) -> Run:
    """Within `with emulate(device) as run:`, this thread's matrix products run on the device.

    So do convolutions and attention, and on Tensix softmax, the norms and elementwise ops. Results keep the dtypes
    that PyTorch gives them. Call `backward` within the block to emulate its matmuls too.

    `overrides` maps selectors to settings or to "cpu". The inputs of the ops that `save` selects go to `save_to`.
    """
    return Run(Ledger(device, overrides, save, save_to, threads))
