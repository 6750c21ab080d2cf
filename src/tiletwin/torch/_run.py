"""`tiletwin.torch.emulate`: takes ops from PyTorch's dispatcher, below autograd, so that gradients flow."""

import functools
import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.scaling import is_scaling
from tiletwin._errors import InputError, NotModelledError
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import OverridesLike, Site
from tiletwin._models.run import FrontendRun
from tiletwin._ops.family import family_of
from tiletwin.torch import _hooks, _ops
from tiletwin.torch._flags import flags_at, is_cudnns
from tiletwin.torch._left_ops import as_on_a_card
from tiletwin.torch._ops import MATRIX_OPS, Op
from tiletwin.torch._places import Places
from tiletwin.torch._results import blank_results, filled
from tiletwin.torch._scaling import ScaledProducts
from tiletwin.torch._threads import alone_if_small
from tiletwin.torch._unit import (
    MetaSite,
    RejectedError,
    Tensor,
    TensorSite,
    TorchArithmetic,
    Weights,
    is_native,
    tensors_in,
)
from tiletwin.torch._updates import Updates

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]
_NOT_PLAIN = "complex, sparse and nested tensors are not modelled"
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


@functools.cache
def _is_view(func: Any) -> bool:
    return bool(func.is_view or func is torch.ops.aten._unsafe_view.default) and not func._can_decompose()


def _is_wrapper(x: Tensor) -> bool:
    """Whether it is of a subclass that dispatches for itself."""
    return type(x) not in _PLAIN_TYPES and bool(torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python))


def _is_plain(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_complex() or x.is_nested or x.is_quantized or _is_wrapper(x))


def _has_floats(*trees: object) -> bool:
    return any(x.is_floating_point() and not x.is_meta for x in tensors_in(*trees))


def _as_floats(args: _Arguments, result: Any) -> _Arguments:
    """Whole numbers are cast first where the result is not one, as in `positions / 64`."""
    return tuple(x.to(result) if isinstance(x, torch.Tensor) and result.is_floating_point else x for x in args)


class _Dispatch(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, run: "Run") -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: object, args: _Arguments = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):  # one that has no plain form
            self._run._leave(func.name(), "the op is not modelled")
            return func(*args, **kwargs)
        tensors = tensors_in(args, kwargs)
        if types and any(map(_is_wrapper, tensors)):
            return NotImplemented  # it first turns the op into ops on plain tensors, which come here
        if _is_view(func) or not self._run._owns(tensors):
            return func(*args, **kwargs)
        if func._can_decompose():  # such as linear, which arrives whole in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        return alone_if_small(tensors, self._run._dispatch, func, args, kwargs)


