"""What `compare` and `generate` share for whole models."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletwin._cli.output import showing_progress
from tiletwin._errors import InputError

if TYPE_CHECKING:
    from tiletwin._models.comparison import Comparison

_LARGEST_TEXT = 2**28
SELECTOR = "A selector is an op, a weight type or a layer, such as MUL_MAT, Q4_0, blk.3 or MUL_MAT@blk.3."

Against = Annotated[
    str | None,
    typer.Option(metavar="DEVICE", help="Compare a model with its run on this device, or on cpu, to the first op."),
]
AgainstBatch = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Compare a model with its run at this batch size.")
]
Override = Annotated[
    list[str] | None,
    typer.Option(metavar="SELECTOR:SETTINGS", help=f"Other settings, or cpu, for some ops. {SELECTOR}"),
]


def read_corpus(path: Path) -> str:
    from tiletwin._files.table import read_text

    try:
        return read_text(path, _LARGEST_TEXT)
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from None


def in_llama_cpp(model: str, device: str, text: str, batch: int | None, **options: Any) -> Comparison:
    from tiletwin.ggml import Model

    loading: dict[str, Any] = {key: options.pop(key) for key in ("overrides", "threads")} | (
        {"batch": batch} if batch else {}
    )
    with Model(model, device, **loading) as loaded, showing_progress("compare") as progress:
        return loaded.compare(text, progress=progress, **options)


def in_pytorch(model: str, device: str, text: str, batch: int | None, dtype: str | None, **options: Any) -> Comparison:
    from tiletwin._devices import lookup
    from tiletwin.torch import compare
    from tiletwin.torch._pretrained import pretrained, samples

    for name in {device, options["against"]} - {None, "cpu"}:  # before the download
        lookup.device(name)
    if (options["against_batch"] or 0) >= (batch or 1):
        raise InputError("--against-batch runs the first samples of a larger batch alone. Give a larger --batch.")
    loaded, tokenizer = pretrained(model, dtype)
    tokens, is_cut = samples(loaded, tokenizer, text, batch or 1)
    if is_cut:
        print(f"Of the text, {len(tokens)} x {tokens.shape[1]} tokens are used.", file=sys.stderr)
    with showing_progress("compare") as progress:
        return compare(loaded, tokens, device=device, tokenizer=tokenizer, progress=progress, **options)
