"""Reads the `wmma` and `mma` instructions of real PTX, and the loads that feed them, as the dense core's instructions.

Addresses are not followed. What is kept is each instruction's work, their order, and which waits for which.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tiletwin._errors import InputError, unknown
from tiletwin.sparse_core._isa import MOST_INSTRUCTIONS, REGISTERS, Instruction, Kernel
from tiletwin.sparse_core._shapes import LANES, STEPS, VALUE_BYTES

_TILE_WORK = LANES * LANES * STEPS
# Products in one HMMA, and the depth along K after which the next one adds to the same sums.
_HMMAS = {"hmma.f32": (256, 4), "hmma.f16": (512, 4), "hmma.sp": (512, 8)}
_SHAPES = {
    "wmma": ("m16n16k16", "m32n8k16", "m8n32k16"),
    "mma": ("m8n8k4", "m16n8k8", "m16n8k16"),
    "mma.sp": ("m16n8k16", "m16n8k32"),
}
_QUAD_PAIRS = 4  # a warp's m8n8k4 is this many products, each on eight of its threads

_GUARD = r"(?:@!?%?[\w$]+\s+)?"
_TENSOR = re.compile(r"(wmma|wgmma|tcgen05)\..*|mma\.(.*\.)?(sync|m\d+n\d+k\d+)(\..*)?")
_MULTIPLY = re.compile(r"(\w+\.)?mma(_async)?\.")
_SHARED_LOAD = re.compile(r"ld(?:\.volatile)?\.shared(?:::cta)?(?:\.v([248]))?\.[bsuf](8|16|32|64|128)")
_TYPE = re.compile(r"[bsuf]\d+|bf16|tf32|u?e\dm\d")
_NAME = re.compile(r"[%\w$.]+")
_OPERAND = re.compile(r"\{[^{}]*\}|\[[^\[\]]*\]|[^,\s]+")
_MODULE = re.compile(r"^[ \t]*(?:\.\w+[ \t]+)*\.(?:entry|version)\s", re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)|\.func\s")
_PIECE = re.compile(rf"\.(?:loc|file)\b.*|\.[^;{{]*|(?P<label>[\w$]+)\s*:(?!:)|(?P<statement>{_GUARD}[A-Za-z][^;]*)")


class PtxStatement(NamedTuple):
    mnemonic: str
    operands: list[list[str]]
    """The names in each."""
    line: int


def ptx_statement(text: str, line: int) -> PtxStatement:
    """A guard is taken to be true."""
    mnemonic, rest = re.fullmatch(rf"{_GUARD}([^\s{{\[%]*)(.*)", text.strip(), re.DOTALL).groups()  # type: ignore[union-attr]
    return PtxStatement(mnemonic.lower(), [_NAME.findall(operand) for operand in _OPERAND.findall(rest)], line)


def is_ptx(mnemonic: str) -> bool:
    """Whether it is one of PTX's that is read here, or refused with its own reason."""
    return bool(_TENSOR.fullmatch(mnemonic) or _SHARED_LOAD.fullmatch(mnemonic)) or mnemonic.startswith("ldmatrix.")


def is_module(text: str) -> bool:
    return bool(_MODULE.search(text))


def _multiplies(statement: PtxStatement) -> bool:
    return bool(_TENSOR.fullmatch(statement.mnemonic) and _MULTIPLY.match(statement.mnemonic))


def _refusal(statement: PtxStatement, reason: str) -> InputError:
    return InputError(f"Line {statement.line}: {statement.mnemonic} is not modelled. {reason}")


def _shape(statement: PtxStatement) -> tuple[str, int, int, int]:
    """Its family, and its m, n and k."""
    family, *qualifiers = statement.mnemonic.split(".")
    if family not in _SHAPES:
        raise _refusal(statement, "The SM is like Volta's, where one warp runs each wmma or mma.")
    if family == "mma" and any(qualifier.partition("::")[0] == "sp" for qualifier in qualifiers):
        family = "mma.sp"
    if {qualifier for qualifier in qualifiers if _TYPE.fullmatch(qualifier)} - {"f16", "bf16", "f32"}:
        raise _refusal(statement, "The SM's multipliers take f16 and bf16.")
    for shape in set(qualifiers).intersection(_SHAPES[family]):
        m, n, k = map(int, re.findall(r"\d+", shape))
        return family, m * (_QUAD_PAIRS if shape == "m8n8k4" else 1), n, k
    raise _refusal(statement, f"The shapes of {family} are {', '.join(_SHAPES[family])}.")


