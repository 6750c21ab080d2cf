"""`tiletwin tune`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletwin._cli import options
from tiletwin._cli.output import FAILED, print_fields, print_json, print_table, print_text, showing_progress

if TYPE_CHECKING:
    from tiletwin._analysis.tune.cheapest import Option, Tuning


def tune(
    op: options.OpName,
    operands: options.Operands,
    device: options.DeviceText,
    gate: Annotated[str, typer.Option("--gate", metavar="GATE", help='What must hold, such as "pcc>=0.999".')],
    scale_a: options.ScaleA = None,
    scale_b: options.ScaleB = None,
    eps: options.Eps = None,
    scaler: options.Scaler = None,
    eps_tile: options.EpsTile = None,
    program: options.Words = None,
    every: Annotated[bool, typer.Option("--all", help="List the settings that a cheaper one beats, too.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw accuracy against cost.")] = None,
    resume: options.Resume = None,
    scheduler: options.Scheduler = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Find the cheapest setting that passes a gate, and write it as ttnn or PyTorch code."""
    from tiletwin._analysis.tune.cheapest import tune as tune_op
    from tiletwin._cli.calls import device_data, device_rows, read_call
    from tiletwin._cluster import connected
    from tiletwin._plots import require_plottable

    if plot:
        require_plottable(plot)
    call = read_call(
        op, operands, device, program, scale_a=scale_a, scale_b=scale_b, eps=eps, scaler=scaler, eps_tile=eps_tile
    )
    with connected(scheduler) as client, showing_progress("tune") as progress:
        how: dict[str, Any] = {"resume": resume, "client": client, "threads": threads, "progress": progress}
        found = tune_op(op, **call.arguments, device=call.device, gate=gate, **how)
    if plot:
        _draw(plot, found)
    if as_json:
        print_json(found.as_dict() | device_data(found.closest))
    else:
        _print_options(found, every)
        print_text(f"\n{found.summary}\n")
        print_fields(device_rows(found.closest))
        print_text(f"\n{found.code}")
    if found.best is None:
        raise typer.Exit(FAILED)


def _frontier(found: Tuning) -> list[Option]:
    """The settings that are more accurate than every cheaper one, and the chosen one."""
    kept, least = [], float("inf")
    for option in found.options:
        error = float("inf") if option.score.pcc is None else option.score.relative_l2 or 0
        if error < least or option.device == found.closest:
            kept.append(option)
        least = min(least, error)
    return kept


def _print_options(found: Tuning, every: bool) -> None:
    from tiletwin._devices.settings import word
    from tiletwin._scoring.wording import correlation, figure

    shown = found.options if every else _frontier(found)
    keys = dict.fromkeys(key for option in found.options for key in option.device.settings)
    varied = [key for key in keys if len({option.device.settings.get(key) for option in found.options}) > 1]
    print_table(
        (*varied, "time, us", "PCC", "max abs", "relative L2", "gate"),
        (
            (
                *(word(x) if isinstance(x := option.device.settings.get(key, "-"), bool) else x for key in varied),
                "-" if option.seconds is None else f"{option.seconds * 1e6:,.1f}",
                correlation(option.score.pcc),
                *map(figure, (option.score.max_abs, option.score.relative_l2)),
                "best" if option.device == found.best else "passes" if option.passes else "fails",
            )
            for option in shown
        ),
    )
    if len(shown) < len(found.options):
        print_text(f"{len(found.options) - len(shown)} more are no more accurate than a cheaper one; --all lists them.")
    if any(option.sampled for option in found.options):
        print_text("The op is large, so scores are for a sample of its outputs. The best was checked on all.")


def _draw(path: Path, found: Tuning) -> None:
    from tiletwin._analysis.options import effort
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
            drawn = [x for x in members if x.score.relative_l2 and (x.seconds or not is_priced)]
            costs = [x.seconds * 1e6 if x.seconds else effort(x.device) for x in drawn]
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
