"""Reads a kernel's text: the core's own dialect, statements of PTX, or both."""

import re
from collections.abc import Iterator

from tiletwin._errors import InputError, unknown
from tiletwin.sparse_core import _ptx
from tiletwin.sparse_core._isa import (
    KEPT_BY_MMA,
    MOST_INSTRUCTIONS,
    OPCODES,
    PREDICATES,
    Action,
    Instruction,
    Kernel,
    OperandForm,
)
from tiletwin.sparse_core._shapes import LANES

_COMMENT = re.compile(r'//.*|/\*(?s:.*?)(?:\*/|\Z)|"[^"\n]*"')
# A statement goes on after a comma, inside braces, and where the next line opens with a brace.
_STATEMENT = re.compile(r"[^;\s](?:\{[^{};]*\}|,\s*|\s++(?=\{)|[^\S\n]++|[^;\n])*")
_LONGEST_MNEMONIC = 200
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


def _unknown(name: str) -> str:
    message = unknown("instruction", name[:_LONGEST_MNEMONIC], OPCODES)
    return f"{message} Of PTX, wmma, mma, ldmatrix and ld.shared are read. A whole module may hold others."


def _statement(text: str, line: int) -> Instruction:
    guards: tuple[tuple[int, int], ...] = ()
    if text.startswith("@"):
        match = _GUARDS.match(text)
        if not match and (name := _ptx.ptx_statement(text, line).mnemonic) and name not in OPCODES:
            raise InputError(_unknown(name))
        guards = tuple((int(number), int(lane)) for number, lane in re.findall(_GUARD, match[0] if match else ""))
        if not match or any(number >= PREDICATES or lane >= LANES for number, lane in guards):
            raise InputError(
                f"A guard is @%p0[3] or @%p0[3]&%p1[19], with predicates below {PREDICATES} and lanes below {LANES}, "
                "and an instruction follows it."
            )
        text = text[match.end() :]
    name, _, rest = text.partition(" ")
    if name not in OPCODES:
        raise InputError(_unknown(name))
    opcode, parts = OPCODES[name], [part.strip() for part in rest.split(",")] if rest else []
    if guards and opcode.action in (Action.LOOP, Action.WARP_LEVEL):
        raise InputError(f"{name} takes no guard.")
    if len(parts) != len(opcode.operands):
        raise InputError(f"Expected operands as in `{Instruction(name, (0,) * len(opcode.operands))}`")
    return Instruction(name, tuple(map(_operand, parts, opcode.operands)), guards, line)


def _statements(text: str) -> Iterator[Instruction | _ptx.PtxStatement]:
    position, line = 0, 1
    for count, match in enumerate(_STATEMENT.finditer(text.lower()), 1):
        line, position = line + match.string.count("\n", position, match.start()), match.start()
        if count > MOST_INSTRUCTIONS:
            raise InputError(f"Line {line}: The kernel is past the limit of {MOST_INSTRUCTIONS} instructions.")
        foreign = _ptx.ptx_statement(match[0], line)
        try:
            yield foreign if _ptx.is_ptx(foreign.mnemonic) else _statement(" ".join(match[0].split()), line)
        except InputError as error:
            raise InputError(f"Line {line}: {error}") from None


def parse(text: str, *, entry: str | None = None) -> Kernel:
    """Read a kernel. A statement ends at `;` or the end of its line, and comments are C's.

    Text that is all PTX is the body of the loop over K. Of a whole module, that is the main loop of the kernel that
    multiplies, or of the one named `entry`, and `left_out` lists the instructions in it that are not timed.
    """
    text = _COMMENT.sub(lambda match: " " + "\n" * match[0].count("\n"), text)
    if _ptx.is_module(text):
        return _ptx.read_module(text, entry)
    if entry is not None:
        raise InputError(f"An entry such as {entry!r} needs a whole PTX module.")
    statements = list(_statements(text))
    own = [item for item in statements if isinstance(item, Instruction)]
    if not statements:
        raise InputError("The kernel has no instructions.")
    if len(own) == len(statements):
        return Kernel(tuple(own))
    if not own:
        return _ptx.as_loop([item for item in statements if isinstance(item, _ptx.PtxStatement)])
    named = {register for item in own for role in "rw" for register in item.registers(role)}
    translator = _ptx.Translator(named.union(KEPT_BY_MMA))
    parts = ([item] if isinstance(item, Instruction) else translator.translate(item) for item in statements)
    instructions = tuple(instruction for part in parts for instruction in part)
    multiplies = any(item.name in ("mma", "omma") for item in own)
    return Kernel(
        instructions, is_ptx=not multiplies and any(x.opcode.action == Action.TIMED_ONLY for x in instructions)
    )
