"""What the devices of every family have in common."""

from __future__ import annotations

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import ClassVar, Self

from tiletwin._devices.card import GpuCard
from tiletwin._devices.evidence import COUNTERFACTUAL, Evidence, weakest
from tiletwin._devices.presets import Preset, find_preset
from tiletwin._devices.settings import Reader, Setting, spell
from tiletwin._errors import DeviceError, unknown


@dataclass(frozen=True)
class Chip:
    name: str
    vendor: str
    products: tuple[str, ...]
    """Other names that select this chip."""
    aliases: tuple[tuple[str, str], ...] = field(default=(), kw_only=True, compare=False)
    """Further spellings, each with the name that it stands for."""

    def of_product(self, name: str) -> Self:
        """The chip as one of its products has it."""
        return self


@dataclass(frozen=True, repr=False)
class Device(ABC):
    """A chip and its settings. Make one with `tiletwin.device`.

    Each setting is an attribute, which is None while the choice is left to the chip and the data.
    """

    _family: ClassVar[str]
    """The package in `_families` that models it."""
    name: str
    """The product, the architecture or the device file that was asked for."""
    _chip: Chip
    _definition: str = field(default="", kw_only=True)
    """For a `custom` device, the settings that describe its unit."""
    _op_evidence: Evidence | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        self._set(self.settings)

    def _set(self, settings: Mapping[str, object]) -> None:
        for key, read in readers(type(self)).items():
            if key in settings:
                try:
                    object.__setattr__(self, key, None if settings[key] is None else read(settings[key]))
                except DeviceError as error:
                    raise type(error)(f"{key}: {error}") from None
        self._check()

    @property
    def architecture(self) -> str:
        return self._chip.name

    @property
    def settings(self) -> dict[str, Setting]:
        """The settings that have been made."""
        return {key: value for key in readers(type(self)) if (value := getattr(self, key)) is not None}

    @property
    def evidence(self) -> Evidence:
        """What a matmul on this device rests on. A device from `tiletwin.resolve` speaks of that op instead."""
        if self._is_counterfactual():
            return COUNTERFACTUAL
        if self._op_evidence:
            return self._op_evidence
        library = self._preset.evidence if self._preset else None
        return weakest(self._unit_evidence(), self._schedule_evidence(), library)

    @property
    def _preset(self) -> Preset | None:
        name = getattr(self, "preset", None)
        return find_preset(self._family, name) if name else None

    @property
    def _card(self) -> GpuCard | None:
        """None if it is no NVIDIA or AMD GPU."""
        return None

    @property
    def _cuda_threads(self) -> int | None:
        """How many it holds at once, which decides where CUDA's random numbers go. None if it is no CUDA card."""
        return None

    def _is_counterfactual(self) -> bool:
        return getattr(self, "exact", None) is not None

    @abstractmethod
    def _unit_evidence(self) -> Evidence:
        """Of the matrix unit."""

    def _schedule_evidence(self) -> Evidence | None:
        """Of what a matmul does around the instruction, if it does more than chain it along K."""
        return None

    def _resting_on(self, evidence: Evidence | None) -> Self:
        changed = copy.copy(self)  # dataclasses.replace would read every setting again, and searches make thousands
        object.__setattr__(changed, "_op_evidence", evidence)
        return changed

    def replace(self, **settings: object) -> Self:
        """A copy with other settings. None restores a default."""
        if not settings:
            return self
        known = readers(type(self))
        for key in settings.keys() - known.keys():
            raise DeviceError(unknown(f"{self.architecture} setting", key, known))
        changed = self._resting_on(None)
        changed._set(settings)
        return changed

    def _check(self) -> None:  # noqa: B027  (not every family has something to check)
        """Raise unless the settings fit the chip and each other."""

    def _rows(self) -> list[tuple[str, object]]:
        """How a table names the device of a result."""
        return [("device", self), ("evidence", self.evidence)]

    def __str__(self) -> str:
        listed = ",".join(filter(None, (self._definition, spell(self.settings))))
        return f"{self.name}:{listed}" if listed else self.name

    def __repr__(self) -> str:
        return f"tiletwin.device({str(self)!r})"


@functools.cache
def readers(kind: type[Device]) -> dict[str, Reader]:
    return {item.name: item.metadata["read"] for item in fields(kind) if item.metadata}


def meanings(kind: type[Device]) -> dict[str, str]:
    return {item.name: item.metadata["meaning"] for item in fields(kind) if item.metadata}
