"""`tiletwin.torch.emulate` for only those tensors that are on the card."""

import threading
from typing import Any

import torch

from tiletwin._cuda.draws import CardGenerator, drawn
from tiletwin._cuda.residence import Allocations, is_on_card, storage_of
from tiletwin._models.ledger import Ledger
from tiletwin.torch._ops import MATRIX_OPS, name_of
from tiletwin.torch._run import Run
from tiletwin.torch._unit import Tensor, tensors_in

_KEEP_LENGTHS_ON_CPU = ("_pack_padded_sequence", "_pad_packed_sequence")


class _ProgramCall(threading.local):
    is_on_card = False
    """Whether the program's current call is. Its factories then make the card's tensors, though they take none."""
    generator: CardGenerator | None = None


class CardRun(Run):
    _autocast_type = "cuda"

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.call, self.allocations = _ProgramCall(), Allocations()
        self.generator = self.new_generator()
        self.generator.seed()

    def new_generator(self) -> CardGenerator:
        return CardGenerator(self._ledger.device._cuda_threads or 0)

    def placed(self, op: str, result: Any, inputs: list[Tensor]) -> Any:
        """Put on the card what an op has made. What shares an input's memory stays where that is."""
        shared = {id(storage_of(x)) for x in inputs}
        for x in tensors_in(result)[: 1 if op in _KEEP_LENGTHS_ON_CPU else None]:
            if id(storage := storage_of(x)) not in shared:
                self.allocations.place(storage)
        return result

    def _owns(self, tensors: list[Tensor]) -> bool:
        return self.call.is_on_card or any(map(is_on_card, tensors))

    def _offer(self, op: str, run: Any, args: Any, *rest: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return self.placed(op, super()._offer(op, run, args, *rest), tensors_in(args, rest))

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # from here down, code must see where tensors really are
            op, tensors = name_of(func), tensors_in(args, kwargs)
            is_random = torch.Tag.nondeterministic_seeded in func.tags and op not in MATRIX_OPS
            result = self._draw(op, func, args, kwargs) if is_random else super()._dispatch(func, args, kwargs)
            return self.placed(op, result, tensors)

    def _draw(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
        result, doubt = drawn(self.call.generator or self.generator, op, lambda: func(*args, **kwargs), given)
        for x in tensors_in(result):
            self._weights.pop(storage_of(x), None)
        self._ledger.count(op, [doubt] * bool(doubt))
        return result
