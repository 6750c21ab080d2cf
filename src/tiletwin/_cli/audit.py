"""`tiletwin audit`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.estimate import Calibration, read_keywords, show
from tiletwin._cli.output import FAILED, showing_progress


def audit(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CSV table of kernels or plans, and times.")],
    device: Annotated[
        str | None, typer.Option("--device", "-d", metavar="DEVICE", help="For rows that name no device.")
    ] = None,
    cases: Annotated[
        list[str] | None, typer.Option(metavar="LIST", help="Only these kernels or cells: gelu,softmax,latest=1.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="COLUMN=VALUE", help="Give every row this cell.")
    ] = None,
    calibration: Calibration = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw predicted against measured.")] = None,
    fit: Annotated[Path | None, typer.Option(metavar="FILE", help="Refit, and write a new calibration.")] = None,
    measure: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Time the table's GEMMs on this GPU, and save them here.")
    ] = None,
    fail_if_stale: Annotated[bool, typer.Option("--fail-if-stale", help="Exit with status 1 if a family is.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compare estimates with measured timings, and find the families that are stale."""
    from tiletwin._timing.audit import audit

    work = " and ".join(["measuring"] * bool(measure) + ["fitting"] * bool(fit))
    with showing_progress(work) if work else nullcontext() as progress:
        found = audit(
            file,
            device=device,
            cases=cases or (),
            overrides=read_keywords(overrides),
            calibration=calibration,
            plot=plot,
            fit=fit,
            measure=measure,
            progress=progress,
        )
    show(found, as_json)
    if found.wrong_results or (found.stale and fail_if_stale):
        raise typer.Exit(FAILED)
