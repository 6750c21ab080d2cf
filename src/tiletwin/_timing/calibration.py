"""Fitted parameters with their audit, and the TOML file that holds them."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tiletwin._devices.settings import word
from tiletwin._errors import DeviceError, InputError, NotModelledError, unknown
from tiletwin._timing.model import CostModel, Job, Parameters

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("fitted.toml")
THIN_BELOW = 4
_LARGEST_FILE = 2**20
_SAME_DIE = {"h200": "h100"}
_REVISION = re.compile(r"(?P<pre>pre)?(?P<date>\d{3,4}|\d{8})(?P<letter>[a-z]?)")
_REVISION_YEAR = "2026"

CalibrationLike: TypeAlias = "Calibration | str | os.PathLike[str] | None"


def read_revision(value: object) -> str:
    """A spreadsheet drops the leading zero of 0913."""
    match = _REVISION.fullmatch(word(value))
    if not match:
        raise DeviceError(f"Expected a date such as 0913, 0906b, pre0913 or 20270105, not {value!r}.")
    return f"{match['pre'] or ''}{match['date'].zfill(4)}{match['letter']}"


def age(edition: str) -> tuple[str, bool, str]:
    """Sorts revisions from the oldest."""
    match = _REVISION.fullmatch(edition)
    if not match:
        return "", False, ""
    return (_REVISION_YEAR + match["date"])[-8:], not match["pre"], match["letter"]


class Key(NamedTuple):
    card: str
    model: str
    edition: str

    def __str__(self) -> str:
        return "/".join(self)


@dataclass(frozen=True)
class FittedModel:
    """One model on one card, for one kernel revision or timer."""

    key: Key
    parameters: Parameters
    rows: int = 0
    mean_error: float | None = None
    """Relative, on rows that the fit did not see."""
    median_error: float | None = None
    extents: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    traits: tuple[str, ...] = ()

    def outside(self, job: Job) -> tuple[str, ...]:
        """The ways in which a job lies beyond the rows that were fitted."""
        if not self.rows:
            return (f"{job.model.name} has no timing, so it rests on instruction counts",)
        found = [f"no row has {trait}" for trait in job.traits if trait not in self.traits]
        for name, value in job.extents.items():
            low, high = self.extents.get(name, (1, 1))
            if not low <= value <= high:
                measured = "was not measured" if name not in self.extents else f"was measured from {low} to {high}"
                found.append(f"{name} is {value}, and {measured}")
        if job.card != self.key.card:
            found.append(f"{job.card} has no timing, so this is {self.key.card} with more memory bandwidth")
        return tuple(found)


@dataclass(frozen=True, eq=False)
class Calibration:
    families: Mapping[Key, FittedModel]
    version: int = 0
    """Counts the fits since the shipped parameters."""

    @functools.cached_property
    def _editions(self) -> dict[tuple[str, str], dict[str, FittedModel]]:
        found: dict[tuple[str, str], dict[str, FittedModel]] = {}
        for key in sorted(self.families, key=lambda key: age(key.edition)):
            found.setdefault(key[:2], {})[key.edition] = self.families[key]
        return found

    def find(self, card: str, model: CostModel, edition: str | None = None) -> FittedModel:
        """A revision selects the kernel as it stood on that date. The default is the newest."""
        editions = self._editions.get((card, model.name), {})
        if card in _SAME_DIE and edition not in editions:
            return self.find(_SAME_DIE[card], model, edition)
        if edition is None:
            family = next(reversed(editions.values()), None)
        elif (family := editions.get(edition)) is None and _REVISION.fullmatch(edition):
            # The oldest label, if it starts with `pre`, stands for all the time before its date.
            before = [known for known in list(editions)[:1] if known.startswith("pre")]
            before += [known for known in editions if age(known) <= age(edition)]
            family = editions[before[-1]] if before else None
        if family is None:
            raise NotModelledError(
                f"{model.name} on {card} has no timings for {edition}. Choices: {', '.join(editions)}."
            )
        return family

    def updated(self, families: Iterable[FittedModel], version: int) -> Calibration:
        return Calibration({**self.families, **{family.key: family for family in families}}, version)

    def changes(self) -> list[FittedModel]:
        """The families that differ from the shipped ones."""
        return [family for key, family in self.families.items() if shipped().families.get(key) != family]


def to_toml(families: Iterable[FittedModel], version: int, origin: str) -> str:
    lines = [f"format_version = {FORMAT_VERSION}", f"version = {version}", f"origin = {json.dumps(origin)}"]
    for family in families:
        lines += ["", f'[family."{family.key}"]', f"rows = {family.rows}"]
        if family.rows:
            extents = ", ".join(f"{name} = {list(span)}" for name, span in family.extents.items())
            lines += [f"mean_error = {family.mean_error:.5f}", f"median_error = {family.median_error:.5f}"]
            lines += [f"extents = {{ {extents} }}", f"traits = {json.dumps(family.traits)}"]
        lines += [f"parameters.{name} = {value:.6g}" for name, value in family.parameters.items()]
    return "\n".join(lines) + "\n"


def _family(name: str, table: Any, known: Mapping[Key, FittedModel] | None) -> FittedModel:
    key = Key(*name.split("/"))
    parameters = {parameter: float(value) for parameter, value in table["parameters"].items()}
    for parameter, value in parameters.items():
        if not 1e-9 <= value <= 1e12:
            raise InputError(f"{parameter} of {key} must be from 1e-9 to 1e12, not {value}.")
    if known is not None:
        card = _SAME_DIE.get(key.card, key.card)
        like = next((family for other, family in known.items() if other[:2] == (card, key.model)), None)
        if like is None:
            raise InputError(unknown("family", name, map(str, known)))
        if parameters.keys() != like.parameters.keys():
            raise InputError(f"{key} must have exactly these parameters: {', '.join(like.parameters)}.")
    errors = [float(table[name]) if table.get("rows") else None for name in ("mean_error", "median_error")]
    if not all(error is None or 0 <= error < math.inf for error in errors):
        raise InputError(f"The errors of {key} must be finite and not negative.")
    extents = {extent: (int(low), int(high)) for extent, (low, high) in table.get("extents", {}).items()}
    return FittedModel(
        key, parameters, int(table.get("rows", 0)), errors[0], errors[1], extents, tuple(table.get("traits", ()))
    )


def _read(path: Path, base: Calibration | None) -> Calibration:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"A calibration may hold at most {_LARGEST_FILE} bytes.")
        table = tomllib.loads(path.read_text("utf-8-sig"))
        if table["format_version"] > FORMAT_VERSION:
            raise InputError(f"This tiletwin reads format_version {FORMAT_VERSION} at most. Upgrade tiletwin.")
        families = [_family(name, entry, base.families if base else None) for name, entry in table["family"].items()]
        return (base or Calibration({})).updated(families, int(table["version"]))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} is not a calibration: {error} is missing.") from None
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not a calibration that `tiletwin audit --fit` wrote: {error}.") from None


@functools.cache
def shipped() -> Calibration:
    return _read(SHIPPED, None)


@functools.lru_cache(maxsize=16)
def _read_once(path: str, stamp: tuple[int, ...]) -> Calibration:
    return _read(Path(path), shipped())


def load(source: CalibrationLike) -> Calibration:
    """A file's families take the place of the shipped ones, and the rest stay."""
    if source is None or isinstance(source, Calibration):
        return source or shipped()
    try:
        status = os.stat(source)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the calibration {source}: {getattr(error, 'strerror', error)}.") from None
    return _read_once(os.fspath(source), (status.st_ino, status.st_mtime_ns, status.st_size))
