"""The pipeline's history as Chrome trace events, which Perfetto opens. One microsecond stands for one cycle."""

import itertools
from typing import Any

from tiletwin.sparse_core._assembly import Stall
from tiletwin.sparse_core._blocks import Launch
from tiletwin.sparse_core._isa import Pipe
from tiletwin.sparse_core._plain import SM, Flight
from tiletwin.sparse_core._workload import ThreadBlock, whole_number

_MOST_CYCLES = 20_000
_VERSION = 1


class _Tracks:
    """Each scheduler is a process. Slices on one of its threads may nest, but not overlap."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._threads: dict[tuple[int, str], int] = {}
        self._lanes: dict[int, list[int]] = {}

    def add(self, scheduler: int, track: str, name: str, start: int, end: int, **args: object) -> None:
        new = (scheduler, track) not in self._threads
        place = {"pid": scheduler + 1, "tid": self._threads.setdefault((scheduler, track), len(self._threads) + 100)}
        if new:
            self.events.append({"ph": "M", "name": "process_name", "args": {"name": f"sub-core {scheduler}"}, **place})
            self.events.append({"ph": "M", "name": "thread_name", "args": {"name": track}, **place})
        self.events.append({"ph": "X", "name": name, "ts": start, "dur": end - start, "args": args, **place})

    def free_lane(self, warp: int, start: int, end: int) -> str:
        """A warp has several instructions in flight, and so several tracks."""
        ends = self._lanes.setdefault(warp, [])
        lane = next((lane for lane, busy_until in enumerate(ends) if busy_until <= start), len(ends))
        ends[lane : lane + 1] = [end]
        return f"warp {warp}.{lane}"


def _add_flight(tracks: _Tracks, launch: Launch, flight: Flight) -> None:
    instruction, (scheduler, unit) = launch.kernel.instructions[flight.pc], flight.port
    about = {"instruction": str(instruction), "warp": flight.warp.number}
    tracks.add(scheduler, "issue", instruction.name, flight.issued, flight.issued + 1, **about)
    if flight.retired is None:  # it was predicated off, or the trace ends first
        return
    end = flight.retired + 1
    busy_until = flight.started + flight.interval
    track = f"{Pipe(unit).name.lower()} unit" + (f" {flight.unit + 1}" if flight.unit else "")
    tracks.add(scheduler, track, instruction.name, flight.started, busy_until, **about)
    lane = tracks.free_lane(flight.warp.number, flight.issued, end)
    tracks.add(scheduler, lane, instruction.name, flight.issued, end, **about)
    tracks.add(scheduler, lane, "read operands", flight.issued + 1, flight.started)
    tracks.add(scheduler, lane, "merge" if instruction.name == "omma" else "execute", flight.started, flight.ready)
    tracks.add(scheduler, lane, "write back", flight.ready, end)


def trace_length(cycles: int) -> int:
    return whole_number("The trace's cycles", cycles, 1, _MOST_CYCLES)


def pipeline_trace(launch: Launch, block: ThreadBlock, cycles: int) -> dict[str, Any]:
    sm = SM(launch.config, launch.table, launch.run(block), keep_history=True)
    while sm.busy and sm.now < cycles:
        sm.cycle()
    tracks = _Tracks()
    for scheduler in range(launch.config.schedulers):
        own = sm.history[scheduler :: launch.config.schedulers]
        for outcome, run in itertools.groupby(own, key=lambda entry: entry[2]):
            if isinstance(outcome, Stall):
                stalled = [cycle for cycle, _, _ in run]
                tracks.add(scheduler, "issue", f"stall: {outcome.name.lower()}", stalled[0], stalled[-1] + 1)
            else:
                _add_flight(tracks, launch, outcome)
    return {"traceEvents": tracks.events, "otherData": {"version": _VERSION, "time": "1 us is 1 cycle"}}
