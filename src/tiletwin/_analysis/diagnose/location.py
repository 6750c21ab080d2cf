"""Says where the wrong elements of an output lie."""

from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.tile_formats import FACE, TILE
from tiletwin._ops.op_call import OpCall
from tiletwin._records import Record


@dataclass(frozen=True)
class Fault(Record):
    extent: str
    """`element`, `row`, `column`, `face`, `tile`, `rows`, `columns`, `region`, `scattered` or `everywhere`."""
    where: str
    """The same in words, with its position."""
    count: int
    first: tuple[int, ...]
    """The index of the first wrong element."""
    rows: tuple[int, int]
    columns: tuple[int, int]
    """The first and the last that hold a wrong element."""
    pattern: str | None
    detail: str | None


def _listed(numbers: Array) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers[:8])) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")


def _extent(wrong: Array, rows: Array, columns: Array) -> tuple[str, str]:
    count, (batches, height, width) = np.count_nonzero(wrong), wrong.shape
    top, left = rows[0], columns[0]
    is_dense = count > len(rows) * len(columns) * batches / 2
    if len(rows) == 1 < height or (batches * height == 1 and count > width / 2):
        return "row", f"row {top}"
    if len(columns) == 1 < width:
        return "column", f"column {left}"
    box = f"rows {top} to {rows[-1]}, columns {left} to {columns[-1]}"
    tile = f"tile ({top // TILE}, {left // TILE})"
    for size in (FACE, TILE):
        if top // size == rows[-1] // size and left // size == columns[-1] // size and max(height, width) > size:
            face = f"face {top % TILE // FACE * 2 + left % TILE // FACE} of "
            return ("face", f"{face}{tile}: {box}") if size == FACE else ("tile", f"{tile}: {box}")
    if is_dense and len(rows) < 0.9 * height and len(columns) >= 0.9 * width:
        return "rows", f"rows {_listed(rows)}"
    if is_dense and len(columns) < 0.9 * width and len(rows) >= 0.9 * height:
        return "columns", f"columns {_listed(columns)}"
    if count > wrong.size / 3:
        return "everywhere", "the whole output"
    return (
        ("region", box)
        if count > (rows[-1] - top + 1) * (columns[-1] - left + 1) * batches / 3
        else ("scattered", f"scattered places in {box}")
    )


def locate(call: OpCall, wrong: Array, pattern: str | None, detail: str | None) -> Fault:
    batches, rows, columns = (np.flatnonzero(wrong.any(axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    count, first = int(np.count_nonzero(wrong)), call.index(np.unravel_index(wrong.argmax(), wrong.shape))  # type: ignore[arg-type]
    if count == 1:
        extent, where = "element", f"element {list(first)}"
    else:
        extent, where = _extent(wrong[batches], rows, columns)
        if len(batches) < len(wrong):
            where += f" of matrix {_listed(batches)} in the batch"
    spans = [(int(numbers[0]), int(numbers[-1])) for numbers in (rows, columns)]
    return Fault(extent, where, count, first, spans[0], spans[1], pattern, detail)
