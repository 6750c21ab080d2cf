"""`tiletwin explain`."""

import math
import re
from typing import TYPE_CHECKING, Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_json, showing_progress
from tiletwin._errors import InputError

if TYPE_CHECKING:
    from tiletwin._analysis.explain.attribution import Explanation
    from tiletwin._report.page import Page


def explain(
    op: options.OpName,
    operands: options.Operands,
    device: options.DeviceText,
    element: Annotated[str | None, typer.Option(metavar="ROW,COL", help="Trace one output, in hex.")] = None,
    report: options.Report = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    **op_options: str | bool | None,
) -> None:
    """Say which rounding stage an op's error comes from, and which setting removes it."""
    from tiletwin._analysis.explain.attribution import explain as explain_op
    from tiletwin._cli.calls import device_data, read_command
    from tiletwin._files.atomic import require_writable
    from tiletwin._report.page import Page

    if element is not None and not re.fullmatch(r"\s*[0-9]{1,10}(\s*,\s*[0-9]{1,10})*\s*", element):
        raise InputError(f"--element takes an index such as 3,17, not {element!r}.")
    index = None if element is None else [int(number) for number in element.split(",")]
    call = read_command(op, operands, device, op_options)
    if report:
        require_writable(report, call.files)
    with showing_progress("explain") as progress:
        found = explain_op(op, **call.arguments, device=call.device, element=index, threads=threads, progress=progress)
    if report:
        page = Page(f"Where {found.op}'s error comes from", " ".join([found.summary, *found._remarks()]))
        add_stages(page, found)
        page.errors(found.score, *found._arrays)
        page.fields("Arrays", call.sources.items())
        page.device(found.device)
        page.save(report)
    if as_json:
        print_json(found.as_dict() | device_data(found.device))
    else:
        print(found)


def add_stages(page: "Page", found: "Explanation") -> None:
    page.bars(
        "Stages: relative L2 error of each alone",
        [
            (x.name, x.alone, f"{x.alone:.2e}, gain {x.gain:+.1e}, share {x.share:.0%}: {x.meaning}")
            for x in found.stages
        ],
    )
    if found.what_ifs:
        errors = [(x, math.inf if x.score.unexpected_nonfinite else x.score.relative_l2 or 0) for x in found.what_ifs]
        page.bars("What if", [(x.name, error, f"{error:.2e}: {x.meaning} ({x._kind})") for x, error in errors])
