"""Writes a file whole or not at all."""

import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from tiletwin._errors import InputError

_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def require_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a destination before any time is spent on what goes there."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        if not os.path.isdir(folder := os.path.dirname(os.path.realpath(path))):
            raise InputError(f"Cannot write {path}: there is no folder {folder}.") from None
        if not os.access(folder, os.W_OK):
            raise InputError(f"Cannot write {path}: its folder is read-only.") from None
        return
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    if not stat.S_ISREG(mode):
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    if any(os.path.exists(other) and path.samefile(other) for other in inputs):
        raise InputError(f"{path} is one of the inputs. Choose another name for the output.")
    if not (mode & 0o222 and os.access(path, os.W_OK)):  # a rename would replace it, and root has access to anything
        raise InputError(f"Cannot write {path}: it is read-only.")


class _Signalled(BaseException):
    pass


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let the block clean up before SIGTERM or SIGHUP ends the process. A program's own handlers are left alone."""

    def unwind(number: int, frame: object) -> None:
        raise _Signalled(number)

    try:
        with ExitStack() as handlers:
            for number in _ENDING_SIGNALS:
                if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                    handlers.callback(signal.signal, number, signal.SIG_DFL)
                    signal.signal(number, unwind)
            yield
    except _Signalled as signalled:
        signal.raise_signal(signalled.args[0])
        raise


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose contents replace `path` once the block ends without an error. Its permissions are kept."""
    require_writable(path)
    target = path.resolve()  # a link keeps pointing where it did
    draft = target.with_name(f".tiletwin-{secrets.token_hex(8)}.tmp")
    with unwinding_on_signals():
        try:
            with draft.open("xb") as stream:
                with suppress(OSError):  # a new file has none, and some file systems keep none
                    shutil.copymode(target, draft)
                yield stream
            draft.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None
        finally:
            with suppress(OSError):
                draft.unlink()
