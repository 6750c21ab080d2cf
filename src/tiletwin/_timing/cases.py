"""Turns the rows of a table into jobs with their measured times."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tiletwin._devices import lookup
from tiletwin._devices.base import Device, readers
from tiletwin._devices.settings import word
from tiletwin._errors import InputError, TiletwinError, unknown
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._records import Record
from tiletwin._timing.calibration import Calibration
from tiletwin._timing.families import BATCHED, make_job
from tiletwin._timing.model import Job
from tiletwin._timing.planning.timed import LAYER_COLUMNS, PLAN_COLUMNS, plan_job
from tiletwin._timing.table import CYCLES, SECONDS, TIME_COLUMNS, TimingRow, TimingTable, column_name

_DEVICE_COLUMNS = ("device", "card")
_KERNEL_COLUMNS = ("workload", "kernel", "family", "op")
KEYWORD_COLUMNS = frozenset[str]().union(
    ("m", "k", "n", "rows", "cols", "padded_rows", "padded_cols"),
    ("parts", "blocks", "matrices", "chunks", "alignment", "variant", "revision", "inputs"),
    ("grid", "grid_x", "grid_y", "memory", "in0", "in1", "out", "plan", "config", "block", "fidelity"),
    ("trans_a", "trans_b", "timer", "cache"),
    readers(MatrixDevice),
    readers(TensixDevice),
) - set(_KERNEL_COLUMNS)
_ATTENTION_COLUMNS = frozenset(
    ("batch", "heads", "kv_heads", "head_dim", "queries", "keys", "causal", "window", "dtype", "cache_dtype", "timer")
)
_SHARED_COLUMNS = frozenset((*_DEVICE_COLUMNS, *_KERNEL_COLUMNS, *TIME_COLUMNS))
_READ_COLUMNS = _SHARED_COLUMNS | KEYWORD_COLUMNS | _ATTENTION_COLUMNS | PLAN_COLUMNS


class Case(NamedTuple):
    line: int
    label: str
    job: Job
    cycles: float


@dataclass(frozen=True)
class Unpriced(Record):
    line: int
    reason: str


def _kernel(cells: Mapping[str, str]) -> str | None:
    """Beside m, k and n, an `op` or a `family` only names the layer."""
    named = next((name for name in _KERNEL_COLUMNS if name in cells), None)
    if named in ("workload", "kernel"):
        return word(cells[str(named)])
    if "m" in cells:
        return "mlp" if LAYER_COLUMNS.intersection(cells) else "matmul"
    return "attention" if "heads" in cells and "keys" in cells else named and word(cells[named])


def _is_plan(cells: Mapping[str, str]) -> bool:
    return "workload" in cells or _kernel(cells) in ("mlp", "siglip")


def _keyword_columns(cells: Mapping[str, str]) -> frozenset[str]:
    """Beside a plain matmul, `batch` is a label: such tables have already counted it in m."""
    kernel = _kernel(cells)
    if _is_plan(cells) or kernel == "attention":
        return _ATTENTION_COLUMNS if kernel == "attention" else PLAN_COLUMNS
    return KEYWORD_COLUMNS | {"batch"} if kernel in BATCHED else KEYWORD_COLUMNS


def ignored_columns(table: TimingTable) -> list[str]:
    used = _SHARED_COLUMNS.union(*{_keyword_columns(row.cells) for row in table.rows})
    return [name for name in table.columns if name not in used]


def with_workload(table: TimingTable) -> TimingTable:
    """A table of plans that names neither a workload nor its extents is of SigLIP, as ipu-stack's are."""
    if {*_KERNEL_COLUMNS, "m"}.isdisjoint(table.columns) and (LAYER_COLUMNS | {"plan"}).intersection(table.columns):
        return with_overrides(table, {"workload": "siglip"})
    return table


def _same(name: str, cell: str, wanted: str) -> bool:
    if name == "revision" and cell.isdecimal() and wanted.isdecimal():
        return int(cell) == int(wanted)
    return word(cell) == word(wanted)


