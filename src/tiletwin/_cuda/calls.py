"""Sees each of the program's calls to PyTorch before any device is looked at, and keeps `cuda` out of them."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from tiletwin._cuda.card_run import CardRun
from tiletwin._cuda.draws import CardGenerator
from tiletwin._cuda.residence import CARD, is_on_card, names_card, storage_of
from tiletwin.torch._hooks import whole_ops_seen
from tiletwin.torch._unit import Tensor, tensors_in

_CLASS = torch.Tensor
_OF_CARD = {
    **{_CLASS.device.__get__: CARD, _CLASS.is_cuda.__get__: True, _CLASS.is_cpu.__get__: False},
    _CLASS.get_device: 0,
}
_CALL_BACK = {_CLASS.backward, torch.autograd.backward, torch.autograd.grad, _CLASS.__repr__, _CLASS.__format__}
"""They run the program's own code, or ask where a tensor is."""
_UNTOUCHED = {"__get__", "__set__", "_parse_to", "device", "size", "dim", "stride", "numel", "data_ptr"}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_NEEDS_ONE_DEVICE = re.compile(
    r"_*[ir]?(add|sub|mul|div|truediv|matmul|mm|bmm|addmm|linear|conv\dd|cat|stack|allclose|equal|eq|layer_norm)_*"
)


class CudaCalls(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, run: CardRun) -> None:
        super().__init__()
        self._run = run
        self._special: dict[Any, Callable[..., Any]] = {
            _CLASS.to: self._to,
            _CLASS.cuda: lambda x, device=None, non_blocking=False, **rest: self._to(x, device or CARD, **rest),
            _CLASS.cpu: lambda x, **rest: self._to(x, "cpu", **rest),
            _CLASS.type_as: lambda x, other: self._to(x, other),
            _CLASS.type: self._type,
            _CLASS.__deepcopy__: self._copied,
            _CLASS.record_stream: lambda x, stream: None,
            torch.nn.functional.dropout: self._dropout,
            torch.dropout: lambda input, p, train: self._dropout(input, p, train),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OF_CARD and is_on_card(args[0]):
            return _OF_CARD[func]
        if getattr(func, "__name__", "") in _UNTOUCHED:
            return func(*args, **kwargs)
        if func in _CALL_BACK:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func in self._special:
            return self._special[func](*args, **kwargs)
        return self._call(func, args, dict(kwargs))

    @contextmanager
    def _as_on_cpu(self) -> Iterator[None]:
        """Merely being watched changes which kernels PyTorch takes."""
        with ExitStack() as stack:
            stack.enter_context(whole_ops_seen(False))
            if _get_current_dispatch_mode() is self._run._mode:
                stack.enter_context(_pop_mode_temporarily())
            yield

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors, device = tensors_in(args, kwargs), kwargs.get("device")
        is_factory = func in torch.utils._device._device_constructors()
        if is_factory and device is None:
            device = torch.utils._device.CURRENT_DEVICE
        if func in _FROM_DATA and args and isinstance(args[0], _CLASS):
            made = func(*args, **kwargs | {"device": args[0].device})
            return self._moved(made, is_on_card(args[0]) if device is None else names_card(device))
        deciding = tensors_in(kwargs.get("out")) if is_factory else tensors
        is_card = any(map(is_on_card, deciding)) if device is None else names_card(device)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if not is_card:
            with self._as_on_cpu():
                return func(*args, **kwargs)
        if device is not None:
            kwargs["device"] = "cpu"
        if func in _FROM_DATA:  # the result may share a NumPy array's memory
            return self._placed_copy(func(*args, **kwargs))
        return self._on_card(func, args, kwargs, tensors)

    def _on_card(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        name, call = getattr(func, "__name__", ""), self._run.call
        is_mixed = _NEEDS_ONE_DEVICE.fullmatch(name) and any(
            x.ndim and x.numel() and not is_on_card(x) for x in tensors
        )
        if is_mixed and torch._C._current_autograd_node() is None and _get_current_dispatch_mode():
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {CARD} and cpu!"
            )
        before = call.is_on_card, call.generator, torch._C._get_mkldnn_enabled()
        if isinstance(kwargs.get("generator"), CardGenerator):
            call.generator = kwargs.pop("generator")
        call.is_on_card = True
        torch._C._set_mkldnn_enabled(False)  # which has a whole LSTM as one op
        try:
            return self._run.placed(name, func(*args, **kwargs), tensors)
        finally:
            call.is_on_card, call.generator, was_enabled = before
            torch._C._set_mkldnn_enabled(was_enabled)

    def _placed_copy(self, x: Tensor) -> Tensor:
        return self._run.placed("", x.detach().clone().requires_grad_(x.requires_grad), [])

    def _moved(self, x: Tensor, to_card: bool) -> Tensor:
        if x is None or x.is_meta or is_on_card(x) == to_card:
            return x
        with self._as_on_cpu():
            copy = x.to(copy=True)
        if copy.grad_fn:
            copy.grad_fn.register_hook(lambda grads, _: (self._moved_back(grads[0], not to_card),))
        return self._run.placed("", copy, []) if to_card else copy

    def _moved_back(self, grad: Tensor, to_card: bool) -> Tensor:
        with torch._C.DisableTorchFunction():
            return self._moved(grad, to_card)

    def _to(self, x: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        like = args[0] if args else kwargs.get("other")
        if isinstance(like, _CLASS):
            args, kwargs = (CARD if is_on_card(like) else like.device, like.dtype), {}
        elif isinstance(like, int):
            args = (torch.device("cuda", like), *args[1:])
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = torch.device("cuda", kwargs["device"])
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_card = is_on_card(x) if device is None else names_card(device)
        options = {"dtype": dtype, "copy": copy, "memory_format": layout or torch.preserve_format}
        return self._moved(x.to(device="cpu" if to_card else device, **options), to_card)

    def _type(self, x: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
        if dtype is None:
            return x.type().replace("torch.", "torch.cuda." if is_on_card(x) else "torch.")
        if isinstance(dtype, torch.dtype):
            return x.type(dtype)
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        return self._moved(x.type(name.replace(".cuda", "")), ".cuda" in name)

    def _copied(self, x: Tensor, memo: Any) -> Tensor:
        copy = x.__deepcopy__(memo)
        for part in (copy, copy.grad) if is_on_card(x) else ():
            self._run.allocations.place(None if part is None else storage_of(part))
        return copy

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """CUDA has a fused kernel for it, which the CPU does not call."""
        if is_on_card(input) and training and 0 < p < 1 and not inplace and input.numel():
            return torch.native_dropout(input, p, True)[0]
        return self._call(torch.nn.functional.dropout, (input, p, training, inplace), {})
