"""The instruction set, with its parser and printer."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from tiletwin._errors import InputError, unknown
from tiletwin.sparse_core._shapes import LANES, OMMA_COLUMNS, OMMA_ROWS, STEPS

REGISTERS, PREDICATES = 48, 8
"""Together they fit the scoreboard's 64-bit mask."""
MOST_INSTRUCTIONS = 4096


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
_OMMA_PLACE = _number(STEPS), _number(LANES // OMMA_ROWS), _number(LANES // OMMA_COLUMNS)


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

    def __str__(self) -> str:
        return "\n".join(map(str, self.instructions))


_GUARD = r"%p([0-9]{1,9})\[([0-9]{1,9})\]"
_GUARDS = re.compile(rf"@{_GUARD}(?:\s*&\s*{_GUARD})?\s+")
_NUMBER = "(0x[0-9a-f]{1,16}|[0-9]{1,18})"


def _operand(text: str, kind: OperandForm) -> int:
    before, after = kind.form.split("{}")
    match = re.fullmatch(re.escape(before) + _NUMBER + re.escape(after), text.replace("[ ", "[").replace(" ]", "]"))
    value = int(match[1], 16 if "x" in match[1] else 10) if match else kind.limit
    if value >= kind.limit:
        raise InputError(f"Expected {kind.form.format(0)} to {kind.form.format(kind.limit - 1)}, not {text[:40]!r}.")
    return value


def _statement(text: str, line: int) -> Instruction:
    guards: tuple[tuple[int, int], ...] = ()
    if text.startswith("@"):
        match = _GUARDS.match(text)
        guards = tuple((int(number), int(lane)) for number, lane in re.findall(_GUARD, match[0] if match else ""))
        if not match or any(number >= PREDICATES or lane >= LANES for number, lane in guards):
            raise InputError(
                f"A guard is @%p0[3] or @%p0[3]&%p1[19], with predicates below {PREDICATES} and lanes below {LANES}, "
                "and an instruction follows it."
            )
        text = text[match.end() :]
    name, _, rest = text.partition(" ")
    if name not in OPCODES:
        raise InputError(unknown("instruction", name[:40], OPCODES))
    opcode, parts = OPCODES[name], [part.strip() for part in rest.split(",")] if rest else []
    if guards and opcode.action in (Action.LOOP, Action.WARP_LEVEL):
        raise InputError(f"{name} takes no guard.")
    if len(parts) != len(opcode.operands):
        raise InputError(f"Expected operands as in `{Instruction(name, (0,) * len(opcode.operands))}`")
    return Instruction(name, tuple(map(_operand, parts, opcode.operands)), guards, line)


def parse(text: str) -> Kernel:
    """Read a kernel. A statement ends at `;` or the end of its line, and `//` starts a comment."""
    instructions = []
    for number, line in enumerate(text.lower().split("\n"), 1):
        for statement in filter(str.strip, line.partition("//")[0].split(";")):
            try:
                instructions.append(_statement(" ".join(statement.split()), number))
            except InputError as error:
                raise InputError(f"Line {number}: {error}") from None
            if len(instructions) > MOST_INSTRUCTIONS:
                raise InputError(f"Line {number}: The kernel is past the limit of {MOST_INSTRUCTIONS} instructions.")
    if not instructions:
        raise InputError("The kernel has no instructions.")
    return Kernel(tuple(instructions))
