"""Holds each family's estimates against its measured timings, and refits them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import TiletwinError
from tiletwin._plots import plotting
from tiletwin._records import Record
from tiletwin._timing.calibration import Calibration, FittedModel, Key
from tiletwin._timing.cases import Case, Unpriced
from tiletwin._timing.fitting import fit_family

_WORST_ROWS = 3
_STALE_FACTOR = 2
_STALE_FLOOR = 0.02
_STALE_CEILING = 0.25
_ERROR_IF_UNTIMED = 0.05


@dataclass(frozen=True)
class Miss(Record):
    line: int
    case: str
    measured_cycles: float
    predicted_cycles: float
    error: float


@dataclass(frozen=True)
class FamilyAudit(Record):
    """Errors are relative to the measured time, and positive where the estimate is too long."""

    family: str
    rows: int
    mean_error: float
    median_error: float
    bias: float
    audited_error: float | None
    """What the calibration records for itself."""
    rows_outside: int
    rows_unexplained: int
    stale: bool
    worst: tuple[Miss, ...]
    _seconds: tuple[Array, Array] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Refit(Record):
    family: str
    rows: int
    error_before: float
    error_after: float | None
    """Under cross-validation."""


def _is_stale(family: FittedModel, errors: Array) -> bool:
    usual = _ERROR_IF_UNTIMED if family.median_error is None else family.median_error
    limit = min(max(_STALE_FACTOR * usual, _STALE_FLOOR), _STALE_CEILING)
    # The mean is asked too, since a rewrite may change only one of a kernel's loops.
    mean_limit = max(_STALE_FACTOR * (family.mean_error or usual), 2 * limit)
    return bool(len(errors) and (np.median(np.abs(errors)) > limit or np.abs(errors).mean() > mean_limit))


def _predicted(family: FittedModel, cases: Sequence[Case]) -> Array:
    return cases[0].job.model.totals([case.job.shape for case in cases])(family.parameters)


def _audit_family(name: Key, family: FittedModel, cases: Sequence[Case]) -> FamilyAudit:
    measured, predicted = np.array([case.cycles for case in cases]), _predicted(family, cases)
    errors = predicted / measured - 1
    unexplained = np.array([case.job.unexplained for case in cases])
    worst = np.argsort(-np.abs(errors), kind="stable")[:_WORST_ROWS]
    return FamilyAudit(
        family=str(name),
        rows=len(cases),
        mean_error=float(np.abs(errors).mean()),
        median_error=float(np.median(np.abs(errors))),
        bias=float(errors.mean()),
        audited_error=family.error,
        rows_outside=sum(bool(family.outside(case.job)) for case in cases),
        rows_unexplained=int(unexplained.sum()),
        stale=_is_stale(family, errors[~unexplained]),
        worst=tuple(Miss(cases[i].line, cases[i].label, cases[i].cycles, predicted[i], errors[i]) for i in worst),
        _seconds=(measured / cases[0].job.hertz, predicted / cases[0].job.hertz),
    )


Groups = dict[Key, tuple[FittedModel, list[Case]]]


def group(cases: Sequence[Case], calibration: Calibration) -> tuple[Groups, list[Unpriced]]:
    """The cases by their own card and revision, each with the family that prices them now."""
    groups: Groups = {}
    unpriced = []
    for case in cases:
        job = case.job
        try:
            family = calibration.family_of(job)
        except TiletwinError as error:
            unpriced.append(Unpriced(case.line, str(error)))
            continue
        key = Key(job.card, job.model.name, job.edition or family.key.edition)
        groups.setdefault(key, (family, []))[1].append(case)
    return dict(sorted(groups.items())), unpriced


def audit_families(groups: Groups) -> list[FamilyAudit]:
    return [_audit_family(key, family, cases) for key, (family, cases) in groups.items()]


def refit(groups: Groups, progress: Callable[[float], None]) -> tuple[list[FittedModel], list[Refit]]:
    """Each fit starts from the parameters in use, so those that the rows do not bear on stay as they are."""
    families, reports = [], []
    for key, (family, cases) in groups.items():
        measured = np.array([case.cycles for case in cases])
        fitted, _ = fit_family(key, [case.job for case in cases], measured, family.parameters)
        before = float(np.abs(_predicted(family, cases) / measured - 1).mean())
        families.append(fitted)
        reports.append(Refit(str(key), len(cases), before, fitted.mean_error))
        progress(len(families) / len(groups))
    return families, reports


def plot(families: Sequence[FamilyAudit], path: Path) -> None:
    with plotting(path, (9, 6)) as figure:
        axes = figure.subplots()
        for index, family in enumerate(families):
            label = f"{family.family}: {family.mean_error:.1%}" + ", stale" * family.stale
            crowded = family.rows > 200
            style = {"markersize": 2 if crowded else 5, "alpha": 0.7, "rasterized": crowded}
            axes.loglog(*family._seconds, "os^Dv"[index // 10 % 5], label=label, **style)
        times = np.concatenate([times for family in families for times in family._seconds])
        axes.loglog(*[[times.min(), times.max()]] * 2, color="grey", linewidth=0.8, zorder=0)
        # The default labels of a log axis are mathtext, which `plotting` turns off.
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.set(xlabel="measured seconds", ylabel="predicted seconds")
        figure.legend(loc="outside right upper", fontsize="x-small", title="mean error")
