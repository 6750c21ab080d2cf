"""The faults that a call could have, each with the change that it would make to the exact result."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tiletwin._analysis.diagnose.sample import Sample
from tiletwin._arrays import Array, padded
from tiletwin._errors import TiletwinError
from tiletwin._formats.cast import widen
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.mistake import Mistake
from tiletwin._ops.op_call import OpCall

_LARGEST_COPIED = 2**22
_MOST_PRODUCTS = 2**35
_SCALINGS = (0.5, 0.95, 1.05, 2)
_FACTORS = (0, 1e-3, 1e-2, 0.1, 1 / TILE, 0.5, 2, 10, TILE, 100, 1000)


class Suspicion(NamedTuple):
    pattern: str
    detail: str | None
    change: Array
    """NaN where it is not known."""
    call: OpCall | None = None
    """The call that the card would really have made, if there is one."""
    may_be_partial: bool = False
    """Whether any multiple of the change is the same kind of fault."""
    may_be_absorbed: bool = False
    """Whether a sound kernel does the same, where the change is below its last place."""


def _of_optional(label: str, name: str, x: Array) -> Iterator[Mistake]:
    detail = None if label == name else f"the operand {name}"
    yield Mistake(f"{label} left out", detail, {name: None})
    if x.dtype == bool:
        yield Mistake(f"{label} inverted", detail, {name: ~x})
        return
    x = widen(x)
    twice = "added twice" if label == "bias" else "doubled"
    for words, changed in {"halved": x / 2, twice: x * 2, "negated": -x, "multiplied in twice": x * x}.items():
        yield Mistake(f"{label} {words}", detail, {name: changed})
    yield Mistake(f"1 + {label} in place of {label}", detail, {name: x + 1})
    yield Mistake(f"1 / {label} in place of {label}", detail, {name: 1 / x})


def _of_layout(label: str, name: str, x: Array) -> Iterator[Mistake]:
    for axis in (axis for axis in range(-min(x.ndim, 3), 0) if x.shape[axis] > 1):
        along = f"along axis {axis % x.ndim}"
        for step in (1, -1):
            yield Mistake(f"{label} misaligned", f"by one place {along}", {name: np.roll(x, step, axis)})
        first = np.broadcast_to(x.take([0], axis), x.shape)
        yield Mistake(f"{label} not advanced", f"its first values are used all {along}", {name: first})
    if x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1:
        yield Mistake(f"{label} transposed", None, {name: x.swapaxes(-1, -2)})


def _of_operands(call: OpCall) -> Iterator[Mistake]:
    arrays = {name: call.arguments[name] for name in call.inputs if call.arguments[name].size <= _LARGEST_COPIED}
    addends = call.addends() if call.geometry.factors else {}
    labels = {name: "bias" if name in addends else name for name in arrays}
    for name, x in arrays.items():
        if name not in call.op.required:
            yield from _of_optional(labels[name], name, x)
        elif name not in call.geometry.factors[1:]:
            yield from (Mistake(f"{name} scaled", f"by {by}", {name: widen(x) * by}) for by in _SCALINGS)
    for name, x in arrays.items():
        yield from _of_layout(labels[name], name, x)
    for (first, x), (second, y) in combinations(arrays.items(), 2):
        if x.shape == y.shape and bool not in (x.dtype, y.dtype):
            yield Mistake("operands swapped", f"{first} and {second}", {first: y, second: x})


def _of_options(call: OpCall) -> Iterator[Mistake]:
    for name, option in call.op.options.items():
        value = call.arguments.get(name)
        others = [not value] if isinstance(value, bool) else [x for x in option.choices if value and x != value]
        yield from (Mistake(f"wrong {name}", f"{x} in place of {value}", {name: x}) for x in others)
        if isinstance(value, float):
            for x in dict.fromkeys(
                float(f"{value * factor:.6g}") for factor in (*_FACTORS, 1 / call.depth, call.depth)
            ):
                yield Mistake(f"wrong {name}", f"{x:.3g} in place of {value:.3g}", {name: x})
        elif isinstance(value, str) and name not in call.op.defaults:
            yield Mistake(f"{name} left out", None, {name: None})


def mistakes(sample: Sample) -> Iterator[Suspicion]:
    """The op's own typical ones, and those that follow from its options and operands."""
    whole, exact = sample.whole, sample.call.reference
    declared = list(whole.op.mistakes(whole.arguments)) if whole.op.mistakes else []
    found = [*declared, *(x._replace(may_be_partial=True) for x in (*_of_options(whole), *_of_operands(whole)))]
    addends = whole.addends() if whole.geometry.factors else {}
    for mistake in found[: max(_MOST_PRODUCTS // (exact.size * whole.geometry.cost), 8)]:
        arguments = {key: x for key, x in {**whole.arguments, **mistake.changes}.items() if x is not None}
        try:
            part = replace(whole, arguments=arguments).part(sample.window)
        except TiletwinError:
            continue
        result = mistake.formula(**part.op.widened(part.arguments)) if mistake.formula else part.reference
        if np.isfinite(change := result.reshape(exact.shape) - exact)[np.isfinite(exact)].all():
            is_added = not addends.keys().isdisjoint(mistake.changes)
            call = None if mistake.formula else part
            yield Suspicion(mistake.pattern, mistake.detail, change, call, mistake.may_be_partial, is_added)


def reductions(sample: Sample) -> Iterator[Suspicion]:
    """Of a kernel that reduces over the padding too, or over too little."""
    part, depth, along = sample.call, sample.call.depth, sample.call.geometry.along
    if not part.reduces or "product" in part.op.steps:
        return

    def suspicion(pattern: str, detail: str, order: Array, options: dict[str, float]) -> Suspicion:
        changed = part.along_k(order).changed(**options)
        if not along:
            return Suspicion(pattern, detail, changed.reference - part.reference, changed)
        result, axis, kept = np.full(part.shape, np.nan), " mn".index(along), order >= 0
        np.moveaxis(result, axis, 0)[order[kept]] = np.moveaxis(changed.reference, axis, 0)[kept]
        return Suspicion(pattern, detail, result - part.reference)

    scalers: list[dict[str, float]] = [{}]
    if "mean" in part.op.steps and "scaler" in part.op.options:
        scalers.append({"scaler": 1 / depth})
    positions, last = np.arange(depth), (depth - 1) // TILE * TILE
    ranges = {(0, stop): "reduction over part of the row" for stop in (depth // 2, last, depth - 8, depth - 1)}
    ranges |= dict.fromkeys([(0, TILE), (last, depth)], "reduction over one tile only")
    for scaler in scalers:
        if depth % TILE:
            detail = f"{-depth % TILE} zeros after the {depth} values"
            yield suspicion("padding included in a reduction", detail, padded(positions, 0, TILE, -1), scaler)
        for (start, stop), pattern in ranges.items():
            if 0 < stop - start < depth:
                detail = f"only positions {start} to {stop - 1} were reduced"
                yield suspicion(pattern, detail, positions[start:stop], scaler)
