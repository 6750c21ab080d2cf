"""Finds the matrix among a text file's titles, header, index and empty cells, and asks where there are two ways."""

import re
from collections.abc import Callable
from itertools import pairwise

from tiletwin._errors import InputError
from tiletwin._files.spec import Spec
from tiletwin._files.table import TextRow

IsValue = Callable[[str], bool]

_INTEGER = re.compile(r"[-+]?\d{1,30}")
_LIKE_A_VALUE = re.compile(r"[-+(\[]*\.?\d.*|[-?.]|#[A-Z/0]+[!?]|##+")
_NAME = re.compile(r"(?!true$|false$|0x)[^\W\d](?!.*\()", re.IGNORECASE)
_NO_NAME = re.compile(r"|Unnamed: \d+")
_INDEX_NAME = re.compile(r"#|i|id|idx|index|key|row|step|time|token|.*[_ ](id|idx|index)", re.IGNORECASE)


def _counts(cells: list[str], first: int = 0) -> bool:
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, first))


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def _all_fractions(rows: list[TextRow], first_column: int = 0) -> bool:
    return not any(_INTEGER.fullmatch(cell) for _, cells in rows for cell in cells[first_column:])


def _is_label(cell: str, is_value: IsValue) -> bool:
    return bool(cell) and not is_value(cell)


def _first_data_row(filled: list[TextRow], is_value: IsValue) -> int:
    """Headers and titles have no numbers, except for a title that starts with a word and is not as wide as the data."""
    last = _trimmed(filled[-1].cells) if filled else []
    for index, (_, cells) in enumerate(filled):
        is_title = _is_label(cells[0], is_value) and len(_trimmed(cells)) != len(last) and is_value(last[0] or "0")
        if any(map(is_value, cells)) and not is_title:
            return index
    raise InputError("It holds no numbers.")


def _split_header(filled: list[TextRow], spec: Spec, is_value: IsValue) -> tuple[TextRow | None, list[TextRow]]:
    start, stated = _first_data_row(filled, is_value), spec.says("header")
    above, (first, *rest) = filled[start - 1] if start else None, filled[start:]
    names, width = _trimmed(first.cells), len(_trimmed(filled[-1].cells))
    if above and len(_trimmed(above.cells)) < width:
        above = None  # a title
    if above and not stated and all(map(_LIKE_A_VALUE.fullmatch, filter(None, above.cells))):
        raise InputError(
            f"Line {above.line}: {_trimmed(above.cells)[-1][:40]!r} is not a number. "
            f"If that line is a header, say so with {spec.name}:header=true."
        )
    if stated is False:
        return above, filled[start:]
    # Over one column, a word may be a title as well as a header, and pandas' 0 can follow either.
    if above and (width > 1 or names != ["0"]) and not (width == 2 and names[1:] == ["0"] and not is_value(names[0])):
        return above, filled[start:]
    labels = next((i for i, cell in enumerate(names) if is_value(cell)), 0)
    is_over_index = labels and _counts(names[labels:]) and rest and (not names[0] or is_value(rest[0].cells[0]))
    if stated or (is_over_index and all(row.cells[0] for row in rest)):
        if not rest:
            raise InputError("It holds no numbers below its header.")
        return first, rest
    if rest and (_counts(names[labels:]) or (len(names) > 2 and _counts(names, 1) and _all_fractions(rest))):
        raise InputError(
            f"Line {first.line} counts the columns, so it may be pandas' header or data. {spec.how_to_say('header')}"
        )
    return above, filled[start:]


def _empty_rows(rows: list[TextRow], header: TextRow | None, body: list[TextRow]) -> list[TextRow]:
    """Those that are as wide as the data and touch it. Below a title, or beyond a blank line, they are only space."""
    width = min(len(row.cells) for row in body)
    empty = {row.line: row for row in rows if not any(row.cells) and len(row.cells) >= width}
    first, last = body[0].line, body[-1].line
    while last + 1 in empty:
        last += 1
    is_below_title = not header and any(any(row.cells) for row in rows if row.line < first)
    while first - 1 in empty and not is_below_title:
        first -= 1
    return [row for line, row in empty.items() if first <= line <= last]


