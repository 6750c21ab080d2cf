"""Keeps Ctrl-C from being lost while a C function calls back into Python."""

import inspect
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


def call_with_callbacks(function: Callable[..., Any], *arguments: object) -> Any:
    """A signal that comes while C runs is handled as the next callback starts, before any `try`, and ctypes would
    drop the exception. So within a callback's own frame it waits until `function` returns. Deeper down it does not.
    """
    usual, waiting = signal.getsignal(signal.SIGINT), []
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        return function(*arguments)
    here = id(inspect.currentframe())  # the frame itself would make a cycle

    def handle(number: int, frame: FrameType | None) -> None:
        if frame and id(frame.f_back) == here:
            waiting.append(number)
        else:
            usual(number, frame)

    try:
        signal.signal(signal.SIGINT, handle)
        return function(*arguments)
    finally:
        signal.signal(signal.SIGINT, usual)
        if waiting:
            usual(signal.SIGINT, None)
