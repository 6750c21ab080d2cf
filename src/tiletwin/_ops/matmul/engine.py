"""What a family of devices supplies so that a matmul can run on it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._units.panels import Packed, Side


class Matrices(NamedTuple):
    """Matrices, and perhaps their block scales with the same leading axes."""

    values: Array
    scales: Array | None = None

    def map(self, change: Callable[[Array], Array]) -> Matrices:
        return Matrices(change(self.values), None if self.scales is None else change(self.scales))

    def part(self, *index: slice) -> Matrices:
        return self.map(lambda x: x[index])

    def with_one_batch_axis(self) -> Matrices:
        return self.map(lambda x: x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]))


class Engine(ABC):
    """The stages of a matmul on one resolved device. Every output depends on its own row and column alone."""

    depth_step: int
    """K is padded with zeros to a multiple of this, and is only cut at such multiples."""
    expansion = 1
    """Packed values for each value along K."""
    scale_block = 1
    sum_type: np.dtype[Any]
    """Holds whatever `run` gives."""
    result_type: np.dtype[Any]
    layout: Hashable
    """Engines with equal layouts pack b alike."""

    def for_depth(self, depth: int) -> Engine:
        """The engine for this K, which packing's zeros would hide from a schedule."""
        return self

    def admit(self, side: Side, operand: Matrices) -> Matrices:
        """Check a whole operand, and do what cannot be done piece by piece."""
        return operand

    @abstractmethod
    def packed_type(self, side: Side, operand: Matrices) -> np.dtype[Any]: ...

    def narrow_type(self, b: Matrices) -> np.dtype[Any]:
        """The type that keeps b in the least room. `pack` and `run` take this one too."""
        return self.packed_type(1, b)

    def widened(self, b: Packed) -> Packed:
        """Panels of either type, in the one that is best for many rows."""
        return b

    def in_place(self, b: Matrices) -> Packed | None:
        """A view of b that `run` takes, if b needs no cast and lies suitably."""
        return None

    def packs_in_one_pass(self, side: Side, operand: Matrices) -> bool:
        """Whether `pack` is one compiled call, which needs no room of its own."""
        return False

    @abstractmethod
    def pack(self, side: Side, piece: Matrices, target: Packed) -> None:
        """Cast (batch, row, k) or (batch, k, column) as the host would, and lay it out."""

    @abstractmethod
    def run(self, a: Packed, b: Packed, c: Array | None) -> Array:
        """The sums for these rows and panels, through all of K. `c` is padded to whole panels."""

    @abstractmethod
    def finish(self, sums: Array) -> Array:
        """The last rounding."""

    def run_finished(self, a: Packed, b: Packed, c: Array | None) -> Array:
        """Both at once, which is quicker where the last rounding hides most of a sum's bits."""
        return self.finish(self.run(a, b, c))

    def adding_bias(self) -> Device | None:
        """The device, if any, that adds `c` with the bits of a linear layer's bias, and is quicker for it."""
        return None

    @abstractmethod
    def transposed(self) -> Engine | None:
        """The engine that gives the transposed result from `b.T` and `a.T` with the same bits, if there is one."""
