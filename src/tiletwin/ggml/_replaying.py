"""Joins the recorded steps of a graph, so that a token is decoded with next to no Python."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from tiletwin._arrays import Array
from tiletwin._models.ledger import Ledger
from tiletwin._models.tally import Tally, add_tallies, tallied
from tiletwin._replay import Replay, UnrecordableError, record
from tiletwin.ggml._memory import DeviceBuffer, Owner, Store

Place = tuple[DeviceBuffer, Owner]
_MOST_RECORDINGS = 2**14


class GraphStep(NamedTuple):
    """One node, as a function of the stores that it writes and reads."""

    run: Callable[..., None]
    """Given the target's store, and then the sources'."""
    target: Place
    is_view: bool
    """Whether it writes into a tensor that is there already."""
    sources: Sequence[Place]
    description: Hashable | None
    """All that `run` depends on but the stores. None if it must not be recorded."""
    is_brief: bool
    """Whether other threads should wait for it, and not go to sleep, if it runs in Python."""

    @property
    def owners(self) -> list[Owner]:
        return [owner for _, owner in (self.target, *self.sources)]


def _kind(store: Store, owner: Owner) -> Hashable:
    return store.version if owner.is_weight else store.kind


class _Recording(NamedTuple):
    replay: Replay
    tally: Tally


class Recordings:
    """Those of one backend. Steps that differ only in where their tensors lie share one, across graphs too."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[Hashable, _Recording | str] = {}

    @property
    def refusals(self) -> set[str]:
        return {known for known in self._known.values() if isinstance(known, str)}

    def clear(self) -> None:
        self._known.clear()

    def find(self, step: GraphStep, stores: list[Store], variables: list[Store]) -> _Recording | None:
        """The replay takes the memory of `variables`. The other stores are weights, which it holds as they are now."""
        if step.description is None:
            return None
        key = (
            step.description,
            *[(stores.index(x), _kind(x, owner)) for x, owner in zip(stores, step.owners, strict=True)],
        )
        if (known := self._known.get(key)) is None:
            if len(self._known) >= _MOST_RECORDINGS:
                self.clear()
            known = self._known[key] = self._recorded(step, stores, variables)
        return None if isinstance(known, str) else known

    def _recorded(self, step: GraphStep, stores: list[Store], variables: list[Store]) -> _Recording | str:
        def run(*memories: Array) -> None:
            traced = {store: store.holding(memory) for store, memory in zip(variables, memories, strict=True)}
            step.run(*(traced.get(store, store) for store in stores))

        try:
            return _Recording(*tallied(self._ledger, partial(record, run, [store.memory for store in variables])))
        except UnrecordableError as error:
            return str(error)


class _Input(NamedTuple):
    """A store that the graph finds in place: a weight, a cache, or what the host or another graph wrote."""

    number: int
    place: Place
    kind: Hashable


class GraphReplay:
    """Making one runs the graph once, step by step. Its results then keep their stores from one run to the next."""

    def __init__(self, steps: Sequence[GraphStep], ledger: Ledger, recordings: Recordings) -> None:
        self._ledger = ledger
        self._tallies: list[Tally] = []
        self._stores: list[Any] = []
        self._numbers: dict[Store, int] = {}
        self._inputs: list[_Input] = []
        self._results: dict[Hashable, Store] = {}
        calls = [self._first_run(step, recordings) for step in steps]
        self._parts: list[Replay | Callable[[], None]] = []
        for is_joined, group in groupby(calls, lambda call: isinstance(call, tuple)):
            neighbours: list[Any] = list(group)
            self._parts += [Replay.joined(neighbours)] if is_joined else neighbours
        _, self._tally = tallied(ledger, partial(add_tallies, ledger, self._tallies))
        add_tallies(ledger, [self._tally])

        written: dict[DeviceBuffer, list[Owner]] = {}
        for buffer, owner in (step.target for step in steps if not step.is_view):
            written.setdefault(buffer, []).append(owner)
        self._outcomes = [(buffer, buffer.outcome(owners)) for buffer, owners in written.items()]
        self._lasting = [
            (number, buffer, owner)
            for number, (buffer, owner), _ in self._inputs
            if buffer in written and buffer.holds(owner, self._stores[number])
        ]
        """A tensor that is filled through a view may lie where a result lay before it."""
        self._addresses = [store.address for store in self._numbers]
        self._numbers.clear()
        self._release_inputs()

    def _number(self, store: Store) -> int:
        if store not in self._numbers:
            self._numbers[store] = len(self._stores)
            self._stores.append(store)
        return self._numbers[store]

    def _found(self, place: Place) -> Store:
        store = place[0].store(place[1])
        if store not in self._numbers:
            self._inputs.append(_Input(self._number(store), place, _kind(store, place[1])))
        return store

    def _renewed(self, buffer: DeviceBuffer, owner: Owner) -> Store:
        """GGML reuses a few addresses, so sharing stores likewise keeps them in the processor's cache."""
        key = buffer, owner.start, owner.byte_count, owner.shape, owner.type.name, owner.is_bf16
        if key not in self._results:
            self._results[key] = owner.new_store()
            self._number(self._results[key])
        return buffer.install(owner, self._results[key])

    def _first_run(self, step: GraphStep, recordings: Recordings) -> tuple[Replay, list[int]] | Callable[[], None]:
        sources = [self._found(place) for place in step.sources]
        stores = [self._found(step.target) if step.is_view else self._renewed(*step.target), *sources]
        variables = list({store: None for store, owner in zip(stores, step.owners, strict=True) if not owner.is_weight})
        if recording := recordings.find(step, stores, variables):
            recording.replay.run([store.address for store in variables], alone=True)
            self._tallies.append(recording.tally)
            return recording.replay, [self._numbers[store] for store in variables]
        in_python = partial(_run_in_python, step.run, self._stores, [self._numbers[store] for store in stores])
        in_python()
        return (Replay.calling(in_python), []) if step.is_brief else in_python

    def _release_inputs(self) -> None:
        """Or a graph that is no longer run would keep a cache alive that has been cleared."""
        for number, _, _ in self._inputs:
            self._stores[number] = None

    def _put_inputs_back(self) -> None:
        """Finding one ends any earlier one whose addresses it reuses, which a plain run has yet to read."""
        for number, (buffer, owner), _ in reversed(self._inputs):
            if (store := self._stores[number]) and not buffer.holds(owner, store):
                buffer.install(owner, store)

    def run(self) -> bool:
        """Does nothing and returns False if a weight has changed, or an input is held in another way."""
        try:
            for number, (buffer, owner), kind in self._inputs:
                store = self._stores[number] = buffer.store(owner)
                if _kind(store, owner) != kind:
                    self._put_inputs_back()
                    return False
                self._addresses[number] = store.address
            for part in self._parts:
                part.run(self._addresses) if isinstance(part, Replay) else part()
            for buffer, outcome in self._outcomes:
                buffer.restore(outcome)
            for number, buffer, owner in self._lasting:
                buffer.install(owner, self._stores[number])
        finally:
            self._release_inputs()
        add_tallies(self._ledger, [self._tally])
        return True


def _run_in_python(run: Callable[..., None], stores: list[Store], numbers: list[int]) -> None:
    run(*[stores[number] for number in numbers])
