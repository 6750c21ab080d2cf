"""What every target comes down to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.evidence import Basis
from tiletwin._errors import InputError
from tiletwin._ops.definitions.matmul import matmul
from tiletwin._probing.dots import Formats, Multiply


class Call(NamedTuple):
    case: str
    """The kind of edge case, or nothing for one of the fit's questions."""
    a: Array
    b: Array
    c: Array
    d: Array | None = None


@dataclass(frozen=True)
class Target:
    name: str
    formats: Formats
    multiply: Multiply
    basis: Basis = "simulator"
    """What a device that is fitted to it rests on."""
    model: str | Device | None = None
    """The device that should give the same bits, where that is known."""
    takes_c: bool = True
    """Whether c reaches the unit's accumulator. Libraries add it afterwards."""
    with_fp16_results: Callable[[], Multiply] | None = None
    recorded: list[Call] | None = None
    """The only calls that it can answer."""


def guarded(fn: Multiply, name: str) -> Multiply:
    """For someone else's code, whose failure must not look like a mismatch."""

    def multiply(a: Array, b: Array, c: Array) -> object:
        try:
            return fn(a, b, c)
        except (Exception, SystemExit) as error:
            raise InputError(f"{name} raised {error!r} for shapes {a.shape}, {b.shape} and {c.shape}.") from error

    return multiply


def emulation(device: Device) -> Multiply:
    return lambda a, b, c: matmul(a, b, c, device, threads=1)