class Run(FrontendRun):
    """The ops that ran within a `with` block. Make one with `tiletwin.torch.emulate`."""

    _autocast_type = "cpu"
    """The device type whose autocast state is the card's."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._places, self._updates, self._mode = Places(), Updates(), _Dispatch(self)
        device, hosting = ledger.device, ledger.hosting
        self._is_native = is_native(device)
        if device._preset and device.settings["preset"] == hosting.usual_preset(device):
            self._ops = _ops.NATIVE_OPS if self._is_native else _ops.LIBRARY_OPS
        else:
            self._ops = _ops.EVERY_OP if hosting.takes_vector_ops(device) else MATRIX_OPS
        self._weights: Weights = WeakIdKeyDictionary()
        self._scaled = ScaledProducts()
        self._units: dict[Hashable, TensorSite | None] = {}
        self._first_on: dict[Hashable, TorchArithmetic] = {}

    def _take_over(self, stack: ExitStack) -> None:
        stack.callback(self._weights.clear)  # a change to a parameter is seen only within the block
        for context in (_hooks.hooked(self), self._places.following(), self._updates.following(), self._mode):
            stack.enter_context(context)

    def _is_running(self) -> bool:
        return _hooks.current_run() is self

    @property
    def _stands_for_cuda(self) -> bool:
        return self._is_native or self._autocast_type == "cuda"

    def _owns(self, tensors: list[Tensor]) -> bool:
        """Whether an op on these is the card's affair at all. One that is not runs on the CPU, and is not counted."""
        return True

    def _site_for(self, op: str, tensors: list[Tensor], writes: bool = False) -> TensorSite | None:
        """The one decision on an op that the device has: where it runs, or None if it has no rounding to predict."""
        if not all(map(_is_plain, tensors)):
            raise RejectedError(_NOT_PLAIN)
        is_meta, is_product = any(x.is_meta for x in tensors), op in MATRIX_OPS
        if any(not x.numel() for x in tensors) or (is_meta and not is_product):
            return None
        for x in tensors:
            if not (x.is_cpu or x.is_meta):
                raise InputError(f"{op} was given a tensor on {x.device}. Move the model and its inputs to the CPU.")
        if op != "_int_mm" and not any(x.is_floating_point() for x in tensors):
            if is_product:
                raise RejectedError("integer products are modelled only for _int_mm")
            return None
        site = Site(op, *self._places.current())
        # A position times a frequency needs far more than bf16's bits, and so does a step on a weight.
        if site.kind.endswith("RotaryEmbedding") and (not self._is_native or "dtype" in self._ledger.device.settings):
            raise RejectedError("the host makes the tables of a RotaryEmbedding")
        is_narrowed = not (self._is_native or is_product) and any(x.element_size() > 2 for x in tensors)
        if is_narrowed and not self._places.is_in_module and self._updates.include(tensors, writes):
            raise RejectedError("the host updates the master weights")
        if (unit := self._unit_at(site)) is None:
            raise RejectedError("an override leaves it to the CPU")
        return MetaSite(unit.arithmetic, self._weights) if is_meta else unit

    def _unit_at(self, site: Site) -> TensorSite | None:
        flags = flags_at(site) if self._is_native and site.op in MATRIX_OPS else ()
        if (key := (site, flags)) not in self._units:
            device = self._ledger.device_at(site)
            arithmetic = None if device is None else self._arithmetic_at(site, device, flags)
            self._units[key] = None if arithmetic is None else TensorSite(arithmetic, self._weights)
        return self._units[key]

    def _arithmetic_at(self, site: Site, device: Device, flags: tuple[tuple[str, object], ...]) -> TorchArithmetic:
        """A model has hundreds of sites and few devices. Planning each anew would take a tenth of a short pass."""
        if (first := self._first_on.get((device, flags))) is None:
            first = self._first_on[device, flags] = TorchArithmetic(self._ledger, site, device).given(**dict(flags))
        return first.at(site)

    def _takes(self, op: str, tensors: list[Tensor]) -> bool:
        try:
            return self._owns(tensors) and self._site_for(op, tensors) is not None
        except RejectedError:
            return False

    def _dispatch(self, func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        op, writes, tensors = _ops.name_of(func), func._schema.is_mutable, tensors_in(args, kwargs)
        self._updates.follows_backward |= torch._C._current_autograd_node() is not None
        if op in self._ops:
            target = kwargs.get("out", args[0]) if writes else None
            inputs = {key: value for key, value in kwargs.items() if key != "out"}
            result = self._offer(op, self._ops[op], args, inputs, lambda: blank_results(func, args, kwargs), target)
            result = func(*args, **kwargs) if result is None else result
        elif (op in _ops.CALLS_PRODUCTS or "::" in op) and tensors and all(_is_plain(x) for x in tensors):
            result = self._look_inside(op, func, args, kwargs)
        else:
            result = as_on_a_card(func, args, kwargs) if self._stands_for_cuda else func(*args, **kwargs)
            is_arithmetic = (
                self._is_native and not _ops.rounds_nothing(op) and _has_floats(args) and _has_floats(result)
            )
            self._leave(op, "the op is not modelled" if is_arithmetic or _ops.multiplies_matrices(op) else None)
        if writes and self._weights:
            for x in tensors:
                if x.layout == torch.strided:
                    self._weights.pop(x.untyped_storage(), None)
        return result

    def _look_inside(self, op: str, func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        """Call the op's own kernel with the mode still on, so that the ops which it calls come here."""
        before, first = self._ledger.on_device.total(), tensors_in(args, kwargs)[0]
        backend = torch._C._parse_dispatch_key(torch._C._dispatch_key_for_device(first.device.type))
        with self._mode, _hooks.whole_ops_seen(True):
            result = func.redispatch(torch._C.DispatchKeySet(backend), *args, **kwargs)
        if self._ledger.on_device.total() == before:
            is_arithmetic = _has_floats(args, kwargs) and not op.startswith("prim::")
            self._leave(op, "it calls none of the device's ops, so all that it computes is the CPU's" * is_arithmetic)
        return result

    def _leave(self, op: str, reason: str | None) -> None:
        self._ledger.on_cpu[op] += 1
        if reason:
            self._ledger.rejected[op].add(reason)

    def _count_around(self, op: str, tensors: list[Tensor], why_approximate: str) -> None:
        """An op that is one kernel on a card, and whose steps are emulated one by one."""
        if self._owns(tensors):
            self._ledger.on_device[op] += 1
            self._ledger.approximate.add(op)
            self._ledger.why_approximate[op].add(why_approximate)

    def _offer(
        self, op: str, run: Op, args: _Arguments, kwargs: _Keywords, blank: Callable[[], Any], target: Tensor = None
    ) -> Any:
        """The device's result, or None if the CPU is to compute it."""
        ledger, tensors, result = self._ledger, tensors_in(args, kwargs), None
        if not self._owns(tensors):
            return None
        approximations = ledger.approximations
        try:
            if any(isinstance(x, complex) for x in (*args, *kwargs.values())):
                raise RejectedError(_NOT_PLAIN)
            if self._is_native and op not in MATRIX_OPS and not any(x.is_floating_point() for x in tensors):
                args = _as_floats(args, blank().dtype)
                tensors = tensors_in(args, kwargs)
            if self._ops is _ops.LIBRARY_OPS:  # ttnn has no fp16, and takes such a tensor as bf16
                args = tuple(x.bfloat16() if getattr(x, "dtype", None) == torch.float16 else x for x in args)
            unit = self._site_for(op, tensors, writes=target is not None and op != "rms_norm")
            if unit is not None:
                if op in MATRIX_OPS and is_scaling(unit.arithmetic.device):
                    unit = self._scaled.site_for(unit, args)
                result = filled(blank(), run(unit, *args, **kwargs), target, on_meta=isinstance(unit, MetaSite))
                if unit.is_native and op in MATRIX_OPS and is_cudnns(unit.arithmetic.site):
                    unit.arithmetic.mark_approximate("cuDNN's kernels are not modelled")
            elif not self._is_native or any(x.is_meta for x in tensors):  # a card's whole numbers are the CPU's
                self._leave(op, None)
                return None
        except (RejectedError, NotModelledError) as reason:
            if isinstance(reason, NotModelledError) and op in MATRIX_OPS:
                raise
            self._leave(op, str(reason))
            return None
        ledger.on_device[op] += 1
        ledger.exact_calls[op] += ledger.approximations == approximations
        return result


def _as_usual(device: Device) -> Device:
    return device if device.settings else device.replace(preset=family_of(device).hosting.usual_preset(device))


def emulate(
    device: lookup.DeviceLike,
    *,
    overrides: OverridesLike = None,
    save: str | Iterable[str] = (),
    save_to: str | os.PathLike[str] = ".",
    threads: int | None = None,
    schedules: str | os.PathLike[str] | None = None,
) -> Run:
    """Within `with emulate(device) as run:`, this thread's PyTorch ops give the device's bits.

    A chip alone means its usual library: on NVIDIA and AMD PyTorch's own kernels, under PyTorch's flags and autocast,
    and on Tensix ttnn's. With settings but no preset it is a what-if, which takes matrix products, convolutions and
    attention, and on Tensix the vector ops too. Results keep the dtypes that PyTorch gives them. Call `backward` within
    the block to emulate its ops too.

    `overrides` maps selectors to settings or to "cpu". The inputs of the ops that `save` selects go to `save_to`.
    `schedules` is a file from `tiletwin.keep_schedule`. `threads` defaults to every core.
    """
    return Run(Ledger(_as_usual(lookup.device(device)), overrides, save, save_to, threads, schedules))
