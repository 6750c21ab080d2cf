"""The names of the rounding stages, which `exact=` switches off."""

import functools
from collections.abc import Mapping

from tiletwin._devices.settings import some_of, word
from tiletwin._plugins import family_names, modules_in, names_in

_STAGES = {
    "input.a": "the cast of a",
    "input.b": "the cast of b",
    "input.c": "the cast of c",
    "input.x": "the cast of x",
    "multiply.products": "the bits that the multiplier loses",
    "accumulate.align": "the alignment of terms to the largest one",
    "accumulate.round": "the accumulator's rounding",
    "spill.partial": "the storing and adding of partial sums",
    "rescale": "the scaling back of the sums",
    "output": "the rounding of the result",
}
"""Those that any op may have. Ops and kernels add their own."""


def declare_stages(meanings: Mapping[str, str]) -> None:
    for name, meaning in meanings.items():
        _STAGES.setdefault(name, meaning)


@functools.cache
def every_stage() -> Mapping[str, str]:
    modules_in("tiletwin._ops.definitions")
    for package in (f"tiletwin._families.{family}" for family in family_names()):
        if "kernels" in names_in(package):
            modules_in(f"{package}.kernels")
    return _STAGES


def read_stages(value: object) -> str:
    groups = {name.rsplit(".", cut)[0] for name in every_stage() for cut in range(3)}
    return "all" if word(value) == "true" else some_of(value, "stage", ["all", *sorted(groups)])


@functools.cache
def covers(exact: str | None, stage: str) -> bool:
    """Whether a value of `exact=` names this stage, or a group that it is in."""
    assert stage in _STAGES or stage in every_stage(), stage
    return exact is not None and any(f"{stage}.".startswith(f"{name}.") or name == "all" for name in exact.split("+"))
