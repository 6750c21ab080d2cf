"""`tiletwin plan`."""

from pathlib import Path
from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.estimate import Calibration, Keywords, read_keywords, show


def plan(
    workload: Annotated[str, typer.Argument(metavar="WORKLOAD", help="gemm, mlp or siglip.")],
    device: options.DeviceText,
    keywords: Keywords = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, max=100, help="Plans to show.")] = 5,
    trace: Annotated[
        list[str] | None, typer.Option(metavar="PLAN", help="Say what became of this plan. Give two to compare them.")
    ] = None,
    calibration: Calibration = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An old calibration to compare with, or the word shipped.")
    ] = None,
    perfetto: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plans' phases as a trace.")] = None,
    as_json: options.Json = False,
) -> None:
    """Search the plans of a GEMM or an MLP, as in: plan mlp m=729 k=1152 n=4304 budget=400KiB --device ipu21"""
    from tiletwin._files.atomic import require_writable
    from tiletwin._timing.planning.plan import plan

    given = read_keywords(keywords, "workload", "device", "top", "trace", "calibration", "against")
    if perfetto:
        require_writable(perfetto, filter(None, (calibration, against)))
    found = plan(workload, device=device, top=top, trace=trace, calibration=calibration, against=against, **given)
    if perfetto:
        found.write_trace(perfetto)
    show(found, as_json)
