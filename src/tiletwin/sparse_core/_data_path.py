"""Runs a kernel on one warp's operands. This gives the warp's sums, and the trace that the steppers time."""

import numpy as np

from tiletwin._arrays import Array
from tiletwin.sparse_core._assembly import ALWAYS
from tiletwin.sparse_core._bitmaps import Encoded
from tiletwin.sparse_core._isa import REGISTERS, Action, Pipe
from tiletwin.sparse_core._jit import at, compiled, compiled_in_place, lowest_bit, popcount, signed
from tiletwin.sparse_core._shapes import BITMAP_BYTES, LANES, OMMA_SIDES, STEPS, VALUE_BYTES

_MOST_GROUPS = LANES // min(OMMA_SIDES)
ENDLESS = -1


@compiled_in_place
def _tile_bytes(operand: Encoded, strip: int, tile: int) -> int:
    count = 0
    for step in range(STEPS):
        count += popcount(signed(operand.bitmaps[at(strip), at(tile), step]))
    return count * VALUE_BYTES


@compiled_in_place
def _condense(operand: Encoded, strip: int, tile: int, fragment: Array) -> None:
    """Each step's non-zeros go to its first lanes."""
    position = operand.starts[strip, tile]
    for step in range(STEPS):
        count = popcount(operand.bitmaps[strip, tile, step])
        for lane in range(count):
            fragment[step, lane] = operand.values[position + lane]
        position += count


@compiled_in_place
def _without_lowest(bits: int, count: int) -> int:
    """`bits` after its lowest `count` ones are cleared."""
    if popcount(bits) <= count:
        return 0
    for _ in range(count):
        bits &= bits - 1
    return bits


@compiled_in_place
def _outline(rows: int, columns: int, height: int, outlines: Array, register: int) -> None:
    """Keep a product bitmap's rows in groups, and then its columns, for the OHMMAs that share it."""
    for group in range(_MOST_GROUPS):
        outlines[at(register), group] = 0
    group = 0
    while rows:
        rest = _without_lowest(rows, height)
        outlines[at(register), at(group)] = rows ^ rest
        rows, group = rest, group + 1
    outlines[at(register), _MOST_GROUPS] = columns


@compiled_in_place
def _scatter(bits: int, values: Array, first: int, spread: Array) -> None:
    """Put the values from `first` on at the places of the ones in `bits`, and zeros between them."""
    for column in range(LANES):
        spread[column] = 0
    for lane in range(popcount(bits)):
        spread[at(lowest_bit(bits))] = values[at(first + lane)]
        bits &= bits - 1


@compiled_in_place
def _add_rows(rows: int, values: Array, first: int, spread: Array, sums: Array) -> None:
    """Each row of sums in the bitmap is gathered, has its own value times `spread` added, and is put back."""
    for lane in range(popcount(rows)):
        row, value = at(lowest_bit(rows)), values[at(first + lane)]
        for column in range(len(spread)):
            sums[row, at(column)] += value * spread[at(column)]
        rows &= rows - 1


@compiled_in_place
def _integer(action: int, lane: np.uint32, constant: int) -> int:
    x = int(signed(lane))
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
    table: Array,
    a: Encoded,
    b: Encoded,
    strips: tuple[int, int],
    omma_shape: tuple[int, int],
    keep_skipped: bool,
    sums: Array,
    trace: Array,
) -> int:
    """Fill `trace`, and add the product of two strips to `sums` (32, 32), unless that is empty.

    Returns the number of events, or ENDLESS if the kernel's loop outlasts the tiles of K.
    """
    registers, predicates = np.zeros((REGISTERS, LANES), np.uint32), np.zeros(ALWAYS + 1, np.bool_)
    fragments, spread = np.zeros((REGISTERS * bool(len(sums)), STEPS, LANES), np.float32), np.zeros(LANES, np.float32)
    outlines = np.zeros((REGISTERS, _MOST_GROUPS + 1), np.uint32)
    predicates[ALWAYS] = True
    state = registers, registers.view(np.float32), predicates, fragments, spread, outlines
    return _interpret(table, a, b, strips, omma_shape, keep_skipped, sums, trace, state)


