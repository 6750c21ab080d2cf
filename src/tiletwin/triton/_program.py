"""Runs a kernel's IR on NumPy arrays, one program after another."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tiletwin._errors import InputError, NotModelledError, TiletwinError
from tiletwin._models.ledger import Ledger
from tiletwin.triton import _access, _contraction, _dot, _maths, _reductions, _tensors
from tiletwin.triton._compiler import Compilation
from tiletwin.triton._ir import BasicBlock, Operation, values_in
from tiletwin.triton._memory import CardMemory
from tiletwin.triton._steps import Function, KernelState, Translation, Translator

_TRANSLATORS: dict[str, Translator] = {
    name: translate
    for module in (_access, _contraction, _dot, _maths, _reductions, _tensors)
    for name, translate in module.TRANSLATORS.items()
}
_ENDINGS = ("scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return", "cf.br", "cf.cond_br")
_STRAYED = "a load fell outside every tensor and gave zeros, where the card gives whatever lies there"
_Values = dict[str, Any]


class _Located(Exception):
    """Carries an error, and the innermost operation, out through the loops around it."""


class KernelProgram:
    def __init__(self, code: Compilation, ledger: Ledger) -> None:
        self._state = KernelState(code, ledger, self._region)
        functions = code.module.regions[0][0].operations
        self._functions = {re.findall(r'@("[^"]*"|[^(]*)', x.text)[0]: x for x in functions}
        self.entry = next(x for x in functions if x.keyword == "public")
        self.follows_pointers = any(x.name == "tt.int_to_ptr" for x in code.module.walk())
        """Whether it may reach tensors that are not its arguments."""
        self._values: _Values = {}
        self._run: Function | None = None

    def launch(self, grid: Sequence[int], arguments: Sequence[Any], memory: CardMemory) -> set[tuple[str, str]]:
        """The names of the operations that ran, each with its doubt."""
        state = self._state
        state.grid, state.memory, state.ran = grid, memory, set()
        try:
            self._run = self._run or self._region(self.entry.regions[0])
            with np.errstate(all="ignore"):
                for z, y, x in itertools.product(*map(range, reversed(grid))):
                    state.index = x, y, z
                    self._run(*arguments)
        except _Located as located:
            error, operation = located.args
            raise type(error)(
                f"{state.code.place_of(operation)}: {str(error).rstrip('.')}.".replace("?.", "?")
            ) from None
        finally:
            self._values.clear()
            state.memory = CardMemory()
        return state.ran | {("load", _STRAYED)} if memory.has_strayed else state.ran

    def _translated(self, operation: Operation) -> Translation:
        control = {"scf.for": self._for, "scf.while": self._while, "scf.if": self._if, "tt.call": self._call}
        try:
            if operation.name in control:
                run = control[operation.name](operation)
                return Translation((lambda *x: run(*x)[0]) if len(operation.results) == 1 else run)
            if operation.name not in _TRANSLATORS:
                raise NotModelledError(f"Triton's operation {operation.name} is not modelled")
            return _TRANSLATORS[operation.name](operation, self._state)
        except TiletwinError as error:
            raise _Located(error, operation) from None

    def _block(self, block: BasicBlock) -> Function:
        """It is translated when it first runs, so a branch that is never taken costs no compiling and no refusal."""

        @functools.cache
        def translated() -> tuple[list[tuple[Operation, Translation]], set[tuple[str, str]]]:
            steps = [(x, self._translated(x)) for x in block.operations if x.name not in _ENDINGS]
            return steps, {(x.counted_as, x.doubt) for _, x in steps if x.counted_as}

        def run(*arguments: Any) -> None:
            (steps, counted), values = translated(), self._values
            self._state.ran |= counted
            values.update(zip(block.arguments, arguments, strict=True))
            for operation, step in steps:
                try:
                    result = step.function(*[values[name] for name in step.operands or operation.operands])
                except TiletwinError as error:
                    raise _Located(error, operation) from None
                if len(operation.results) == 1:
                    values[operation.results[0]] = result
                elif operation.results:
                    values.update(zip(operation.results, result, strict=True))

        return run

    def _region(self, blocks: list[BasicBlock]) -> Function:
        runs = {block.label: (self._block(block), block.operations[-1:]) for block in blocks}

        def run(*arguments: Any) -> Any:
            label = blocks[0].label
            while True:
                body, last = runs[label]
                body(*arguments)
                if not last or last[0].name not in _ENDINGS:
                    return ()
                if not last[0].name.startswith("cf."):
                    return [self._values[name] for name in last[0].operands]
                targets = re.findall(r"(\^\w+)([^^]*)", last[0].text)
                label, passed = targets[len(targets) > 1 and not self._values[last[0].operands[0]]]
                arguments = tuple(self._values[name] for name in values_in(passed))

        return run

    def _for(self, operation: Operation) -> Function:
        body = self._region(operation.regions[0])

        def loop(start: Any, stop: Any, step: Any, *carried: Any) -> Any:
            if step <= 0 and start < stop:
                raise InputError(f"A loop's step is {step}, so it would never end on the card")
            for index in range(start, stop, step or 1) if start < stop else ():
                carried = body(start.dtype.type(index), *carried)
            return carried

        return loop

    def _while(self, operation: Operation) -> Function:
        test, body = map(self._region, operation.regions)

        def loop(*carried: Any) -> Any:
            while True:
                changes = self._state.memory.changes
                goes_on, *passed = test(*carried)
                if not goes_on:
                    return passed
                before, carried = carried, body(*passed)
                if changes == self._state.memory.changes and all(map(np.array_equal, before, carried)):
                    raise NotModelledError("A loop waits for a later program, and programs run one after another")

        return loop

    def _if(self, operation: Operation) -> Function:
        then, otherwise, *_ = *map(self._region, operation.regions), tuple

        def branch(condition: Any) -> Any:
            if np.ndim(condition):  # a reduction's function is given many elements at once
                return [np.where(condition, *pair) for pair in zip(then(), otherwise(), strict=True)]
            return then() if condition else otherwise()

        return branch

    def _call(self, operation: Operation) -> Function:
        body = self._region(self._functions[re.findall(r'@("[^"]*"|[^(]*)', operation.text)[0]].regions[0])

        def call(*arguments: Any) -> Any:
            outer, self._values = self._values, {}
            try:
                return body(*arguments)
            finally:
                self._values = outer

        return call
