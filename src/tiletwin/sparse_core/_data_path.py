"""Runs a kernel on one warp's operands. This gives the warp's sums, and the trace that the steppers time."""

import numpy as np

from tiletwin._arrays import Array
from tiletwin.sparse_core._assembly import SKIPPED
from tiletwin.sparse_core._bitmaps import Encoded
from tiletwin.sparse_core._isa import PREDICATES, REGISTERS, Action, Pipe
from tiletwin.sparse_core._jit import compiled, compiled_in_place, lowest_bit, popcount
from tiletwin.sparse_core._shapes import BITMAP_BYTES, LANES, OMMA_COLUMNS, OMMA_ROWS, STEPS, VALUE_BYTES

ENDLESS = -1


@compiled_in_place
def _load_values(operand: Encoded, strip: int, tile: int, fragment: Array) -> int:
    """Condense a tile: each step's non-zeros go to its first lanes. Returns the bytes read."""
    position = start = operand.starts[strip, tile]
    for step in range(STEPS):
        count = popcount(operand.bitmaps[strip, tile, step])
        for lane in range(count):
            fragment[step, lane] = operand.values[position + lane]
        position += count
    return int(position - start) * VALUE_BYTES


@compiled_in_place
def _bomma(rows: int, columns: int, product: Array) -> None:
    """The one-bit outer product. Lane i gets row i of the product's bitmap."""
    for row in range(LANES):
        product[row] = columns if rows >> row & 1 else 0


@compiled_in_place
def _ones(bits: int, first: int, count: int) -> int:
    """Keep `count` of the ones in `bits`, after passing over the lowest `first`."""
    for _ in range(first):
        bits &= bits - 1
    rest = bits
    for _ in range(count):
        rest &= rest - 1
    return bits ^ rest


@compiled_in_place
def _merge(rows: int, columns: int, a: Array, b: Array, spread: Array, sums: Array) -> None:
    """Add the outer product of condensed values to the sums at the bitmaps' rows and columns.

    B's values are scattered to their columns once. Then each row of sums is gathered, added to and put back.
    """
    for column in range(LANES):
        spread[column] = 0
    for lane in range(popcount(columns)):
        spread[lowest_bit(columns)] = b[lane]
        columns &= columns - 1
    for lane in range(popcount(rows)):
        row, value = lowest_bit(rows), a[lane]
        for column in range(sums.shape[1]):
            sums[row, column] += value * spread[column]
        rows &= rows - 1


@compiled_in_place
def _omma(a: Array, b: Array, product: Array, first_a: int, first_b: int, spread: Array, sums: Array) -> int:
    """Multiply 8 condensed values of A by 16 of B, and merge them where the product's bitmap says.

    Returns the bitmap of the rows that it touches.
    """
    rows = columns = 0
    for row in range(len(product)):  # with a constant length, LLVM would unroll this and not vectorise it
        rows |= (product[row] != 0) << row
        columns |= product[row]
    rows, columns = _ones(rows, first_a, OMMA_ROWS), _ones(columns, first_b, OMMA_COLUMNS)
    if not columns:
        return 0
    _merge(rows, columns, a[first_a:], b[first_b:], spread, sums)
    return rows


@compiled_in_place
def _integer(action: int, lane: np.uint32, constant: int) -> int:
    x = int(np.int64(lane))  # Numba would join signed and unsigned results as a float, which does not wrap
    if action == Action.ADD:
        return x + constant
    if action == Action.AND:
        return x & constant
    if action == Action.SHIFT:
        return x >> constant
    return popcount(x)


@compiled_in_place
def _load_bitmaps(a: Encoded, b: Encoded, strips: tuple[int, int], tile: int, lanes: Array) -> int:
    for step in range(STEPS):
        lanes[step], lanes[STEPS + step] = a.bitmaps[strips[0], tile, step], b.bitmaps[strips[1], tile, step]
    return LANES * BITMAP_BYTES


