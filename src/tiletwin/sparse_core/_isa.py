"""The instruction set, and how it is printed."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from tiletwin.sparse_core._shapes import LANES, OMMA_SIDES, STEPS

REGISTERS, PREDICATES = 48, 8
"""Together they fit the scoreboard's 64-bit mask."""
MOST_INSTRUCTIONS = 4096
KEPT_BY_MMA = range(39, REGISTERS)


class Pipe(IntEnum):
    INT = 0
    FP32 = 1
    SHARED = 2
    TENSOR = 3


class Action(IntEnum):
    """What an instruction does to the warp's values."""

    NEXT = 0
    NEXT_LIVE = 1
    LOAD = 2
    LOAD_BITMAPS = 3
    LOAD_A = 4
    LOAD_B = 5
    ADD = 6
    AND = 7
    SHIFT = 8
    POPCOUNT = 9
    COMPARE = 10
    MULTIPLY_ADD = 11
    BOMMA = 12
    OMMA = 13
    TIMED_ONLY = 14
    WARP_LEVEL = 15
    LOOP = 16
    EXIT = 17


class OperandForm(NamedTuple):
    form: str
    limit: int
    role: str = ""
    """`r` if it is a register that is read, `w` if it is written, or both."""
    span: int = 1
    """How many registers in a row it names."""


def _result(span: int = 1, role: str = "w") -> OperandForm:
    return OperandForm("%r{}", REGISTERS - span + 1, role, span)


def _number(limit: int) -> OperandForm:
    return OperandForm("{}", limit)


_SOURCE, _ADDRESS = OperandForm("%r{}", REGISTERS, "r"), OperandForm("[%r{}]", REGISTERS, "r")
_PREDICATE, _WORD = OperandForm("%p{}", PREDICATES, "w"), _number(2**32)
_SUMS = _result(role="rw")
_GROUP = _number(LANES // min(OMMA_SIDES))
_OMMA_PLACE = _number(STEPS), _GROUP, _GROUP


class Opcode(NamedTuple):
    action: Action
    unit: Pipe
    operands: tuple[OperandForm, ...]
    passes: int = 1
    """How often it uses the tensor core's 128 multipliers."""


OPCODES = {
    "loop": Opcode(Action.LOOP, Pipe.INT, ()),
    "exit": Opcode(Action.EXIT, Pipe.INT, (_SOURCE,)),
    "next": Opcode(Action.NEXT, Pipe.INT, (_result(),)),
    "next.live": Opcode(Action.NEXT_LIVE, Pipe.INT, (_result(),)),
    "ld.shared": Opcode(Action.LOAD, Pipe.SHARED, (_result(), _ADDRESS, _number(4097))),
    "ld.shared.bitmaps": Opcode(Action.LOAD_BITMAPS, Pipe.SHARED, (_result(), _ADDRESS)),
    "ld.shared.a": Opcode(Action.LOAD_A, Pipe.SHARED, (_result(), _ADDRESS)),
    "ld.shared.b": Opcode(Action.LOAD_B, Pipe.SHARED, (_result(), _ADDRESS)),
    "add": Opcode(Action.ADD, Pipe.INT, (_result(), _SOURCE, _WORD)),
    "and": Opcode(Action.AND, Pipe.INT, (_result(), _SOURCE, _WORD)),
    "shr": Opcode(Action.SHIFT, Pipe.INT, (_result(), _SOURCE, _number(32))),
    "popc": Opcode(Action.POPCOUNT, Pipe.INT, (_result(), _SOURCE)),
    "setp.gt": Opcode(Action.COMPARE, Pipe.INT, (_PREDICATE, _SOURCE, _WORD)),
    "mad.f32": Opcode(Action.MULTIPLY_ADD, Pipe.FP32, (_result(), _SOURCE, _SOURCE, _SOURCE)),
    "bomma.k1": Opcode(Action.BOMMA, Pipe.TENSOR, (_result(), _SOURCE, _number(STEPS))),
    "bomma.k2": Opcode(Action.BOMMA, Pipe.TENSOR, (_result(2), _SOURCE, _number(STEPS - 1))),
    "omma": Opcode(Action.OMMA, Pipe.TENSOR, (_SOURCE, _SOURCE, _SOURCE, *_OMMA_PLACE)),
    "hmma.f32": Opcode(Action.TIMED_ONLY, Pipe.TENSOR, (_SUMS, _SOURCE, _SOURCE), passes=2),
    "hmma.f16": Opcode(Action.TIMED_ONLY, Pipe.TENSOR, (_SUMS, _SOURCE, _SOURCE), passes=4),
    "hmma.sp": Opcode(Action.TIMED_ONLY, Pipe.TENSOR, (_SUMS, _SOURCE, _SOURCE, _SOURCE), passes=2),
    "mma": Opcode(Action.WARP_LEVEL, Pipe.TENSOR, (_SOURCE, _SOURCE, _SOURCE)),
    "mma.dense.f32": Opcode(Action.WARP_LEVEL, Pipe.TENSOR, (_result(4), _SOURCE, _SOURCE)),
    "mma.dense.f16": Opcode(Action.WARP_LEVEL, Pipe.TENSOR, (_result(2), _SOURCE, _SOURCE)),
    "mma.sp": Opcode(Action.WARP_LEVEL, Pipe.TENSOR, (_result(4), _SOURCE, _SOURCE, _SOURCE)),
}


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple[int, ...]
    guards: tuple[tuple[int, int], ...] = ()
    """Up to two predicates, each with a lane. The instruction runs if all are true."""
    line: int = field(default=0, compare=False)

    @property
    def opcode(self) -> Opcode:
        return OPCODES[self.name]

    def registers(self, role: str) -> list[int]:
        """Those that it reads (`r`) or writes (`w`). Predicates are numbered after the other registers."""
        return [
            value + offset + (REGISTERS if kind is _PREDICATE else 0)
            for kind, value in zip(self.opcode.operands, self.operands, strict=True)
            if role in kind.role
            for offset in range(kind.span)
        ]

    def __str__(self) -> str:
        guard = "&".join(f"%p{predicate}[{lane}]" for predicate, lane in self.guards)
        operands = (kind.form.format(value) for kind, value in zip(self.opcode.operands, self.operands, strict=True))
        return f"{guard and '@'}{guard} {self.name} {', '.join(operands)}".strip() + ";"


@dataclass(frozen=True)
class Kernel:
    """What each warp runs. `str` gives text that `parse` reads back."""

    instructions: tuple[Instruction, ...]
    is_ptx: bool = field(default=False, compare=False)
    """Whether all its multiplications were read from PTX, so that it is timed but computes no values."""
    left_out: tuple[str, ...] = field(default=(), compare=False)
    """The mnemonics in a PTX module's main loop that take no time here."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.instructions))
