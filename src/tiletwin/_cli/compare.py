"""`tiletwin compare`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiletwin._cli import compare_model, options
from tiletwin._cli.output import FAILED, print_fields, print_json
from tiletwin._errors import InputError

if TYPE_CHECKING:
    from tiletwin._scoring.score import Score


def compare(
    expected: Annotated[
        str,
        typer.Argument(
            metavar="EXPECTED|MODEL",
            help=f"{options.ARRAY_HELP} With --device, a GGUF file for llama.cpp, or a Hugging Face name or folder.",
        ),
    ],
    actual: Annotated[str | None, typer.Argument(help="The array to score, with the same shape.")] = None,
    gate: options.Gate = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="The format in which ULPs are counted, or a PyTorch model is loaded."),
    ] = None,
    device: Annotated[
        str | None, typer.Option("--device", "-d", metavar="DEVICE", help=f"For a model. {options.DEVICE_HELP}")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="The text that the model reads.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The text itself.")] = None,
    against: compare_model.Against = None,
    batch: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=4096,
            help="In PyTorch, cut the text into N samples. In llama.cpp, decode N at once.",
        ),
    ] = None,
    against_batch: compare_model.AgainstBatch = None,
    override: compare_model.Override = None,
    threads: options.Threads = None,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Score one array against another, or a whole model on a device against a baseline."""
    from tiletwin._files.atomic import require_writable

    if actual is not None:
        if any(x is not None for x in (device, text, prompt, against, batch, against_batch, override or None, threads)):
            raise InputError("Two arrays take only --gate, --dtype, --report and --json. A model is one argument.")
        _compare_arrays(expected, actual, gate, dtype, report, as_json)
        return
    if device is None:
        raise InputError("Give two arrays, or a model and --device.")
    if (text is None) == (prompt is None):
        raise InputError("Give the model its text with either --text or --prompt.")
    if gate is not None:
        raise InputError("--gate is for arrays. tiletwin tune holds a model to a gate.")
    if report:
        require_writable(report, [Path(expected), *filter(None, [text])])
    corpus = compare_model.read_corpus(text) if text else str(prompt)
    shared = {"against": against, "against_batch": against_batch, "overrides": override, "threads": threads}
    if os.path.isfile(expected) or expected.lower().endswith(".gguf"):
        if dtype:
            raise InputError("A GGUF file has its own formats. To change them, give the device a dtype.")
        result = compare_model.in_llama_cpp(expected, device, corpus, batch, report=report, **shared)
    else:
        result = compare_model.in_pytorch(expected, device, corpus, batch, dtype, report=report, **shared)
    if as_json:
        print_json(result)
    else:
        print(result)


def _compare_arrays(
    expected: str, actual: str, gate: str | None, dtype: str | None, report: Path | None, as_json: bool
) -> None:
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
