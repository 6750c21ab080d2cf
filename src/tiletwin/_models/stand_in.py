"""Finds the frontend that lets an unmodified program take an emulated device for its card."""

import importlib
from contextlib import AbstractContextManager
from typing import Any, Protocol

from tiletwin._devices import lookup
from tiletwin._errors import NotModelledError
from tiletwin._models.report import RunReport
from tiletwin._plugins import family_part


class Reporting(Protocol):
    def report(self) -> RunReport: ...


class StandIn(Protocol):
    """The module that a family's `STAND_IN` names."""

    PYTEST_PLUGINS: tuple[str, ...]
    """The modules that hold the fixtures which its library's tests expect."""

    def stand_in(self, device: lookup.DeviceLike, **options: Any) -> AbstractContextManager[Reporting]:
        """`options` are a `Ledger`'s: `overrides`, `save`, `save_to` and `threads`."""


def stand_in_for(device: lookup.DeviceLike) -> StandIn:
    found = lookup.device(device)
    if (module := getattr(family_part(found._family, "family"), "STAND_IN", None)) is None:
        raise NotModelledError(f"Running an unmodified program is not modelled for {found.name}.")
    return importlib.import_module(module)
