"""The SM, one cycle at a time, written to be read. `_compiled` gives the same counts far faster."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from tiletwin._arrays import Array
from tiletwin._parallel import ceil_div
from tiletwin.sparse_core._assembly import BANK_BYTES, Counts, Stall, Traces, buffer_bank_of_rows
from tiletwin.sparse_core._config import Config
from tiletwin.sparse_core._isa import REGISTERS, Action, Pipe


@dataclass(eq=False)
class Warp:
    number: int
    scheduler: int
    events: Array
    """Its trace. The next three are places in it: the instruction buffer holds events[issued:decoded]."""
    fetched: int = 0
    decoded: int = 0
    issued: int = 0
    pending: int = 0
    """The scoreboard: a mask of the registers with a write on its way."""
    loading: int = 0
    """Those of them that a load will write."""

    @property
    def finished(self) -> bool:
        return self.issued == len(self.events)


@dataclass(eq=False)
class Flight:
    """An instruction between issue and write-back."""

    warp: Warp
    pc: int
    row: np.void
    work: int
    issued: int
    unread: int = 0
    unit: int = 0
    """Which of its port's units it ran on."""
    started: int = 0
    interval: int = 0
    ready: int = 0
    retired: int | None = None
    unmerged: Counter[int] = field(default_factory=Counter)
    """For an OHMMA, how many rows each bank of the accumulation buffer has yet to add."""

    @property
    def port(self) -> tuple[int, int]:
        return self.warp.scheduler, int(self.row["unit"])


