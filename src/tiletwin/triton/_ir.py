"""Reads the text of Triton's IR, which has one operation a line."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tiletwin._errors import NotModelledError
from tiletwin._formats.catalogue import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16, FP32, FP64

FLOATS = {"f64": FP64, "f32": FP32, "f16": FP16, "bf16": BF16}
FLOATS |= {"f8E4M3FN": E4M3, "f8E5M2": E5M2, "f8E4M3FNUZ": E4M3FNUZ, "f8E5M2FNUZ": E5M2FNUZ}
_ELEMENT = r"!tt\.ptr<|i\d+\b|b?f\d+\w*"
_TYPE = re.compile(rf"(?:tensor(?:desc)?<((?:\d+x)*)|(?<![\w%<]))({_ELEMENT})")
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_OPERATION = re.compile(r'(?:(%[^=]*?)(?::(\d+))? = )?"?([\w.]+)"?(.*)')


def dtype_of(element: str) -> np.dtype[Any]:
    """Integers have no sign in the IR, and are kept as signed ones. A pointer is an address."""
    if element in FLOATS:
        return FLOATS[element].storage
    return np.dtype(bool if element == "i1" else np.int64 if element[0] == "!" else f"int{element[1:]}")


def types_in(text: str) -> list[tuple[tuple[int, ...], str]]:
    """The shape and the element of each type that is named."""
    return [(tuple(map(int, shape.split("x")[:-1])), element) for shape, element in _TYPE.findall(text)]


def values_in(text: str) -> list[str]:
    return _VALUE.findall(re.sub(r'"[^"]*"', "", text))


@dataclass(eq=False)
class Operation:
    name: str
    text: str
    """All that follows the name, less its regions."""
    line: int
    results: list[str]
    operands: list[str]
    sources: list[Operation | None]
    """What defines each operand, or None for an argument."""
    regions: list[list[BasicBlock]] = field(default_factory=list)
    uses: Counter[str] = field(default_factory=Counter)
    """By the names of the operations that take its results."""

    @property
    def shape(self) -> tuple[int, ...]:
        return types_in(self.text)[-1][0]

    @property
    def element(self) -> str:
        """Of the last type, which for most operations is the result's."""
        return types_in(self.text)[-1][1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.element)

    @property
    def pointee(self) -> np.dtype[Any]:
        return dtype_of(re.findall(rf"ptr<({_ELEMENT})", self.text)[0])

    @property
    def keyword(self) -> str:
        """Such as a comparison's predicate."""
        return self.text.split()[0].rstrip(",")

    def attribute(self, key: str, default: str = "") -> str:
        match = re.search(rf'\b{key} = (?:array<i32: ([^>]*)>|"?([\w.-]+))', self.text)
        return match[1] or match[2] if match else default

    def walk(self) -> Iterator[Operation]:
        """Those within it."""
        for block in (block for region in self.regions for block in region):
            for inner in block.operations:
                yield inner
                yield from inner.walk()


@dataclass
class BasicBlock:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


def _bound(name: str, text: str) -> list[str]:
    """The arguments of a first block, where they are written on the operation's own line."""
    if name == "tt.func":
        return values_in(text)
    return re.findall(rf"({_VALUE.pattern}) = ", text) if name in ("scf.for", "scf.while") else []


def parse(text: str) -> Operation:
    """The module."""
    open_operations: list[Operation] = []
    defined: dict[str, Operation | None] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line.startswith("^"):
            region, arguments = open_operations[-1].regions[-1], values_in(line)
            if not region[-1].operations:
                region.pop()
            region.append(BasicBlock(re.split(r"[(:]", line)[0], arguments))
            defined |= dict.fromkeys(arguments)
        elif line.startswith("}") and line.endswith("{"):
            open_operations[-1].regions.append([BasicBlock()])
        elif line.startswith("}"):
            closed = open_operations.pop()
            closed.text += line
            if not open_operations:
                return closed
        elif match := _OPERATION.fullmatch(line):
            names, count, name, rest = match.groups("")
            results = [f"{names}#{index}" for index in range(int(count))] if count else values_in(names)
            bound = _bound(name, rest)
            operands = [x for x in values_in(rest) if x not in bound]
            operation = Operation(name, rest, number, results, operands, [defined.get(x) for x in operands])
            for source in filter(None, operation.sources):
                source.uses[name] += 1
            defined |= dict.fromkeys(results, operation) | dict.fromkeys(bound)
            if open_operations:
                open_operations[-1].regions[-1][-1].operations.append(operation)
            if line.endswith("{"):
                operation.regions.append([BasicBlock(arguments=bound)])
                open_operations.append(operation)
        elif line:
            break
    raise NotModelledError("This kernel's IR cannot be read.")


def resolved_lines(text: str) -> list[str]:
    """Without the lines that define aliases, such as `#mma` and `#loc3`, and with each alias written out."""
    aliases = dict(re.findall(r"(?m)^(#\w+) = (.*)", text))

    def resolved(line: str) -> str:
        return re.sub(r"#\w+(?![\w.<])", lambda x: resolved(aliases[x[0]]) if x[0] in aliases else x[0], line)

    return [resolved(line) for line in text.splitlines() if not line.startswith("#")]
