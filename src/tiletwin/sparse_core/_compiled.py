"""The compiled stepper. Its stages and its counts are those of `_plain`, which explains them.

The whole SM is one record, so that a stage is passed one pointer. An instruction in flight is its index in the trace
times 16, plus its warp. Lists of them keep their length beside them.
"""

from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin.sparse_core._assembly import BANK_BYTES, SKIPPED, Counts, Stall, buffer_bank_of_rows
from tiletwin.sparse_core._config import MOST_SCHEDULERS, MOST_SLOTS, Config
from tiletwin.sparse_core._isa import PREDICATES, REGISTERS, Action, Pipe
from tiletwin.sparse_core._jit import compiled_in_place, lowest_bit
from tiletwin.sparse_core._shapes import BLOCK_SIDE, LANES, OMMA_ROWS

_WARPS, _UNITS = BLOCK_SIDE**2, len(Pipe)
_READS = 4 * MOST_SLOTS
_EXECUTING = _WARPS * (REGISTERS + PREDICATES)  # the scoreboard allows one write to each
_HORIZON = 2 * MOST_SLOTS * OMMA_ROWS  # longer than any OHMMA stays in the buffer
_NONE = -1

_FROM_CONFIG = (
    "schedulers fetch_width instruction_buffer collector_in_ports collector_out_ports register_ports "
    "writeback_width buffer_queue staged_tiles"
)
_SHAPES: dict[str, tuple[int, ...]] = {
    _FROM_CONFIG: (),
    "greedy units_share load_bytes warps": (),
    "now drained_at buffer_conflicts register_conflicts": (),
    "stalls": (len(Stall),),
    # Fetch, decode and issue. `moved` and `hungry` are masks of warps.
    "next_fetch moved hungry unissued slowest_tile tile_changed": (),
    "scheduler partition end fetched decoded issued pending loading": (_WARPS,),
    "last_issued": (MOST_SCHEDULERS,),
    "issue_port dispatch_port unit_free_at": (MOST_SCHEDULERS, _UNITS),
    # The operand collector. `banks_written` and `banks_queued` are masks of banks.
    "waiting_count collecting_count dispatched_count banks_written banks_queued queued_reads": (),
    "waiting": (MOST_SCHEDULERS * _UNITS,),
    "units_in_use": (MOST_SCHEDULERS,),
    "collecting free_units unit_flight unit_kind unread": (MOST_SLOTS,),
    "register_bank": (_WARPS, REGISTERS),
    "queue_head queue_tail": (MOST_SLOTS,),
    "bank_queue": (MOST_SLOTS, _READS),
    # The function units.
    "executing_count load_free_at": (),
    "executing ready": (_EXECUTING,),
    # The accumulation buffer. `leaving` counts the OHMMAs that leave its queue at each coming cycle.
    "merging buffer_full": (MOST_SCHEDULERS,),
    "bank_of_row": (LANES,),
    "bank_free_at": (MOST_SCHEDULERS, LANES),
    "leaving": (MOST_SCHEDULERS, _HORIZON),
}
_SM = np.dtype([(name, np.int64, shape) for names, shape in _SHAPES.items() for name in names.split()])


