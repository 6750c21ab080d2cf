"""Tells the update of a model's weights from the model's own arithmetic."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tiletwin.torch._unit import Tensor


def _is_weight(x: Tensor) -> bool:
    """A parameter's `.data` is no view, and is known only by sharing another tensor's memory."""
    base = x if x._base is None else x._base
    if base.requires_grad:
        return bool(base.is_leaf)
    return x._base is None and torch._C._storage_Use_Count(x.untyped_storage()._cdata) > 2


class Updates:
    """Master weights are wide so that small steps add up. A device that narrows what it is given would lose those."""

    def __init__(self) -> None:
        self._is_stepping = self.follows_backward = False

    @contextmanager
    def following(self) -> Iterator[None]:
        thread = threading.get_ident()  # the hooks are the whole process's

        def mark(is_stepping: bool) -> None:
            if threading.get_ident() == thread:
                self._is_stepping = is_stepping

        self._is_stepping = False
        with (
            register_optimizer_step_pre_hook(lambda *_: mark(True)),
            register_optimizer_step_post_hook(lambda *_: mark(False)),
        ):
            yield

    def include(self, tensors: list[Tensor], writes: bool) -> bool:
        """For a vector op outside every module."""
        if node := torch._C._current_autograd_node():
            return bool(node.name().endswith("AccumulateGrad"))
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return False
        signs = writes, self.follows_backward, any(map(_is_weight, tensors))
        return self._is_stepping or sum(signs) >= 2
