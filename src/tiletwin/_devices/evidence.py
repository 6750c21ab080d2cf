"""What a prediction rests on."""

from dataclasses import dataclass, field, replace
from typing import Literal, get_args

Basis = Literal["silicon", "simulator", "document"]
BASES: tuple[Basis, ...] = get_args(Basis)
"""Strongest first."""
Layer = Literal["unit", "kernel", "preset"]
_WORDING = {
    "silicon": "matched to silicon",
    "simulator": "matched to a simulator",
    "document": "read from a document",
}


@dataclass(frozen=True)
class Evidence:
    """What a prediction rests on: the weakest of its unit's, its kernel's and its preset's evidence."""

    basis: Basis
    source: str
    approximate: bool = False
    """The card's bits may differ, because they depend on a library's kernel that is not modelled."""
    weak_link: Layer = field(default="unit", compare=False)
    """The layer that `basis` and `source` speak of."""
    assumed: tuple[str, ...] = field(default=(), compare=False)
    """The library's choices that could not be known, and what was taken for each."""

    def __str__(self) -> str:
        parts = ["approximate"] * self.approximate + [f"{_WORDING[self.basis]} ({self.source})"]
        parts += [f"the weak link is the {self.weak_link}"] * (self.weak_link != "unit")
        return "; ".join([*parts, *(f"assumed: {choice}" for choice in self.assumed)])


COUNTERFACTUAL = Evidence("document", "a counterfactual, which no card computes")


def weakest(unit: Evidence | None, kernel: Evidence | None = None, preset: Evidence | None = None) -> Evidence:
    """None is a layer that has no say in the bits. Of equally weak layers, the lowest is named.

    But a preset that calls a result approximate is always named, since it knows which kernel is missing.
    """
    given: dict[Layer, Evidence | None] = {"unit": unit, "kernel": kernel, "preset": preset}
    layers = {name: evidence for name, evidence in given.items() if evidence}
    weak_link = max(layers, key=lambda name: (layers[name].approximate, BASES.index(layers[name].basis)))
    weak_link = "preset" if preset and preset.approximate else weak_link
    basis = max((evidence.basis for evidence in layers.values()), key=BASES.index)
    assumed = dict.fromkeys(choice for evidence in layers.values() for choice in evidence.assumed)
    return replace(layers[weak_link], basis=basis, weak_link=weak_link, assumed=tuple(assumed))
