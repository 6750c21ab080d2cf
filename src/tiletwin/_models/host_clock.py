"""Stands in for a card's timing events, so that benchmarks run. They time the emulator."""

import time
import warnings


class HostEvent:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._seconds = 0.0

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "HostEvent") -> float:
        """In milliseconds."""
        warnings.warn(
            "Events time tiletwin's emulator, not the card. tiletwin.estimate predicts its time.", stacklevel=1
        )
        return (end_event._seconds - self._seconds) * 1e3

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Work is done by the time that its call returns."""

    def wait(self, stream: object = None) -> None:
        """Work is done by the time that its call returns."""
