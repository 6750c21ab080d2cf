"""`tiletwin explain`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_fields, print_json, print_table, print_text, showing_progress
from tiletwin._errors import InputError

if TYPE_CHECKING:
    from tiletwin._analysis.explain.attribution import Explanation
    from tiletwin._report.page import Page


def explain(
    op: options.OpName,
    operands: options.Operands,
    device: options.DeviceText,
    element: Annotated[str | None, typer.Option(metavar="ROW,COL", help="Trace one output, in hex.")] = None,
    scale_a: options.ScaleA = None,
    scale_b: options.ScaleB = None,
    eps: options.Eps = None,
    scaler: options.Scaler = None,
    eps_tile: options.EpsTile = None,
    program: options.Words = None,
    report: options.Report = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Say which rounding stage an op's error comes from, and which setting removes it."""
    from tiletwin._analysis.explain.attribution import explain as explain_op
    from tiletwin._cli.calls import device_data, read_call
    from tiletwin._files.atomic import require_writable
    from tiletwin._report.page import Page

    if element is not None and not re.fullmatch(r"\s*[0-9]{1,10}(\s*,\s*[0-9]{1,10})*\s*", element):
        raise InputError(f"--element takes an index such as 3,17, not {element!r}.")
    index = None if element is None else [int(number) for number in element.split(",")]
    call = read_call(
        op, operands, device, program, scale_a=scale_a, scale_b=scale_b, eps=eps, scaler=scaler, eps_tile=eps_tile
    )
    if report:
        require_writable(report, call.files)
    with showing_progress("explain") as progress:
        found = explain_op(op, **call.arguments, device=call.device, element=index, threads=threads, progress=progress)
    if report:
        page = Page(f"Where {found.op}'s error comes from", " ".join([found.summary, *_remarks(found)]))
        add_stages(page, found)
        page.errors(found.score, *found._arrays)
        page.fields("Arrays", call.sources.items())
        page.device(found.device)
        page.save(report)
    if as_json:
        print_json(found.as_dict() | device_data(found.device))
    else:
        _print(found)


def _remarks(found: Explanation) -> list[str]:
    total = sum(stage.share for stage in found.stages)
    interacting = f"The stages interact: they hide or reinforce one another, so their shares add up to {total:.0%}."
    sampled = f"These figures are for a sample of {found.score.elements:,} outputs."
    return [interacting] * found.interacting + [sampled] * found.sampled


def _kind(on_card: bool) -> str:
    return "possible on the card" if on_card else "counterfactual"


def add_stages(page: Page, found: Explanation) -> None:
    page.bars(
        "Stages: relative L2 error of each alone",
        [(x.name, x.alone, f"{x.alone:.2e}, share {x.share:.0%}: {x.meaning}") for x in found.stages],
    )
    if found.what_ifs:
        errors = [(x, x.score.relative_l2 or 0) for x in found.what_ifs]
        page.bars("What if", [(x.name, error, f"{error:.2e}: {x.meaning} ({_kind(x.on_card)})") for x, error in errors])


def _print(found: Explanation) -> None:
    from tiletwin._cli.calls import device_rows
    from tiletwin._scoring.wording import correlation, figure, score_rows

    print_fields([*device_rows(found.device), *score_rows(found.score)[:5]])
    print_text("\nRelative L2 error with only each stage active (alone), and with only that one exact (without):")
    print_table(
        ("stage", "alone", "without", "bias", "share", "meaning"),
        [
            (x.name, f"{x.alone:.2e}", f"{x.without:.2e}", f"{x.bias:+.1e}", f"{x.share:.0%}", x.meaning)
            for x in found.stages
        ],
    )
    if found.what_ifs:
        print_text()
        print_table(
            ("what if", "PCC", "max abs", "relative L2", "worst row", "kind"),
            [
                (
                    x.meaning,
                    correlation(x.score.pcc),
                    *map(figure, (x.score.max_abs, x.score.relative_l2, x.score.worst_row_error)),
                    _kind(x.on_card),
                )
                for x in found.what_ifs
            ],
        )
    if found.trace:
        print_text()
        rows = []
        for step in found.trace:
            if step.k:
                rows += [
                    (f"{name}[{step.k[0]}:{step.k[1]}]", " ".join(words))
                    for name, words in (("a", step.a), ("b", step.b))
                ]
            rows.append((step.stage, f"{step.bits}  {step.value:.9g}"))
        print_fields(rows)
    print_text("\n" + "\n".join([*_remarks(found), found.summary]))
