"""`simulate` and `simulate_conv`, and what they return."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from tiletwin._arrays import Array, as_array, like_inputs
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError, NotModelledError, unknown
from tiletwin._files.atomic import replacing
from tiletwin._parallel import run_all, thread_count
from tiletwin._records import Record
from tiletwin.sparse_core import _lowering, _perfetto, _sampling
from tiletwin.sparse_core._assembly import Counts, Stall, Traces
from tiletwin.sparse_core._blocks import Launch, check, multiply_block
from tiletwin.sparse_core._chip import makespan, memory_cycles
from tiletwin.sparse_core._compiled import step_compiled
from tiletwin.sparse_core._config import Config, as_config
from tiletwin.sparse_core._isa import Action, Kernel
from tiletwin.sparse_core._plain import step_plain
from tiletwin.sparse_core._rounding import DeviceRounding
from tiletwin.sparse_core._shapes import LANES, STEPS, VALUE_BYTES
from tiletwin.sparse_core._two_four import share_dropped
from tiletwin.sparse_core._workload import Spacing, ThreadBlock, Workload, conv_workload, matmul_workload, whole_number

EVIDENCE = "fitted to the simulation in Wang et al. (ISCA 2021); no such chip exists"
Stepper = Callable[[Config, Array, Traces], Counts]
_STEPPERS: dict[str, Stepper] = {"compiled": step_compiled, "plain": step_plain}
_TWO_FOUR_SIZE = 0.5 * 1.125  # half the values, each with two bits of position
_SPARSE_ACTIONS = Action.NEXT_LIVE, Action.LOAD_BITMAPS, Action.LOAD_A, Action.LOAD_B, Action.OMMA


@dataclass(frozen=True)
class Report(Record):
    """The figures of one product. With sampling, the counts of instructions, conflicts and stalls are scaled up."""

    m: int
    k: int
    n: int
    a_density: float
    b_density: float
    cycles: int
    """The largest of `limits`."""
    interval: tuple[int, int]
    """The 95% confidence interval of `cycles`. Both ends equal it if every block was stepped."""
    limits: dict[str, int]
    """The cycles that the SMs, L2 and DRAM would each need alone."""
    dense_cycles: int
    two_four_cycles: int
    speedup_dense: float
    speedup_two_four: float
    two_four_dropped: float
    """The share of non-zeros that 2:4 pruning would remove, from the operand that loses less."""
    ommas: int
    skipped_ommas: int
    instructions: int
    buffer_conflicts: int
    """Rows of sums that had to wait for their bank of the accumulation buffer."""
    register_conflicts: int
    """Collector steps that operand reads spent waiting for their register bank."""
    stalls: dict[str, int]
    """Cycles in which a scheduler issued nothing, by cause, summed over schedulers and blocks."""
    blocks: int
    stepped_blocks: int
    max_abs_error: float | None
    """Of the stepped blocks' result, against a dense float64 product. None for PTX, which is only timed."""
    correct: bool | None
    """Whether the kernel's sums differ from a dense product by no more than float32 rounding. None for PTX."""
    batches: int = field(default=1, kw_only=True)
    """How many products of m x k x n there are: b's matrices, or a convolution's groups."""


@dataclass(frozen=True)
class Simulation(Report):
    config: Config
    device: Device | None = field(default=None, kw_only=True)
    """The one whose unit rounds `result`, with every default filled in and with its `evidence`."""
    _launch: Launch = field(repr=False, compare=False)
    _slowest: ThreadBlock = field(repr=False, compare=False)
    _finish: Callable[[], Any] = field(repr=False, compare=False)

    @functools.cached_property
    def result(self) -> Any:
        """The product, as float32. Blocks that sampling left out are computed on first use."""
        return self._finish()

    def write_trace(self, path: str | os.PathLike[str], cycles: int = 1000) -> None:
        """Save the first `cycles` of the slowest stepped block, as JSON that Perfetto opens."""
        cycles = _perfetto.trace_length(cycles)
        with replacing(Path(path)) as stream:
            stream.write(json.dumps(_perfetto.pipeline_trace(self._launch, self._slowest, cycles)).encode())


def figures(simulation: Simulation) -> Report:
    return Report(**{item.name: getattr(simulation, item.name) for item in dataclasses.fields(Report)})


class Options(TypedDict, total=False):
    config: Config | str | None
    device: DeviceLike | None
    kernel: Kernel | str | None
    baseline: Kernel | str | None
    sample: int | str | None
    seed: int
    stepper: str
    threads: int | None
    progress: Callable[[float], None] | None


class _Stepped(NamedTuple):
    counts: Counts
    instructions: int
    ommas: int
    sums: Array
    error: float
    correct: bool


