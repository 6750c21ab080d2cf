"""A run that gives a trace every op that can round, on the device or not."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import Site
from tiletwin._models.trace import OpTrace
from tiletwin.torch._ops import Op, name_of, rounds_nothing
from tiletwin.torch._run import Run, _is_plain
from tiletwin.torch._unit import Tensor, array, tensors_in


def _values(tensors: list[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.is_floating_point() and x.is_cpu and _is_plain(x) and x.element_size() > 1]


class TracedRun(Run):
    def __init__(self, ledger: Ledger, trace: OpTrace) -> None:
        super().__init__(ledger)
        self._trace = ledger.watcher = trace

    def _tell(self, op: str, operands: list[Tensor], result: object, on_cpu: bool) -> None:
        with _disable_current_modes():
            for output in _values(tensors_in(result))[:1]:
                inputs = [  # without the weights, and what has been overwritten
                    array(x)
                    for x in _values(operands)
                    if not isinstance(x if x._base is None else x._base, torch.nn.Parameter)
                    and x.data_ptr() != output.data_ptr()
                ]
                self._trace.add(Site(op, *self._places.current()), inputs, array(output), on_cpu=on_cpu)

    def _offer(
        self,
        op: str,
        run: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        blank: Callable[[], Any],
        target: Tensor = None,
    ) -> Any:
        if (result := super()._offer(op, run, args, kwargs, blank, target)) is not None:
            self._tell(op, tensors_in(args, kwargs), result, on_cpu=False)
        return result

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, before = name_of(func), self._ledger.on_device.total()
        result = super()._dispatch(func, args, kwargs)
        if self._ledger.on_device.total() == before and not rounds_nothing(op):
            self._tell(op, tensors_in(args, kwargs), result, on_cpu=True)
        return result
