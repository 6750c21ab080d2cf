"""A recorded function, which runs on any arrays that are laid out as those that it was recorded with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import TiletwinError
from tiletwin._parallel import start_helpers
from tiletwin._replay import runner
from tiletwin._simd.kernel import require_subnormals

ABSOLUTE, SCRATCH, FIRST_ARGUMENT = range(3)
"""The regions of memory from which words count."""
ALIGNMENT = 64
_BYTES_BETWEEN_PAUSES = 2**24
"""Python sees Ctrl-C only when compiled code returns."""

Pause = tuple[int, Callable[[Array], None] | None]
"""A place at which compiled code returns, and what Python does there with the scratch memory."""


class Spot(NamedTuple):
    """A contiguous array in the scratch memory."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int

    def within(self, scratch: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, scratch, self.offset)


@dataclass(frozen=True)
class PythonStep:
    function: Callable[..., Array]
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    result: Spot

    def __call__(self, scratch: Array) -> None:
        arguments = [x.within(scratch) if type(x) is Spot else x for x in self.arguments]
        values = self.function(*arguments, **self.keywords)
        if values.shape != self.result.shape or values.dtype != self.result.dtype:
            raise TiletwinError(f"{self.function.__name__} gave another shape or type than when it was recorded.")
        self.result.within(scratch)[...] = values


@dataclass(frozen=True, eq=False)
class Replay:
    """It holds no state, so threads may run it at once."""

    words: Array
    regions: Array
    pauses: Sequence[Pause]
    scratch_bytes: int
    touched_bytes: int
    threads: int
    """The most that any stage can use."""
    constants: Sequence[object]
    """What the absolute addresses point into."""
    result: tuple[tuple[int, ...], np.dtype[Any]] | None = None
    """The shape and type of what the function returned. A replay writes it to one further argument."""

    @classmethod
    def calling(cls, function: Callable[[], None]) -> Replay:
        """For joining to others, whose threads then stay ready while Python runs."""
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int32), [(0, lambda _: function())], 0, 0, 1, ())

    @classmethod
    def joined(cls, calls: Sequence[tuple[Replay, Sequence[int]]]) -> Replay:
        """One after another. Each comes with the numbers of its arguments among the whole's."""
        regions, pauses = [], list[Pause]()
        length = unpaused = 0
        for replay, numbers in calls:
            regions.append(np.array([ABSOLUTE, SCRATCH, *(FIRST_ARGUMENT + x for x in numbers)])[replay.regions])
            pauses += [(length + place, step) for place, step in replay.pauses]
            length, unpaused = length + len(replay.words), unpaused + replay.touched_bytes
            if unpaused >= _BYTES_BETWEEN_PAUSES:
                pauses.append((length, None))
                unpaused = 0
        replays = [replay for replay, _ in calls]
        return cls(
            np.concatenate([replay.words for replay in replays]),
            np.concatenate(regions, dtype=np.int32),
            pauses,
            max(replay.scratch_bytes for replay in replays),
            sum(replay.touched_bytes for replay in replays),
            max(replay.threads for replay in replays),
            replays,
        )

    def run(self, addresses: Sequence[int], *, alone: bool = False) -> None:
        """Nothing is checked: the caller vouches for the arguments' layouts, and keeps them alive."""
        require_subnormals()
        memory = np.empty(self.scratch_bytes + ALIGNMENT, np.uint8)
        start = memory.ctypes.data
        scratch = memory[-start % ALIGNMENT :]
        bases = np.array([0, start + -start % ALIGNMENT, *addresses], np.int64)
        board, done = runner.new_board(), 0
        shared = self.words, self.regions, bases, board
        try:
            if self.threads > 1 and not alone:
                start_helpers(lambda: _assist(*shared), self.threads)
            for place, step in self.pauses:
                if done < place:
                    runner.lead(*shared, done, place)
                done = place
                if step:
                    step(scratch)
            runner.lead(*shared, done, len(self.words))
        finally:
            runner.dismiss(board)


def _assist(*shared: Array) -> None:
    require_subnormals()  # a thread that would change the bits takes no task
    runner.assist(*shared)
