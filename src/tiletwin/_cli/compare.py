"""`tiletwin compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import FAILED, print_fields, print_json

if TYPE_CHECKING:
    from tiletwin._scoring.score import Score


def compare(
    expected: Annotated[str, typer.Argument(help=options.ARRAY_HELP)],
    actual: Annotated[str, typer.Argument(help="The array to score, with the same shape.")],
    gate: options.Gate = None,
    dtype: Annotated[str | None, typer.Option(metavar="FORMAT", help="The format in which ULPs are counted.")] = None,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Score one array against another."""
    from tiletwin._files.atomic import require_writable
    from tiletwin._files.sources import load_all
    from tiletwin._files.spec import parse_spec
    from tiletwin._report.page import Page
    from tiletwin._scoring.compare import compare as compare_arrays
    from tiletwin._scoring.gates import parse_gate
    from tiletwin._scoring.wording import gate_outcome

    if gate is not None:
        parse_gate(gate)
    if report:
        require_writable(report, (parse_spec(source).path for source in (expected, actual)))
    want, got = load_all(expected, actual)
    if want.squeeze().shape == got.squeeze().shape:  # text cannot tell a vector from a row or a column
        if _is_flat_text(actual):
            got = got.reshape(want.shape)
        elif _is_flat_text(expected):
            want = want.reshape(got.shape)
    score = compare_arrays(want, got, dtype=dtype)
    if report:
        page = Page("Comparison", f"{score.mismatches:,} of {score.elements:,} elements differ.")
        if gate is not None:
            page.verdict(gate_outcome(score, gate), is_bad=not score.passes(gate))
        page.fields("Arrays", [("expected", expected), ("actual", actual)])
        page.errors(score, want, got)
        page.save(report)
    finish_with_score(score, gate, as_json, {}, [])


def _is_flat_text(source: str) -> bool:
    from tiletwin._files.sources import TEXT_EXTENSIONS
    from tiletwin._files.spec import parse_spec

    spec = parse_spec(source)
    return spec.extension in TEXT_EXTENSIONS and spec.shape is None


def finish_with_score(
    score: Score, gate: str | None, as_json: bool, data: dict[str, object], rows: list[tuple[str, object]]
) -> None:
    """Print a score after a command's own `data` or `rows`, and fail if the gate does."""
    from tiletwin._scoring.wording import gate_outcome, score_rows

    passed = None if gate is None else score.passes(gate)
    if as_json:
        print_json(data | score.as_dict() | {"gate": gate, "passed": passed})
    else:
        print_fields([*rows, *score_rows(score), *([] if gate is None else [("gate", gate_outcome(score, gate))])])
    if passed is False:
        raise typer.Exit(FAILED)
