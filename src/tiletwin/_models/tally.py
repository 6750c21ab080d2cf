"""What some ops added to a ledger's counts, so that a replay of them can add it again."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tiletwin._models.ledger import Ledger

_Result = TypeVar("_Result")
Tally = dict[str, Any]
"""The ledger's counters and sets, by name."""


def tallied(ledger: Ledger, run: Callable[[], _Result]) -> tuple[_Result, Tally]:
    """The ledger's own counts stay as they were."""
    kept = dict(vars(ledger))
    with ledger.uncounted():
        names = [name for name, count in vars(ledger).items() if count is not kept[name]]
        return run(), {name: getattr(ledger, name) for name in names}


def add_tallies(ledger: Ledger, tallies: Iterable[Tally]) -> None:
    for tally in tallies:
        for name, count in tally.items():
            if count:
                getattr(ledger, name).update(count)
