"""`tiletwin tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletwin._cli import compare_model, options
from tiletwin._cli.output import FAILED, print_json, showing_progress
from tiletwin._errors import InputError
from tiletwin._tables import as_text

if TYPE_CHECKING:
    from tiletwin._analysis.tune.cheapest import Tuning
    from tiletwin._models.tune.quickest import ModelTuning

_GATE_HELP = 'What must hold, such as "pcc>=0.999" for an op, and "kl<=0.01" or "top1>=0.95" for a model.'


def tune(
    op: Annotated[
        str,
        typer.Argument(
            metavar="OP|MODEL",
            help="An op such as matmul, a GGUF file for llama.cpp, or a Hugging Face name or folder.",
        ),
    ],
    device: options.DeviceText,
    gate: Annotated[str, typer.Option("--gate", metavar="GATE", help=_GATE_HELP)],
    operands: Annotated[
        list[str] | None, typer.Argument(metavar="[ARRAY]...", help=f"The op's operands. {options.ARRAY_HELP}")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="The text that a model reads.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The text itself.")] = None,
    price_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Price a model at N tokens a pass. The default is the text's.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="List the settings that a cheaper one beats, too.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw accuracy against cost.")] = None,
    resume: options.Resume = None,
    scheduler: options.Scheduler = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    **op_options: str | bool | None,
) -> None:
    """Find the cheapest setting that passes a gate, for one op or for a whole model's layers."""
    from tiletwin._analysis.tune.cheapest import tune as tune_op
    from tiletwin._cli.calls import device_data, read_command
    from tiletwin._cluster import connected
    from tiletwin._ops.catalogue import every_op
    from tiletwin._plots import require_plottable

    if text is not None or prompt is not None:
        if operands or plot or resume or scheduler or any(x is not None for x in op_options.values()):
            raise InputError("A model takes no arrays, op options, --plot, --resume or --scheduler.")
        if (text is not None and prompt is not None) or op in every_op():
            raise InputError("A model takes either --text or --prompt, and an op takes neither.")
        corpus = compare_model.read_corpus(text) if text else str(prompt)
        with showing_progress("tune") as progress:
            tuned = tune_op(
                op, text=corpus, device=device, gate=gate, price_tokens=price_tokens, threads=threads, progress=progress
            )
        _finish(tuned, tuned.as_dict() | device_data(tuned.device) if as_json else None, every)
        return
    if price_tokens is not None or not (operands or op in every_op()):
        raise InputError("Give an op with its arrays, or a model with --text or --prompt and perhaps --price-tokens.")
    if plot:
        require_plottable(plot)
    call = read_command(op, operands or [], device, op_options)
    with connected(scheduler) as client, showing_progress("tune") as progress:
        how: dict[str, Any] = {"resume": resume, "client": client, "threads": threads, "progress": progress}
        found = tune_op(op, **call.arguments, device=call.device, gate=gate, **how)
    if plot:
        _draw(plot, found)
    _finish(found, found.as_dict() | device_data(found.closest) if as_json else None, every)


def _finish(found: "Tuning | ModelTuning", data: dict[str, object] | None, every: bool) -> None:
    if data:
        print_json(data)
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