def select(table: TimingTable, cases: Iterable[str]) -> TimingTable:
    """A bare name matches a kernel or family. Values of one column are alternatives, and all columns must hold."""
    wanted: dict[str, list[str]] = {}
    for item in (item.strip() for text in cases for item in text.split(",") if item.strip()):
        name, _, value = item.rpartition("=")
        if name and column_name(name) not in table.columns:
            raise InputError(f"--cases: {unknown('column', name, table.columns)}")
        wanted.setdefault(column_name(name), []).append(value)

    def cells_for(name: str, row: TimingRow) -> list[str]:
        if name:
            return [row.cells.get(name, "")]
        return [*(row.cells.get(column, "") for column in _KERNEL_COLUMNS), _kernel(row.cells) or ""]

    rows = table.rows
    for name, values in wanted.items():
        offered = dict.fromkeys(cell for row in table.rows for cell in cells_for(name, row))
        for value in values:
            if not any(_same(name, cell, value) for cell in offered):
                raise InputError(f"--cases: {unknown(name or 'kernel', value, filter(None, offered))}")
        matching = {cell for cell in offered if any(_same(name, cell, value) for value in values)}
        rows = [row for row in rows if matching.intersection(cells_for(name, row))]
    if not rows:
        raise InputError("No row meets all of --cases.")
    return TimingTable(table.columns, rows)


def with_overrides(table: TimingTable, overrides: Mapping[str, str]) -> TimingTable:
    """Give every row these cells."""
    for name in overrides.keys() - _READ_COLUMNS:
        raise InputError(unknown("column", name, sorted(_READ_COLUMNS)))
    rows = [row._replace(cells=row.cells | dict(overrides)) for row in table.rows]
    return TimingTable(list(dict.fromkeys([*table.columns, *overrides])), rows)


def job_of(row: TimingRow, device: Device | None, calibration: Calibration) -> Job:
    """A row's own device comes first. The default still lends its settings if it is the same card."""
    if row.fault:
        raise InputError(row.fault)
    named = next((row.cells[name] for name in _DEVICE_COLUMNS if name in row.cells), None)
    chosen = device if named is None or (device and word(named) == device.name) else lookup.device(named)
    if chosen is None:
        raise InputError("The row names no device. Give one with --device.")
    kernel, columns = _kernel(row.cells), _keyword_columns(row.cells)
    if kernel is None:
        raise InputError("The row names no kernel.")
    keywords = {key: cell for key, cell in row.cells.items() if key in columns}
    return (
        plan_job(kernel, chosen, keywords, calibration) if _is_plan(row.cells) else make_job(kernel, chosen, keywords)
    )


def _measured_cycles(cells: Mapping[str, str], hertz: float) -> float:
    name = next((name for name in TIME_COLUMNS if name in cells), None)
    if name is None:
        raise InputError("The time is missing.")
    try:
        cycles = float(cells[name]) * (1 if name == CYCLES else SECONDS[name] * hertz)
    except ValueError:
        cycles = math.nan
    if not 1 <= cycles < 1e18:
        raise InputError(f"{name} must be a time of one cycle or more, not {cells[name][:40]!r}.")
    return cycles


def read_cases(
    table: TimingTable, device: Device | None, calibration: Calibration
) -> tuple[list[Case], list[Unpriced]]:
    if not set(TIME_COLUMNS).intersection(table.columns):
        raise InputError(f"No column holds the times. Name one {', '.join(TIME_COLUMNS)}, or use --measure.")
    cases, unpriced = [], []
    for row in table.rows:
        try:
            job = job_of(row, device, calibration)
            about = job.extents or job.settings
            label = " ".join([str(_kernel(row.cells)), *(f"{name}={value}" for name, value in about.items())])
            cases.append(Case(row.line, label, job, _measured_cycles(row.cells, job.hertz)))
        except TiletwinError as error:
            unpriced.append(Unpriced(row.line, str(error)))
    return cases, unpriced
