"""XLA's threads flush subnormal numbers to zero, which would change the predicted bits."""

import ctypes
import ctypes.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LIBM = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m"))
_LARGEST_ENVIRONMENT = 256
"""Bytes. C's fenv_t is opaque, and has at most 32 on the processors that JAX runs on."""


class FloatMode:
    """The floating-point mode of the thread that makes this."""

    def __init__(self) -> None:
        self._environment = ctypes.create_string_buffer(_LARGEST_ENVIRONMENT)
        _LIBM.fegetenv(self._environment)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """On this thread, and on any that it starts meanwhile."""
        before = FloatMode()
        _LIBM.fesetenv(self._environment)
        try:
            yield
        finally:
            _LIBM.fesetenv(before._environment)
