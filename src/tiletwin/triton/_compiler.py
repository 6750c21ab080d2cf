"""Triton's own compiler, which needs no card. It is taken only as far as a kernel's questions need.

The first IR, TTIR, is what runs. It is saved without locations and compiled from that file, so that each later
operation and machine instruction names the line of TTIR from which it came.
"""

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import triton
from triton._C.libtriton import ir

from tiletwin._errors import NotModelledError
from tiletwin.triton._ir import Operation, parse, resolved_lines

RELEASES = {"3.7.1": "chain", "3.9.0": "tree"}
"""Those whose IR and lowering have been checked, with the order in which a thread reduces its own elements."""
_OLDEST_READABLE = 75
"""The disassembler that Triton ships refuses Volta's code, so Turing's stands for it."""


def require_known_release() -> str:
    release = str(triton.__version__).partition("+")[0]
    if release not in RELEASES:
        raise NotModelledError(
            f"Triton {release} is not modelled, since its internals differ. The releases that work are "
            f'{" and ".join(RELEASES)}. Run: pip install "tiletwin[triton]"'
        )
    return release


@contextmanager
def _saved(name: str, content: bytes) -> Iterator[str]:
    with TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(content)
        yield str(path)


class Compilation:
    """One specialisation of a kernel, for one target."""

    def __init__(self, source: Any, backend: Any, options: Any) -> None:
        self.name, self.options, self.target = str(source.name), options, backend.target
        self.release, self.is_nvidia = require_known_release(), backend.target.backend == "cuda"
        self._backend = backend
        self._stages: dict[str, Any] = {}
        self._metadata = {"target": self.target, **vars(options)}
        backend.add_stages(self._stages, options, source.language)
        helpers = backend.get_codegen_implementation(options), backend.get_module_map()
        module = self._stages["ttir"](
            source.make_ir(self.target, options, *helpers, self._new_context()), self._metadata
        )
        self._located, self._text = str(module), module.str_nodebug()
        self.module = parse(self._text)

    def _new_context(self) -> Any:
        """None is kept, since Triton's bindings complain of each that is alive when Python ends."""
        context = ir.context()
        ir.load_dialects(context)
        self._backend.load_dialects(context)
        return context

    def place_of(self, operation: Operation) -> str:
        """In the user's source."""
        found = re.findall(r'loc\("([^"]+)":(\d+)', resolved_lines(self._located)[operation.line - 1])
        own = [f" ({path}:{line})" for path, line in found if not path.startswith(triton.__path__[0])]
        return self.name + "".join(own[:1])

    @cached_property
    def _gpu_lines(self) -> dict[int, list[str]]:
        with _saved("kernel.ttir", self._text.encode()) as path:
            module = ir.parse_mlir_module(path, context := self._new_context())
        module.context = context
        found = defaultdict(list)
        for line in resolved_lines(str(self._stages["ttgir"](module, self._metadata))):
            for number in re.findall(r'kernel\.ttir":(\d+)', line):
                found[int(number)].append(line.partition(" loc(")[0].strip())
        return found

    def on_gpu(self, operation: Operation) -> list[str]:
        """The lines of the second IR, TTGIR, that an operation became. They have layouts and matrix instructions."""
        return self._gpu_lines[operation.line]

    @cached_property
    def binary(self) -> Any:
        """Triton keeps it in its own cache."""
        target, options = self.target, vars(self.options)
        if self.is_nvidia and target.arch < _OLDEST_READABLE:
            target, options = replace(target, arch=_OLDEST_READABLE), options | {"arch": f"sm{_OLDEST_READABLE}"}
        with _saved("kernel.ttir", self._text.encode()) as path:
            compiled = triton.compile(path, target, options)
        compiled.src = None  # which holds a module, of which the bindings would complain too
        return compiled

    def inspected(self, tool: str, *flags: str) -> str:
        """What one of the NVIDIA tools that Triton ships prints for the binary."""
        with _saved("kernel.cubin", self.binary.asm["cubin"]) as path:
            command = [getattr(triton.knobs.nvidia, tool).path, *flags, path]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @cached_property
    def _machine_lines(self) -> dict[int, set[str]]:
        found = defaultdict(set)
        pieces = re.split(r'//## File "[^"]*", line (\d+)', self.inspected("nvdisasm", "-g", "-c"))
        for number, code in zip(pieces[1::2], pieces[2::2], strict=True):
            found[int(number)].update(re.findall(r"\*/\s+(?:@\S+ )?U?([FDH](?:FMA|MUL|ADD))", code))
        return found

    def instructions(self, operation: Operation) -> set[str]:
        """Which of ADD, MUL and FMA it became in NVIDIA's machine code. The assembler fuses more than PTX shows."""
        return {name[1:] for part in (operation, *operation.walk()) for name in self._machine_lines[part.line]}
