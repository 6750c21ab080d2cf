"""Chooses a model's layers, and records or replaces what goes into and out of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten_with_path, tree_map_with_path

from tiletwin._errors import InputError, unknown
from tiletwin.torch._unit import Tensor

Module = Any
Data = dict[object, Tensor]
"""The floating-point tensors among a call's arguments or results, by their place there."""
WHOLE_MODEL = "output"
_LISTS = torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential


def _blocks(module: Module, prefix: str = "") -> Iterator[str]:
    """The members of a model's outermost lists, and the modules that lie beside those lists."""
    for name, child in module.named_children():
        if not isinstance(module, _LISTS) and any(isinstance(inner, _LISTS) for inner in child.modules()):
            yield from _blocks(child, f"{prefix}{name}.")
        else:
            yield prefix + name


def chosen_layers(model: Module, patterns: str | Iterable[str] | None) -> dict[str, Module]:
    names = list(_blocks(model))
    if patterns is not None:
        every, names = [name for name, _ in model.named_modules() if name], []
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not (matching := [name for name in every if fnmatchcase(name, pattern)]):
                raise InputError(unknown("layer", pattern, every))
            names += matching
    own = {f"{name} (module)" if name == WHOLE_MODEL else name: model.get_submodule(name) for name in names}
    return own | {WHOLE_MODEL: model}


def is_data(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _data_in(tree: object) -> Data:
    return {path: x for path, x in tree_flatten_with_path(tree)[0] if is_data(x)}


def leading_part(x: Tensor, like: Tensor) -> Tensor:
    """The part of a batch's tensor that belongs to its first samples, or None if `like` cannot be such a part."""
    if x.ndim != like.ndim or any(ours < theirs for ours, theirs in zip(x.shape, like.shape, strict=True)):
        return None
    return x[tuple(map(slice, like.shape))]


def _narrowed(x: Tensor, dtype: Any) -> Tensor:
    """A mask's most negative number has to stay finite."""
    if dtype.itemsize < x.element_size():
        x = torch.where(x.isinf(), x, x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return x.to(dtype)


class LayerRecording:
    """Each call of each layer in one pass. With a `source`, the layers are given that pass's inputs instead."""

    def __init__(self, source: "LayerRecording | None" = None, *, across_batches: bool = False) -> None:
        self.inputs: defaultdict[str, list[Data]] = defaultdict(list)
        self.outputs: defaultdict[str, list[Data]] = defaultdict(list)
        self.has_rounded = False
        """Whether some of the source's inputs had to be narrowed."""
        self._source, self._across_batches = source, across_batches

    def _fed(self, name: str, arguments: object) -> Any:
        assert self._source
        calls, own = self._source.inputs[name], _data_in(arguments)
        given = calls[len(self.inputs[name])] if len(self.inputs[name]) < len(calls) else None
        self.require_alike(name, given, own)
        assert given is not None

        def replaced(path: object, x: Any) -> Any:
            if path not in given or path not in own:
                return x
            self.has_rounded |= x.element_size() < given[path].element_size()
            x = x.clone()
            leading_part(x, given[path]).copy_(_narrowed(given[path], x.dtype))
            return x

        return tree_map_with_path(replaced, arguments)

    def require_alike(self, name: str, theirs: Data | None, ours: Data) -> None:
        """A batch may bring a tensor of its own, such as a mask for its padding."""
        if theirs is None:
            is_alike = False
        elif self._across_batches:
            is_alike = all(leading_part(ours[path], theirs[path]) is not None for path in ours.keys() & theirs.keys())
        else:
            is_alike = [x.shape for x in ours.values()] == [x.shape for x in theirs.values()]
        if not is_alike:
            raise InputError(f"{name} is called differently on the device. Choose a layer that contains it.")

    def _before(self, name: str, _: Module, *arguments: object) -> Any:
        with _disable_current_modes():
            arguments = self._fed(name, arguments) if self._source else arguments
            self.inputs[name].append({path: x.clone() for path, x in _data_in(arguments).items()})
        return arguments if self._source else None

    def _after(self, name: str, done: Callable[[], None], _: Module, arguments: object, output: object) -> None:
        with _disable_current_modes():
            self.outputs[name].append({path: x.clone() for path, x in _data_in(output).items()})
        done()

    @contextmanager
    def following(self, layers: Mapping[str, Module], done: Callable[[], None]) -> Iterator[None]:
        """`done` is called as each layer ends."""
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._before, name), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(partial(self._after, name, done)))
            yield
