"""Finds the products of a PyTorch model as it runs, with the weights and activations that each one gets."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tiletwin._arrays import Array, as_array
from tiletwin._errors import InputError

# Where each op's left factor stands among its arguments. The right one follows it.
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "convolution": 0, "_convolution": 0}
_LEFT_FACTOR |= {"addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
_OTHER_PRODUCTS = re.compile(r"mm(_|$)|matmul|conv(\d|_|olution|$)|(^|_|tri|q)linear(_|$)|attention|rnn|lstm|gru")


class _Origin(IntEnum):
    """What a tensor was computed from. A result has the highest of its op's inputs."""

    BUFFER = 0
    WEIGHT = 1
    INPUT = 2


class LayerCall(NamedTuple):
    name: str
    factors: tuple[Any, Any]
    weight_side: int | None
    """Which factor is computed from parameters and not from the model's input. If both are, the right one."""
    convolution: dict[str, Any] | None
    """The keywords of `simulate_conv`."""


Masking = Callable[[str, Array, int], Array | None]
"""Given a layer's name, its weights and their axis of K, says which of them stay. None leaves all."""


class LayerFinder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, model: Any, masking: Masking, found: Callable[[LayerCall], None]) -> None:
        super().__init__()
        self.left_out: list[str] = []
        self.entered: set[str] = set()
        self._model, self._masking, self._found = model, masking, found
        self._running, self._thread = [""], threading.get_ident()
        self._origins: MutableMapping[Any, _Origin] = WeakIdKeyDictionary()
        self._mark(list(model.buffers()), _Origin.BUFFER)
        self._mark(list(model.parameters()), _Origin.WEIGHT)

    def _mark(self, values: object, origin: _Origin) -> None:
        """Views share their storage, so what is written through one counts for all."""
        for tensor in _tensors(values):
            if tensor.layout == torch.strided:
                self._origins[tensor.untyped_storage()] = origin

    def _origin(self, tensor: Any) -> _Origin:
        is_plain = tensor.layout == torch.strided
        return self._origins.get(tensor.untyped_storage(), _Origin.INPUT) if is_plain else _Origin.INPUT

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, func.overloadpacket.__name__
        is_transposed = "convolution" in op and op in _LEFT_FACTOR and args[6]
        first = _LEFT_FACTOR.get(op if func.namespace == "aten" else "")
        if first is not None and not is_transposed and all(map(_is_real, args[first : first + 2])):
            args = (*args[:first], *self._layer(op, args, first), *args[first + 2 :])
        elif first is not None or _OTHER_PRODUCTS.search(op):
            with self:  # for tensors made in inference mode, `linear` and the like arrive whole
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            self.left_out.append(f"{self._name} ({'transposed ' * bool(is_transposed)}{op})")
        origin = max(map(self._origin, _tensors((args, kwargs))), default=_Origin.INPUT)
        result = func(*args, **kwargs)
        self._mark(result, origin)
        return result

    @property
    def _name(self) -> str:
        return self._running[-1] or type(self._model).__name__

    def _layer(self, op: str, args: Any, first: int) -> list[Any]:
        """Report a product. Returns its factors, pruned, for the model to go on with."""
        factors, convolution = list(args[first : first + 2]), None
        if not all(factor.numel() for factor in factors):
            return factors
        if "convolution" in op:
            convolution = {"stride": args[3], "padding": args[4], "dilation": args[5], "groups": args[8]}
        side = next((side for side in (1, 0) if self._origin(factors[side]) == _Origin.WEIGHT), None)
        if side is not None:
            weights = factors[side]
            axis = 1 if convolution else -min(side + 1, weights.ndim)
            mask = self._masking(self._running[-1], as_array(weights.float(), self._name), axis)
            if mask is not None:
                factors[side] = weights.masked_fill(~torch.from_numpy(mask).to(weights.device), 0)
                self._mark(factors[side], _Origin.WEIGHT)
        left, right = factors
        matrices = left[None] if left.ndim == 1 else left, right[:, None] if right.ndim == 1 else right
        self._found(LayerCall(self._name, matrices, side, convolution))
        return factors

    @contextmanager
    def _following(self, name: str, module: Any) -> Iterator[None]:
        def enter(*_: object) -> None:
            if threading.get_ident() == self._thread:
                self._running.append(name)
                self.entered.add(name)

        def leave(*_: object) -> None:
            if threading.get_ident() == self._thread:
                self._running.pop()

        if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks, so its layers bear the name around it
            yield
            return
        with (
            module.register_forward_pre_hook(enter, prepend=True),
            module.register_forward_hook(leave, always_call=True),
        ):
            yield

    def run(self, inputs: object) -> Any:
        """In evaluation mode, and without the fused kernels that would hide attention's and an LSTM's products."""
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                stack.enter_context(self._following(name, module))
                stack.callback(setattr, module, "training", module.training)
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
            torch._C._set_mkldnn_enabled(False)
            for module in self._model.modules():
                module.training = False
            with torch.inference_mode(False), torch.no_grad(), sdpa_kernel(SDPBackend.MATH), self:
                if isinstance(inputs, Mapping):
                    return self._model(**inputs)
                return self._model(*inputs) if isinstance(inputs, tuple) else self._model(inputs)


def _tensors(values: object) -> list[Any]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_real(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_nested))


def module_names(model: object) -> list[str]:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return [name for name, _ in model.named_modules()]
