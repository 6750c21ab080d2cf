"""What every frontend's `emulate` returns: a `with` block that may be entered again, and its report."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Self

from tiletwin._models.ledger import Ledger
from tiletwin._models.report import RunReport


class FrontendRun(ABC):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._exits: list[ExitStack] = []

    @abstractmethod
    def _take_over(self, stack: ExitStack) -> None:
        """Hook into the framework until `stack` closes."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._take_over(stack)
            self._exits.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()

    @property
    def ops(self) -> dict[str, dict[str, int]]:
        """Counts by op name under `device` and `cpu`. Views are left out."""
        return self._ledger.ops

    def report(self) -> RunReport:
        """The counts, the ops that were rejected or approximate, what was assumed, and the time of the matmuls."""
        return self._ledger.report()
