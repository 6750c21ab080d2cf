"""Cuts packing and multiplying into tasks for threads. No result depends on where the cuts fall."""

from functools import partial
from itertools import product

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._ops.matmul.engine import Engine, Matrices
from tiletwin._parallel import Progress, Task, ceil_div, run_all, spans
from tiletwin._units.panels import PANEL, Packed, Side, allocate

PIECE = 2**16
"""Elements that are packed at a time, so that their several passes stay in the cache."""
BAND = 2**23
"""Elements of a, and of a batched b, that are held packed at a time."""
TILE_ROWS = 64
# Multiply-accumulates in a task: enough to hide its overhead, and few enough to stop promptly on Ctrl-C.
LEAST_WORK = 2**21
MOST_WORK = 2**26


def _rounded_up(length: int, step: int) -> int:
    return ceil_div(length, step) * step


def _room(engine: Engine, side: Side, operand: Matrices) -> Packed:
    shape = operand.values.shape
    depth = _rounded_up(shape[2 - side], engine.depth_step) * engine.expansion
    return allocate(side, shape[0], shape[1 + side], depth, engine.packed_type(side, operand))


def _packed_at_once(engine: Engine, side: Side, operand: Matrices) -> Packed:
    packed = _room(engine, side, operand)
    engine.pack(side, operand, packed)
    return packed


def _packing(engine: Engine, side: Side, operand: Matrices) -> tuple[Packed, list[Task]]:
    values, scales = operand
    batches, width, depth = values.swapaxes(1, 1 + side).shape
    step, expansion, packed = engine.depth_step, engine.expansion, _room(engine, side, operand)

    def pack(batch: slice, across: slice, along: slice) -> None:
        def cut(x: Array, block: int) -> Array:
            k = slice(along.start // block, ceil_div(along.stop, block))
            return x[batch, k, across] if side else x[batch, across, k]

        piece = Matrices(cut(values, 1), None if scales is None else cut(scales, engine.scale_block))
        lines = slice(across.start // PANEL, ceil_div(across.stop, PANEL)) if side else across
        k = slice(along.start * expansion, _rounded_up(along.stop, step) * expansion)
        engine.pack(side, piece, packed.part(batch, lines, k))

    piece_depth = _rounded_up(max(min(depth, max(256, PIECE // max(width, 1))), 1), step)
    piece_width = _rounded_up(max(min(width, PIECE // piece_depth), 1), PANEL)
    piece_batches = max(PIECE // (piece_depth * max(min(piece_width, width), 1)), 1)
    pieces = product(spans(batches, piece_batches), spans(width, piece_width), spans(depth, piece_depth))
    return packed, [partial(pack, *piece) for piece in pieces]


def pack_b(engine: Engine, b: Matrices, threads: int) -> Packed:
    packed, tasks = _packing(engine, 1, b)
    run_all(tasks, threads)
    return packed


def _multiplying(engine: Engine, a: Packed, b: Packed, c: Array | None, result: Array, threads: int) -> list[Task]:
    def run(batch: slice, rows: slice, panels: slice) -> None:
        tile = batch, rows, slice(panels.start * PANEL, panels.stop * PANEL)
        start = None if c is None else padded(c[tile], 2, PANEL)
        target = result[tile]
        target[...] = engine.run(a.part(batch, rows), b.part(batch, panels), start)[..., : target.shape[2]]

    batches, rows, panels = result.shape[0], result.shape[1], b.values.shape[1]
    line_work = max(a.depth, 64) * PANEL  # one row against one panel
    share = batches * rows * panels * line_work // (1 if threads == 1 else 4 * threads)
    lines = max(min(max(share, LEAST_WORK), MOST_WORK) // line_work, 1)
    tile_rows = min(rows, TILE_ROWS, max(lines, 8))
    tile_panels = min(panels, max(lines // tile_rows, 1))
    if tile_panels == panels:
        tile_rows = min(rows, max(tile_rows, min(lines // panels, PIECE // max(a.depth, 1))))
    tile_batches = max(lines // (tile_rows * tile_panels), 1)
    tiles = product(spans(batches, tile_batches), spans(rows, tile_rows), spans(panels, tile_panels))
    return [partial(run, *tile) for tile in tiles]


def is_small(a: Array, columns: int) -> bool:
    """Whether a product is one task. Waking another thread would take as long as its share of the work."""
    return 0 < a.size <= PIECE and 0 < a.size * columns <= LEAST_WORK


def multiply_small(engine: Engine, a: Matrices, b: Matrices | Packed, columns: int) -> Array:
    """A model that decodes makes hundreds of these for each token, and planning their tasks would cost the most."""
    right = b if isinstance(b, Packed) else _packed_at_once(engine, 1, b)
    return engine.run(_packed_at_once(engine, 0, a), right, None)[..., :columns]


def multiply_all(
    engine: Engine,
    a: Matrices,
    b: Matrices | Packed,
    c: Array | None,
    columns: int,
    threads: int,
    progress: Progress | None = None,
) -> Array:
    """`a @ b + c` for operands with one batch axis."""
    batches, rows, depth = a.values.shape
    is_narrow = 2 * _rounded_up(rows, PANEL) * columns < _rounded_up(columns, PANEL) * rows
    if is_narrow and isinstance(b, Matrices) and (transposed := engine.transposed()):
        # A panel's lanes would mostly hold padding, so let the rows fill them instead.
        b, a = (operand.map(lambda x: x.swapaxes(1, 2)) for operand in (a, b))
        c = None if c is None else c.swapaxes(1, 2)
        return multiply_all(transposed, a, b, c, rows, threads, progress).swapaxes(1, 2)

    if c is None and not progress and is_small(a.values, columns) and (isinstance(b, Packed) or b.values.size <= PIECE):
        return multiply_small(engine, a, b, columns)

    result = np.empty((batches, rows, columns), engine.result_type)
    if not result.size:
        return result
    line = _rounded_up(max(depth, 1), engine.depth_step)
    band_rows = _rounded_up(max(BAND // line, 1), TILE_ROWS)
    band_batches = max(BAND // (line * (rows + _rounded_up(columns, PANEL))), 1)

    def report(batch: slice, band: slice, fraction: float) -> None:
        assert progress
        rows_done = band.start + fraction * (band.stop - band.start)
        progress((batch.start + (batch.stop - batch.start) * rows_done / rows) / batches)

    for batch in spans(batches, band_batches):
        packed_b, b_tasks = (b.part(batch), []) if isinstance(b, Packed) else _packing(engine, 1, b.part(batch))
        for band in spans(rows, band_rows):
            packed_a, a_tasks = _packing(engine, 0, a.part(batch, band))
            packing = a_tasks + (b_tasks if band.start == 0 else [])
            run_all(packing, threads if len(packing) > 2 else 1)
            start = None if c is None else c[batch, band]
            tasks = _multiplying(engine, packed_a, packed_b, start, result[batch, band], threads)
            run_all(tasks, threads, partial(report, batch, band) if progress else None)
    return result
