"""A table of timings in CSV, as a script, a spreadsheet or a person writes it."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from tiletwin._errors import InputError
from tiletwin._files.table import SEPARATORS, decimal_mark, read_text, readings, split_rows

LARGEST_TABLE = 2**25
CYCLES = "cycles"
SECONDS = {"time_ns": 1e-9, "time_us": 1e-6, "time_ms": 1e-3, "time_s": 1.0, "seconds": 1.0}
TIME_COLUMNS = (CYCLES, *SECONDS)
EXTENT_COLUMNS = frozenset(("m", "k", "n", "rows", "cols", "padded_rows", "padded_cols", "queries", "keys"))

_MOST_TITLE_LINES = 50


class TimingRow(NamedTuple):
    line: int
    cells: dict[str, str]
    """By column, without the empty ones."""
    fault: str | None = None


class TimingTable(NamedTuple):
    columns: list[str]
    rows: list[TimingRow]


def column_name(heading: str) -> str:
    """`Time (µs)` gives `time_us`."""
    return "_".join(re.findall(r"[^\W_]+", heading.casefold().replace("\N{GREEK SMALL LETTER MU}", "u")))


def _is_header(cells: list[str]) -> bool:
    names = set(map(column_name, cells))
    if names >= {"m", "k", "n"} or names >= {"heads", "keys"} or "cols" in names:
        return True
    return bool(names.intersection(TIME_COLUMNS) and names & {"workload", "plan", "batch", "up_grid"})


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The header's index and the separator. Titles may hold any punctuation, so only the header has a say."""
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for separator in SEPARATORS:
            if _is_header(line.split(separator)):
                return index, separator
    raise InputError(
        "No header names the columns m, k and n, or cols, or heads and keys, or a workload and a time, "
        "with commas, semicolons or tabs between them."
    )


def _with_plain_numbers(rows: list[TimingRow], columns: list[str], separator: str) -> None:
    """Rewrite times and extents with a decimal point and no grouping. The file's clear cases settle the rest."""
    numeric = [name for name in columns if name in EXTENT_COLUMNS or name in TIME_COLUMNS]
    marked = [(row, name) for row in rows for name in numeric if not row.cells.get(name, "0").isdecimal()]
    mark = decimal_mark(row.cells[name] for row, name in marked)
    for row, name in marked:
        found = {point: float(text) for point, text in readings(row.cells[name]).items()}
        values = set(found.values())
        if len(values) > 1 and name not in SECONDS:
            values = {value for value in values if value.is_integer()}
        if len(values) > 1 and (mark or (separator == "," and "," not in row.cells[name])):
            values = {found[mark or "."]}
        if len(values) > 1:
            raise InputError(
                f"Line {row.line}: the mark in {row.cells[name]!r} may set off decimals or thousands. "
                "Save the file with commas between cells, a decimal point and no grouping."
            )
        if values and math.isfinite(value := values.pop()):
            row.cells[name] = repr(value).removesuffix(".0")


def _parse(text: str) -> TimingTable:
    lines = text.split("\n")
    start, separator = _find_header(lines)
    lines[start] = lines[start].lstrip("# ")  # NumPy writes a header as a comment
    header, *below = split_rows(lines, separator, start)
    columns = list(map(column_name, header.cells))
    for name in filter(None, columns):
        if columns.count(name) > 1:
            raise InputError(f"Line {start + 1} has the column {name} twice.")
    rows = []
    for line, cells in below:
        if not any(cells) or _is_header(cells):
            continue
        fault = f"It has {len(cells)} cells, but the header has {len(columns)}." if any(cells[len(columns) :]) else None
        named = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
        rows.append(TimingRow(line, named, fault))
    if not rows:
        raise InputError("It has no rows below the header.")
    _with_plain_numbers(rows, columns, separator)
    return TimingTable(list(filter(None, columns)), rows)


def read_table(path: Path) -> TimingTable:
    try:
        return _parse(read_text(path, LARGEST_TABLE))
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from None
