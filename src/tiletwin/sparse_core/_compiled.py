"""The compiled stepper. Its stages and its counts are those of `_plain`, which explains them.

The whole SM is one record, so that a stage is passed one pointer. Sets of warps and of ports are bit masks, which
change only when one of their members does. A port's number is its scheduler's times 4, plus its `Pipe`. Queues that
serve in order of arrival are not stored: the time at which each is empty says all.

Indices are masked or unsigned, which spares Numba's test for a negative one.
"""

from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin.sparse_core._assembly import BANK_BYTES, Counts, Stall, Traces, buffer_bank_of_rows
from tiletwin.sparse_core._config import MOST_SCHEDULERS, MOST_SLOTS, MOST_TENSOR_UNITS, Config
from tiletwin.sparse_core._isa import PREDICATES, REGISTERS, Action, Pipe
from tiletwin.sparse_core._jit import at, compiled_in_place, lowest_bit, popcount, signed
from tiletwin.sparse_core._shapes import BLOCK_SIDE, LANES

_WARPS, _PIPES = BLOCK_SIDE**2, len(Pipe)
_PORTS = MOST_SCHEDULERS * _PIPES
_ALL_WARPS, _ALL_PORTS = (1 << _WARPS) - 1, (1 << _PORTS) - 1
_IN_EACH_PIPE = sum(1 << pipe * _WARPS for pipe in range(_PIPES))
_EXECUTING = _WARPS * (REGISTERS + PREDICATES)  # the scoreboard allows one write to each
_HORIZON = 2 * MOST_SLOTS * LANES  # longer than any OHMMA stays in the buffer
_NEVER = 1 << 62
# An instruction in flight is one word: its work, its place in the kernel, its port and its warp.
_PORT_BIT, _PC_BIT, _WORK_BIT = 4, 9, 31

_FROM_CONFIG = (
    "schedulers tensor_units fetch_width instruction_buffer collector_in_ports collector_out_ports register_ports "
    "writeback_width buffer_queue staged_tiles"
)
_SHAPES: dict[str, tuple[int, ...]] = {
    _FROM_CONFIG: (),
    "greedy load_bytes": (),
    "now step drained_at buffer_conflicts register_conflicts": (),
    "stalls": (len(Stall),),
    # Masks of warps. Those that are `unstaged`, `undecoded` or `dependent` cannot issue.
    "running unstaged undecoded dependent on_loads hungry just_fetched": (),
    # A mask of warps for each pipe: those whose next instruction needs it, and those whose issue port for it is taken.
    "wanting port_taken": (),
    "next_fetch tile_changed": (),
    "end fetched issued tile waits pending loading partition": (_WARPS,),
    "own favoured": (MOST_SCHEDULERS,),
    # The operand collector, whose times are in steps.
    "waiting_count collecting_count": (),
    "waiting": (_PORTS,),
    "free_units": (MOST_SCHEDULERS,),
    "collecting collected_at bank_free_at": (MOST_SLOTS,),
    # The function units. `dispatched` is a mask of ports.
    "first_scheduler dispatched executing_count next_ready load_free_at": (),
    "dispatch_port port_free_at": (_PORTS,),
    "tensor_free_at": (MOST_SCHEDULERS, MOST_TENSOR_UNITS),
    "executing ready": (_EXECUTING,),
    # The accumulation buffer. With a byte for each scheduler, these count the OHMMAs in its queue now, those there
    # when the cycle began, and those that leave it at each coming cycle.
    "merging held": (),
    "leaving": (_HORIZON,),
    "rows_of_bank": (LANES,),
    "buffer_free_at": (MOST_SCHEDULERS, LANES),
}
_SM = np.dtype(
    [(name, np.int64, shape) for names, shape in _SHAPES.items() for name in names.split()]
    + [("register_bank", np.uint8, (_WARPS, REGISTERS))]
)


@compiled_in_place
def _warp(flight: int) -> int:
    return flight & _WARPS - 1


@compiled_in_place
def _port(flight: int) -> int:
    return flight >> _PORT_BIT & _PORTS - 1


@compiled_in_place
def _pc(flight: int) -> int:
    return flight >> _PC_BIT & (1 << _WORK_BIT - _PC_BIT) - 1


@compiled_in_place
def _with_bit(mask: int, place: int, value: bool) -> int:
    return mask & ~(1 << place) | int(value) << place


@compiled_in_place
def _read_scoreboard(sm: Any, warp: int) -> None:
    sm.dependent = _with_bit(sm.dependent, warp, sm.waits[warp] & sm.pending[warp] != 0)
    sm.on_loads = _with_bit(sm.on_loads, warp, sm.waits[warp] & sm.loading[warp] != 0)


