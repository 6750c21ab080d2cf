"""`tiletwin tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletwin._cli import options
from tiletwin._cli.output import FAILED, print_json, showing_progress
from tiletwin._tables import as_text

if TYPE_CHECKING:
    from tiletwin._analysis.tune.cheapest import Tuning


def tune(
    op: options.OpName,
    operands: options.Operands,
    device: options.DeviceText,
    gate: Annotated[str, typer.Option("--gate", metavar="GATE", help='What must hold, such as "pcc>=0.999".')],
    every: Annotated[bool, typer.Option("--all", help="List the settings that a cheaper one beats, too.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw accuracy against cost.")] = None,
    resume: options.Resume = None,
    scheduler: options.Scheduler = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    **op_options: str | bool | None,
) -> None:
    """Find the cheapest setting that passes a gate, and write it as ttnn or PyTorch code."""
    from tiletwin._analysis.tune.cheapest import tune as tune_op
    from tiletwin._cli.calls import device_data, read_command
    from tiletwin._cluster import connected
    from tiletwin._plots import require_plottable

    if plot:
        require_plottable(plot)
    call = read_command(op, operands, device, op_options)
    with connected(scheduler) as client, showing_progress("tune") as progress:
        how: dict[str, Any] = {"resume": resume, "client": client, "threads": threads, "progress": progress}
        found = tune_op(op, **call.arguments, device=call.device, gate=gate, **how)
    if plot:
        _draw(plot, found)
    if as_json:
        print_json(found.as_dict() | device_data(found.closest))
    else:
        print(as_text(found._tables(every)))
    if found.best is None:
        raise typer.Exit(FAILED)


def _draw(path: Path, found: "Tuning") -> None:
    from tiletwin._plots import plotting

    is_priced = any(option.seconds for option in found.options)
    groups = (
        ("fails", "x", "#9aa3ad", [x for x in found.options if not x.passes]),
        ("passes", "o", "#3173b8", [x for x in found.options if x.passes]),
        ("best" if found.best else "closest", "*", "#d6246e", [x for x in found.options if x.device == found.closest]),
    )
    with plotting(path) as figure:
        axes = figure.subplots()
        for label, marker, colour, members in groups:
            finite = [x for x in members if not x.score.unexpected_nonfinite]
            drawn = [x for x in finite if x.score.relative_l2 and (x.seconds or not is_priced)]
            costs = [x.seconds * 1e6 if x.seconds else x._effort for x in drawn]
            errors = [x.score.relative_l2 for x in drawn]
            axes.scatter(costs, errors, 220 if marker == "*" else 22, colour, marker=marker, label=label)
        axes.set(
            xlabel="predicted time, us" if is_priced else "bytes times passes (no cost model)",
            ylabel="relative L2 error",
        )
        axes.set(yscale="log", title=f"{found.op} on {found.closest.name}, gate {found.gate}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.legend()
