"""Records the kernels that a function calls, and calls them again from compiled code."""

from tiletwin._replay.recorder import record
from tiletwin._replay.replay import Replay
from tiletwin._replay.replayed import Replayed
from tiletwin._replay.traced import UnrecordableError

__all__ = ["Replay", "Replayed", "UnrecordableError", "record"]
