"""Every op by name, for the tools that work on any of them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._devices.settings import word
from tiletwin._errors import InputError, unknown
from tiletwin._plugins import modules_in

if TYPE_CHECKING:
    from tiletwin._ops.op import Op

_declared: dict[str, Op] = {}


def add(op: Op) -> Op:
    _declared[op.name] = op
    return op


@functools.cache
def every_op() -> dict[str, Op]:
    modules_in("tiletwin._ops.definitions")
    return _declared


def find_op(name: object) -> Op:
    found = every_op().get(word(name).replace("-", "_"))
    if found is None:
        raise InputError(unknown("op", name, sorted(every_op())))
    return found


def resolve(op: str, *operands: object, device: DeviceLike, **keywords: object) -> Device:
    """The device on which this call would run, with every default filled in. It has the op's `evidence`.

    `op` is a name such as "matmul". `operands` and `keywords` are as for that op's own function: its options, and
    settings of the device. Nothing is computed.
    """
    found = find_op(op)
    arguments = found.read(found.bind(operands, keywords))
    found.geometry(arguments)
    return found.resolve(lookup.device(device, **keywords), arguments)
