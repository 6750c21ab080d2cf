"""Puts the parts of the stand-in in place, and takes them away again."""

import importlib.util
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from tiletwin._cuda.calls import CudaCalls
from tiletwin._cuda.card_run import CardRun
from tiletwin._cuda.interface import replacements
from tiletwin._cuda.residence import CARD
from tiletwin._devices import lookup
from tiletwin._errors import NotModelledError
from tiletwin._models.ledger import Ledger
from tiletwin._timing.gpu.sheets import card_of
from tiletwin.torch._hooks import on_this_thread
from tiletwin.torch._run import _as_usual


def _following_threads(run: CardRun, calls: CudaCalls) -> Any:
    """PyTorch's modes hold for one thread, so those that the program starts are given them too."""
    start = threading.Thread.start

    def start_under_modes(thread: Any) -> None:
        work = thread.run

        def run_under_modes() -> None:
            with on_this_thread(run), run._mode, calls:
                work()

        if torch._C._is_torch_function_mode_enabled():  # it is not, where a kernel of ours starts its workers
            thread.run = run_under_modes
        start(thread)

    return patch.object(threading.Thread, "start", start_under_modes)


@contextmanager
def stand_in(device: lookup.DeviceLike, **options: Any) -> Iterator[CardRun]:
    ledger = Ledger(_as_usual(lookup.device(device)), **options)
    if (card := ledger.device._card) is None:
        raise NotModelledError(f"{ledger.device.name} cannot stand in for cuda. Choose an NVIDIA or AMD GPU.")
    run, has_mkldnn = CardRun(ledger), torch.backends.mkldnn.enabled
    with ExitStack() as stack:
        stack.enter_context(run)
        torch.backends.mkldnn.enabled = has_mkldnn  # for the tensors that stay on the CPU
        if importlib.util.find_spec("triton"):
            from tiletwin.triton import TritonRun

            stack.enter_context(TritonRun(ledger, tensors_on=str(CARD)))
        for owner, name, value in list(replacements(run, card, lambda: int(card_of(ledger.device).memory_bytes))):
            stack.enter_context(patch.object(owner, name, value))
        calls = stack.enter_context(CudaCalls(run))
        stack.enter_context(_following_threads(run, calls))
        yield run
