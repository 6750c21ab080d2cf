"""Short tables, as text for a terminal and as HTML for a notebook. Whatever is in a cell stays text."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(value: object) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], str(value))


def duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in (("s", 1), ("ms", 1e-3)) if seconds >= size), ("us", 1e-6))
    return f"{seconds / size:.4g} {unit}"


class Table(NamedTuple):
    header: Sequence[str] | None
    """None for a list of names and values."""
    rows: Iterable[Sequence[object]]

    def __str__(self) -> str:
        """Cells are never cut or wrapped, so that a device's spelling can be copied."""
        lines = [list(map(printable, row)) for row in ([self.header, *self.rows] if self.header else self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        if self.header:
            lines.insert(1, ["-" * width for width in widths])
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


Block = Table | str
"""A table or a paragraph."""


def as_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(printable, blocks)))


def _html(block: Block) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        inner = (f'<{tag} style="text-align: left">{escape(printable(cell))}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    if isinstance(block, str):
        return f'<p style="white-space: pre-wrap">{escape(printable(block))}</p>'
    head = line("th", block.header) if block.header else ""
    return f"<table>{head}{''.join(line('td', row) for row in block.rows)}</table>"


def as_html(blocks: Iterable[Block]) -> str:
    return f"<div>{''.join(map(_html, filter(None, blocks)))}</div>"
