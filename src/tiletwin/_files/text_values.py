"""What the cells of a text file stand for: decimal numbers, or bit patterns in hex."""

import re
from decimal import Decimal
from itertools import takewhile

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._files.raw import typed
from tiletwin._files.spec import Spec
from tiletwin._files.table import TextRow, decimal_mark, readings
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import ALL_FORMATS, find_format

_FLAGS = re.IGNORECASE | re.ASCII
_PLAIN = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,4})?|inf|infinity|nan)", _FLAGS)
# As R, pandas, spreadsheets, databases and Microsoft's C library print them.
_NAN = re.compile(r"na|#?n/a|<na>|null|none|[-+]?(?:[qs]?nan(?:\(\w*\))?|1[.,]#(?:[qs]nan|ind)0*)", _FLAGS)
_INFINITY = re.compile(r"([-+]?)(?:\N{INFINITY}|1[.,]#inf0*)", _FLAGS)
_HEX_FLOAT = re.compile(r"[-+]?0x[\da-f]\.?[\da-f]*p(?:-\d{1,4}|\+?(?:\d{1,3}|10[01]\d))", _FLAGS)
_WORD = re.compile(r"(0x)?[\da-f]{1,16}", _FLAGS)


def _without_marks(cell: str) -> str | None:
    """The number as `float` reads it, if no decimal mark has a bearing on it."""
    if _NAN.fullmatch(cell):
        return "nan"
    if infinity := _INFINITY.fullmatch(cell):
        return f"{infinity[1]}inf"
    return str(Decimal(float.fromhex(cell))) if _HEX_FLOAT.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell) or _without_marks(cell) or readings(cell))


def is_word(cell: str) -> bool:
    return bool(_WORD.fullmatch(cell))


def _word_digits(spec: Spec) -> int | None:
    return 2 * find_format(spec.options["format"], ALL_FORMATS).storage.itemsize if "format" in spec.options else None


def holds_words(rows: list[TextRow], spec: Spec) -> bool:
    """Whether the cells are bit patterns in hex. Such words as 4000 and 3e80 are decimal numbers too."""
    if (stated := spec.says("hex")) is not None:
        return stated
    filled = [cells for row in rows if (cells := list(filter(None, row.cells)))]
    tail = list(takewhile(lambda cells: all(map(is_word, cells)), reversed(filled)))[::-1]
    if not tail or (len(tail) < len(filled) and all(map(is_number, filled[-len(tail) - 1]))):
        return False
    if any(cell.lower().startswith("0x") for cells in tail for cell in cells):
        return True
    digits, below_header = _word_digits(spec), [cell for cells in tail[len(tail) > 1 :] for cell in cells]
    lengths = set(map(len, below_header))
    if max(lengths) not in ([digits] if digits else [4, 8, 16]):
        return False
    if not all(map(is_number, below_header)):
        return True
    could_be_header = not all(map(is_number, tail[0])) and set(map(len, tail[0])) == lengths
    if could_be_header or (digits and (len(lengths) == 1 or not all(map(str.isdigit, below_header)))):
        raise InputError(
            f"Cells such as {below_header[0]!r} may be hex words or decimal numbers. {spec.how_to_say('hex')}"
        )
    return False


def from_words(cells: Array, spec: Spec) -> Array:
    digits = _word_digits(spec)
    if digits is None:
        raise InputError(f"It holds hex words. Name their format, as in {spec.name}:format=bf16")
    words = [int(cell, 16) if is_word(cell) else -1 for cell in cells.flat]
    if min(words) < 0:
        raise InputError("Hex words have no NaN that could stand for an empty cell.")
    widest = max((cell.lower().removeprefix("0x") for cell in cells.flat), key=len)
    if max(words) >> 4 * digits or (len(widest) in (4, 8) and len(widest) < digits and max(words)):
        raise InputError(f"Its hex words have {len(widest)} digits, but {spec.options['format']} has {digits}.")
    return typed(np.array(words, f"u{digits // 2}").reshape(cells.shape), spec)


def _plain_numbers(cells: list[str], spec: Spec) -> list[str]:
    stated = {"comma": ",", "point": ".", "unstated": None}[spec.choice("decimal", "unstated", "comma", "point")]
    if stated != "," and all(map(_PLAIN.fullmatch, cells)):
        return cells
    cells = [_without_marks(cell) or cell for cell in cells]
    with_comma = next((cell for cell in cells if "," in cell), None)
    mark = stated or (decimal_mark(cells) if with_comma else ".")
    if mark is None:
        raise InputError(
            f"The comma in {with_comma!r} may mark decimals or thousands. "
            + spec.how_to_say("decimal", "comma", "point")
        )
    plain = []
    for cell in cells:
        if (found := readings(cell)) and mark not in found:
            raise InputError(f"{cell!r} is not a number with decimal={'comma' if mark == ',' else 'point'}.")
        plain.append(found.get(mark, cell))
    return plain


def _printed_from_float32(cells: list[str], values: Array) -> bool:
    """Whether float32 keeps every digit that was printed."""
    with np.errstate(over="ignore", invalid="ignore"):
        moved = np.abs(values.astype(np.float32) - values)
    return all(
        moved[index] <= 0.5000001 * 10.0 ** min(int(Decimal(cells[index]).as_tuple().exponent), 30)
        for index in np.flatnonzero(moved > 0)
    )


def from_numbers(cells: Array, spec: Spec) -> Array:
    if "packed" in spec.options:
        raise InputError("packed is for bit patterns, so in text it needs hex=true.")
    plain = _plain_numbers(list(cells.flat), spec)
    values = np.array(plain, np.float64)
    if "format" in spec.options:
        fmt = find_format(spec.options["format"])
        values = cast(values, fmt).astype(fmt.storage)
    elif _printed_from_float32(plain, values):
        values = values.astype(np.float32)
    return values.reshape(cells.shape)
