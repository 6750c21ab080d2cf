"""Numba's disk cache, made safe to damage: an entry that cannot be used is compiled again."""

import contextlib
import hashlib
import pickle
from typing import Any, TypeVar

from numba.core import caching, serialize

_Function = TypeVar("_Function")


class _WithDigest(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Damaged machine code would still load, and then crash or give other bits."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(result))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, context: Any, entry: tuple[bytes, bytes]) -> Any:
        digest, payload = entry
        return super().rebuild(context, pickle.loads(payload)) if hashlib.sha256(payload).digest() == digest else None


class _DisposableCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _WithDigest

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged file can fail anywhere in the unpickler
            try:
                self.flush()
            except OSError:
                self.disable()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only the next process's time
            super().save_overload(signature, result)


def cached_on_disk(dispatcher: _Function) -> _Function:
    """Where no folder can be written, Numba refuses to cache, and each process compiles for itself."""
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _DisposableCache(dispatcher.py_func)  # type: ignore[attr-defined]
    return dispatcher