def _loaded_bytes(statement: PtxStatement) -> int:
    """For the whole warp."""
    mnemonic = statement.mnemonic
    if match := _SHARED_LOAD.fullmatch(mnemonic):
        return LANES * int(match[1] or 1) * int(match[2]) // 8
    if mnemonic.startswith("ldmatrix."):
        count = re.search(r"\.x([124])\b", mnemonic)
        if not (count and ".m8n8" in mnemonic and mnemonic.endswith(".b16")):
            raise _refusal(statement, "ldmatrix is read as m8n8 and b16, with x1, x2 or x4.")
        return int(count[1]) * 8 * 8 * VALUE_BYTES
    _, m, n, k = _shape(statement)
    sizes = {"a": m * k * VALUE_BYTES, "b": k * n * VALUE_BYTES, "c": m * n * (4 if ".f32" in mnemonic else 2)}
    if not (match := re.match(r"wmma\.load\.([abc])\.", mnemonic)):
        raise _refusal(statement, "wmma has load.a, load.b, load.c, mma and store.d.")
    return sizes[match[1]]


class Translator:
    """Gives each fragment one of our registers, in turn. Sums and loaded values draw on separate ones."""

    def __init__(self, taken: Iterable[int] = ()) -> None:
        free = sorted(set(range(REGISTERS)).difference(taken))
        if len(free) < 16:
            raise InputError("PTX needs 16 registers that the kernel's other instructions do not name.")
        self.counter, self._zero, *rest = free
        self._for_sums, self._for_loads = (
            itertools.cycle(rest[: len(rest) // 3]),
            itertools.cycle(rest[len(rest) // 3 :]),
        )
        self._loaded: dict[str, tuple[int, int]] = {}  # for each of PTX's names: when it was loaded, and where to
        self._sums: dict[str, list[int]] = {}
        self._clock = itertools.count()
        self._places: dict[str, int] = {}

    def translate(self, statement: PtxStatement) -> list[Instruction]:
        if statement.mnemonic.startswith("wmma.store."):  # as in the built-in kernels, storing the result is free
            _shape(statement)
            return []
        return self._multiply(statement) if _multiplies(statement) else [self._load(statement)]

    def follow(self, statement: PtxStatement) -> None:
        """What an instruction that is left out makes of a loaded value still waits for that load."""
        written, *sources = statement.operands or [[]]
        if found := [self._loaded[name] for source in sources for name in source if name in self._loaded]:
            self._loaded |= dict.fromkeys(written, max(found))
        if statement.mnemonic.startswith("mov.") and sources and sources[0][:1] and sources[0][0] in self._sums:
            self._sums |= dict.fromkeys(written, self._sums[sources[0][0]])

    def _load(self, statement: PtxStatement) -> Instruction:
        size = _loaded_bytes(statement)
        if len(statement.operands) < 2:
            raise InputError(f"Line {statement.line}: {statement.mnemonic} needs its registers and an address.")
        first = "".join(statement.operands[0][:1])
        if first not in self._places:
            self._places[first] = next(self._for_loads)
        register = self._places[first]
        self._loaded |= dict.fromkeys(statement.operands[0], (next(self._clock), register))
        return Instruction("ld.shared", (register, self._zero, size), line=statement.line)

    def _source(self, names: list[str]) -> int:
        """Loads return in order, so a fragment that several of them fill waits for the last."""
        return max((self._loaded[name] for name in names if name in self._loaded), default=(0, self._zero))[1]

    def _multiply(self, statement: PtxStatement) -> list[Instruction]:
        family, m, n, k = _shape(statement)
        result = next((part for part in statement.mnemonic.split(".") if _TYPE.fullmatch(part)), None)
        count = 6 if family == "mma.sp" else 4
        if result not in ("f16", "f32") or len(statement.operands) != count or not all(statement.operands):
            raise InputError(
                f"Line {statement.line}: {statement.mnemonic} needs a result of f16 or f32, and the operands d, a, b, c"
                f"{', metadata and selector' * (count == 6)}."
            )
        name = "hmma.sp" if family == "mma.sp" else f"hmma.{result}"
        (work, depth), (d, a, b, c, *metadata) = _HMMAS[name], statement.operands
        parts = m * n * depth // work
        sums = self._sums.get(d[0]) or self._sums.get(c[0]) or []
        if len(sums) != parts:
            sums = [next(self._for_sums) for _ in range(parts)]
        self._sums[d[0]] = sums
        sources = tuple(map(self._source, (a, b, *metadata[:1])))
        return [Instruction(name, (part, *sources), line=statement.line) for _ in range(k // depth) for part in sums]


def _work(instruction: Instruction) -> int:
    return _HMMAS[instruction.name][0] if instruction.name in _HMMAS else 0


def as_loop(body: Sequence[PtxStatement]) -> Kernel:
    """`body` over and over, until the warp has made as many products as its 32x32 outputs need."""
    translator, steps = Translator(), list[Instruction]()
    for _ in range(2):  # the second time, each value that the turn before loaded is known
        steps = []
        for statement in body:
            if is_ptx(statement.mnemonic):
                steps += translator.translate(statement)
            else:
                translator.follow(statement)
    work = sum(map(_work, steps))
    if not work:
        raise InputError("The PTX has no wmma.mma or mma instruction.")
    repeats = _TILE_WORK // math.gcd(work, _TILE_WORK)
    if len(steps) * repeats > 4 * MOST_INSTRUCTIONS:
        raise InputError(
            f"The PTX comes to {len(steps) * repeats} instructions, past the limit of {4 * MOST_INSTRUCTIONS}."
        )
    advance, leave = (Instruction(name, (translator.counter,), line=body[0].line) for name in ("next", "exit"))
    instructions, done = [advance, Instruction("loop", (), line=body[0].line), leave, advance], 0
    for step in steps * repeats:
        instructions.append(step)
        done += _work(step)
        if _work(step) and done % _TILE_WORK == 0 and done < work * repeats:
            instructions += [leave, advance]
    left_out = dict.fromkeys(statement.mnemonic for statement in body if not is_ptx(statement.mnemonic))
    return Kernel(tuple(instructions), is_ptx=True, left_out=tuple(left_out))


def _entries(text: str) -> Iterator[tuple[str, list[PtxStatement], list[range]]]:
    """Each kernel's name, its statements, and those of each branch backward."""
    for found, following in itertools.pairwise([*_ENTRY.finditer(text), None]):
        if not (found and found[1]):
            continue
        statements: list[PtxStatement] = []
        labels, loops, position, line = dict[str, int](), [], 0, 1
        for piece in _PIECE.finditer(
            text, text.find("{", found.end()) + 1, following.start() if following else len(text)
        ):
            line, position = line + text.count("\n", position, piece.start()), piece.start()
            if piece["label"]:
                labels[piece["label"]] = len(statements)
            elif piece["statement"]:
                statements.append(last := ptx_statement(piece["statement"], line))
                target = "".join(last.operands[0]) if last.operands else ""
                if last.mnemonic.partition(".")[0] == "bra" and target in labels:
                    loops.append(range(labels[target], len(statements)))
        yield found[1], statements, loops


def read_module(text: str, entry: str | None) -> Kernel:
    """Of a kernel's innermost loops that multiply, take the one that does so most. Without one, take all of it."""
    found = {
        name: (statements, loops) for name, statements, loops in _entries(text) if any(map(_multiplies, statements))
    }
    if not found:
        raise InputError("The PTX has no .entry with a wmma.mma or mma instruction.")
    if entry is None and len(found) > 1:
        raise InputError(f"Several kernels multiply. Name one as the entry: {', '.join(found)}.")
    if entry is not None and entry not in found:
        raise InputError(unknown("entry", entry, found))
    statements, loops = found[entry or next(iter(found))]
    before = [0, *itertools.accumulate(map(_multiplies, statements))]
    innermost: list[range] = []
    for loop in loops:  # they are in the order of their ends, so the last one that was kept starts latest
        if before[loop.stop] > before[loop.start] and not (innermost and innermost[-1].start >= loop.start):
            innermost.append(loop)
    main = max(innermost, key=lambda loop: before[loop.stop] - before[loop.start], default=range(len(statements)))
    return as_loop(statements[main.start : main.stop])