@compiled
def run_warp(
    table: Array, a: Encoded, b: Encoded, strips: tuple[int, int], keep_skipped: bool, sums: Array, trace: Array
) -> int:
    """Add the product of two strips to `sums` (32, 32), and fill `trace`.

    Returns the number of events, or ENDLESS if the kernel's loop outlasts the tiles of K.
    """
    registers, predicates = np.zeros((REGISTERS, LANES), np.uint32), np.zeros((PREDICATES, LANES), np.bool_)
    floats = registers.view(np.float32)
    fragments, spread = np.zeros((REGISTERS, STEPS, LANES), np.float32), np.zeros(LANES, np.float32)
    (a_strip, b_strip), tiles = strips, a.live.shape[1]
    start, found, loaded, events, waits = 0, -1, 0, 0, 0
    for _ in range(tiles + 1):
        for pc in range(start, len(table)):
            row = table[pc]
            action, operands = row["action"], row["operands"]
            d, x, y = operands[0], operands[1], operands[2]
            enabled, work = True, 0
            for guard in range(row["guards"]):
                enabled &= predicates[row["guard_predicates"][guard], row["guard_lanes"][guard]]
            # Even a skip that takes no issue slot needs its predicates, so the next instruction waits for them.
            waits |= row["guarding"]

            if not enabled:
                if not keep_skipped:
                    continue
                work = SKIPPED
            elif action == Action.OMMA:
                step, first_a, first_b = operands[3], operands[4] * OMMA_ROWS, operands[5] * OMMA_COLUMNS
                work = _omma(fragments[d, step], fragments[x, step], registers[y], first_a, first_b, spread, sums)
            elif action == Action.BOMMA:
                last = y + popcount(row["written"]) - 1
                pairs = (registers[x, y], registers[x, STEPS + y]), (registers[x, last], registers[x, STEPS + last])
                for part in range(last - y + 1):
                    _bomma(pairs[part][0], pairs[part][1], registers[d + part])
            elif action == Action.LOOP:
                start = pc + 1
                continue
            elif action == Action.NEXT or action == Action.NEXT_LIVE:
                found += 1
                while action == Action.NEXT_LIVE and found < tiles:
                    if a.live[a_strip, found] and b.live[b_strip, found]:
                        break
                    found += 1
                registers[d] = found
            elif row["unit"] == Pipe.SHARED:
                tile = registers[x, 0]
                loaded = min(tile, tiles - 1)
                if tile >= tiles:  # a prefetch past the end reads nothing
                    registers[d] = 0
                elif action == Action.LOAD_BITMAPS:
                    work = _load_bitmaps(a, b, strips, tile, registers[d])
                elif action == Action.LOAD_A:
                    work = _load_values(a, a_strip, tile, fragments[d])
                elif action == Action.LOAD_B:
                    work = _load_values(b, b_strip, tile, fragments[d])
                else:
                    work = y
            elif action == Action.COMPARE:
                for lane in range(LANES):
                    predicates[d, lane] = registers[x, lane] > y
            elif action == Action.MULTIPLY_ADD:
                for lane in range(LANES):
                    floats[d, lane] = floats[x, lane] * floats[y, lane] + floats[operands[3], lane]
            elif row["unit"] == Pipe.INT and action != Action.EXIT:
                for lane in range(LANES):
                    registers[d, lane] = _integer(action, registers[x, lane], y)

            event = trace[events]
            event["pc"], event["tile"], event["work"] = pc, loaded, work
            event["waits"] = (waits | row["touched"]) if enabled else waits
            events, waits = events + 1, 0
            if enabled and action == Action.EXIT and registers[d, 0] >= tiles:
                return events
        if not start:
            return events
    return ENDLESS


@compiled
def multiply_strips(a: Encoded, b: Encoded, strips: tuple[int, int], sums: Array) -> None:
    """The sums of the built-in kernel, for a warp that is not timed: whole steps, with no instructions to decode."""
    (a_strip, b_strip), spread = strips, np.zeros(LANES, np.float32)
    for tile in range(a.live.shape[1]):
        if not (a.live[a_strip, tile] and b.live[b_strip, tile]):
            continue
        a_next, b_next = a.starts[a_strip, tile], b.starts[b_strip, tile]
        for step in range(STEPS):
            rows, columns = a.bitmaps[a_strip, tile, step], b.bitmaps[b_strip, tile, step]
            _merge(rows, columns, a.values[a_next:], b.values[b_next:], spread, sums)
            a_next, b_next = a_next + popcount(rows), b_next + popcount(columns)
