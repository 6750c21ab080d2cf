"""Cuts packing and multiplying into tasks for threads. No result depends on where the cuts fall."""

import functools
from functools import partial
from itertools import product

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._ops.matmul.engine import Engine, Matrices
from tiletwin._parallel import Progress, Task, ceil_div, run_all, spans
from tiletwin._recording import traced
from tiletwin._units.panels import PANEL, Packed, Side, allocate

PIECE = 2**16
"""Elements that are packed at a time if that takes several passes, so that they stay in the cache."""
SWEEP = 2**19
"""Elements that are packed at a time in one pass."""
BAND = 2**23
"""Elements of a, and of a batched b, that are held packed at a time."""
TILE_ROWS = 256
FEW_ROWS = 32
"""Up to this many, reading b takes much of the time, so it stays narrow."""
FRESH = 2**20
"""Elements of b that a tile packs for itself, and reads back while they are in the cache."""
FRESH_BY_ROWS = 2**22
"""The same for a narrow b that lies by rows, which is read quickly only in runs of a whole page."""
# Multiply-accumulates in a task: enough to hide its overhead, and few enough to stop promptly on Ctrl-C.
LEAST_WORK = 2**21
MOST_WORK = 2**28
LEAST_REPLAYED_WORK = 2**15
"""A replay's threads are awake and need no Python, so its tasks can be far shorter."""

_Cuts = list[tuple[slice, slice, slice]]
_remembered = functools.lru_cache(maxsize=256)
"""A model that decodes makes hundreds of small products for each token, and planning them would cost the most."""


def _rounded_up(length: int, step: int) -> int:
    return ceil_div(length, step) * step


