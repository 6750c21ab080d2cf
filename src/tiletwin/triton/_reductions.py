"""`tl.sum` and the other reductions, in the order of their layout, and scans."""

import functools
from collections.abc import Sequence

import numpy as np

from tiletwin._arrays import Array
from tiletwin.triton._compiler import RELEASES
from tiletwin.triton._contraction import UNREAD, product_behind
from tiletwin.triton._ir import FLOATS, Operation, types_in
from tiletwin.triton._layouts import holders
from tiletwin.triton._maths import fused
from tiletwin.triton._steps import Function, KernelState, Translation, Translator

_ROUNDING = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.", "tt.extern", "tt.call")
_PACKED_FROM = {"f16": 90, "bf16": 90, "f32": 100}
"""The compute capability from which a thread combines two elements with one instruction."""


def _steps(operation: Operation) -> list[str]:
    return [inner.name for inner in operation.walk()][:-1]


def _rounds(operation: Operation) -> bool:
    return any(name.startswith(_ROUNDING) for name in _steps(operation))


def _distances(operation: Operation, state: KernelState) -> tuple[list[int], list[int]] | None:
    """Between the elements that are combined at each step: within a thread, then between threads."""
    code, (shape, element) = state.code, types_in(operation.text.partition("}) : ")[2])[0]
    written = f"(tensor<{'x'.join(map(str, shape))}x{element}, "
    layouts = {line.partition(written)[2] for line in code.on_gpu(operation) if line.startswith("})")}
    if not code.is_nvidia or code.options.num_ctas > 1 or not layouts or "" in layouts:
        return None
    found = [holders(layout, shape, int(operation.attribute("axis"))) for layout in layouts]
    if found[0] is None or found.count(found[0]) < len(found):
        return None
    own, shared, is_paired = found[0]
    is_packed = is_paired and RELEASES[code.release] == "tree" and code.target.arch >= _PACKED_FROM.get(element, 1000)
    return own[1:] + own[:1] if is_packed else own, shared


def _folded(combine: Function, values: Sequence[Array], chain: int) -> Sequence[Array]:
    """Along the first axis: runs of `chain` in order, and then neighbours in pairs."""
    while len(values[0]) > 1:
        total = [x[::chain] for x in values]
        for at in range(1, chain):
            total = combine(*total, *(x[at::chain] for x in values))
        values, chain = np.broadcast_arrays(*total, values[0][::chain])[:-1], 2
    return [x[0] for x in values]


def _reduce(operation: Operation, state: KernelState) -> Translation:
    axis, combine = int(operation.attribute("axis")), state.body(operation.regions[0])
    length = types_in(operation.text.partition("}) : ")[2])[0][0][axis]
    is_sum, doubt = _steps(operation) == ["arith.addf"], ""
    own: list[int] = []
    shared = [1 << bit for bit in range(length.bit_length() - 1)]
    if _rounds(operation) and length > 1:
        if distances := _distances(operation, state):
            own, shared = distances
        if not distances:
            doubt = "its layout could not be read, so neighbours are combined in pairs"
        elif not is_sum:
            doubt = "lanes may disagree about the result of a reduction that is not a sum"
    order = functools.reduce(lambda found, step: np.concatenate([found, found + step]), own + shared, np.array([0]))
    chain = 1 << len(own) if own and RELEASES[state.code.release] == "chain" else 2

    def arranged(x: Array) -> Array:
        return np.moveaxis(x, axis, 0).take(order, 0)

    def reduce(*operands: Array) -> Sequence[Array] | Array:
        results = _folded(combine, list(map(arranged, operands)), chain)
        return results if len(results) > 1 else results[0]

    product = product_behind(operation.sources[0], state) if is_sum and length > 1 else None
    if product and not doubt and "FMA" in state.code.instructions(operation):

        def sum_of_products(*operands: Array) -> Array:
            a, b = map(arranged, product.factors(*operands))
            total = fused(a[::chain], b[::chain], a[1::chain] * b[1::chain])
            for at in range(2, chain):
                total = fused(a[at::chain], b[at::chain], total)
            return _folded(combine, [total], 2)[0]

        # With one element each, a lane fuses its own product and is sent the other's, so lanes may disagree.
        return Translation(sum_of_products, "sum", UNREAD * (not own), product.operation.operands)
    return Translation(reduce, "sum" if is_sum else "reduce" * (operation.element in FLOATS), doubt)


def _scan(operation: Operation, state: KernelState) -> Translation:
    axis, combine = int(operation.attribute("axis")), state.body(operation.regions[0])
    direction = -1 if operation.attribute("reverse") == "true" else 1

    def scan(*operands: Array) -> Sequence[Array] | Array:
        values = [np.moveaxis(x, axis, 0)[::direction].copy() for x in operands]
        for step in (1 << bit for bit in range(len(values[0]).bit_length() - 1)):
            combined = list(map(np.array, combine(*(x[:-step] for x in values), *(x[step:] for x in values))))
            for x, new in zip(values, combined, strict=True):
                x[step:] = new
        results = [np.moveaxis(x[::direction], 0, axis) for x in values]
        return results if len(results) > 1 else results[0]

    return Translation(scan, "scan", "the card's order of a scan is not modelled" * _rounds(operation))


TRANSLATORS: dict[str, Translator] = {"tt.reduce": _reduce, "tt.scan": _scan}