def _rectangle(body: list[TextRow]) -> list[TextRow]:
    width = min(len(row.cells) for row in body)
    if any(any(cells[width:]) for _, cells in body):
        counts = [(line, max(width, len(_trimmed(cells)))) for line, cells in body]
        line, count = next((line, count) for line, count in counts if count != counts[0][1])
        raise InputError(f"Line {line} has {count} values, but line {body[0].line} has {counts[0][1]}.")
    return [TextRow(line, cells[:width]) for line, cells in body]


def _is_index(body: list[TextRow], column: int, header: list[str] | None, spec: Spec, is_value: IsValue) -> bool:
    cells = [row.cells[column] for row in body]
    if header is not None and (_NO_NAME.fullmatch(header[column]) or _counts(_trimmed(header[column + 1 :]))):
        return True
    are_labels = all(_is_label(cell, is_value) for cell in cells)
    if are_labels and all(map(_NAME.match, cells)):
        return True
    stands_out, is_long = _all_fractions(body, column + 1), len(cells) > 2
    if are_labels or (header is not None and _INDEX_NAME.fullmatch(header[column])):
        may_be = True
    elif not all(map(_INTEGER.fullmatch, cells)):
        may_be = False
    elif header is not None:
        may_be = _counts(cells) or (len(cells) > 1 and (stands_out or _counts(cells, 1)))
    elif _counts(cells):
        may_be = is_long or (stands_out and len(cells) > 1)
    else:
        may_be = stands_out and is_long and all(int(x) < int(y) for x, y in pairwise(cells))
    if may_be:
        name = f" ({header[column][:40]})" if header else ""
        choices = (str(column + 1), str(column)) if column else ("true", "false")
        raise InputError(
            f"Column {column + 1}{name} may be an index of the rows, or data. {spec.how_to_say('index', *choices)}"
        )
    return False


def _data_columns(body: list[TextRow], header: list[str] | None, spec: Spec, is_value: IsValue) -> list[int]:
    width, empty = len(body[0].cells), spec.choice("empty", "unstated", "nan", "skip")
    if (stated := spec.options.get("index", "")).isdecimal():
        start = int(stated)
    elif stated:
        start = int(bool(spec.says("index")))
    else:
        start = 0
        while start < width - 1 and any(row.cells[start] for row in body):
            if not _is_index(body, start, header, spec, is_value):
                break
            start += 1
    columns = []
    for column in range(start, width):
        if any(row.cells[column] for row in body):
            columns.append(column)
        elif (header is None or header[column]) and empty != "skip":
            if empty == "unstated":
                raise InputError(
                    f"Column {column + 1} has only empty cells, which may be missing values or a spare separator. "
                    + spec.how_to_say("empty", "nan", "skip")
                )
            columns.append(column)
    if not columns:
        raise InputError("It holds no numbers beside its index.")
    return columns


def matrix_cells(rows: list[TextRow], spec: Spec, is_value: IsValue) -> list[list[str]]:
    """The cells that hold the matrix. Each is a value, or "nan" for an empty one under `empty=nan`."""
    header, body = _split_header([row for row in rows if any(row.cells)], spec, is_value)
    body, empty = _rectangle(body), spec.choice("empty", "unstated", "nan", "skip")
    columns = _data_columns(body, header and header.cells + [""] * len(body[0].cells), spec, is_value)
    if empty != "skip":
        body = sorted(body + _empty_rows(rows, header, body))
    matrix = []
    for line, cells in body:
        values = [cells[column] for column in columns]
        if empty == "unstated" and not any(values):
            raise InputError(
                f"Line {line} has only empty cells, which may be missing values or a gap. "
                + spec.how_to_say("empty", "nan", "skip")
            )
        if empty == "skip" and not any(values):
            continue
        for column, cell in zip(columns, values, strict=True):
            if cell and not is_value(cell):
                raise InputError(f"Line {line}, column {column + 1}: {cell[:40]!r} is not a number.")
            if not cell and empty != "nan":
                raise InputError(
                    f"Line {line}, column {column + 1}: the value is missing. "
                    f"To read it as NaN, use {spec.name}:empty=nan."
                )
        matrix.append([cell or "nan" for cell in values])
    return matrix
