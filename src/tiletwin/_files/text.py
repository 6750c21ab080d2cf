"""A matrix in CSV, as NumPy, pandas, a spreadsheet or a person writes it."""

import re

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._files import table
from tiletwin._files.spec import Spec
from tiletwin._files.text_layout import matrix_cells
from tiletwin._files.text_values import from_numbers, from_words, holds_words, is_number, is_word

TEXT_OPTIONS = ("format", "shape", "header", "index", "decimal", "empty", "hex", "packed")
LARGEST_TEXT = 2**28

_LINES_SAMPLED = 100
_DATA_LINE = re.compile(r"(?:[-+\d.,;|\se\"]|inf|nan)*", re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
_ONE_DECIMAL_COMMA = re.compile(r"([-+]?(?:0|[1-9]\d*)),(\d+(?:e[-+]?\d+)?)", re.IGNORECASE)


def _separator(lines: list[str], spec: Spec) -> str:
    """Titles may hold any punctuation, so lines of numbers decide, or else the last line."""
    filled = [line.strip(" ") for line in lines[:_LINES_SAMPLED] if line.strip() and not line.startswith("# ")]
    data = _QUOTED.sub("0", "\n".join(list(filter(_DATA_LINE.fullmatch, filled)) or filled[-1:]))
    commas_are_decimal = spec.options.get("decimal", "").lower() == "comma" or re.search(r"\d,\d+ +[-+]?\d+,\d", data)
    between_values = re.sub(r",\t+|\t+,", ",", "\n".join(map(str.strip, data.split("\n"))))
    marks = ";|\t" if commas_are_decimal else ";|\t,"
    return next((mark for mark in marks if mark in between_values), "\t" if "\t" in data else " ")


def _without_spare_separator(line: str, separator: str) -> str:
    """A writer that quotes even plain numbers, or puts a space after each separator, means no cell by the last."""
    is_quoted = line.endswith('"' + separator) and line.startswith('"') and separator not in line.split('"')[-2]
    return line.rstrip(" ").removesuffix(separator) if is_quoted or line.endswith(separator + " ") else line


def _require_two_columns(lines: list[str], rows: list[table.TextRow], spec: Spec) -> None:
    """A column of decimal commas looks like two columns of whole numbers."""
    if "decimal" in spec.options or any(len(cells) > 1 and not any(map(is_number, cells)) for _, cells in rows[:9]):
        return
    pairs: list[tuple[str, ...]] = []
    for line, cells in rows:
        if len(cells) > 1 and (pairs or is_number(cells[0])):
            if not (match := _ONE_DECIMAL_COMMA.fullmatch(lines[line - 1].strip())):
                return
            pairs.append(match.groups())
    columns = list(zip(*pairs, strict=True))
    is_typed_example = all(len(x) == 1 for pair in pairs for x in pair) and (
        len(pairs) == 1 or all(len(set(column)) > 1 for column in columns)
    )
    if not is_typed_example:
        raise InputError(
            f"Lines such as {','.join(pairs[0])!r} may hold one number with a decimal comma, or two whole numbers. "
            + spec.how_to_say("decimal", "comma", "point")
        )


def read_text(spec: Spec) -> Array:
    """One column is a vector, since that is how NumPy and pandas write one."""
    lines = table.read_text(spec.path, LARGEST_TEXT).replace("\N{MINUS SIGN}", "-").split("\n")
    separator = _separator(lines, spec)
    rows = table.split_rows([_without_spare_separator(line, separator) for line in lines], separator)
    if holds_words(rows, spec):
        cells, read = matrix_cells(rows, spec, is_word), from_words
    else:
        if separator == ",":
            _require_two_columns(lines, rows, spec)
        cells, read = matrix_cells(rows, spec, is_number), from_numbers
    return read(np.array(cells, object).squeeze(1) if len(cells[0]) == 1 else np.array(cells, object), spec)
