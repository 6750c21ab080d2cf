"""The plans that a card offers for a chain of GEMMs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from tiletwin._errors import InputError, NotModelledError
from tiletwin._timing.model import Job, Parts

Choice = TypeVar("Choice")
"""How one layer runs. `str()` gives the spelling that `Space.parse` reads."""

LARGEST_EXTENT = 2**20


class PlannedGemm(NamedTuple):
    name: str
    m: int
    k: int
    n: int


def gemm(m: int, k: int, n: int) -> tuple[PlannedGemm, ...]:
    if max(m, k, n) > LARGEST_EXTENT:
        raise InputError(f"The planner takes extents up to {LARGEST_EXTENT:,}, not {max(m, k, n):,}.")
    return (PlannedGemm("gemm", m, k, n),)


def mlp(m: int, k: int, n: int, out: int) -> tuple[PlannedGemm, ...]:
    """`[m, k] x [k, n]`, GeLU, and then `x [n, out]`."""
    return gemm(m, k, n)[0]._replace(name="up"), gemm(m, n, out)[0]._replace(name="down")


class Rejected(Exception):
    """A choice that the card cannot run."""


class Space(ABC, Generic[Choice]):
    """Layers depend on each other only through the link, which is the form in which the second takes its input.

    So for each link, each layer can be searched alone.
    """

    layers: Sequence[PlannedGemm]
    links: Sequence[str]
    budget: int
    """Bytes on a tile or core."""
    hertz: float
    error: float | None
    """On the timed programs of this format. Plans that are closer than this are tied."""
    notes: tuple[str, ...]

    @abstractmethod
    def branches(self, index: int, link: str) -> Iterator[tuple[float, Iterable[Choice]]]:
        """A layer's choices in groups, each with its `floor`."""

    @abstractmethod
    def floor(self, index: int, choice: Choice) -> float:
        """Cycles that the choice must take at least."""

    @abstractmethod
    def price(self, index: int, choice: Choice, link: str) -> tuple[Parts, int]:
        """The cycles of each phase and the peak bytes, or `Rejected`."""

    @abstractmethod
    def parse(self, index: int, text: str) -> Choice: ...

    @abstractmethod
    def link(self, last: Choice) -> str:
        """The link that the last layer's choice asks for."""

    def as_job(self, choices: Sequence[Choice]) -> Job:
        """The whole plan, for the audit to hold against its time."""
        raise NotModelledError("Whole plans are audited on ipu21. Elsewhere, give each matmul a row of its own.")

    def canonical(self, index: int, choice: Choice) -> Choice:
        """The choice that is searched in place of this one, since it is no slower and no larger."""
        return choice
