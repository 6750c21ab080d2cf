"""Recognises the faults that kernels commonly have, by checking whether one of them gives the dump's values."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tiletwin import tiles
from tiletwin._analysis.diagnose.settings_search import Sample
from tiletwin._arrays import Array, padded
from tiletwin._devices.base import Device
from tiletwin._errors import TiletwinError
from tiletwin._formats.tile_formats import FACE, TILE
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div
from tiletwin._units.panels import SIDES

_MOST_BLOCKS = 512


class Match(NamedTuple):
    explained: float
    """The share of the squared error that the pattern accounts for."""
    pattern: str
    detail: str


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


def k_blocks(sample: Sample, device: Device, counted: Array) -> Iterator[Match]:
    """Finds the range of K whose products, taken away or added again, come nearest to the error."""
    part, prediction = sample.call, sample.result(device)
    counted = counted & np.isfinite(sample.observed - prediction) & np.isfinite(part.reference)
    if counted.sum() < FACE:
        return
    step = 8 * ceil_div(part.depth, 8 * _MOST_BLOCKS)
    a, b = (padded(part.factor(side).astype(np.float64), -1 - side, step) for side in SIDES)
    pieces = [
        (a[..., k : k + step] @ b[..., k : k + step, :]).reshape(counted.shape)[counted]
        for k in range(0, a.shape[-1], step)
    ]
    running = np.cumsum([np.zeros_like(pieces[0]), *pieces], 0)
    error = (sample.observed - prediction)[counted].astype(np.float64)
    # Biased rounding shrinks a sum of positive terms much as a lost block does, so that direction has no say.
    level = np.ones_like(error) / np.sqrt(error.size)
    running, error = running - np.outer(running @ level, level), error - (error @ level) * level
    gram, along = running @ running.T, running @ error
    sizes = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram
    for sign, pattern in ((-1, "K block lost"), (1, "K block counted twice")):
        gains = np.tril(np.triu(2 * sign * (along - along[:, None]) - sizes, 1), max(3 * len(pieces) // 4, 1))
        first, last = (int(index) * step for index in np.unravel_index(gains.argmax(), gains.shape))
        yield Match(
            float(gains.max() / (error @ error or np.inf)), pattern, f"k {first} to {min(last, part.depth) - 1}"
        )


def reductions(sample: Sample, devices: list[Device]) -> Iterator[Match]:
    """Runs the op as a kernel would that reduces over the padding too, or over too little."""
    part, depth, along = sample.call, sample.call.depth, sample.call.geometry.along

    def lines(output: Array) -> Array:
        return output.swapaxes(1, 2) if along == "m" else output

    observed, prediction = lines(sample.observed), lines(sample.result(devices[0]))

    def match(pattern: str, detail: str, changed: OpCall, kept: slice) -> Iterator[Match]:
        kept = kept if along else slice(None)
        for device in devices:
            try:
                supposed = lines(changed.run(device))[..., : observed[..., kept].shape[-1]]
            except TiletwinError:
                continue
            yield Match(_explained(observed[..., kept], prediction[..., kept], supposed), pattern, detail)

    scalers: list[dict[str, float]] = [{}]
    if "mean" in part.op.steps and "scaler" in part.op.options:
        scalers.append({"scaler": 1 / depth})
    positions, last = np.arange(depth), (depth - 1) // TILE * TILE
    for scaler in scalers:
        if depth % TILE:
            whole = part.along_k(padded(positions, 0, TILE, -1)).changed(**scaler)
            detail = f"{-depth % TILE} zeros after the {depth} values"
            yield from match("padding included in a reduction", detail, whole, slice(depth))
        for pattern, span in (
            ("reduction over one tile only", slice(0, TILE)),
            ("reduction over one tile only", slice(last, depth)),
            ("reduction over part of the row", slice(0, depth // 2)),
            ("reduction over part of the row", slice(0, last)),
        ):
            if depth > TILE:
                detail = f"only positions {span.start} to {span.stop - 1} were reduced"
                yield from match(pattern, detail, part.along_k(positions[span]).changed(**scaler), span)
