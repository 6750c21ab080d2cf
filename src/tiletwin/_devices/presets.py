"""A preset: the choices that one release of a library makes for a call."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.request import Request
from tiletwin._devices.settings import one_of
from tiletwin._plugins import family_part, names_in


class Choice(NamedTuple):
    settings: Mapping[str, object]
    """Those that the user has made replace these."""
    evidence: Evidence | None = None
    """For this call, in place of the preset's own. It lists what was assumed."""


@dataclass(frozen=True)
class Preset:
    """Each is `PRESET` in a module of its family's `presets`, and goes by that module's name."""

    library: str
    release: str
    evidence: Evidence
    choose: Callable[[Any, Request], Choice]
    """Given the device with the user's settings, among which are the library's flags, and the call."""
    measured: Callable[[Any, Request], Evidence | None] | None = None
    """Given the resolved device: a comparison of this very call as a whole, which vouches for all its layers."""

    def __str__(self) -> str:
        return f"{self.library} {self.release}"


def preset_names(family: str) -> list[str]:
    return [name.replace("_cpp", ".cpp").replace("_", "-") for name in names_in(f"tiletwin._families.{family}.presets")]


def preset_setting(family: str) -> tuple[Callable[[object], str], str]:
    """The reader and the meaning of a family's `preset`."""
    names = preset_names(family)
    return one_of(*names), f"Fill in a library's choices: {', '.join(names)}."


@functools.cache
def find_preset(family: str, name: str) -> Preset:
    found: Preset = family_part(family, f"presets.{re.sub('[-.]', '_', name)}").PRESET
    return found
