"""A pure function of small arrays that replays itself once a call has been repeated."""

from collections.abc import Callable, Hashable

import numpy as np

from tiletwin._arrays import Array
from tiletwin._recording import recorder
from tiletwin._replay.recorder import record
from tiletwin._replay.replay import Replay
from tiletwin._replay.traced import UnrecordableError

_PLAIN_CALLS = 2
"""Recording costs several calls, which a layout that comes once or twice would not earn back."""
_MOST_LAYOUTS = 256
_LEAST_SHARED_BYTES = 2**20
"""Helpers sleep between calls, and waking one costs more than its share of a smaller call."""
_MOST_TOUCHED_BYTES = 2**26
"""Python's share of a larger call is slight, and Ctrl-C could not stop its replay."""


def _read_only(x: Array) -> Array:
    view = x.view()
    view.flags.writeable = False
    return view


class Replayed:
    """What cannot be recorded stays in Python. The result of a replay is a new contiguous array."""

    def __init__(self, function: Callable[..., Array], plain_calls: int = _PLAIN_CALLS) -> None:
        self._function, self._plain_calls = function, plain_calls
        self._known: dict[Hashable, Replay | int | str] = {}
        """For each layout of the arguments: its replay, its calls so far, or why it has no replay."""

    @property
    def refusals(self) -> set[str]:
        return {known for known in self._known.values() if isinstance(known, str)}

    def __call__(self, *arrays: Array) -> Array:
        if recorder.get():
            return self._function(*arrays)
        layout = tuple([(x.dtype, x.shape, x.strides, x.flags.aligned) for x in arrays])
        known = self._known.get(layout, 0)
        if isinstance(known, int):
            if len(self._known) >= _MOST_LAYOUTS:
                self._known.clear()
            known = self._known[layout] = known + 1 if known < self._plain_calls else self._recorded(arrays)
        if not isinstance(known, Replay):
            return self._function(*arrays)
        assert known.result
        result = np.empty(*known.result)
        known.run([x.ctypes.data for x in (*arrays, result)], alone=known.touched_bytes < _LEAST_SHARED_BYTES)
        return result

    def _recorded(self, arrays: tuple[Array, ...]) -> Replay | str:
        try:
            replay = record(self._function, [_read_only(x) for x in arrays])
        except UnrecordableError as error:
            return str(error)
        return replay if replay.touched_bytes <= _MOST_TOUCHED_BYTES else "the call is too large to gain"