def _step_block(launch: Launch, block: ThreadBlock, step: Stepper, is_given: bool) -> _Stepped:
    """A kernel that the user gives, and any on the plain stepper, makes its sums one OHMMA at a time."""
    if is_given or step is step_plain:
        traces, sums = launch.run_with_sums(block)
    else:
        traces, sums = launch.run(block), multiply_block(launch.workload, block)
    events, is_omma = traces.events, launch.table["action"] == Action.OMMA
    ommas = int(np.count_nonzero(is_omma[events["pc"]] & (events["skipped"] == 0))) if is_given else 0
    counts = step(launch.config, launch.table, traces)
    return _Stepped(counts, len(events), ommas, sums, *check(launch.workload, block, sums))


def _dense_memory(work: Workload, config: Config, sizes: tuple[float, float]) -> dict[str, int]:
    """For operands with no bitmaps, which are `sizes` of their dense bytes."""
    depth_bytes = work.batches * work.k * VALUE_BYTES
    streamed = work.m * depth_bytes * sizes[0], work.n * depth_bytes * sizes[1]
    return memory_cycles(work, config, streamed, (work.a_elements * VALUE_BYTES * sizes[0], streamed[1]))


def _baseline(launch: Launch, sizes: tuple[float, float], step: Stepper) -> int:
    """The cycles of a core whose time does not depend on the data."""
    work, config = launch.workload, launch.config
    events, span = launch.run(ThreadBlock(0, range(1), range(1)))
    kinds, kind_of_block = np.unique(work.block_warps, return_inverse=True)
    cycles = np.array(
        [step(config, launch.table, Traces(events, span.repeat(warps, 0))).cycles for warps in kinds], float
    )
    return max(round(makespan(cycles[kind_of_block], config.sms)), *_dense_memory(work, config, sizes).values())


def _dense_launch(baseline: Kernel | str | None, config: Config, workload: Workload) -> Launch:
    if baseline is None:
        return Launch(_lowering.DENSE, config, workload, is_built_in=True)
    launch = Launch(baseline, config, workload)
    actions = {item.opcode.action for item in launch.kernel.instructions}
    if Action.TIMED_ONLY not in actions or actions.intersection(_SPARSE_ACTIONS):
        raise InputError(
            "A baseline must multiply with PTX or mma.dense, and must not read bitmaps or condensed values."
        )
    return launch


def _product(work: Workload, known: dict[int, Array], multiply: Callable[[ThreadBlock], Array], threads: int) -> Array:
    product = np.empty((work.batches, work.m, work.n), np.float32)

    def fill(index: int) -> None:
        block = work.block(index)
        product[block.outputs] = known[index] if index in known else multiply(block)

    run_all([functools.partial(fill, index) for index in range(len(work.block_warps))], threads)
    return work.arrange(product)


def sample_size(sample: int | str | None, k: int) -> int:
    if sample is None:
        return _sampling.default_sample(k)
    return 2**31 if str(sample).lower() == "all" else whole_number("sample", sample, _sampling.FEWEST_BLOCKS, 2**31)


