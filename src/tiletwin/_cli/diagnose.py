"""`tiletwin diagnose`."""

from pathlib import Path
from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.explain import add_stages
from tiletwin._cli.output import FAILED, print_json, showing_progress


def diagnose(
    op: options.OpName,
    operands: options.Operands,
    observed: Annotated[str, typer.Option("--observed", metavar="ARRAY", help="The card's output.")],
    device: options.DeviceText,
    report: options.Report = None,
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Add a product's schedule to this file, if it gives every bit."),
    ] = None,
    scheduler: options.Scheduler = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    **op_options: str | bool | None,
) -> None:
    """Tell rounding from a bug: exact, other_settings, rounding or fault. A fault gives exit status 1."""
    from tiletwin._analysis.diagnose.verdict import diagnose as diagnose_op
    from tiletwin._analysis.explain.attribution import explain
    from tiletwin._cli.calls import device_data, read_command
    from tiletwin._cluster import connected
    from tiletwin._files.atomic import require_writable
    from tiletwin._models.schedules import keep_schedule
    from tiletwin._report.page import Page

    call = read_command(op, operands, device, op_options, observed=observed)
    if report:
        require_writable(report, call.files)
    if keep:
        require_writable(keep, call.files)
    dump = call.arguments.pop("observed")
    with connected(scheduler) as client, showing_progress("diagnose") as progress:
        found = diagnose_op(
            op, **call.arguments, observed=dump, device=call.device, threads=threads, client=client, progress=progress
        )

    if report:
        page = Page(f"Diagnosis of {call.op.name}", found.summary)
        page.verdict(found.verdict, is_bad=found.verdict == "fault")
        page.errors(found.score, *found._arrays)
        add_stages(page, explain(op, **call.arguments, device=found.device, threads=threads))
        page.fields("Arrays", call.sources.items())
        page.device(found.device)
        if alike := found._alike():
            page.fields("Settings that give the same bits", alike)
        page.save(report)
    if as_json:
        print_json(found.as_dict() | device_data(found.device))
    else:
        print(found)
    if keep and found.verdict in ("exact", "other_settings"):
        keep_schedule(keep, op, **call.arguments, device=found.device)
    elif keep:
        typer.echo(f"No schedule gives every bit, so {keep} is unchanged.", err=True)
    if found.verdict == "fault":
        raise typer.Exit(FAILED)
