"""How a comparison sees each op of a run."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._models.overrides import Site


class Watcher(Protocol):
    """While a ledger has one, a frontend runs its ops one by one, and tells it of each."""

    def resolved(self, name: str, device: Device) -> None:
        """One of our ops is about to run on this resolved device, for the framework's op that `saw` is given next."""

    def approximated(self, device: Device) -> None:
        """Some step of the op that `saw` is given next is not modelled to the bit."""

    def launched(self, choices: Mapping[str, object], assumed: Collection[str]) -> None:
        """For that op, the frontend's own model of a library has chosen a `kernel`, and perhaps its parameters."""

    def saw(self, site: Site, operands: Sequence[object], result: Array) -> None:
        """The arrays are lent only for the call. Operands that are not arrays are ignored."""