@compiled_in_place
def _buffer_is_full(sm: Any, scheduler: int) -> bool:
    return bool(sm.held >> 8 * scheduler & 0xFF == sm.buffer_queue)


@compiled_in_place
def _delay_reads(sm: Any, table: Array, bank: int) -> None:
    """A write takes the bank for a step. The reads that wait for it are the last ones that were queued."""
    sm.register_conflicts += sm.bank_free_at[bank] - sm.step
    sm.bank_free_at[bank] += 1
    done, place = sm.bank_free_at[bank], sm.collecting_count
    while done > sm.step + 1:
        place -= 1
        flight = sm.collecting[at(place)]
        row = table[_pc(flight)]
        for source in range(row.reads):
            if sm.register_bank[_warp(flight), row.sources[source]] == bank:
                sm.collected_at[at(place)] = max(sm.collected_at[at(place)], done)
                done -= 1


@compiled_in_place
def _write_back(sm: Any, table: Array) -> None:
    now, buses, banks_written, kept, next_ready = sm.now, sm.writeback_width, 0, 0, _NEVER
    for place in range(sm.executing_count):
        flight, ready = sm.executing[at(place)], sm.ready[at(place)]
        if ready <= now:
            warp, row, done = _warp(flight), table[_pc(flight)], True
            if row.destination >= 0:
                bank = signed(sm.register_bank[warp, at(row.destination)])
                done = buses > 0 and not banks_written >> bank & 1
                if done:
                    buses -= 1
                    banks_written |= 1 << bank
                    if sm.bank_free_at[bank] > sm.step:
                        _delay_reads(sm, table, bank)
            if done:
                sm.pending[warp] &= ~row.written
                sm.loading[warp] &= ~row.written
                _read_scoreboard(sm, warp)
                continue
        sm.executing[at(kept)], sm.ready[at(kept)] = flight, ready
        kept, next_ready = kept + 1, min(next_ready, ready)
    sm.executing_count, sm.next_ready = kept, next_ready


@compiled_in_place
def _merge(sm: Any, scheduler: int, rows: int) -> int:
    """Queue an OHMMA's rows at their banks. Returns the cycle at which it has left the buffer's queue."""
    now, bank = sm.now, 0
    gone, waiting = now + 1, popcount(rows)
    while rows:
        own = rows & sm.rows_of_bank[at(bank)]
        free_at = sm.buffer_free_at[scheduler, at(bank)]
        waiting -= (own != 0) & (free_at <= now)
        free_at = max(free_at, now) + popcount(own)
        sm.buffer_free_at[scheduler, at(bank)] = free_at
        gone = max(gone, free_at * (own != 0))
        rows, bank = rows ^ own, bank + 1
    sm.buffer_conflicts += waiting
    return int(gone)


@compiled_in_place
def _take_tensor_unit(sm: Any, scheduler: int, until: int) -> int:
    """Occupy a free unit. Returns when the next one is free."""
    earliest, taken = _NEVER, False
    for unit in range(sm.tensor_units):
        if not taken and sm.tensor_free_at[scheduler, unit] <= sm.now:
            sm.tensor_free_at[scheduler, unit], taken = until, True
        earliest = min(earliest, sm.tensor_free_at[scheduler, unit])
    return earliest