def simulate_operands(
    make_workload: Callable[[Array, Array], Workload],
    inputs: dict[str, object],
    two_four_side: int = 0,
    /,
    config: Config | str | None = None,
    device: DeviceLike | None = None,
    kernel: Kernel | str | None = None,
    baseline: Kernel | str | None = None,
    sample: int | str | None = None,
    seed: int = 0,
    stepper: str = "compiled",
    threads: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> Simulation:
    """`two_four_side` is the operand that the 2:4 baseline compresses: 0 for A, or 1 for B."""
    if stepper not in _STEPPERS:
        raise InputError(unknown("stepper", stepper, _STEPPERS))
    machine, step, workers = as_config(config), _STEPPERS[stepper], thread_count(threads)
    rng = np.random.default_rng(whole_number("seed", seed, 0, 2**32 - 1))
    left, right = (as_array(value, name) for name, value in inputs.items())
    workload, rounding = make_workload(left, right), None
    if device is not None:
        rounding = DeviceRounding(device, workload, left.dtype, right.dtype)
        workload = make_workload(rounding.held(0, left), rounding.held(1, right))
    is_given = kernel is not None
    program = _lowering.sparse_kernel(workload.windows) if kernel is None else kernel
    launch = Launch(program, machine, workload, is_built_in=not is_given)
    dense_launch = _dense_launch(baseline, machine, workload)
    a, b, is_ptx = workload.a, workload.b, launch.kernel.is_ptx
    if rounding and is_ptx:
        raise NotModelledError("PTX is only timed, so a device has nothing to round. tiletwin.matmul gives its bits.")

    needed_ommas = _sampling.count_ommas(workload, machine)
    costs = _sampling.rough_costs(workload, machine, needed_ommas)
    if is_ptx:  # its time does not depend on the data
        costs = workload.block_warps.astype(np.float64)
    chosen = _sampling.choose(costs, sample_size(sample, workload.k), rng)
    stepped: dict[int, _Stepped] = {}

    def step_block(index: int) -> None:
        block = workload.block(index)
        run = _step_block(launch, block, step, is_given)
        if rounding and run.correct:
            sums = rounding.multiply(block)
            run = run._replace(sums=sums, error=rounding.error(block, sums))
        stepped[index] = run

    run_all([functools.partial(step_block, index) for index in chosen.tolist()], workers, progress)
    runs = [stepped[index] for index in chosen.tolist()]

    block_cycles = np.array([run.counts.cycles for run in runs])
    low, sm_cycles, high = _sampling.estimate(costs, chosen, block_cycles, machine.sms, rng)
    memory = memory_cycles(workload, machine, (a.stored_bytes, b.stored_bytes), (workload.a_bytes, b.stored_bytes))
    if is_ptx:
        memory = _dense_memory(workload, machine, (1, 1))
    low, cycles, high = (max(value, *memory.values()) for value in (low, sm_cycles, high))
    dense = _baseline(dense_launch, (1, 1), step)
    compressed = (1, _TWO_FOUR_SIZE) if two_four_side else (_TWO_FOUR_SIZE, 1)
    two_four = _baseline(Launch(_lowering.TWO_FOUR, machine, workload, is_built_in=True), compressed, step)

    def total(count: Callable[[_Stepped], int]) -> int:
        return round(sum(map(count, runs)) * float(costs.sum() / costs[chosen].sum()))

    def stalls(cause: Stall) -> int:
        return total(lambda run: run.counts.stalls[cause])

    def multiply(block: ThreadBlock) -> Array:
        if not is_given:
            return rounding.multiply(block) if rounding else multiply_block(workload, block)
        sums = launch.run_with_sums(block)[1]
        return rounding.multiply(block) if rounding and check(workload, block, sums)[1] else sums

    def finish() -> Any:
        if is_ptx:
            raise NotModelledError("PTX is only timed, so there is no result. tiletwin.matmul gives a dense core's.")
        return like_inputs(_product(workload, known, multiply, workers), *inputs.values())

    # The bitmaps give the built-in kernel's OHMMAs exactly, even for the blocks that were not stepped.
    ommas = total(lambda run: run.ommas) if is_given else int(needed_ommas.sum())
    ommas_per_tile = STEPS * (LANES // machine.omma_rows) * (LANES // machine.omma_columns)
    known = {index: run.sums for index, run in stepped.items()}
    return Simulation(
        m=workload.m,
        k=workload.k,
        n=workload.n,
        a_density=a.values.size / (workload.batches * workload.m * workload.k),
        b_density=b.values.size / (workload.batches * workload.k * workload.n),
        cycles=cycles,
        interval=(low, high),
        limits={"sm": sm_cycles, **memory},
        dense_cycles=dense,
        two_four_cycles=two_four,
        speedup_dense=dense / cycles,
        speedup_two_four=two_four / cycles,
        two_four_dropped=min(share_dropped(a.bitmaps), share_dropped(b.bitmaps)),
        ommas=ommas,
        skipped_ommas=0 if is_ptx else max(0, a.live.size * workload.strips[1] * ommas_per_tile - ommas),
        instructions=total(lambda run: run.instructions),
        buffer_conflicts=total(lambda run: run.counts.buffer_conflicts),
        register_conflicts=total(lambda run: run.counts.register_conflicts),
        stalls={cause.name.lower(): stalls(cause) for cause in Stall},
        blocks=len(costs),
        stepped_blocks=len(runs),
        max_abs_error=None if is_ptx else max(run.error for run in runs),
        correct=None if is_ptx else all(run.correct for run in runs),
        batches=workload.batches,
        config=machine,
        device=rounding.device if rounding else None,
        _launch=launch,
        _slowest=workload.block(chosen[block_cycles.argmax()]),
        _finish=finish,
    )


def simulate(a: object, b: object, **options: Unpack[Options]) -> Simulation:
    """Run `a` (..., m, k) times `b` (..., k, n) on the dual-side sparse core, and on the dense and 2:4 baselines.

    Leading axes broadcast as in `numpy.matmul`. Values must be finite, and move as 16-bit values. Without a device they
    are multiplied and summed in float32, in the order of K.

    config: a `Config`, or changes to the default one, such as "buffer_banks=8".
    device: operands are cast, and products and sums rounded, as on its unit, such as "v100:dtype=fp16".
    kernel: what each warp runs in place of the built-in kernel, in the core's own dialect or as PTX.
    baseline: what each warp of the dense core runs, such as a real kernel's PTX.
    sample: how many 128x128 blocks to step, or "all". The default is as many as take a few seconds.
    seed: for the choice of blocks.
    stepper: "compiled" or "plain", which give the same counts.
    threads, progress: as in `tiletwin.matmul`.
    """
    return simulate_operands(matmul_workload, {"a": a, "b": b}, **options)


def simulate_conv(
    x: object,
    weight: object,
    *,
    stride: Spacing = 1,
    padding: Spacing = 0,
    dilation: Spacing = 1,
    groups: int = 1,
    **options: Unpack[Options],
) -> Simulation:
    """Run a convolution through bitmap im2col. Options are those of `simulate`.

    Shapes, `stride`, `padding`, `dilation` and `groups` are as in torch's conv1d, conv2d or conv3d.
    """
    lowering = functools.partial(conv_workload, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return simulate_operands(lowering, {"x": x, "weight": weight}, **options)
