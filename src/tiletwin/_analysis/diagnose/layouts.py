"""Recognises outputs that are right but in the wrong places."""

from collections.abc import Callable, Iterator

import numpy as np

from tiletwin import tiles
from tiletwin._analysis.diagnose.structure import Match
from tiletwin._arrays import Array, padded
from tiletwin._formats.tile_formats import FACE, TILE
from tiletwin._parallel import ceil_div


def _explained(observed: Array, predicted: Array, supposed: Array) -> float:
    before, after = (np.square(observed - x, dtype=np.float64) for x in (predicted, supposed))
    counted = np.isfinite(before) & np.isfinite(after)
    return float(1 - after[counted].sum() / before[counted].sum()) if before[counted].any() else 0.0


def _within_tiles(change: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`change` sees (tile, face row, face column, row, column)."""
    return lambda x: tiles.untilize(change(tiles.tilize(x).reshape(-1, 2, 2, FACE, FACE)), x.shape)


def _as_rows(flat: Array, like: Array) -> Array:
    batches, rows, columns = like.shape
    return flat.reshape(batches, -1, ceil_div(columns, TILE) * TILE)[:, :rows, :columns]


def _tiles_without_faces(x: Array) -> Array:
    whole = padded(padded(x, -1, TILE), -2, TILE)
    return _as_rows(whole.reshape(-1, TILE, whole.shape[2] // TILE, TILE).swapaxes(1, 2), x)


_LAYOUTS: list[tuple[str, str, Callable[[Array], Array]]] = [
    ("faces swapped", "top right with bottom left", _within_tiles(lambda x: x.swapaxes(1, 2))),
    ("faces swapped", "left with right", _within_tiles(lambda x: x[:, :, ::-1])),
    ("faces swapped", "top with bottom", _within_tiles(lambda x: x[:, ::-1])),
    ("faces swapped", "across the diagonals", _within_tiles(lambda x: x[:, ::-1, ::-1])),
    ("faces transposed", "each face within itself", _within_tiles(lambda x: x.swapaxes(3, 4))),
    ("faces transposed", "the whole tile", _within_tiles(lambda x: x.transpose(0, 2, 1, 4, 3))),
    ("output left tiled", "it was not untilized", lambda x: _as_rows(tiles.tilize(x), x)),
    ("output left tiled", "it was not untilized", lambda x: tiles.tilize(x).reshape(-1)[: x.size].reshape(x.shape)),
    ("output left tiled", "tile by tile, without faces", _tiles_without_faces),
    (
        "output untilized twice",
        "it was row-major already",
        lambda x: tiles.untilize(padded(padded(x, -1, TILE), -2, TILE), x.shape),
    ),
    ("output transposed", "rows and columns are exchanged", lambda x: x.swapaxes(1, 2).reshape(x.shape)),
]


def layouts(observed: Array, prediction: Array, wrong: Array) -> Iterator[Match]:
    positions = np.flatnonzero(wrong)
    positions = positions[:: ceil_div(len(positions), 2**14)]
    if len(positions) >= FACE:  # fewer could match by chance
        for pattern, detail, move in _LAYOUTS:
            values = (x[np.unravel_index(positions, wrong.shape)] for x in (observed, prediction, move(prediction)))
            yield Match(_explained(*values), pattern, detail)