@compiled_in_place
def _execute(sm: Any, table: Array) -> None:
    now, first = sm.now, sm.first_scheduler * _PIPES
    sm.first_scheduler = sm.first_scheduler + 1 if sm.first_scheduler + 1 < sm.schedulers else 0
    sm.held = sm.merging = sm.merging - sm.leaving[now & _HORIZON - 1]
    sm.leaving[now & _HORIZON - 1] = 0
    in_turn = (sm.dispatched | sm.dispatched << _PORTS) >> first & _ALL_PORTS
    while in_turn:
        port = lowest_bit(in_turn) + first & _PORTS - 1
        in_turn &= in_turn - 1
        if sm.port_free_at[port] > now:
            continue
        flight, scheduler = sm.dispatch_port[port], port // _PIPES
        row = table[_pc(flight)]
        if row.action == Action.OMMA:
            if _buffer_is_full(sm, scheduler):
                continue
            gone = _merge(sm, scheduler, flight >> _WORK_BIT)
            sm.merging += 1 << 8 * scheduler
            sm.leaving[gone & _HORIZON - 1] += 1 << 8 * scheduler
            sm.drained_at = max(sm.drained_at, gone + row.latency)
        else:
            ready = now + row.latency
            if row.unit == Pipe.SHARED:
                sm.load_free_at = max(now, sm.load_free_at) + max(1, -(-(flight >> _WORK_BIT) // sm.load_bytes))
                ready = sm.load_free_at - 1 + row.latency
            sm.executing[at(sm.executing_count)], sm.ready[at(sm.executing_count)] = flight, ready
            sm.executing_count += 1
            sm.next_ready = min(sm.next_ready, ready)
        free_at = now + row.interval
        if sm.tensor_units > 1 and row.unit == Pipe.TENSOR:
            free_at = _take_tensor_unit(sm, scheduler, free_at)
        sm.port_free_at[port] = free_at
        sm.dispatched ^= 1 << port


@compiled_in_place
def _dispatch(sm: Any) -> None:
    step, ports, dispatched, kept = sm.step, sm.collector_out_ports, sm.dispatched, 0
    for place in range(sm.collecting_count):
        flight, collected_at = sm.collecting[at(place)], sm.collected_at[at(place)]
        if collected_at <= step and not dispatched >> _port(flight) & 1 and ports:
            ports -= 1
            dispatched |= 1 << _port(flight)
            sm.dispatch_port[_port(flight)] = flight
            sm.free_units[at(sm.partition[_warp(flight)])] += 1
        else:
            sm.collecting[at(kept)], sm.collected_at[at(kept)] = flight, collected_at
            kept += 1
    sm.collecting_count, sm.dispatched = kept, dispatched


@compiled_in_place
def _allocate_units(sm: Any, table: Array) -> None:
    soonest, ports, kept = sm.step + 1, sm.collector_in_ports, 0
    for place in range(sm.waiting_count):
        flight = sm.waiting[at(place)]
        warp, port = _warp(flight), _port(flight)
        if not (sm.free_units[at(sm.partition[warp])] and ports):
            sm.waiting[at(kept)] = flight
            kept += 1
            continue
        ports -= 1
        sm.free_units[at(sm.partition[warp])] -= 1
        sm.port_taken ^= sm.own[port // _PIPES] << port % _PIPES * _WARPS
        row, collected_at, waited = table[_pc(flight)], soonest, 0
        for source in range(len(row.sources)):
            if source < row.reads:
                bank = sm.register_bank[warp, row.sources[source]]
                granted = max(soonest, sm.bank_free_at[bank])
                sm.bank_free_at[bank] = granted + 1
                collected_at, waited = max(collected_at, granted + 1), waited + granted - soonest
        sm.register_conflicts += waited
        sm.collecting[at(sm.collecting_count)], sm.collected_at[at(sm.collecting_count)] = flight, collected_at
        sm.collecting_count += 1
    sm.waiting_count = kept


@compiled_in_place
def _look_ahead(sm: Any, table: Array, events: Array, warp: int) -> None:
    """Note what the warp's next instruction needs."""
    sm.wanting &= ~(_IN_EACH_PIPE << warp)
    if sm.issued[warp] == sm.end[warp]:
        sm.running, sm.tile[warp], sm.tile_changed = sm.running & ~(1 << warp), _NEVER, True
        return
    event = events[at(sm.issued[warp])]
    row, runs = table[event.pc], signed(not event.skipped)
    sm.wanting |= runs << row.unit * _WARPS + warp
    sm.waits[warp] = signed(event.guards) << REGISTERS | row.touched & -runs
    if sm.tile[warp] != event.tile:
        sm.tile[warp], sm.tile_changed = event.tile, True
    _read_scoreboard(sm, warp)


@compiled_in_place
def _launch(sm: Any, table: Array, events: Array, scheduler: int, warp: int) -> None:
    event = events[at(sm.issued[warp])]
    if not event.skipped:
        row = table[event.pc]
        sm.port_taken |= sm.own[scheduler] << row.unit * _WARPS
        place = signed(event.pc) << _PC_BIT | scheduler * _PIPES + row.unit << _PORT_BIT | warp
        sm.waiting[at(sm.waiting_count)] = signed(event.work) << _WORK_BIT | place
        sm.waiting_count += 1
        sm.pending[warp] |= row.written
        if row.unit == Pipe.SHARED:
            sm.loading[warp] |= row.written
    sm.issued[warp] += 1
    ahead = sm.fetched[warp] - sm.issued[warp]
    sm.undecoded |= (ahead == 0) << warp
    sm.hungry |= ((ahead <= sm.instruction_buffer) & (sm.fetched[warp] < sm.end[warp])) << warp
    sm.favoured[scheduler] = 1 << warp if sm.greedy else -2 << warp
    _look_ahead(sm, table, events, warp)


@compiled_in_place
def _obstacle(sm: Any, scheduler: int) -> int:
    """The highest among those of the scheduler's warps, none of which can issue."""
    running = sm.own[scheduler] & sm.running
    staged = running & ~sm.unstaged
    decoded = staged & ~sm.undecoded
    wanting = sm.wanting & (decoded & ~sm.dependent) * _IN_EACH_PIPE
    if wanting >> Pipe.TENSOR.value * _WARPS and _buffer_is_full(sm, scheduler):
        return Stall.ACCUMULATION_BUFFER.value
    # Each of the first four causes has fewer warps than the one before.
    worst = (running != 0) + (staged != 0) + (decoded != 0) + (decoded & sm.on_loads != 0)
    for pipe, busy in enumerate((Stall.ALU.value, Stall.ALU.value, Stall.SHARED_MEMORY.value, Stall.TENSOR_CORE.value)):
        if wanting >> pipe * _WARPS & _ALL_WARPS:
            worst = max(
                worst, busy if sm.dispatched >> scheduler * _PIPES + pipe & 1 else Stall.OPERAND_COLLECTOR.value
            )
    return int(worst)


@compiled_in_place
def _issue(sm: Any, table: Array, events: Array) -> None:
    if sm.tile_changed:
        slowest, unstaged = _NEVER, 0
        for warp in range(_WARPS):
            slowest = min(slowest, sm.tile[warp])
        for warp in range(_WARPS):
            unstaged |= (sm.tile[warp] >= slowest + sm.staged_tiles) << warp
        sm.tile_changed, sm.unstaged = False, unstaged
    blocked = sm.wanting & sm.port_taken
    blocked |= blocked >> 2 * _WARPS
    able = sm.running & ~(sm.unstaged | sm.undecoded | sm.dependent | blocked | blocked >> _WARPS)
    for number in range(sm.schedulers):
        scheduler = number & MOST_SCHEDULERS - 1
        own = able & sm.own[scheduler]
        if own:
            favoured = own & sm.favoured[scheduler]
            _launch(sm, table, events, scheduler, _warp(lowest_bit(favoured if favoured else own)))
        else:
            sm.stalls[at(_obstacle(sm, scheduler))] += 1


@compiled_in_place
def _decode_and_fetch(sm: Any) -> None:
    sm.undecoded &= ~sm.just_fetched
    hungry, still_hungry, fetching, first, room = sm.hungry, 0, 0, sm.next_fetch, sm.instruction_buffer
    for _ in range(min(sm.fetch_width, popcount(hungry))):
        warp = _warp(lowest_bit(hungry >> first << first or hungry))
        fetched = sm.fetched[warp] = min(sm.fetched[warp] + room, sm.end[warp])
        still_hungry |= ((fetched - sm.issued[warp] <= room) & (fetched < sm.end[warp])) << warp
        hungry, fetching, first = hungry ^ 1 << warp, fetching | 1 << warp, warp + 1
    sm.hungry, sm.just_fetched, sm.next_fetch = hungry | still_hungry, fetching, first


@compiled_in_place
def _run(state: Array, table: Array, events: Array) -> None:
    sm = state[0]
    for warp in range(_WARPS):
        _look_ahead(sm, table, events, warp)
    sm.hungry = sm.running
    while (
        sm.running
        or sm.waiting_count + sm.collecting_count + sm.dispatched + sm.executing_count
        or sm.now < sm.drained_at
    ):
        if sm.next_ready <= sm.now:
            _write_back(sm, table)
        _execute(sm, table)
        for _ in range(sm.register_ports):
            _dispatch(sm)
            _allocate_units(sm, table)
            sm.step += 1
        _issue(sm, table, events)
        _decode_and_fetch(sm)
        sm.now += 1


def step_compiled(config: Config, table: Array, traces: Traces) -> Counts:
    state = np.zeros(1, _SM)
    sm = state[0]
    for name in _FROM_CONFIG.split():
        sm[name] = getattr(config, name)
    sm["greedy"], sm["load_bytes"] = config.policy == "gto", config.shared_banks * BANK_BYTES
    sm["free_units"] = config.collector_units // config.partitions
    np.add.at(sm["rows_of_bank"], buffer_bank_of_rows(config), 1 << np.arange(LANES))

    warp, share = np.arange(_WARPS), config.register_banks // config.partitions
    np.add.at(sm["own"], warp % config.schedulers, 1 << warp)
    sm["partition"] = warp % config.partitions
    sm["register_bank"] = sm["partition"][:, None] * share + (np.arange(REGISTERS) + warp[:, None]) % share
    starts, ends = traces.spans.T
    sm["fetched"][: len(starts)], sm["issued"][: len(starts)], sm["end"][: len(ends)] = starts, starts, ends
    sm["running"], sm["undecoded"], sm["tile_changed"] = _ALL_WARPS, _ALL_WARPS, True

    _run(state, table, traces.events)
    return Counts(
        int(sm["now"]), int(sm["buffer_conflicts"]), int(sm["register_conflicts"]), tuple(sm["stalls"].tolist())
    )
