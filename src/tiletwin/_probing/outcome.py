"""What fitting or recognising a unit comes to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from textwrap import indent
from typing import NamedTuple

from tiletwin._devices.base import Device
from tiletwin._devices.settings import Setting
from tiletwin._probing import questions
from tiletwin._probing.dots import Answers, BlackBox, Dot, Example, same_value
from tiletwin._records import Record
from tiletwin._units.matrix.unit import Unit


@dataclass(frozen=True)
class Caveat(Record):
    """A kind of input on which a device that otherwise fits is not known to give the target's bits."""

    about: str
    example: Example | None

    def __str__(self) -> str:
        if self.example is None:
            return f"The device was not checked on {self.about}."
        return f"The device differs on {self.about}.\n{indent(str(self.example), '  ')}"


class UnitFit(NamedTuple):
    device: Device
    """If there is a counter-example, it is only the closest."""
    unit: Unit | None = None
    """If the device fits, and a device file can describe it."""
    features: Mapping[str, Setting | None] | None = None
    checked: int = 0
    caveats: tuple[Caveat, ...] = ()
    counter_example: Example | None = None
    known: tuple[Device, ...] = ()


def optional_answers(box: BlackBox, kinds: Mapping[str, list[Dot]]) -> tuple[Answers, list[Caveat]]:
    """A model in exact fractions, say, has no answer to some kinds of question."""
    answers: Answers = {}
    refused = []
    for about, dots in kinds.items():
        try:
            answers |= box.answers(dots)
        except Exception as error:
            refused.append(Caveat(f"{about}, on which the target raised {error!r}", None))
    return answers, refused


def extremes_of(box: BlackBox) -> tuple[Answers, list[Caveat]]:
    kinds = {"overflow": questions.overflows(box.formats), "infinities and NaN": questions.non_finite(box.formats)}
    return optional_answers(box, kinds)


def kind_of_difference(dot: Dot, target: float, model: float, is_extreme: bool) -> str:
    if not all(map(math.isfinite, (*dot.a, *dot.b, dot.c, *dot.scale_a, *dot.scale_b))):
        return "infinities and NaN"
    return "the sign of zero" if same_value(target, model) else "overflow" if is_extreme else "ordinary numbers"
