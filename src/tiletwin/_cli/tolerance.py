"""`tiletwin tolerance`."""

from typing import Annotated, Any

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_json, showing_progress


def tolerance(
    op: options.OpName,
    operands: options.Operands,
    devices: Annotated[
        list[str], typer.Option("--device", "-d", metavar="DEVICE", help=f"{options.DEVICE_HELP} Repeat it for more.")
    ],
    margin: Annotated[float, typer.Option(metavar="X", help="The factor on what the sound schedules need.")] = 2,
    lossy: Annotated[bool, typer.Option("--lossy", help="Admit schedules such as 16-bit partial sums, too.")] = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
    **op_options: str | bool | None,
) -> None:
    """Find the tightest atol and rtol that sound kernels pass, and the bugs that they would still catch."""
    from tiletwin._analysis.tolerance.tightest import tolerance as tolerance_of
    from tiletwin._cli.calls import read_command

    call = read_command(op, operands, devices[0], op_options)
    with showing_progress("tolerance") as progress:
        how: dict[str, Any] = {"margin": margin, "lossy": lossy, "threads": threads, "progress": progress}
        found = tolerance_of(op, **call.arguments, devices=devices, **how)
    if as_json:
        print_json(found.as_dict())
    else:
        print(found)