class SM:
    """Each scheduler has an integer unit, an FP32 unit and its tensor units, and all share one load unit.

    An instruction waits in its unit's issue port, gathers its operands in a collector unit, and waits in the dispatch
    port until the unit takes it. Stages run last to first, so that each finds the room that the next has just made.
    """

    def __init__(self, config: Config, table: Array, traces: Traces, keep_history: bool = False) -> None:
        self.config, self.table, self.keep_history = config, table, keep_history
        own = (traces.events[start:end] for start, end in traces.spans)
        self.warps = [Warp(number, number % config.schedulers, events) for number, events in enumerate(own)]
        self.now = self.next_fetch = self.load_free_at = 0
        self.last_issued: dict[int, Warp] = {}
        self.issue_ports: dict[tuple[int, int], Flight] = {}  # oldest first, as are the lists below
        self.collecting: list[Flight] = []
        self.bank_queues: list[deque[Flight]] = [deque() for _ in range(config.register_banks)]
        self.banks_written: set[int] = set()
        self.dispatch_ports: dict[tuple[int, int], Flight] = {}
        self.unit_free_at: Counter[tuple[tuple[int, int], int]] = Counter()
        self.merging: list[list[Flight]] = [[] for _ in range(config.schedulers)]
        self.buffer_full = [False] * config.schedulers
        self.bank_of_row = buffer_bank_of_rows(config)
        self.executing: list[Flight] = []

        self.buffer_conflicts = self.register_conflicts = 0
        self.stalls: Counter[Stall] = Counter()
        self.history: list[tuple[int, int, Flight | Stall]] = []
        """If it is kept: the cycle, the scheduler, and what it issued or why it did not."""

    @property
    def busy(self) -> bool:
        stages = self.issue_ports, self.collecting, self.dispatch_ports, self.executing, *self.merging
        return any(stages) or not all(warp.finished for warp in self.warps)

    def cycle(self) -> None:
        self.write_back()
        self.execute()
        for _ in range(self.config.register_ports):
            self.read_operands()
        self.issue()
        self.decode()
        self.fetch()
        self.now += 1

    def partition(self, warp: Warp) -> int:
        return warp.scheduler % self.config.partitions

    def register_bank(self, warp: Warp, register: int) -> int:
        share = self.config.register_banks // self.config.partitions
        return self.partition(warp) * share + (int(register) + warp.number) % share

    def write_back(self) -> None:
        """Finished instructions take a result bus and their register's bank, and clear the scoreboard."""
        buses = self.config.writeback_width
        for flight in [flight for flight in self.executing if flight.ready <= self.now]:
            if flight.row["destination"] >= 0:
                bank = self.register_bank(flight.warp, flight.row["destination"])
                if not buses or bank in self.banks_written:
                    continue
                buses -= 1
                self.banks_written.add(bank)
            flight.warp.pending &= ~int(flight.row["written"])
            flight.warp.loading &= ~int(flight.row["written"])
            flight.retired = self.now
            self.executing.remove(flight)

    def execute(self) -> None:
        for turn in range(self.config.schedulers):
            scheduler = (self.now + turn) % self.config.schedulers  # they take turns at the load unit
            self.buffer_full[scheduler] = len(self.merging[scheduler]) == self.config.buffer_queue
            for unit in Pipe:
                if flight := self.dispatch_ports.get((scheduler, unit)):
                    self.start(flight)
            self.merge(self.merging[scheduler])

    def start(self, flight: Flight) -> None:
        """Move an instruction from its dispatch port into its unit, if that has room."""
        scheduler, kind = flight.port
        is_omma = flight.row["action"] == Action.OMMA
        units = range(self.config.tensor_units if kind == Pipe.TENSOR else 1)
        free = [unit for unit in units if self.unit_free_at[flight.port, unit] <= self.now]
        if kind == Pipe.SHARED:  # loads queue up inside the unit, and hold it while their bytes move
            flight.started = max(self.now, self.load_free_at)
            flight.interval = max(1, ceil_div(flight.work, self.config.shared_banks * BANK_BYTES))
            self.load_free_at = flight.started + flight.interval
            flight.ready = self.load_free_at - 1 + int(flight.row["latency"])
        elif not free or (is_omma and self.buffer_full[scheduler]):
            return
        else:
            flight.unit, flight.started, flight.interval = free[0], self.now, int(flight.row["interval"])
            self.unit_free_at[flight.port, flight.unit] = self.now + flight.interval
            flight.ready = self.now + int(flight.row["latency"])
        del self.dispatch_ports[flight.port]
        if is_omma:
            flight.unmerged.update(bank for row, bank in enumerate(self.bank_of_row) if flight.work >> row & 1)
            self.merging[scheduler].append(flight)
        else:
            self.executing.append(flight)

    def merge(self, queue: list[Flight]) -> None:
        """The buffer's own collector: each bank adds one row a cycle, for the oldest OHMMA that has one for it."""
        banks_used: set[int] = set()
        for flight in list(queue):
            served = flight.unmerged.keys() - banks_used
            banks_used |= served
            flight.unmerged -= Counter(served)
            if flight.started == self.now:
                self.buffer_conflicts += flight.unmerged.total()
            if not flight.unmerged:
                queue.remove(flight)
                flight.ready = self.now + int(flight.row["latency"])
                self.executing.append(flight)

    def read_operands(self) -> None:
        """One step of the register file's operand collector."""
        ports = self.config.collector_out_ports
        for flight in list(self.collecting):
            if ports and not flight.unread and flight.port not in self.dispatch_ports:
                ports -= 1
                self.collecting.remove(flight)
                self.dispatch_ports[flight.port] = flight

        for bank, queue in enumerate(self.bank_queues):
            if queue and bank not in self.banks_written:  # a write-back wins the bank
                queue.popleft().unread -= 1
            self.register_conflicts += len(queue)

        ports, share = self.config.collector_in_ports, self.config.collector_units // self.config.partitions
        for flight in list(self.issue_ports.values()):
            in_use = sum(self.partition(other.warp) == self.partition(flight.warp) for other in self.collecting)
            if ports and in_use < share:
                ports -= 1
                del self.issue_ports[flight.port]
                self.collecting.append(flight)
                flight.unread = int(flight.row["reads"])
                for register in flight.row["sources"][: flight.unread]:
                    self.bank_queues[self.register_bank(flight.warp, register)].append(flight)

        self.banks_written.clear()

    def issue(self) -> None:
        """Each scheduler issues the first instruction that can go, in its policy's order."""
        slowest = min((int(warp.events[warp.issued]["tile"]) for warp in self.warps if not warp.finished), default=0)
        for scheduler in range(self.config.schedulers):
            outcome: Flight | Stall
            causes = [Stall.IDLE]
            for warp in self.priority(scheduler):
                cause = self.obstacle(warp, slowest)
                if cause is None:
                    outcome = self.launch(warp)
                    break
                causes.append(cause)
            else:
                outcome = max(causes)
                self.stalls[outcome] += 1
            if self.keep_history:
                self.history.append((self.now, scheduler, outcome))

    def priority(self, scheduler: int) -> list[Warp]:
        own = self.warps[scheduler :: self.config.schedulers]
        if scheduler not in self.last_issued:
            return own
        last = own.index(self.last_issued[scheduler])
        if self.config.policy == "gto":  # greedy, then oldest
            return [own[last], *own[:last], *own[last + 1 :]]
        return own[last + 1 :] + own[: last + 1]  # loose round-robin

    def obstacle(self, warp: Warp, slowest_tile: int) -> Stall | None:
        if warp.finished:
            return Stall.IDLE
        event = warp.events[warp.issued]
        if int(event["tile"]) >= slowest_tile + self.config.staged_tiles:  # shared memory holds only so many tiles
            return Stall.STAGING
        if warp.issued == warp.decoded:
            return Stall.FETCH
        row = self.table[event["pc"]]
        waits = int(event["guards"]) << REGISTERS | (0 if event["skipped"] else int(row["touched"]))
        if waits & warp.pending:
            return Stall.SHARED_MEMORY if waits & warp.loading else Stall.DEPENDENCY
        unit = int(row["unit"])
        if event["skipped"] or (warp.scheduler, unit) not in self.issue_ports:
            return None
        if unit == Pipe.TENSOR and self.buffer_full[warp.scheduler]:
            return Stall.ACCUMULATION_BUFFER
        if (warp.scheduler, unit) not in self.dispatch_ports:
            return Stall.OPERAND_COLLECTOR
        if unit == Pipe.SHARED:
            return Stall.SHARED_MEMORY
        return Stall.TENSOR_CORE if unit == Pipe.TENSOR else Stall.ALU

    def launch(self, warp: Warp) -> Flight:
        event = warp.events[warp.issued]
        flight = Flight(warp, int(event["pc"]), self.table[event["pc"]], int(event["work"]), issued=self.now)
        warp.issued += 1
        self.last_issued[warp.scheduler] = warp
        if not event["skipped"]:
            self.issue_ports[flight.port] = flight
            warp.pending |= int(flight.row["written"])
            if flight.row["unit"] == Pipe.SHARED:
                warp.loading |= int(flight.row["written"])
        return flight

    def decode(self) -> None:
        for warp in self.warps:
            warp.decoded = min(warp.fetched, warp.issued + self.config.instruction_buffer)

    def fetch(self) -> None:
        """Warps whose last fetch has been decoded take turns. The instruction cache always hits."""
        in_turn = self.warps[self.next_fetch :] + self.warps[: self.next_fetch]
        hungry = [warp for warp in in_turn if warp.decoded == warp.fetched < len(warp.events)]
        for warp in hungry[: self.config.fetch_width]:
            warp.fetched = min(warp.fetched + self.config.instruction_buffer, len(warp.events))
            self.next_fetch = warp.number + 1


def step_plain(config: Config, table: Array, traces: Traces) -> Counts:
    sm = SM(config, table, traces)
    while sm.busy:
        sm.cycle()
    return Counts(sm.now, sm.buffer_conflicts, sm.register_conflicts, tuple(sm.stalls[cause] for cause in Stall))
