"""What the data path and the steppers share: a kernel as a table, a trace of its run, and the counts of a block."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._parallel import ceil_div
from tiletwin.sparse_core._config import Config
from tiletwin.sparse_core._isa import REGISTERS, Action, Instruction, Kernel, Pipe
from tiletwin.sparse_core._shapes import LANES

_PASSES_PER_WMMA, _HMMAS_PER_WMMA = 32, 16
BANK_BYTES = 4

ROW = np.dtype(
    [
        ("action", np.int64),
        ("operands", np.int64, 6),
        ("guards", np.int64),
        ("guard_predicates", np.int64, 2),
        ("guard_lanes", np.int64, 2),
        ("unit", np.int64),
        ("latency", np.int64),
        ("interval", np.int64),
        ("reads", np.int64),
        ("sources", np.int64, 4),
        ("destination", np.int64),  # -1 if it writes to no register bank
        ("written", np.int64),  # this and the next two are masks of registers
        ("guarding", np.int64),
        ("touched", np.int64),
    ]
)
"""One instruction of a kernel."""

EVENT = np.dtype([("pc", np.int32), ("tile", np.int32), ("waits", np.int64), ("work", np.int64)])
"""One instruction that a warp must issue.

`waits` masks the registers that must have no write pending. `work` is the bytes of a load, the bitmap of the output
rows that an OHMMA touches, or SKIPPED.
"""
SKIPPED = -1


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
    if opcode.action in (Action.OMMA, Action.BOMMA):
        return config.omma_latency, interval
    return max(interval, ceil_div(config.wmma_latency, _HMMAS_PER_WMMA)), interval


def assemble(kernel: Kernel, config: Config) -> Array:
    """A lowered kernel as an array of ROW."""
    table = np.zeros(len(kernel.instructions), ROW)
    for row, instruction in zip(table, kernel.instructions, strict=True):
        sources, written = sorted(set(instruction.registers("r"))), instruction.registers("w")
        row["action"], row["unit"] = instruction.opcode.action, instruction.opcode.unit
        row["operands"][: len(instruction.operands)] = instruction.operands
        row["guards"] = len(instruction.guards)
        for place, (predicate, lane) in enumerate(instruction.guards):
            row["guard_predicates"][place], row["guard_lanes"][place] = predicate, lane
        row["latency"], row["interval"] = _timing(instruction, config)
        row["reads"], row["sources"][: len(sources)] = len(sources), sources
        row["destination"] = written[0] if written and written[0] < REGISTERS else -1
        row["written"], row["touched"] = _mask(written), _mask(sources + written)
        row["guarding"] = _mask([REGISTERS + predicate for predicate, _ in instruction.guards])
    return table


def buffer_bank_of_rows(config: Config) -> list[int]:
    """Each bank of the accumulation buffer is one output row wide."""
    banks = config.buffer_banks
    return [row % banks if config.buffer_map == "interleaved" else row * banks // LANES for row in range(LANES)]
