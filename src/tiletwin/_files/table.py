"""The one reader of text files: their lines, the cells of a table, and the numbers in those cells.

Messages leave out the file's name, which the caller adds.
"""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tiletwin._errors import InputError

SEPARATORS = ",;\t|"

# A column may be named #, and a spreadsheet's errors start with it.
_COMMENT = re.compile(r"\s*#(?!#* *[,;|\t]|N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!)")
_SPACES = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}_](?=\d{3}(?!\d))")
_NUMBERS = {
    point: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:\{comma}\d{{3}})+|\d+)(?:\{point}\d*)?|\{point}\d+)(?:[eE][-+]?\d{{1,4}})?",
        re.ASCII,
    )
    for point, comma in (".,", ",.")
}


class TextRow(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path, largest: int) -> str:
    """UTF-8 of at most `largest` bytes."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            if path.stat().st_size > largest or len(text := stream.read(largest + 1)) > largest:
                raise InputError(f"It is past the limit of {largest >> 20} MiB for text.")
    except OSError as error:
        raise InputError(f"{error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise InputError("It is not UTF-8 text. Save it as UTF-8, which a spreadsheet calls CSV UTF-8.") from None
    return text


def split_rows(lines: Sequence[str], separator: str, start: int = 0) -> list[TextRow]:
    """The rows from `lines[start]` on, without comments and blank lines. Empty cells are kept."""
    kept = ("" if _COMMENT.match(line) else line.strip(" ") + "\n" for line in lines[start:])
    reader = csv.reader(kept, delimiter=separator, skipinitialspace=True)
    try:
        return [TextRow(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader if cells]
    except csv.Error as error:
        raise InputError(f"Line {start + reader.line_num} is not CSV: {error}.") from None


def readings(cell: str) -> dict[str, str]:
    """The number as `float` reads it, under each decimal mark that makes sense of the cell."""
    text = _SPACES.sub("", cell).replace("\N{MINUS SIGN}", "-")
    return {
        point: text.replace("," if point == "." else ".", "").replace(",", ".")
        for point, number in _NUMBERS.items()
        if number.fullmatch(text)
    }


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that a file's clear cases agree on, which settles such cells as 1,234."""
    marks = {mark for cell in cells if len(found := readings(cell)) == 1 for mark in found}
    return marks.pop() if len(marks) == 1 else None
