"""One call of any op, whose outputs can be computed in parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tiletwin._arrays import Array, as_array
from tiletwin._cluster import Client
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._families.tensix.defaults import POOLS
from tiletwin._formats.blocks import spread
from tiletwin._formats.cast import widen
from tiletwin._formats.tile_formats import FACE
from tiletwin._ops.catalogue import Op, find_op
from tiletwin._ops.matmul.scales import as_operand
from tiletwin._ops.matmul.shapes import matmul_shapes
from tiletwin._parallel import Progress, ceil_div
from tiletwin._units.panels import SIDES, Side


class Window(NamedTuple):
    """Some batches, rows and columns of the output."""

    batches: Array
    rows: Array
    columns: Array

    def of(self, output: Array) -> Array:
        return np.asarray(output[np.ix_(*self)])


@dataclass(frozen=True, eq=False)
class Problem:
    """Its output is seen as (batch, row, column), whatever the op's own shape."""

    op: Op
    arguments: dict[str, Any]
    threads: int | None = None
    client: Client | None = None

    @property
    def kind(self) -> str:
        if self.op.name in ("matmul", *POOLS):
            return self.op.name.partition("_")[0]
        return "program" if "scaler" in self.op.parameters else "elementwise"

    @cached_property
    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, int, int], int]:
        data = [self.arguments[key].shape for key in ("a", "b", "x") if key in self.arguments]
        if self.kind == "matmul":
            shapes = matmul_shapes(*data)
            return shapes.result, (math.prod(shapes.batch), shapes.m, shapes.n), shapes.k
        own = np.broadcast_shapes(*data)
        *batch, rows, columns = (1, 1, *own)
        if self.kind == "row":
            return own[:-1], (math.prod(batch), rows, 1), columns
        if self.kind == "column":
            return (*own[:-2], columns), (math.prod(batch), 1, columns), rows
        return own, (math.prod(batch), rows, columns), columns if self.kind == "program" else 1

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self._shapes[0]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self._shapes[1]

    @property
    def depth(self) -> int:
        """The length of the reduction behind each output."""
        return self._shapes[2]

    def resolve(self, device: Device) -> Device:
        return self.op.resolve(**self.arguments, device=device)

    def run(self, device: Device, progress: Progress | None = None) -> Array:
        cluster = {"client": self.client} if self.kind == "matmul" else {}
        result = self.op.run(**self.arguments, device=device, threads=self.threads, progress=progress, **cluster)
        return np.asarray(result).reshape(self.shape)

    @cached_property
    def reference(self) -> Array:
        return np.asarray(self.op.reference(**self.arguments)).reshape(self.shape)

    def operand(self, side: Side) -> Array:
        """A matmul's operand as float matrices, times its block scales."""
        name = "ab"[side]
        values, scales = as_operand(side, self.arguments[name], self.arguments.get(f"scale_{name}"))
        if scales is None:
            return widen(values)
        depth, count = values.shape[-1 - side], scales.shape[-1 - side]
        block = 32 if ceil_div(depth, 32) == count else 16 if ceil_div(depth, 16) == count else ceil_div(depth, count)
        return np.asarray(widen(values) * spread(scales.astype(np.float64), block, depth, -1 - side))

    def changed(self, **arguments: Any) -> Problem:
        return replace(self, arguments=self.arguments | arguments)

    def window(
        self, batches: Sequence[int] | Array, rows: Sequence[int] | Array, columns: Sequence[int] | Array
    ) -> Window:
        """The least window that holds these. Columns come in whole blocks of 16, which may share an exponent."""
        blocks = np.unique(np.asarray(columns, int) // FACE)
        whole = (blocks[:, None] * FACE + np.arange(FACE)).reshape(-1)
        every = np.arange(self.shape[2])
        return Window(
            np.unique(batches), np.unique(rows), every if self.kind == "program" else whole[whole < len(every)]
        )

    def sample(self, rows: int, columns: int, seed: int = 0) -> Window:
        rng = np.random.default_rng(seed)

        def some(length: int, count: int) -> Array:
            return rng.choice(length, max(min(length, count), 1), replace=False)

        if self.kind == "program":
            rows = max(min(rows, 16 * rows * columns // self.shape[2]), 1)
        chosen = some(self.shape[1], rows)
        blocks = some(ceil_div(self.shape[2], FACE), columns // FACE)
        return self.window(some(self.shape[0], rows // len(chosen)), chosen, blocks * FACE)

    def part(self, window: Window) -> Problem:
        """The call that gives just this window, with the same bits on a resolved device."""
        given, every = self.arguments, slice(None)
        data = [given[key] for key in ("a", "b", "x") if key in given]
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in data))

        def cut(x: Array, rows: Array | slice, columns: Array | slice) -> Array:
            x = np.broadcast_to(x, (*batch, *x.shape[-2:]))
            return np.stack([x[np.unravel_index(number, batch)][rows][:, columns] for number in window.batches])

        def stretched(x: Array) -> Array:
            return np.broadcast_to(x, self.result_shape).reshape(*batch, *self.shape[1:])

        parts: dict[str, Array] = {}
        if self.kind == "matmul":
            for side, name in zip(SIDES, "ab", strict=True):
                index = (every, window.columns) if side else (window.rows, every)
                operand = as_operand(side, given[name], given.get(f"scale_{name}"))
                pieces = zip((name, f"scale_{name}"), operand, strict=True)
                parts |= {key: cut(x, *index) for key, x in pieces if x is not None}
        elif self.kind != "elementwise":
            index = (every, window.columns) if self.kind == "column" else (window.rows, every)
            parts["x"] = cut(np.atleast_2d(given["x"]), *index)
        for key in given.keys() & ({"a", "b", "x"} if self.kind == "elementwise" else {"c"}):
            parts[key] = cut(stretched(given[key]), window.rows, window.columns)
        return replace(self.changed(**parts), client=None)

    def reordered(self, device: Device, seed: int) -> Array:
        """The device's result for a part, with its sums taken in another order."""
        given = self.arguments
        if self.kind == "elementwise":
            return self.run(device)
        # Blocks of 32 stay together under scales and shared exponents, so only whole ones are moved then.
        block = 32 if "scale_dtype" in device.settings or "bfp" in str(device.settings["dtype"]) else 1
        count = self.depth // block
        moved = np.random.default_rng(seed).permutation(count) if seed else np.arange(count)[::-1]
        order = np.concatenate(
            [(moved[:, None] * block + np.arange(block)).reshape(-1), np.arange(count * block, self.depth)]
        )
        changes = {}
        for key in given.keys() & {"a", "b", "x", "gamma", "beta", "scale_a", "scale_b"}:
            step = int(device.settings["scale_block"]) if key.startswith("scale") else 1
            values = given[key].reshape(-1) if key in ("gamma", "beta") else given[key]
            axis = -2 if key in ("b", "scale_b") or self.kind == "column" else -1
            changes[key] = np.take(values, order[::step] // step, axis)
        result = self.changed(**changes).run(device)
        return result[..., np.argsort(order)] if self.kind == "program" else result

    def index(self, position: Sequence[int]) -> tuple[int, ...]:
        """A (batch, row, column) as an index into the op's own result."""
        return tuple(map(int, np.unravel_index(np.ravel_multi_index(tuple(position), self.shape), self.result_shape)))


def read_problem(
    op: str, operands: Sequence[object], device: DeviceLike, keywords: dict[str, Any]
) -> tuple[Problem, Device]:
    """The call, and its device with the defaults still open."""
    found = find_op(op)
    given = found.bind(operands, keywords)
    threads, client = keywords.pop("threads", None), keywords.pop("client", None)
    asked = lookup.device(device, **keywords)
    dtype = found.resolve(**given, device=asked).settings["dtype"]
    arrays = {key: as_array(x, key) for key, x in given.items() if key in found.operands or key.startswith("scale_")}
    problem = Problem(found, given | arrays, threads, client)
    if problem.resolve(asked).settings["dtype"] != dtype:  # a Python number has become an array, and has a say
        asked = asked.replace(dtype=dtype)
    try:
        is_empty = 0 in problem.shape or problem.depth == 0
    except ValueError as error:
        raise InputError(f"The shapes do not fit: {error}") from None
    if is_empty:
        raise InputError(f"The result has shape {problem.result_shape}, so there is nothing to analyse.")
    problem.part(problem.sample(1, 1)).run(problem.resolve(asked))  # the op's own checks come first
    return problem, asked
