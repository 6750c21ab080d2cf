"""Additions, and the products that the compiler fuses into them. Which ones it does is read from the machine code."""

from typing import NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin.triton._ir import Operation
from tiletwin.triton._maths import factors_of, fused
from tiletwin.triton._steps import Function, KernelState, Translation, Translator
from tiletwin.triton._tensors import VIEWS

UNREAD = "whether a product is fused into the addition could not be read from the compiled code"


class FusableProduct(NamedTuple):
    operation: Operation
    factors: Function
    """Of that operation's operands. They have the shape and the sign in which the product is used."""


def product_behind(source: Operation | None, state: KernelState) -> FusableProduct | None:
    """A view or a negation costs no instruction, so it hides nothing from the compiler."""
    if source is None or not state.code.options.enable_fp_fusion:
        return None
    if factors := factors_of(source, state):
        return FusableProduct(source, factors)
    is_negation = source.name == "arith.negf"
    if not (is_negation or source.name in VIEWS) or (inner := product_behind(source.sources[0], state)) is None:
        return None
    first, second = (np.negative, np.asarray) if is_negation else [VIEWS[source.name](source, state).function] * 2

    def seen(*operands: Array) -> tuple[Array, Array]:
        a, b = inner.factors(*operands)
        return first(a), second(b)

    return FusableProduct(inner.operation, seen)


def _fused_side(addition: Operation, products: dict[int, Operation], state: KernelState) -> tuple[int | None, str]:
    """The operand that is fused, if any, and the doubt. Unread cases follow LLVM's rule: fewer uses, then the first."""
    likely = min(products, key=lambda side: products[side].uses.total())
    if not state.code.is_nvidia:
        return likely if products[likely].uses.total() == 1 else None, UNREAD
    made = state.code.instructions(addition)
    absorbed = [side for side, product in products.items() if not state.code.instructions(product)]
    if made == {"ADD"}:
        return None, ""
    if addition.element in ("f16", "bf16") and not absorbed:  # plain 16-bit additions are often issued as FMAs
        return (None, "") if made and all(x.uses.total() == 1 for x in products.values()) else (likely, UNREAD)
    if made != {"FMA"}:
        return likely, UNREAD
    if len(set(products.values())) == 1:
        return likely, ""
    return (absorbed[0], "") if len(absorbed) == 1 else (likely, UNREAD)


def _addition(operation: Operation, state: KernelState) -> Translation:
    is_difference = operation.name == "arith.subf"
    found = {side: x for side, source in enumerate(operation.sources) if (x := product_behind(source, state))}
    side, doubt = _fused_side(operation, {at: x.operation for at, x in found.items()}, state) if found else (None, "")
    if side is None:
        return Translation(np.subtract if is_difference else np.add, "add", doubt)
    product = found[side]

    def compute(other: Array, *operands: Array) -> Array:
        a, b = product.factors(*operands)
        return fused(a, b, other) if not is_difference else fused(-a, b, other) if side else fused(a, b, -other)

    return Translation(compute, "fma", doubt, [operation.operands[1 - side], *product.operation.operands])


TRANSLATORS: dict[str, Translator] = dict.fromkeys(("arith.addf", "arith.subf"), _addition)
