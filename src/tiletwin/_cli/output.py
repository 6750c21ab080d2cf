"""How every command prints: tables, JSON, errors and progress."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tiletwin._tables import Table, printable

FAILED = 1
BAD_INPUT = 2

_QUIET_SECONDS = 2


def print_text(text: object = "") -> None:
    print(printable(text))


def print_piece(text: str) -> None:
    print(printable(text), end="", flush=True)


def print_error(message: str) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)


def print_json(data: object) -> None:
    from tiletwin._records import plain

    print(json.dumps(plain(data), indent=2, allow_nan=False))


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    print(Table(header, rows))


def print_fields(rows: Iterable[tuple[str, object]]) -> None:
    print_table(None, rows)


@contextmanager
def showing_progress(label: str) -> Iterator[Callable[[float], None]]:
    """A callback for the fraction done. It draws a bar on a terminal, and otherwise logs long runs only."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(label), total=1)
            yield lambda fraction: bar.update(task, completed=fraction)
        return

    last = time.monotonic()

    def log(fraction: float) -> None:
        nonlocal last
        if time.monotonic() - last >= _QUIET_SECONDS:
            last = time.monotonic()
            print(f"{label}: {fraction:.0%}", file=sys.stderr, flush=True)

    yield log