@compiled_in_place
def _interpret(
    table: Array,
    a: Encoded,
    b: Encoded,
    strips: tuple[int, int],
    omma_shape: tuple[int, int],
    keep_skipped: bool,
    sums: Array,
    trace: Array,
    state: tuple[Array, Array, Array, Array, Array, Array],
) -> int:
    registers, floats, predicates, fragments, spread, outlines = state
    (a_strip, b_strip), (height, width), tiles = strips, omma_shape, a.live.shape[1]
    start, found, loaded, events, guards = 0, -1, 0, 0, 0
    outlined = 0  # a mask of the registers whose outlines are current
    for _ in range(tiles + 1):
        for pc in range(start, len(table)):
            row = table[at(pc)]
            enabled = predicates[row.guards[0]] & predicates[row.guards[1]]
            # Even a skip that takes no issue slot needs its predicates, so the next instruction waits for them.
            guards |= row.guarding
            if not (enabled | keep_skipped):
                continue
            action, operands, work = row.action, row.operands, 0
            d, x, y = signed(operands[0]), signed(operands[1]), signed(operands[2])
            outlined &= ~row.written

            if not enabled:
                pass
            elif action == Action.OMMA:
                if not outlined >> y & 1:
                    rows = columns = 0
                    for lane in range(LANES):
                        rows |= (registers[y, lane] != 0) << lane
                        columns |= registers[y, lane]
                    _outline(rows, columns, height, outlines, y)
                    outlined |= 1 << y
                step, group, first = operands[3], signed(operands[4]), signed(operands[5]) * width
                columns = signed(outlines[y, _MOST_GROUPS])
                work = signed(outlines[y, group]) * (popcount(columns) > first)
                if len(sums):
                    columns = _without_lowest(columns, first)
                    _scatter(columns ^ _without_lowest(columns, width), fragments[x, step], first, spread)
                    _add_rows(work, fragments[d, step], group * height, spread, sums)
            elif action == Action.BOMMA:  # lane i gets row i of the product's bitmap
                last = y + popcount(row.written) - 1
                pairs = (registers[x, y], registers[x, STEPS + y]), (registers[x, last], registers[x, STEPS + last])
                for part in range(last - y + 1):
                    rows, columns = signed(pairs[part][0]), signed(pairs[part][1])
                    for lane in range(registers.shape[1]):
                        registers[at(d + part), at(lane)] = columns * (rows >> lane & 1)
                    _outline(rows * (columns != 0), columns * (rows != 0), height, outlines, d + part)
                outlined |= row.written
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
            elif row.unit == Pipe.SHARED:
                tile = signed(registers[x, 0])
                loaded = min(tile, tiles - 1)
                if tile >= tiles:  # a prefetch past the end reads nothing
                    registers[d] = 0
                elif action == Action.LOAD_BITMAPS:
                    work = _load_bitmaps(a, b, strips, tile, registers[d])
                elif action == Action.LOAD:
                    work = y
                else:
                    operand, strip = (a, a_strip) if action == Action.LOAD_A else (b, b_strip)
                    work = _tile_bytes(operand, strip, tile)
                    if len(sums):
                        _condense(operand, strip, tile, fragments[d])
            elif action == Action.COMPARE:
                for lane in range(LANES):
                    predicates[d * LANES + lane] = registers[x, lane] > y
            elif action == Action.MULTIPLY_ADD:
                for lane in range(LANES):
                    floats[d, lane] = floats[x, lane] * floats[y, lane] + floats[operands[3], lane]
            elif row.unit == Pipe.INT and action != Action.EXIT:
                for lane in range(LANES):
                    registers[d, lane] = _integer(action, registers[x, lane], y)

            event = trace[at(events)]
            event.pc, event.work, event.tile, event.guards, event.skipped = pc, work, loaded, guards, not enabled
            events, guards = events + 1, 0
            if action == Action.EXIT and enabled and registers[d, 0] >= tiles:
                return events
        if not start:
            return events
    return ENDLESS


@compiled
def multiply_strips(a: Encoded, b: Encoded, a_strips: tuple[int, int], b_strips: tuple[int, int], sums: Array) -> None:
    """The built-in kernel's sums for a block's ranges of strips: whole steps, with no instructions to decode."""
    spread = np.zeros((STEPS, sums.shape[1]), np.float32)
    _multiply_strips(a, b, a_strips, b_strips, sums, spread)


@compiled_in_place
def _multiply_strips(
    a: Encoded, b: Encoded, a_strips: tuple[int, int], b_strips: tuple[int, int], sums: Array, spread: Array
) -> None:
    for tile in range(a.live.shape[1]):
        for place, strip in enumerate(range(*b_strips)):
            position = b.starts[strip, tile]
            for step in range(STEPS):
                columns = signed(b.bitmaps[strip, tile, step])
                _scatter(columns, b.values, position, spread[step, place * LANES :])
                position += popcount(columns)
        for place, strip in enumerate(range(*a_strips)):
            position = a.starts[strip, tile]
            for step in range(STEPS):
                rows = signed(a.bitmaps[strip, tile, step])
                _add_rows(rows, a.values, position, spread[step], sums[place * LANES :])
                position += popcount(rows)
