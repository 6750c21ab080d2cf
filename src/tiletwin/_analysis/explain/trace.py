"""Follows one output through an op's stages."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tiletwin._analysis.problem import Problem
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._errors import InputError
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


def _observe(problem: Problem, device: Device) -> list[_Note]:
    notes: list[_Note] = []
    with observing(lambda stage, values, k: notes.append((stage, values.copy(), k))):
        replace(problem, threads=1).run(device)
    return notes


def stages_of(problem: Problem, device: Device) -> list[str]:
    """The op's stages on this device, in the order in which they first act."""
    return list(dict.fromkeys(stage for stage, *_ in _observe(problem.part(problem.sample(1, 1)), device)))


def _position(problem: Problem, element: Sequence[int]) -> tuple[int, ...]:
    try:
        flat = np.ravel_multi_index(tuple(map(operator.index, element)), problem.result_shape)
    except (TypeError, ValueError):
        raise InputError(f"{element!r} is not an element of a result of shape {problem.result_shape}.") from None
    return tuple(map(int, np.unravel_index(flat, problem.shape)))


def trace(problem: Problem, device: Device, element: Sequence[int]) -> tuple[TraceStep, ...]:
    batch, row, column = _position(problem, element)
    window = problem.window([batch], [row], [column])
    lane = window.columns.tolist().index(column)
    notes = _observe(problem.part(window), device)

    def along_k(stage: str, index: tuple[int | slice, ...]) -> Array:
        return np.concatenate([values[index] for name, values, _ in notes if name == stage])

    if problem.kind == "matmul":
        a, b = along_k("input.a", (0, 0)), along_k("input.b", (0, slice(None), lane))
    steps = []
    for (stage, values, k), following in zip(notes, [*notes[1:], None], strict=True):
        if problem.kind == "matmul" and stage in ("input.a", "input.b"):
            continue
        if following and stage.startswith(("multiply", "accumulate.align")) and following[0].startswith("accumulate"):
            continue  # these act inside one instruction, whose result the next note has
        value = float(values.reshape(-1)[lane if values.size > 1 else 0])
        step = TraceStep(stage, value, hex_word(value))
        if k:
            operands = {"a": tuple(map(hex_word, a[k].tolist())), "b": tuple(map(hex_word, b[k].tolist()))}
            step = replace(step, k=(k.start, min(k.stop, problem.depth)), **operands)  # type: ignore[arg-type]
        steps.append(step)
    return tuple(steps)
