"""Loads, stores and atomics, through pointers and through tensor descriptors."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import TF32
from tiletwin.triton._ir import FLOATS, Operation, types_in
from tiletwin.triton._memory import CardMemory
from tiletwin.triton._steps import Function, KernelState, Translation, Translator
from tiletwin.triton._tensors import unsigned

_ANY_ORDER = "programs add in the order of their ids, and on the card in any order"
_UPDATES: dict[str, Function] = {
    **dict.fromkeys(("add", "fadd"), np.add),
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "max": np.maximum, "min": np.minimum},
    "umax": lambda old, new: np.where(unsigned(new) > unsigned(old), new, old),
    "umin": lambda old, new: np.where(unsigned(new) < unsigned(old), new, old),
    "exch": lambda old, new: new,
}


def _updated(memory: CardMemory, update: Function, pointers: Array, mask: Any, *operands: Array) -> Array:
    """The old values. Elements that share an address take turns."""
    addresses, flat = np.ravel(pointers), [np.ravel(x) for x in operands]
    before, waiting = np.zeros_like(flat[0]), np.flatnonzero(np.broadcast_to(mask, np.shape(pointers)))
    while waiting.size:
        _, firsts = np.unique(addresses[waiting], return_index=True)
        turn, waiting = waiting[firsts], np.delete(waiting, firsts)
        before[turn] = memory.load(before.dtype, addresses[turn])
        memory.store(addresses[turn], update(before[turn], *(x[turn] for x in flat)))
    return before.reshape(np.shape(pointers))


def _offset(operation: Operation, state: KernelState) -> Translation:
    size = np.int64(operation.pointee.itemsize)
    return Translation(lambda pointers, offsets: pointers + offsets * size)


def _load(operation: Operation, state: KernelState) -> Translation:
    dtype = operation.pointee
    return Translation(lambda *operands: state.memory.load(dtype, *operands), "load")


def _atomic(operation: Operation, state: KernelState) -> Translation:
    update = _UPDATES[operation.keyword]
    return Translation(
        lambda pointers, values, mask=True: _updated(state.memory, update, pointers, mask, values),
        "atomic",
        _ANY_ORDER * (operation.keyword == "fadd"),
    )


def _swap(operation: Operation, state: KernelState) -> Translation:
    def swapped(old: Array, expected: Array, new: Array) -> Array:
        return np.where(unsigned(old) == unsigned(expected), new, old)

    return Translation(lambda pointers, *values: _updated(state.memory, swapped, pointers, True, *values), "atomic")


def _assert(operation: Operation, state: KernelState) -> Translation:
    def check(condition: Array) -> None:
        if not np.all(condition):
            raise InputError("device_assert failed: " + re.findall(r'"(.*)"', operation.text)[0])

    return Translation(check)


class TileDescriptor(NamedTuple):
    base: int
    shape: Sequence[int]
    strides: Sequence[int]
    pads_with_nan: bool
    rounds_to_tf32: bool = False

    def pointers(self, size: int, indices: Sequence[Array]) -> tuple[Array, Array]:
        """And their mask, for these indices along each axis."""
        pointers, mask = np.array(self.base), np.array(True)
        for along, extent, stride in zip(np.ix_(*indices), self.shape, self.strides, strict=True):
            pointers, mask = pointers + along * np.int64(stride) * size, mask & (along >= 0) & (along < extent)
        return pointers, mask


def _described(operation: Operation, state: KernelState) -> Translation:
    is_nan = "nan" in operation.attribute("padding") or operation.attribute("padding") == "2"
    rank = len(operation.operands) // 2
    return Translation(lambda base, *sizes: TileDescriptor(base, sizes[:rank], sizes[rank:], is_nan))


def _through_descriptor(operation: Operation, state: KernelState) -> Translation:
    """A gather or a scatter has an array of rows in place of the first offset."""
    block, dtype, shape = types_in(operation.text.replace("<tensor<", "<"))[0][0], operation.dtype, operation.shape
    update = _UPDATES[operation.keyword] if operation.name.endswith("reduce") else None

    def access(tiles: TileDescriptor, *operands: Array) -> Array | None:
        indices = [at if np.ndim(at) else at + np.arange(extent) for at, extent in zip(operands, block, strict=False)]
        pointers, mask = (x.reshape(shape) for x in tiles.pointers(dtype.itemsize, indices))
        if operation.results:
            values = state.memory.load(dtype, pointers, mask, np.nan if tiles.pads_with_nan else 0)
            return cast(values, TF32) if tiles.rounds_to_tf32 and dtype == np.float32 else values
        if update:
            return _updated(state.memory, update, pointers, mask, operands[-1])
        state.memory.store(pointers, operands[-1], mask)
        return None

    is_summed = update is np.add and operation.element in FLOATS
    return Translation(access, "load" if operation.results else "store", _ANY_ORDER * is_summed)


def _store(state: KernelState, *operands: Array) -> None:
    state.memory.store(*operands)


TRANSLATORS: dict[str, Translator] = {
    "tt.addptr": _offset,
    "tt.load": _load,
    "tt.store": lambda operation, state: Translation(functools.partial(_store, state), "store"),
    "tt.atomic_rmw": _atomic,
    "tt.atomic_cas": _swap,
    "tt.assert": _assert,
    "tt.make_tensor_descriptor": _described,
    **{f"tt.descriptor_{kind}": _through_descriptor for kind in ("load", "store", "gather", "scatter", "reduce")},
}
