"""An op's shapes, and which inputs each of its outputs depends on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from tiletwin._arrays import Array

Shape = tuple[int, ...]
Arguments = Mapping[str, Any]


class Dependence(NamedTuple):
    """An input, laid out against the output. Its leading axes broadcast to the batch."""

    values: Array
    axes: str
    """What its last axes run along: `m` the output's rows, `n` its columns, `k` the reduction, and `.` none of them."""
    block: int = 1
    """Positions along k that share each value, as they share a block scale."""


class Geometry(ABC):
    """Made from a call's arguments, which it checks. The result, reshaped, is (batch, row, column)."""

    result_shape: Shape
    batch: Shape
    rows: int
    columns: int
    depth = 1
    """The length of the reduction behind each output."""
    cost = 64
    """Of one output, in products of a matmul."""
    whole = ""
    """`m` or `n` or both, if outputs along that axis can only be computed together."""
    along = ""
    """`m` or `n`, if the reduction runs along that axis of the output, as a softmax does."""
    factors: tuple[str, ...] = ()
    """For a matrix product, the inputs along m and k, and along k and n. Inputs without k are added to it."""
    scales: tuple[str, ...] = ()
    """The inputs that would hold each factor's block scales."""
    is_linear = True
    """False for a matrix product whose sum goes through a function."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments

    @property
    def shape(self) -> tuple[int, int, int]:
        return math.prod(self.batch), self.rows, self.columns

    @abstractmethod
    def inputs(self) -> dict[str, Dependence]:
        """Every array argument. The op gives the same bits for these, or for any window of them."""

    def options(self) -> dict[str, Any]:
        """The options that change when the op is given `inputs` instead, such as its axis."""
        return {}
