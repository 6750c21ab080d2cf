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
    scales: tuple[Array, ...] = ()
    """Of a and of b, if the formats have them."""

    @property
    def arguments(self) -> tuple[Array, ...]:
        return self.a, self.b, self.c, *self.scales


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
    shape: tuple[int, int, int] | None = None
    """The m, n and k of the kernel behind `multiply`, if it takes no others."""


def guarded(fn: Multiply, name: str, hint: str = "") -> Multiply:
    """For someone else's code, whose failure must not look like a mismatch."""

    def multiply(a: Array, b: Array, c: Array, *scales: Array) -> object:
        try:
            return fn(a, b, c, *scales)
        except (Exception, SystemExit) as error:
            shapes = f"{a.shape}, {b.shape} and {c.shape}" + ", with scale_a and scale_b" * bool(scales)
            raise InputError(f"{name} raised {error!r} for shapes {shapes}. {hint}".strip()) from error

    return multiply


def emulation(device: Device) -> Multiply:
    def multiply(a: Array, b: Array, c: Array, scale_a: Array | None = None, scale_b: Array | None = None) -> object:
        return matmul(a, b, c, device, scale_a=scale_a, scale_b=scale_b, threads=1)

    return multiply
