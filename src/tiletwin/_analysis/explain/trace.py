"""Follows one output through an op's stages."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._errors import InputError, NotModelledError
from tiletwin._ops.geometry import Geometry
from tiletwin._ops.op_call import OpCall
from tiletwin._ops.stages import observing
from tiletwin._records import Record
from tiletwin._scoring.wording import hex_word

_Note = tuple[str, Array, slice | None]


@dataclass(frozen=True)
class TraceStep(Record):
    stage: str
    value: float
    bits: str
    k: tuple[int, int] | None = None
    """For a step of a matmul, its first k and the one after its last. `a` and `b` are then its operands' bits."""
    a: tuple[str, ...] = ()
    b: tuple[str, ...] = ()

    def _rows(self) -> list[tuple[str, str]]:
        operands = [(f"{name}[{self.k[0]}:{self.k[1]}]", " ".join(getattr(self, name))) for name in "ab" if self.k]
        return [*operands, (self.stage, f"{self.bits}  {self.value:.9g}")]


def _observe(call: OpCall, device: Device) -> list[_Note]:
    notes: list[_Note] = []
    with observing(lambda stage, values, k: notes.append((stage, values.copy(), k))):
        replace(call, threads=1).run(device)
    return notes


def stages_of(call: OpCall, device: Device) -> list[str]:
    """The op's stages on this device, in the order in which they first act."""
    return list(dict.fromkeys(stage for stage, *_ in _observe(call.part(call.sample(1, 1)), device)))


def _position(call: OpCall, element: Sequence[int]) -> tuple[int, ...]:
    try:
        flat = np.ravel_multi_index(tuple(map(operator.index, element)), call.result_shape)
    except (TypeError, ValueError):
        raise InputError(f"{element!r} is not an element of a result of shape {call.result_shape}.") from None
    return tuple(map(int, np.unravel_index(flat, call.shape)))


def _at(values: Array, place: tuple[int, int], geometry: Geometry) -> float:
    """Of a stage's values, the one that belongs to this output."""
    line, lane = place[::-1] if geometry.along == "m" else place  # such a reduction runs on the transpose
    rows = values.reshape(-1, values.shape[-1]) if geometry.along else values.reshape(1, -1)
    return float(rows[line if len(rows) > 1 else 0, lane if rows.shape[1] > 1 else 0])


def trace(call: OpCall, device: Device, element: Sequence[int]) -> tuple[TraceStep, ...]:
    if call.geometry.whole == "mn":
        raise NotModelledError(f"An output of {call.op.name} has no single path to trace. Trace the ops it is made of.")
    batch, row, column = _position(call, element)
    window = call.window([batch], [row], [column])
    place = window.rows.tolist().index(row), window.columns.tolist().index(column)
    notes = _observe(call.part(window), device)

    def along_k(stage: str, index: tuple[int | slice, ...]) -> Array:
        return np.concatenate([values[index] for name, values, _ in notes if name == stage])

    is_product = bool(call.geometry.factors)
    if is_product:
        a, b = along_k("input.a", (0, 0)), along_k("input.b", (0, slice(None), place[1]))
    steps = []
    for (stage, values, k), following in zip(notes, [*notes[1:], None], strict=True):
        if is_product and stage in ("input.a", "input.b"):
            continue
        if following and stage.startswith(("multiply", "accumulate.align")) and following[0].startswith("accumulate"):
            continue  # these act inside one instruction, whose result the next note has
        value = _at(values, place, call.geometry)
        step = TraceStep(stage, value, hex_word(value))
        if k:
            operands = {"a": tuple(map(hex_word, a[k].tolist())), "b": tuple(map(hex_word, b[k].tolist()))}
            step = replace(step, k=(k.start, min(k.stop, call.depth)), **operands)  # type: ignore[arg-type]
        steps.append(step)
    return tuple(steps)
