"""The steps from which every vector op is built. Each family of devices supplies them."""

import functools
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np

from tiletwin._arrays import Array
from tiletwin._ops.catalogue import find_op
from tiletwin._ops.stages import is_observed

Role = Literal["first", "second", "weight", "bias", "constant", "partial", "map", "column", "chain"]
"""What a buffer holds, which decides its format."""
Operation = Literal["add", "sub", "mul"]


def true_function(name: str, x: Array, **options: object) -> Array:
    """The definition of the op of that name, in float64."""
    with np.errstate(all="ignore"):
        return np.asarray(find_op(name).formula(x.astype(np.float64), **options))


class Core(ABC):
    """Every step takes and returns matrices, and names the stages that it rounds in."""

    result_type: np.dtype[Any]
    what_ifs: frozenset[str] = frozenset()

    @abstractmethod
    def store(self, x: Array, role: Role, stage: str) -> Array:
        """From the host into memory."""

    def read(self, x: Array, stage: str) -> Array:
        """The first operand, from memory into the arithmetic."""
        return x

    def load(self, x: Array, role: Role, stage: str, *, for_function: bool = False) -> Array:
        """Store and read as one stage."""
        return self.store(x, role, stage)

    def constant(self, value: float) -> Array:
        """As the arithmetic reads it."""
        return (_constant.__wrapped__ if is_observed() else _constant)(self, value.hex())

    def spill(self, x: Array, role: Role, stage: str) -> Array:
        """An intermediate result, through its buffer and back."""
        return x

    @abstractmethod
    def binary(self, operation: Operation, a: Array, b: Array, step: str | None = None) -> Array:
        """`step` names the stages within a program."""

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        """`a * b + c`, which rounds once where the device can."""
        return self.binary("add", self.spill(self.binary("mul", a, b), "chain", "spill.product"), c)

    def divide(self, a: Array, b: Array) -> Array:
        return self.binary("mul", a, self.spill(self.function("reciprocal", b), "chain", "spill.reciprocal"))

    @abstractmethod
    def function(self, name: str, x: Array, **options: object) -> Array:
        """The op of that name, such as exp2."""

    @abstractmethod
    def sum(self, x: Array, axis: int, scaler: Array, extra: Array | None = None) -> Array:
        """The sum of `x * scaler`, which keeps its axis. `extra` fills one more tile at the end."""

    @abstractmethod
    def max(self, x: Array, axis: int) -> Array: ...

    @abstractmethod
    def output(self, x: Array) -> Array: ...


@functools.lru_cache(maxsize=1024)
def _constant(core: Core, value: str) -> Array:
    """The value is in hex, which tells the zeros apart."""
    return core.load(np.array([float.fromhex(value)]), "constant", "input.constants")
