"""`tiletwin.audit`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from tiletwin._devices import lookup
from tiletwin._errors import InputError
from tiletwin._files.atomic import replacing, require_writable
from tiletwin._parallel import Progress
from tiletwin._plots import require_plottable
from tiletwin._records import Record
from tiletwin._tables import Block, Table
from tiletwin._timing import family_audit
from tiletwin._timing.calibration import CalibrationLike, load, to_toml
from tiletwin._timing.cases import Unpriced, ignored_columns, read_cases, select, with_overrides, with_workload
from tiletwin._timing.family_audit import FamilyAudit, Refit
from tiletwin._timing.gpu import measuring
from tiletwin._timing.model import percent
from tiletwin._timing.table import read_table

OptionalPath: TypeAlias = str | os.PathLike[str] | None


def _by_reason(rows: Sequence[Unpriced]) -> list[str]:
    lines: dict[str, list[str]] = {}
    for row in rows:
        lines.setdefault(row.reason, []).append(str(row.line))
    return [f"{reason} (line{'s' * (len(found) > 1)} {', '.join(found)})" for reason, found in lines.items()]


@dataclass(frozen=True)
class Audit(Record):
    """The estimates against a table of timings. Errors are relative to the measured time."""

    families: tuple[FamilyAudit, ...]
    """Each has `family`, `rows`, `mean_error`, `median_error`, `bias`, `audited_error`, `stale` and `worst` rows."""
    stale: tuple[str, ...]
    unpriced: tuple[Unpriced, ...]
    wrong_results: tuple[Unpriced, ...]
    """Measured GEMMs whose result was not the product."""
    ignored_columns: tuple[str, ...]
    fit: tuple[Refit, ...] = ()
    _saved: str = ""

    def _tables(self) -> list[Block]:
        summary = [
            (
                *(f.family, f.rows, f.rows_outside, percent(f.mean_error), percent(f.median_error)),
                *(f"{f.bias:+.1%}", percent(f.audited_error), "STALE" * f.stale),
            )
            for f in self.families
        ]
        worst = [
            (f.family, x.line, x.case, f"{x.measured_cycles:,.0f}", f"{x.predicted_cycles:,.0f}", f"{x.error:+.1%}")
            for f in self.families
            for x in f.worst
        ]
        gaps = [f"{f.family}: {f.rows_unexplained} row(s)" for f in self.families if f.rows_unexplained]
        lists = {
            "Stale, so refit them with --fit": self.stale,
            "In the known softmax gap, so neither fitted nor called stale": gaps,
            "Not priced": _by_reason(self.unpriced),
            "Wrong results, whose times were left out": _by_reason(self.wrong_results),
            "Columns that were not used": [", ".join(self.ignored_columns)] * bool(self.ignored_columns),
        }
        refits = [(x.family, x.rows, percent(x.error_before), percent(x.error_after)) for x in self.fit]
        fitted: list[Block] = [Table(("refitted", "rows", "before", "after, cross-validated"), refits), self._saved]
        return [
            Table(("family", "rows", "outside", "mean", "median", "bias", "audited", ""), summary),
            Table(("worst rows", "line", "case", "measured cycles", "predicted", "error"), worst),
            *("\n  ".join([f"{heading}:", *items]) for heading, items in lists.items() if items),
            *fitted * bool(refits),
        ]


def _check_outputs(file: Path, plot: Path | None, fit: Path | None, measure: Path | None) -> None:
    for path in filter(None, (fit, measure)):
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and earlier results are never overwritten. Choose another name.")
        require_writable(path)
    if plot:
        require_plottable(plot)
        require_writable(plot, [file])
    outputs = [path.resolve() for path in (plot, fit, measure) if path]
    if len(set(outputs)) < len(outputs):
        raise InputError("--plot, --fit and --measure each need a file of their own.")


def audit(
    file: str | os.PathLike[str],
    *,
    device: lookup.DeviceLike | None = None,
    cases: str | Sequence[str] = (),
    overrides: Mapping[str, object] | None = None,
    calibration: CalibrationLike = None,
    plot: OptionalPath = None,
    fit: OptionalPath = None,
    measure: OptionalPath = None,
    progress: Progress | None = None,
) -> Audit:
    """Compare the estimates with a CSV table of timed kernels or whole plans, and find the families that are stale.

    `device` is for rows that name none. `cases` keeps some kernels or cells, as in "gelu,latest=1", and `overrides`
    gives every row the same cells. `calibration` is audited in place of the shipped one. `plot` draws predicted
    against measured. `fit` refits and writes a new calibration. `measure` first times the table's GEMMs on this
    machine's GPU, and saves them. Neither overwrites a file. `progress` is called with the fraction done of each.
    """
    file, report = Path(file), progress or (lambda fraction: None)
    plot, fit, measure = (Path(path) if path else None for path in (plot, fit, measure))
    _check_outputs(file, plot, fit, measure)
    default, current = lookup.device(device) if device else None, load(calibration)
    table = select(read_table(file), [cases] if isinstance(cases, str) else cases)
    table = with_workload(with_overrides(table, {name: str(cell) for name, cell in (overrides or {}).items()}))
    ignored = tuple(ignored_columns(table))

    skipped: list[Unpriced] = []
    wrong: list[Unpriced] = []
    if measure:
        table, skipped, wrong = measuring.measure(table, default, measuring.Gpu(), report)
        if table.rows:
            with replacing(measure) as stream:
                stream.write(measuring.to_csv(table).encode())
    readable, unreadable = read_cases(table, default, current)
    groups, unknown = family_audit.group(readable, current)
    unpriced = sorted([*skipped, *unreadable, *unknown], key=lambda row: row.line)
    if not groups and not wrong:
        raise InputError(f"No row of {file} can be priced. Line {unpriced[0].line}: {unpriced[0].reason}")

    families = tuple(family_audit.audit_families(groups))
    found = Audit(families, tuple(f.family for f in families if f.stale), tuple(unpriced), tuple(wrong), ignored)
    if plot and groups:
        family_audit.plot(families, plot)
    if not (fit and groups):
        return found
    fitted, refits = family_audit.refit(groups, report)
    updated = current.updated(fitted, current.version + 1)
    with replacing(fit) as stream:
        stream.write(to_toml(updated.changes(), updated.version, file.name).encode(errors="replace"))
    saved = f"Saved version {updated.version} in {fit}. Use it with --calibration."
    return replace(found, fit=tuple(refits), _saved=saved)
