"""Follows which module of a model is running, in the forward pass and in the backward one."""

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary


class Place(NamedTuple):
    name: str = ""
    """As in `named_modules` of the outermost module."""
    kind: str = ""
    """The module's class."""


class Places:
    def __init__(self) -> None:
        self._running: list[Place] = []
        self._names: MutableMapping[Any, str] = WeakIdKeyDictionary()
        self._by_node: dict[int, Place] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        thread = threading.get_ident()  # the hooks are the whole process's

        def enter(module: Any, *_: object) -> None:
            if threading.get_ident() == thread:
                is_repeated = module in self._names and torch._C._current_autograd_node()  # by a checkpoint
                if not self._running and not is_repeated:
                    self._names.update({child: name for name, child in module.named_modules()})
                outer = self._running[-1].name if self._running else ""
                self._running.append(Place(self._names.get(module, outer), type(module).__name__))

        def leave(*_: object) -> None:
            if threading.get_ident() == thread:
                del self._running[-1:]

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    @property
    def is_in_module(self) -> bool:
        return bool(self._running)

    def pinned(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A checkpoint's function, which runs in this place again when the backward pass calls it."""
        here = list(self._running)

        def call(*args: object, **kwargs: object) -> Any:
            before, self._running = self._running, list(here or [Place()] * bool(torch._C._current_autograd_node()))
            try:
                return function(*args, **kwargs)
            finally:
                self._running = before

        return call

    def current(self) -> Place:
        """An op of the backward pass lies in the module of its forward op, under the further name `backward`."""
        if not self._running and (node := torch._C._current_autograd_node()):
            name, kind = self._by_node.get(node._sequence_nr(), Place())
            return Place(f"{name}.backward".lstrip("."), kind)
        place = self._running[-1] if self._running else Place()
        if torch.is_grad_enabled():  # autograd has just made this op's node, if it has one
            self._by_node.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        return place
