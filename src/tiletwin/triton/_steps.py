"""What an operation of the IR becomes, and what it may use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tiletwin._models.ledger import Ledger
from tiletwin.triton._compiler import Compilation
from tiletwin.triton._ir import BasicBlock, Operation
from tiletwin.triton._memory import CardMemory

Function = Callable[..., Any]


class Translation(NamedTuple):
    function: Function
    """Of the operands' values. It returns one value, or a sequence if the operation has several results."""
    counted_as: str = ""
    """Its name in the report, if it rounds."""
    doubt: str = ""
    """Why its bits may not be the card's."""
    operands: Sequence[str] | None = None
    """If they are not the operation's own."""


@dataclass
class KernelState:
    """One compiled kernel within a run. The fields with defaults change as it is launched."""

    code: Compilation
    ledger: Ledger
    body: Callable[[list[BasicBlock]], Function]
    """Translates a region to a function of its arguments, which returns a list."""
    memory: CardMemory = field(default_factory=CardMemory)
    grid: Sequence[int] = (1, 1, 1)
    index: Sequence[int] = (0, 0, 0)
    ran: set[tuple[str, str]] = field(default_factory=set)
    """The name and the doubt of each counted operation that has run in this launch."""


Translator = Callable[[Operation, KernelState], Translation]


def plainly(function: Function) -> Translator:
    return lambda operation, state: Translation(function)
