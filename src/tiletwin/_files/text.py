"""A matrix in CSV, as NumPy, pandas, a spreadsheet or a person writes it."""

import re
from decimal import Decimal

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.settings import flag
from tiletwin._errors import InputError
from tiletwin._files import table
from tiletwin._files.spec import Spec
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import find_format

TEXT_OPTIONS = ("format", "shape", "header", "decimal")
LARGEST_TEXT = 2**28

_NUMBER = re.compile(r"[-+]?(?:(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d{1,4})?|inf|infinity|nan)", re.IGNORECASE | re.ASCII)
_DATA_LINE = re.compile(r"(?:[-+\d.,;|\se\"]|inf|nan)*", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _separator(lines: list[str], spec: Spec) -> str:
    """Titles may hold any punctuation, so only lines of numbers have a say."""
    data = "".join(line.strip() for line in lines if _DATA_LINE.fullmatch(line)) or "".join(lines)
    marks = ";|\t" if spec.options.get("decimal", "").lower() == "comma" else ";|\t,"
    return next((mark for mark in marks if mark in data.replace(",\t", ",")), " ")


def _rows(spec: Spec) -> list[Row]:
    lines = table.read_text(spec.path, LARGEST_TEXT).replace("\N{MINUS SIGN}", "-").split("\n")
    rows = table.split_rows(lines, _separator(lines[:100], spec))
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [row for row in rows if row.cells]


def _is_heading(cells: list[str], width: int) -> bool:
    """A header has no numbers. A title starts with a word, and is not as wide as the data."""
    return not any(map(_is_number, cells)) or (bool(cells[0]) and not _is_number(cells[0]) and len(cells) != width)


def _body(rows: list[Row], spec: Spec) -> list[Row]:
    """The rows below any title and header, without pandas' index or an empty margin."""
    width = len(rows[-1][1]) if rows else 0
    start = next((i for i, (_, cells) in enumerate(rows) if not _is_heading(cells, width)), None)
    if start is None:
        raise InputError("It holds no numbers.")
    counting = [str(column) for column in range(width)]
    if rows[start][1] == ["", *counting[:-1]] and rows[-1][1][0]:
        start += 1
    header, rows = rows[start - 1][1] if start else [], rows[start:]
    margin = min(next(i for i, cell in enumerate(cells) if cell) for _, cells in rows)
    if len(header) == width and not header[margin]:  # an unnamed first column is the index
        margin += 1
    rows = [(number, cells[margin:]) for number, cells in rows]

    if rows[0][1] != counting or width == 1 or len(rows) == 1:
        return rows
    if "header" in spec.options:
        return rows[1:] if flag(spec.options["header"]) else rows
    if all(cell.lstrip("+-").isdigit() for _, cells in rows for cell in cells):
        return rows
    raise InputError(
        f"Line {rows[0][0]} counts from 0, so it may be pandas' header or data. "
        f"Say which with {spec.name}:header=true or header=false."
    )


def _cells(rows: list[Row], spec: Spec) -> list[str]:
    width = len(rows[0][1])
    for number, cells in rows:
        if len(cells) != width:
            raise InputError(f"Line {number} has {len(cells)} values, but line {rows[0][0]} has {width}.")
        for column, cell in enumerate(cells, 1):
            if not _is_number(cell):
                found = f"{cell[:40]!r} is not a number" if cell else "the value is missing"
                raise InputError(f"Line {number}, column {column}: {found}.")
    cells = [cell for _, row in rows for cell in row]
    with_comma = [cell for cell in cells if "," in cell]
    decimal = spec.choice("decimal", "unstated", "comma", "point")
    if with_comma and decimal != "comma":
        if decimal == "point" and all(map(_GROUPED.fullmatch, with_comma)):
            return [cell.replace(",", "") for cell in cells]
        if decimal == "point" or all(map(_GROUPED.fullmatch, with_comma)) or any("." in cell for cell in cells):
            raise InputError(
                f"The comma in {with_comma[0]!r} may mark decimals or thousands. "
                f"Say which with {spec.name}:decimal=comma or decimal=point."
            )
    if decimal == "comma" and (with_point := [cell for cell in cells if "." in cell]):
        raise InputError(f"{with_point[0]!r} has a point, but decimal=comma was given.")
    return [cell.replace(",", ".") for cell in cells]


def _printed_from_float32(cells: list[str], values: Array) -> bool:
    """Whether float32 keeps every digit that was printed."""
    with np.errstate(over="ignore", invalid="ignore"):
        moved = np.abs(values.astype(np.float32) - values)
    return all(
        moved[index] <= 0.5000001 * 10.0 ** min(int(Decimal(cells[index]).as_tuple().exponent), 30)
        for index in np.flatnonzero(moved > 0)
    )


def read_text(spec: Spec) -> Array:
    rows = _body(_rows(spec), spec)
    cells = _cells(rows, spec)
    values = np.array(cells, np.float64)
    if "format" in spec.options:
        fmt = find_format(spec.options["format"])
        values = cast(values, fmt).astype(fmt.storage)
    elif _printed_from_float32(cells, values):
        values = values.astype(np.float32)
    return values.reshape(len(rows), -1)