@_remembered
def _pieces(batches: int, width: int, depth: int, step: int, size: int, is_along_k: bool) -> _Cuts:
    """Pieces are long in the direction in which the operand lies in memory."""
    most_depth = size // PANEL if is_along_k else max(256, size // max(width, 1))
    piece_depth = _rounded_up(max(min(depth, most_depth), 1), step)
    piece_width = _rounded_up(max(min(width, size // piece_depth), 1), PANEL)
    piece_batches = max(size // (piece_depth * max(min(piece_width, width), 1)), 1)
    return list(product(spans(batches, piece_batches), spans(width, piece_width), spans(depth, piece_depth)))


def _packing(
    engine: Engine, side: Side, operand: Matrices, is_narrow: bool = False, is_shared: bool = True
) -> tuple[Packed, list[Task]]:
    values, scales = operand
    batches, width, depth = values.shape[0], values.shape[1 + side], values.shape[2 - side]
    step, expansion = engine.depth_step, engine.expansion
    dtype = engine.narrow_type(operand) if is_narrow else engine.packed_type(side, operand)
    packed = allocate(side, batches, width, _rounded_up(depth, step) * expansion, dtype, traced(values))
    size = (SWEEP if is_shared else FRESH_BY_ROWS) if engine.packs_in_one_pass(side, operand) else PIECE
    pieces = _pieces(batches, width, depth, step, size, values.strides[2 - side] == values.itemsize)
    if len(pieces) == 1:
        return packed, [partial(engine.pack, side, operand, packed)]

    def pack(batch: slice, across: slice, along: slice) -> None:
        def cut(x: Array, block: int) -> Array:
            k = slice(along.start // block, ceil_div(along.stop, block))
            return x[batch, k, across] if side else x[batch, across, k]

        piece = Matrices(cut(values, 1), None if scales is None else cut(scales, engine.scale_block))
        lines = slice(across.start // PANEL, ceil_div(across.stop, PANEL)) if side else across
        k = slice(along.start * expansion, _rounded_up(along.stop, step) * expansion)
        engine.pack(side, piece, packed.part(batch, lines, k))

    return packed, [partial(pack, *piece) for piece in pieces]


def pack_b(engine: Engine, b: Matrices, threads: int, is_narrow: bool = True) -> Packed:
    packed, tasks = _packing(engine, 1, b, is_narrow, is_shared=threads > 1)
    run_all(tasks, threads)
    return packed


def _evenly(length: int, most: int) -> int:
    """The step that cuts `length` into the fewest parts of at most `most`, all nearly alike."""
    return ceil_div(length, ceil_div(length, most))


@_remembered
def _tiles(batches: int, rows: int, depth: int, panels: int, threads: int, fresh: int, least: int) -> _Cuts:
    """`fresh` is the most of b that a tile should pack, or 0 if b is packed already."""
    line_work = max(depth, 64) * PANEL  # one row against one panel
    # With few rows a tile's own overhead counts, and all tiles take equally long, so each thread gets fewer.
    share = batches * rows * panels * line_work // (1 if threads == 1 else (4 if rows > 4 else 1) * threads)
    if rows > FEW_ROWS:  # the filter gains more on larger tiles
        share = max(share, min(ceil_div(panels, threads) * batches * rows * line_work, 16 * LEAST_WORK))
    lines = max(min(max(share, least), MOST_WORK) // line_work, 1)
    tile_rows = _evenly(rows, min(TILE_ROWS, max(lines, 8)))
    if fresh:
        lines = min(lines, tile_rows * max(fresh // line_work, 1))
    tile_panels = _evenly(panels, max(lines // tile_rows, 1))
    if tile_panels == panels:
        tile_rows = min(rows, max(tile_rows, min(lines // panels, PIECE // max(depth, 1))))
    tile_batches = max(lines // (tile_rows * tile_panels), 1)
    return list(product(spans(batches, tile_batches), spans(rows, tile_rows), spans(panels, tile_panels)))


@_remembered
def _bands(batches: int, rows: int, depth: int, columns: int, step: int) -> list[tuple[slice, slice]]:
    line = _rounded_up(max(depth, 1), step)
    band_rows = _evenly(rows, max(BAND // line, 2 * FEW_ROWS))
    band_batches = max(BAND // (line * (rows + _rounded_up(columns, PANEL))), 1)
    return list(product(spans(batches, band_batches), spans(rows, band_rows)))


def _multiply_tiles(
    engine: Engine,
    a: Packed,
    b: Matrices | Packed,
    c: Array | None,
    result: Array,
    finished: bool,
    threads: int,
    progress: Progress | None,
) -> None:
    def run(a: Packed, b: Matrices | Packed, c: Array | None, target: Array) -> None:
        has_few_rows = a.values.shape[1] <= FEW_ROWS
        if isinstance(b, Matrices):
            b = pack_b(engine, b, 1, is_narrow=has_few_rows and b.values.size > PIECE)
        elif not has_few_rows:
            b = engine.widened(b)
        c = None if c is None else padded(c, 2, PANEL)
        target[...] = (engine.run_finished if finished else engine.run)(a, b, c)[..., : target.shape[2]]

    def run_tile(batch: slice, rows: slice, panels: slice) -> None:
        tile = batch, rows, slice(panels.start * PANEL, panels.stop * PANEL)
        right = b.part(batch, panels) if isinstance(b, Packed) else b.part(batch, slice(None), tile[2])
        run(a.part(batch, rows), right, None if c is None else c[tile], result[tile])

    least = LEAST_WORK if traced(result) is None else LEAST_REPLAYED_WORK
    is_by_rows = result.shape[1] <= FEW_ROWS and b.values.strides[2] == b.values.itemsize
    fresh = 0 if isinstance(b, Packed) else FRESH_BY_ROWS if is_by_rows else FRESH
    tiles = _tiles(*a.values.shape, ceil_div(result.shape[2], PANEL), threads, fresh, least)
    whole = len(tiles) == 1
    run_all([partial(run, a, b, c, result)] if whole else [partial(run_tile, *x) for x in tiles], threads, progress)


def multiply_all(
    engine: Engine,
    a: Matrices,
    b: Matrices | Packed,
    c: Array | None,
    columns: int,
    finished: bool,
    threads: int,
    progress: Progress | None = None,
) -> Array:
    """`a @ b + c` for operands with one batch axis. Unless `finished`, the sums still await `Engine.finish`."""
    batches, rows, depth = a.values.shape
    is_narrow = 2 * _rounded_up(rows, PANEL) * columns < _rounded_up(columns, PANEL) * rows
    if is_narrow and isinstance(b, Matrices) and (transposed := engine.transposed()):
        # A panel's lanes would mostly hold padding, so let the rows fill them instead.
        b, a = (operand.map(lambda x: x.swapaxes(1, 2)) for operand in (a, b))
        c = None if c is None else c.swapaxes(1, 2)
        return multiply_all(transposed, a, b, c, rows, finished, threads, progress).swapaxes(1, 2)

    engine = engine.for_depth(depth)
    dtype = engine.result_type if finished else engine.sum_type
    result = np.empty((batches, rows, columns), dtype, like=traced(a.values, b.values))
    if not result.size:
        return result

    def report(batch: slice, band: slice, fraction: float) -> None:
        assert progress
        rows_done = band.start + fraction * (band.stop - band.start)
        progress((batch.start + (batch.stop - batch.start) * rows_done / rows) / batches)

    if isinstance(b, Matrices):
        b = engine.in_place(b) or b
    bands = _bands(batches, rows, depth, columns, engine.depth_step)
    # Where one tile has all the rows, it packs its own panels, and b is never copied whole.
    is_streamed = rows <= TILE_ROWS and rows * depth * engine.expansion * PANEL <= MOST_WORK
    for batch, band in bands:
        packed_a, packing = _packing(engine, 0, a if len(bands) == 1 else a.part(batch, band))
        if band.start == 0:
            right = b if len(bands) == 1 else b.part(batch)
            if isinstance(right, Matrices) and not is_streamed:
                right, b_tasks = _packing(engine, 1, right)
                packing += b_tasks
        run_all(packing, threads if packed_a.values.size > PIECE or len(packing) > 2 else 1)
        start, reporting = None if c is None else c[batch, band], progress and partial(report, batch, band)
        _multiply_tiles(engine, packed_a, right, start, result[batch, band], finished, threads, reporting)
    return result