@compiled_in_place
def _write_back(sm: Any, table: Array, trace: Array) -> None:
    buses, kept = sm.writeback_width, 0
    for place in range(sm.executing_count):
        flight = sm.executing[place]
        done = sm.ready[place] <= sm.now
        if done:
            warp, row = flight % _WARPS, table[trace[flight // _WARPS].pc]
            if row.destination >= 0:
                bank = 1 << sm.register_bank[warp, row.destination]
                done = buses > 0 and not sm.banks_written & bank
                if done:
                    buses -= 1
                    sm.banks_written |= bank
            if done:
                sm.pending[warp] &= ~row.written
                sm.loading[warp] &= ~row.written
        if not done:
            sm.executing[kept], sm.ready[kept] = flight, sm.ready[place]
            kept += 1
    sm.executing_count = kept


@compiled_in_place
def _merge(sm: Any, scheduler: int, rows: int) -> int:
    """Banks serve in order of arrival, so an OHMMA's last cycle in the buffer is known as it enters."""
    last = sm.now
    while rows:
        bank = sm.bank_of_row[lowest_bit(rows)]
        served = max(sm.now, sm.bank_free_at[scheduler, bank])
        sm.bank_free_at[scheduler, bank] = served + 1
        sm.buffer_conflicts += served > sm.now
        last = max(last, served)
        rows &= rows - 1
    return int(last)


@compiled_in_place
def _execute(sm: Any, table: Array, trace: Array) -> None:
    scheduler = sm.now % sm.schedulers
    for _ in range(sm.schedulers):
        sm.merging[scheduler] -= sm.leaving[scheduler, sm.now % _HORIZON]
        sm.leaving[scheduler, sm.now % _HORIZON] = 0
        sm.buffer_full[scheduler] = sm.merging[scheduler] == sm.buffer_queue
        for unit in range(_UNITS):
            flight = sm.dispatch_port[scheduler, unit]
            if flight == _NONE or sm.unit_free_at[scheduler, unit] > sm.now:
                continue
            event = trace[flight // _WARPS]
            row = table[event.pc]
            ready = sm.now + row.latency
            if row.action == Action.OMMA:
                if sm.buffer_full[scheduler]:
                    continue
                last = _merge(sm, scheduler, event.work)
                sm.merging[scheduler] += 1
                sm.leaving[scheduler, (last + 1) % _HORIZON] += 1
                sm.drained_at = max(sm.drained_at, last + row.latency + 1)
            else:
                if unit == Pipe.SHARED:
                    sm.load_free_at = max(sm.now, sm.load_free_at) + max(1, -(-event.work // sm.load_bytes))
                    ready = sm.load_free_at - 1 + row.latency
                sm.executing[sm.executing_count], sm.ready[sm.executing_count] = flight, ready
                sm.executing_count += 1
            sm.unit_free_at[scheduler, unit] = sm.now + row.interval
            sm.dispatch_port[scheduler, unit] = _NONE
            sm.dispatched_count -= 1
        scheduler = scheduler + 1 if scheduler + 1 < sm.schedulers else 0


@compiled_in_place
def _dispatch(sm: Any) -> None:
    ports, kept = sm.collector_out_ports, 0
    for place in range(sm.collecting_count):
        unit = sm.collecting[place]
        warp, kind = sm.unit_flight[unit] % _WARPS, sm.unit_kind[unit]
        if ports and not sm.unread[unit] and sm.dispatch_port[sm.scheduler[warp], kind] == _NONE:
            ports -= 1
            sm.dispatch_port[sm.scheduler[warp], kind] = sm.unit_flight[unit]
            sm.dispatched_count += 1
            sm.units_in_use[sm.partition[warp]] -= 1
            sm.free_units[sm.collecting_count - 1 - (place - kept)] = unit
        else:
            sm.collecting[kept] = unit
            kept += 1
    sm.collecting_count = kept


@compiled_in_place
def _grant_reads(sm: Any) -> None:
    banks = sm.banks_queued & ~sm.banks_written
    while banks:
        bank = lowest_bit(banks)
        sm.unread[sm.bank_queue[bank, sm.queue_head[bank] % _READS]] -= 1
        sm.queue_head[bank] += 1
        sm.queued_reads -= 1
        if sm.queue_head[bank] == sm.queue_tail[bank]:
            sm.banks_queued &= ~(1 << bank)
        banks &= banks - 1
    sm.register_conflicts += sm.queued_reads
    sm.banks_written = 0


@compiled_in_place
def _allocate_units(sm: Any, table: Array, trace: Array) -> None:
    """`free_units` is a stack whose top is at `collecting_count`."""
    ports, kept = sm.collector_in_ports, 0
    for place in range(sm.waiting_count):
        flight = sm.waiting[place]
        warp = flight % _WARPS
        if not ports or sm.units_in_use[sm.partition[warp]] == sm.units_share:
            sm.waiting[kept] = flight
            kept += 1
            continue
        ports -= 1
        row, unit = table[trace[flight // _WARPS].pc], sm.free_units[sm.collecting_count]
        sm.issue_port[sm.scheduler[warp], row.unit] = False
        sm.units_in_use[sm.partition[warp]] += 1
        sm.collecting[sm.collecting_count] = unit
        sm.collecting_count += 1
        sm.unit_flight[unit], sm.unit_kind[unit], sm.unread[unit] = flight, row.unit, row.reads
        sm.queued_reads += row.reads
        for source in range(row.reads):
            bank = sm.register_bank[warp, row.sources[source]]
            sm.bank_queue[bank, sm.queue_tail[bank] % _READS] = unit
            sm.queue_tail[bank] += 1
            sm.banks_queued |= 1 << bank
    sm.waiting_count = kept


@compiled_in_place
def _try_issue(sm: Any, table: Array, trace: Array, warp: int) -> int:
    """Issue the warp's next instruction and return _NONE, or return the obstacle."""
    index, scheduler = sm.issued[warp], sm.scheduler[warp]
    if index == sm.end[warp]:
        return Stall.IDLE.value
    event = trace[index]
    if event.tile >= sm.slowest_tile + sm.staged_tiles:
        return Stall.STAGING.value
    if index == sm.decoded[warp]:
        return Stall.FETCH.value
    if event.waits & sm.pending[warp]:
        return Stall.SHARED_MEMORY.value if event.waits & sm.loading[warp] else Stall.DEPENDENCY.value
    if event.work != SKIPPED:
        row = table[event.pc]
        if sm.issue_port[scheduler, row.unit]:
            if row.unit == Pipe.TENSOR and sm.buffer_full[scheduler]:
                return Stall.ACCUMULATION_BUFFER.value
            if sm.dispatch_port[scheduler, row.unit] == _NONE:
                return Stall.OPERAND_COLLECTOR.value
            if row.unit == Pipe.SHARED:
                return Stall.SHARED_MEMORY.value
            return Stall.TENSOR_CORE.value if row.unit == Pipe.TENSOR else Stall.ALU.value
        sm.issue_port[scheduler, row.unit] = True
        sm.waiting[sm.waiting_count] = index * _WARPS + warp
        sm.waiting_count += 1
        sm.pending[warp] |= row.written
        if row.unit == Pipe.SHARED:
            sm.loading[warp] |= row.written
    sm.issued[warp] += 1
    sm.unissued -= 1
    sm.tile_changed |= index + 1 == sm.end[warp] or trace[index + 1].tile != event.tile
    sm.moved |= 1 << warp
    sm.last_issued[scheduler] = warp
    return _NONE


@compiled_in_place
def _issue(sm: Any, table: Array, trace: Array) -> None:
    if sm.tile_changed:
        sm.tile_changed, sm.slowest_tile = False, 1 << 31
        for warp in range(sm.warps):
            if sm.issued[warp] < sm.end[warp]:
                sm.slowest_tile = min(sm.slowest_tile, trace[sm.issued[warp]].tile)
    for scheduler in range(sm.schedulers):
        last, worst, warp = sm.last_issued[scheduler], Stall.IDLE.value, scheduler
        if last != _NONE and sm.greedy:
            worst = _try_issue(sm, table, trace, last)
        elif last != _NONE and last + sm.schedulers < sm.warps:
            warp = last + sm.schedulers
        turn = scheduler
        while worst != _NONE and turn < sm.warps:
            if not (sm.greedy and warp == last):
                cause = _try_issue(sm, table, trace, warp)
                worst = cause if cause == _NONE else max(worst, cause)
            warp = warp + sm.schedulers if warp + sm.schedulers < sm.warps else scheduler
            turn += sm.schedulers
        if worst != _NONE:
            sm.stalls[worst] += 1


@compiled_in_place
def _decode_and_fetch(sm: Any) -> None:
    """Only the warps in the mask `moved`, which have just issued or fetched, can have anything to decode."""
    while sm.moved:
        warp = lowest_bit(sm.moved)
        sm.moved &= sm.moved - 1
        sm.decoded[warp] = min(sm.fetched[warp], sm.issued[warp] + sm.instruction_buffer)
        if sm.decoded[warp] == sm.fetched[warp] < sm.end[warp]:
            sm.hungry |= 1 << warp
    for _ in range(sm.fetch_width):
        if not sm.hungry:
            break
        warp = lowest_bit(sm.hungry >> sm.next_fetch << sm.next_fetch or sm.hungry)
        sm.fetched[warp] = min(sm.fetched[warp] + sm.instruction_buffer, sm.end[warp])
        sm.next_fetch = warp + 1
        sm.hungry &= ~(1 << warp)
        sm.moved |= 1 << warp


@compiled_in_place
def _run(state: Array, table: Array, trace: Array) -> None:
    sm = state[0]
    while (
        sm.unissued + sm.waiting_count + sm.collecting_count + sm.dispatched_count + sm.executing_count
        or sm.now < sm.drained_at
    ):
        _write_back(sm, table, trace)
        _execute(sm, table, trace)
        for _ in range(sm.register_ports):
            _dispatch(sm)
            _grant_reads(sm)
            _allocate_units(sm, table, trace)
        _issue(sm, table, trace)
        _decode_and_fetch(sm)
        sm.now += 1


def step_compiled(config: Config, table: Array, traces: list[Array]) -> Counts:
    state = np.zeros(1, _SM)
    sm = state[0]
    for name in _FROM_CONFIG.split():
        sm[name] = getattr(config, name)
    sm["greedy"], sm["load_bytes"] = config.policy == "gto", config.shared_banks * BANK_BYTES
    sm["units_share"] = config.collector_units // config.partitions
    sm["bank_of_row"], sm["free_units"] = buffer_bank_of_rows(config), np.arange(MOST_SLOTS)
    sm["last_issued"] = sm["dispatch_port"] = _NONE

    warp, share = np.arange(_WARPS), config.register_banks // config.partitions
    sm["scheduler"], sm["partition"] = warp % config.schedulers, warp % config.partitions
    sm["register_bank"] = sm["partition"][:, None] * share + (np.arange(REGISTERS) + warp[:, None]) % share
    bounds = np.cumsum([0, *map(len, traces)])
    sm["warps"], sm["unissued"], sm["end"][: len(traces)] = len(traces), bounds[-1], bounds[1:]
    sm["moved"], sm["tile_changed"] = (1 << len(traces)) - 1, True
    for name in ("fetched", "decoded", "issued"):
        sm[name][: len(traces)] = bounds[:-1]

    # Joining raw bytes is several times faster than joining records.
    _run(state, table, np.concatenate([trace.view(np.uint8) for trace in traces]).view(traces[0].dtype))
    return Counts(
        int(sm["now"]), int(sm["buffer_conflicts"]), int(sm["register_conflicts"]), tuple(sm["stalls"].tolist())
    )
