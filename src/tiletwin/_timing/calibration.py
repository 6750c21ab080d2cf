"""Fitted parameters with their audit, and the TOML file that holds them."""

from __future__ import annotations

import functools
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import tomli_w

from tiletwin._devices.settings import word
from tiletwin._errors import DeviceError, InputError, NotModelledError, unknown
from tiletwin._timing.migration import from_version_1
from tiletwin._timing.model import CostModel, Job, Parameters

FORMAT_VERSION = 2
SHIPPED = Path(__file__).with_name("fitted.toml")
THIN_BELOW = 4
_LARGEST_FILE = 2**20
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
    transfer_error: float | None = None
    """Of this model on a timed card, when it is given another card's parameters and its own data sheet."""

    @property
    def error(self) -> float | None:
        """A few rows can be met by luck, or by the choice of where the fit starts, so they tell nothing."""
        return self.mean_error if self.rows >= THIN_BELOW else None

    def outside(self, job: Job) -> tuple[str, ...]:
        """The ways in which a job lies beyond the rows that were fitted."""
        if not self.rows:
            return (f"{job.model.name} has no timing, so it rests on published figures",)
        found = [f"no row has {trait}" for trait in job.traits if trait not in self.traits]
        for name, value in job.extents.items():
            low, high = self.extents.get(name, (1, 1))
            if not low <= value <= high:
                measured = "was not measured" if name not in self.extents else f"was measured from {low} to {high}"
                found.append(f"{name} is {value}, and {measured}")
        if job.card != self.key.card:
            found.insert(0, f"{job.card} has no timing, so this is its data sheet with {self.key.card}'s parameters")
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

    def family_of(self, job: Job) -> FittedModel:
        timed = not job.stand_in or job.edition in self._editions.get((job.card, job.model.name), {})
        return self.find(job.card if timed else str(job.stand_in), job.model, job.edition)

    def has(self, card: str, model: CostModel) -> bool:
        return (card, model.name) in self._editions

    def updated(self, families: Iterable[FittedModel], version: int) -> Calibration:
        return Calibration({**self.families, **{family.key: family for family in families}}, version)

    def changes(self) -> list[FittedModel]:
        """The families that differ from the shipped ones."""
        return [family for key, family in self.families.items() if shipped().families.get(key) != family]


def _entry(family: FittedModel) -> dict[str, object]:
    errors = {name: getattr(family, name) for name in ("mean_error", "median_error", "transfer_error")}
    return {
        "rows": family.rows,
        **{name: round(float(error), 5) for name, error in errors.items() if error is not None},
        **({"traits": family.traits, "extents": dict(family.extents)} if family.rows else {}),
        "parameters": {name: float(f"{value:.6g}") for name, value in family.parameters.items()},
    }


def to_toml(families: Iterable[FittedModel], version: int, origin: str) -> str:
    entries = {str(family.key): _entry(family) for family in families}
    return tomli_w.dumps({"format_version": FORMAT_VERSION, "version": version, "origin": origin, "family": entries})


def _family(name: str, table: Any, format_version: int, known: Mapping[Key, FittedModel] | None) -> FittedModel:
    key = Key(*name.split("/"))
    parameters = {parameter: float(value) for parameter, value in table["parameters"].items()}
    for parameter, value in parameters.items():
        if not 1e-9 <= value <= 1e12:
            raise InputError(f"{parameter} of {key} must be from 1e-9 to 1e12, not {value}.")
    if format_version == 1:
        parameters = from_version_1(key.model, parameters)
    if known is not None:
        like = next((family for other, family in known.items() if other.model == key.model), None)
        if like is None:
            raise InputError(unknown("family", name, map(str, known)))
        if parameters.keys() != like.parameters.keys():
            raise InputError(f"{key} must have exactly these parameters: {', '.join(like.parameters)}.")
    errors = [float(table[name]) if table.get("rows") else None for name in ("mean_error", "median_error")]
    errors.append(float(table["transfer_error"]) if "transfer_error" in table else None)
    if not all(error is None or 0 <= error < math.inf for error in errors):
        raise InputError(f"The errors of {key} must be finite and not negative.")
    extents = {extent: (int(low), int(high)) for extent, (low, high) in table.get("extents", {}).items()}
    rows, traits = int(table.get("rows", 0)), tuple(table.get("traits", ()))
    return FittedModel(key, parameters, rows, errors[0], errors[1], extents, traits, errors[2])


def _read(path: Path, base: Calibration | None) -> Calibration:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"A calibration may hold at most {_LARGEST_FILE} bytes.")
        table = tomllib.loads(path.read_text("utf-8-sig"))
        if table["format_version"] > FORMAT_VERSION:
            raise InputError(f"This tiletwin reads format_version {FORMAT_VERSION} at most. Upgrade tiletwin.")
        known = base.families if base else None
        families = [_family(name, entry, table["format_version"], known) for name, entry in table["family"].items()]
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
