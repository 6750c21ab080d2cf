"""Times GEMMs on the GPU that PyTorch sees, and checks what they compute."""

import csv
import io
import statistics
from collections.abc import Callable
from typing import Any

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._errors import DeviceError, InputError, NotModelledError, TiletwinError
from tiletwin._extras import import_extra
from tiletwin._timing.calibration import shipped
from tiletwin._timing.cases import KEYWORD_COLUMNS, Unpriced, job_of
from tiletwin._timing.families import make_job
from tiletwin._timing.model import Job
from tiletwin._timing.table import TimingRow, TimingTable

_TYPES = {"bf16": "bfloat16", "fp16": "float16", "tf32": "float32", "fp32": "float32", "fp64": "float64"}
_TYPES |= {"e4m3": "float8_e4m3fn"}
# Of a result's typical size. Rounding stays well under these, and a dropped block of K or a wrong tile far above.
_TOLERANCES = {"bf16": 0.05, "fp16": 0.01, "tf32": 0.01, "fp32": 1e-3, "fp64": 1e-9, "e4m3": 0.1}
_CHECKED_ROWS = 16
_CALLS_PER_REPLAY = 10
_REPLAYS = 7
_COLUMNS = ("device", "dtype", "m", "k", "n", "time_us")


class WrongResult(Exception):
    """The GPU's answer is not the product, so its time means nothing."""


class Gpu:
    """Everything here that touches CUDA."""

    place = "cuda"

    def __init__(self) -> None:
        self.torch = import_extra("torch", "torch", "Measuring")
        if not self.torch.cuda.is_available():
            raise TiletwinError("PyTorch sees no GPU here, so --measure cannot run. Audit a file of timings instead.")
        self.name = str(self.torch.cuda.get_device_name())

    def time(self, call: Callable[[], Any]) -> tuple[float, Any]:
        """Seconds a call, from device events around a replayed graph, and the result of the timed calls."""
        cuda = self.torch.cuda
        call()
        cuda.synchronize()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            for _ in range(_CALLS_PER_REPLAY):
                result = call()
        milliseconds = []
        for _ in range(_REPLAYS):
            start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            milliseconds.append(start.elapsed_time(end))
        return statistics.median(milliseconds) / 1e3 / _CALLS_PER_REPLAY, result


def _card(machine: Gpu, device: Device | None) -> tuple[Device, str]:
    """The device, and the name under which its timings are kept."""
    try:
        chosen = device or lookup.device(machine.name)
        return chosen, make_job("attention", lookup.device(chosen.name), {"heads": 1, "head_dim": 1, "queries": 1}).card
    except DeviceError as error:
        raise NotModelledError(f"{device or machine.name} has no GPU cost model. Choose one with --device.") from error


def _measure(machine: Gpu, job: Job) -> float:
    torch, dtype = machine.torch, str(job.settings["dtype"])
    if dtype not in _TYPES:
        raise NotModelledError(f"{dtype} cannot be measured. Choices: {', '.join(_TYPES)}.")
    m, k, n = job.extents.values()
    generator, kind = torch.Generator(machine.place).manual_seed(0), getattr(torch, _TYPES[dtype])
    a, weight = (torch.randn(rows, k, generator=generator, device=machine.place).to(kind) for rows in (m, n))
    # The FP8 model includes quantising a, so the timed call does that too.
    wide, one = a.to(torch.bfloat16) if dtype == "e4m3" else None, torch.ones((), device=machine.place)

    def call() -> Any:
        return (
            a @ weight.T if wide is None else torch._scaled_mm(wide.to(kind), weight.T, one, one, out_dtype=wide.dtype)
        )

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    try:
        seconds, result = machine.time(call)
    finally:
        torch.set_float32_matmul_precision(before)

    rows = torch.linspace(0, m - 1, min(m, _CHECKED_ROWS), dtype=torch.float64, device=machine.place).round().long()
    miss = float((result[rows].double() - a.double()[rows] @ weight.double().T).abs().max()) / k**0.5
    if not miss <= _TOLERANCES[dtype]:
        raise WrongResult(f"The result is wrong: it is off by {miss:.3g} of its typical size.")
    return seconds


def measure(
    table: TimingTable, device: Device | None, machine: Gpu, progress: Callable[[float], None]
) -> tuple[TimingTable, list[Unpriced], list[Unpriced]]:
    """The timings, the rows that could not be run, and those whose result was wrong."""
    card, name = _card(machine, device)
    rows, skipped, wrong = [], [], []
    for done, row in enumerate(table.rows, 1):
        try:
            job = job_of(row, card, shipped())
            if list(job.extents) != ["m", "k", "n"]:
                raise NotModelledError("Only a single GEMM can be measured.")
            if job.card != name:
                raise InputError(f"The row is for {job.card}, but this is {card.name}.")
            for setting in sorted(KEYWORD_COLUMNS.intersection([*row.cells, *card.settings]) - set(_COLUMNS)):
                raise NotModelledError(f"PyTorch chooses the kernel, so {setting} cannot be set when measuring.")
            cells = (card.name, job.settings["dtype"], *job.extents.values(), f"{_measure(machine, job) * 1e6:.4f}")
            rows.append(TimingRow(row.line, dict(zip(_COLUMNS, map(str, cells), strict=True))))
        except WrongResult as error:
            wrong.append(Unpriced(row.line, str(error)))
        except (TiletwinError, RuntimeError) as error:  # PyTorch's errors, such as a lack of memory
            skipped.append(Unpriced(row.line, str(error)))
        progress(done / len(table.rows))
    return TimingTable(list(_COLUMNS), rows), skipped, wrong


def to_csv(table: TimingTable) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, table.columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(row.cells for row in table.rows)
    return text.getvalue()
