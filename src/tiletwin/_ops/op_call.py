"""One call of any op, whose outputs can be computed in parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._cluster import Client
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._devices.settings import split_pair
from tiletwin._errors import InputError
from tiletwin._formats.blocks import spread
from tiletwin._formats.cast import widen
from tiletwin._formats.scaling import BLOCK, BY_BLOCKS, peaks_of
from tiletwin._formats.tile_formats import FACE
from tiletwin._ops.catalogue import find_op
from tiletwin._ops.family import family_of
from tiletwin._ops.geometry import Dependence, Geometry
from tiletwin._ops.op import Op
from tiletwin._ops.peaks import Peaks
from tiletwin._parallel import Progress, ceil_div
from tiletwin._units.panels import SIDES, Side

MOST_OUTPUTS = 2**19
MOST_PRODUCTS = 2**27


class Window(NamedTuple):
    """Some batches, rows and columns of the output."""

    batches: Array
    rows: Array
    columns: Array

    def of(self, output: Array) -> Array:
        return np.asarray(output[np.ix_(*self)])


@dataclass(frozen=True, eq=False)
class OpCall:
    """Its output is seen as (batch, row, column), whatever the op's own shape."""

    op: Op
    arguments: dict[str, Any]
    threads: int | None = None
    client: Client | None = None
    row_numbers: Array | None = None
    outside: Peaks | None = None
    """For a part of a product, the peaks of the whole."""

    @cached_property
    def geometry(self) -> Geometry:
        return self.op.geometry(self.arguments)

    @cached_property
    def inputs(self) -> dict[str, Dependence]:
        return self.geometry.inputs()

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.geometry.result_shape

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.geometry.shape

    @property
    def depth(self) -> int:
        return self.geometry.depth

    @property
    def reduces(self) -> bool:
        return any("k" in x.axes for x in self.inputs.values())

    def resolve(self, device: Device) -> Device:
        return self.op.resolve(device, self.arguments)

    def run(self, device: Device, progress: Progress | None = None) -> Array:
        shape, client = self.shape, self.client if self.op.spreads else None
        result = self.op.run(device, self.arguments, self.threads, progress, client, self.row_numbers, self.outside)
        return result.reshape(shape)

    @cached_property
    def reference(self) -> Array:
        return self.op.exact_result(self.arguments).reshape(self.shape)

    def factor(self, side: Side) -> Array:
        """Of a matrix product, as floats along (m, k) or (k, n), times its block scales."""
        values, axes, _ = self.inputs[self.geometry.factors[side]]
        values = widen(values if axes == ("mk", "kn")[side] else values.swapaxes(-1, -2))
        if not self.geometry.scales or (scales := self.inputs.get(self.geometry.scales[side])) is None:
            return values
        return np.asarray(values * spread(scales.values.astype(np.float64), scales.block, self.depth, -1 - side))

    @cached_property
    def _peaks(self) -> Peaks:
        """Of a matrix product, under the scales that the whole call has."""
        factors = [self.inputs[name] for name in self.geometry.factors]

        def find(scaling: str) -> list[Array]:
            lying = (x.values.mT if x.axes == "nk" else x.values for x in factors)
            with np.errstate(invalid="ignore"):
                return [peaks_of(x, side, scaling) for side, x in zip(SIDES, lying, strict=True)]

        return self.outside or Peaks(find)

    def addends(self) -> dict[str, Array]:
        """What is added to a matrix product, each broadcast to (batch, row, column)."""
        whole = (*self.geometry.batch, *self.shape[1:])
        added = {name: x.values for name, x in self.inputs.items() if "k" not in x.axes}
        return {name: np.broadcast_to(values, whole).reshape(self.shape) for name, values in added.items()}

    def operand_formats(self, device: Device) -> dict[str, str]:
        """By name, the format that a resolved device gives each array but those that are added to a product."""
        first, second = split_pair(str(device.settings["dtype"]))
        names = [name for name in self.op.operands if name in self.inputs and self.inputs[name].values.dtype != bool]
        names = [name for name in names if name in self.geometry.factors] or names
        return {name: first if name == self.op.operands[0] else second for name in names}

    def spelled(self) -> dict[str, object]:
        """Each parameter as code would have it: an array's name, an option's value, or None."""
        given = {key: self.arguments.get(key) for key in (*self.op.operands, *self.op.options)}
        return {key: key if isinstance(value, np.ndarray) else repr(value) for key, value in given.items()}

    def changed(self, **arguments: Any) -> OpCall:
        return replace(self, arguments=self.arguments | arguments)

    def _laid_out(self, change: Callable[[Dependence], Array]) -> OpCall:
        return self.changed(**{name: change(x) for name, x in self.inputs.items()}, **self.geometry.options())

    def along_k(self, order: Array) -> OpCall:
        """The call that reduces over these positions. -1 stands for a zero. Blocks under a scale must stay whole."""

        def taken(x: Dependence) -> Array:
            if "k" not in x.axes:
                return x.values
            axis, positions = x.axes.index("k") - len(x.axes), order[:: x.block] // x.block
            values = np.take(x.values, positions, axis)
            np.moveaxis(values, axis, 0)[positions < 0] = 0
            return values

        def peaks(scaling: str) -> list[Array]:
            blocks = order[::BLOCK].clip(0) // BLOCK if scaling in BY_BLOCKS else [0]
            return [np.take(x, blocks, -1 - side) for side, x in enumerate(self._peaks[scaling])]

        return replace(self._laid_out(taken), outside=self.outside and Peaks(peaks))

    def reordered(self, device: Device, seed: int) -> Array:
        """The device's result, with its sums taken in another order."""
        if not self.reduces:
            return self.run(device)
        block = family_of(device).diagnosing.inseparable(device)
        count = self.depth // block
        moved = np.random.default_rng(seed).permutation(count) if seed else np.arange(count)[::-1]
        order = np.concatenate(
            [(moved[:, None] * block + np.arange(block)).reshape(-1), np.arange(count * block, self.depth)]
        )
        if block > 1:  # no scale or exponent covers fewer than a face's row, so the order within one is free
            faces = order[: self.depth // FACE * FACE].reshape(-1, FACE)
            faces[...] = np.random.default_rng(seed).permuted(faces, axis=1)
        result, along = self.along_k(order).run(device), self.geometry.along
        return np.take(result, np.argsort(order), " mn".index(along)) if along else result

    def window(
        self, batches: Sequence[int] | Array, rows: Sequence[int] | Array, columns: Sequence[int] | Array
    ) -> Window:
        """The least window that holds these. Columns come in whole blocks of 16, which may share an exponent."""
        whole, (_, height, width) = self.geometry.whole, self.shape
        blocks = np.arange(ceil_div(width, FACE)) if "n" in whole else np.unique(np.asarray(columns, int) // FACE)
        chosen = (blocks[:, None] * FACE + np.arange(FACE)).reshape(-1)
        return Window(
            np.unique(batches), np.arange(height) if "m" in whole else np.unique(rows), chosen[chosen < width]
        )

    def sample(self, rows: int, columns: int, seed: int = 0) -> Window:
        rng = np.random.default_rng(seed)

        def some(length: int, count: int) -> Array:
            return rng.choice(length, max(min(length, count), 1), replace=False)

        if "n" in self.geometry.whole:
            rows = max(min(rows, 16 * rows * columns // self.shape[2]), 1)
        chosen = some(self.shape[1], rows)
        blocks = some(ceil_div(self.shape[2], FACE), columns // FACE)
        return self.window(some(self.shape[0], rows // len(chosen)), chosen, blocks * FACE)

    def part(self, window: Window) -> OpCall:
        """The call that gives just this window, with the same bits on a resolved device."""
        batch, kept = self.geometry.batch, {"m": window.rows, "n": window.columns}

        def cut(values: Array, axes: str) -> Array:
            for axis, label in enumerate(axes):
                values = values[(slice(None),) * axis + (kept[label],)] if label in kept else values
            return values

        def part_of(x: Dependence) -> Array:
            if x.values.ndim == len(x.axes):
                return cut(x.values, x.axes)
            values = np.broadcast_to(x.values, (*batch, *x.values.shape[-len(x.axes) :]))
            return np.stack([cut(values[np.unravel_index(number, batch)], x.axes) for number in window.batches])

        def peaks(scaling: str) -> list[Array]:
            return [part_of(Dependence(*x)) for x in zip(self._peaks[scaling], ("mk", "kn"), strict=True)]

        across = 1 if any("m" in x.axes for x in self.inputs.values()) else 2
        numbers = (window.batches[:, None] * self.shape[across] + window[across]).reshape(-1)
        numbers = numbers if self.row_numbers is None else self.row_numbers[numbers]
        outside = Peaks(peaks) if self.geometry.factors else None
        return replace(self._laid_out(part_of), client=None, row_numbers=numbers, outside=outside)

    def affordable_part(self) -> OpCall:
        """The whole call, or a seeded sample of it if that is large."""
        outputs = min(max(MOST_PRODUCTS // self.geometry.cost, 16), MOST_OUTPUTS)
        batches, rows, columns = self.shape
        if batches * rows * columns <= outputs:
            return self
        if "n" not in self.geometry.whole:
            columns = min(columns, max(math.isqrt(outputs), outputs // (batches * rows)))
        return self.part(self.sample(max(outputs // columns, 1), columns + FACE - 1))

    def index(self, position: Sequence[int]) -> tuple[int, ...]:
        """A (batch, row, column) as an index into the op's own result."""
        return tuple(map(int, np.unravel_index(np.ravel_multi_index(tuple(position), self.shape), self.result_shape)))


def read_call(
    op: str, operands: Sequence[object], device: DeviceLike, keywords: dict[str, Any]
) -> tuple[OpCall, Device]:
    """A call that has something to analyse, and its device with the defaults still open."""
    found = find_op(op)
    arguments = found.read(found.bind(operands, keywords))
    call = OpCall(found, arguments, keywords.pop("threads", None), keywords.pop("client", None))
    asked = lookup.device(device, **keywords)
    if 0 in call.shape or call.depth == 0:
        raise InputError(f"The result has shape {call.result_shape}, so there is nothing to analyse.")
    call.part(call.sample(1, 1)).run(call.resolve(asked))  # the op's own checks come first
    return call, asked
