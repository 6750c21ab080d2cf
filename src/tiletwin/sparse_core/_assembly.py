"""What the data path and the steppers share: a kernel as a table, a trace of its run, and the counts of a block."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._parallel import ceil_div
from tiletwin.sparse_core._config import Config
from tiletwin.sparse_core._isa import PREDICATES, REGISTERS, Action, Instruction, Kernel, Pipe
from tiletwin.sparse_core._shapes import LANES

_PASSES_PER_WMMA, _HMMAS_PER_WMMA = 32, 16
BANK_BYTES = 4

ALWAYS = PREDICATES * LANES
"""The place of a true value after the predicates' lanes, which stands in for a guard that is absent."""

ROW = np.dtype(
    [
        ("written", np.int64),  # this and the next are masks of registers
        ("touched", np.int64),
        ("operands", np.uint32, 6),
        ("latency", np.int32),
        ("interval", np.int32),
        ("guards", np.uint16, 2),  # places among the predicates' lanes
        ("sources", np.uint8, 4),
        ("guarding", np.uint8),  # a mask of predicates
        ("action", np.int8),
        ("unit", np.int8),
        ("reads", np.int8),
        ("destination", np.int8),  # -1 if it writes to no register bank
    ],
    align=True,
)
"""One instruction of a kernel."""

EVENT = np.dtype(
    [("pc", np.uint32), ("work", np.uint32), ("tile", np.uint16), ("guards", np.uint8), ("skipped", np.uint8)]
)
"""One instruction that a warp must issue.

`work` is the bytes of a load, or the bitmap of the output rows that an OHMMA touches. `guards` masks the predicates
that must have no write pending, as must its own registers unless it is `skipped`.
"""


class Traces(NamedTuple):
    """What the warps of one block issue."""

    events: Array
    spans: Array
    """Where each warp's events start and end, (warps, 2)."""


class Stall(IntEnum):
    """Why a scheduler issued nothing. Where its warps differ, the highest counts."""

    IDLE = 0
    STAGING = 1
    FETCH = 2
    DEPENDENCY = 3
    SHARED_MEMORY = 4
    OPERAND_COLLECTOR = 5
    ALU = 6
    TENSOR_CORE = 7
    ACCUMULATION_BUFFER = 8


class Counts(NamedTuple):
    cycles: int
    buffer_conflicts: int
    register_conflicts: int
    stalls: tuple[int, ...]


def _mask(registers: list[int]) -> int:
    return sum(1 << register for register in set(registers))


def _timing(instruction: Instruction, config: Config) -> tuple[int, int]:
    """Latency and interval. A load's interval depends on its bytes."""
    opcode = instruction.opcode
    if opcode.unit != Pipe.TENSOR:
        return {
            Pipe.INT: (config.int_latency, config.int_interval),
            Pipe.FP32: (config.fp32_latency, config.fp32_interval),
            Pipe.SHARED: (config.shared_latency, 1),
        }[opcode.unit]
    # Every kind of tensor core has the same multipliers, so one rate serves them all.
    interval = ceil_div(opcode.passes * config.wmma_interval, _PASSES_PER_WMMA)
    if opcode.action == Action.OMMA:
        whole = ceil_div(config.omma_passes * config.wmma_interval, _PASSES_PER_WMMA)
        return config.omma_latency + whole - interval, whole
    if opcode.action == Action.BOMMA:
        return config.omma_latency, interval
    return max(interval, ceil_div(config.wmma_latency, _HMMAS_PER_WMMA)), interval


def _row(instruction: Instruction, config: Config) -> tuple[object, ...]:
    sources, written = sorted(set(instruction.registers("r"))), instruction.registers("w")
    guards = [predicate * LANES + lane for predicate, lane in instruction.guards]
    return (
        _mask(written),
        _mask(sources + written),
        [*instruction.operands, *[0] * 6][:6],
        *_timing(instruction, config),
        [*guards, ALWAYS, ALWAYS][:2],
        [*sources, *[0] * 4][:4],
        _mask([predicate for predicate, _ in instruction.guards]),
        instruction.opcode.action,
        instruction.opcode.unit,
        len(sources),
        written[0] if written and written[0] < REGISTERS else -1,
    )


def assemble(kernel: Kernel, config: Config) -> Array:
    """A lowered kernel as an array of ROW."""
    rows = {instruction: _row(instruction, config) for instruction in set(kernel.instructions)}
    return np.array([rows[instruction] for instruction in kernel.instructions], ROW)


def buffer_bank_of_rows(config: Config) -> list[int]:
    """Each bank of the accumulation buffer is one output row wide."""
    banks = config.buffer_banks
    return [row % banks if config.buffer_map == "interleaved" else row * banks // LANES for row in range(LANES)]
