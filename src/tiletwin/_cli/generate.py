"""`tiletwin generate`."""

from __future__ import annotations

import itertools
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tiletwin._cli import compare_model, options
from tiletwin._cli.output import print_json, print_piece, showing_progress


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file, a Hugging Face name or such a folder.")],
    device: options.DeviceText,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The text to continue.")] = "Once upon a time",
    limit: Annotated[
        int | None, typer.Option("--tokens", "-n", min=0, max=2**20, metavar="N", help="Stop after N tokens.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    layers: Annotated[
        int | None, typer.Option(metavar="N", help="Put only the last N blocks, and the output, on the device.")
    ] = None,
    context: Annotated[int, typer.Option(metavar="N", help="The most tokens of prompt and answer together.")] = 2048,
    flash_attention: Annotated[
        bool, typer.Option("--flash-attention", help="Use flash attention, as llama.cpp does by default.")
    ] = False,
    cache_type: Annotated[
        str, typer.Option(metavar="TYPE", help="The cache's type, such as q8_0, or keys/values, as in q8_0/f16.")
    ] = "f16",
    batch: Annotated[int, typer.Option(metavar="N", help="The most tokens that are decoded together.")] = 512,
    override: compare_model.Override = None,
    compare: Annotated[bool, typer.Option("--compare", help="Score tokens and layers against float32.")] = False,
    against: compare_model.Against = None,
    against_batch: compare_model.AgainstBatch = None,
    report: options.Report = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare on this text instead of the generated one.")
    ] = None,
    save: Annotated[
        list[str] | None, typer.Option(metavar="SELECTOR", help="Save these ops' first inputs, for explain.")
    ] = None,
    save_to: Annotated[Path, typer.Option(metavar="FOLDER", help="Where --save writes.")] = Path(),
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Run a language model in llama.cpp on an emulated device, and report what ran where."""
    from tiletwin._devices import lookup
    from tiletwin._files.atomic import require_writable
    from tiletwin.ggml import Model

    corpus = None if text is None else compare_model.read_corpus(text)
    if report:
        require_writable(report, [Path(model), *filter(None, [text])])
    if against not in (None, "cpu"):
        lookup.device(str(against))
    with Model(
        model,
        device,
        layers=layers,
        context=context,
        batch=batch,
        flash_attention=flash_attention,
        cache_type=cache_type,
        overrides=override,
        save=save or (),
        save_to=save_to,
        threads=threads,
    ) as loaded:
        with showing_progress("generate") if as_json else nullcontext(None) as progress:
            count = itertools.count(1)
            stream = (lambda _: progress(next(count) / (limit or context))) if progress else print_piece
            made = loaded.generate(prompt, limit, chat=chat, stream=stream)
        data = {"text": made.text, "tokens": made.tokens, **made.report.as_dict()}
        if not as_json:
            print(f"\n\n{made.report}")
        if compare or any(x is not None for x in (corpus, against, against_batch, report)):
            with showing_progress("first difference") as progress:
                difference = loaded.first_difference(
                    prompt,
                    made.tokens,
                    limit,
                    chat=chat,
                    against=against,
                    against_batch=against_batch,
                    progress=progress,
                )
            tokens = loaded._prompt(prompt, chat) + made.tokens if corpus is None else loaded._llama.tokenize(corpus)
            with showing_progress("compare") as progress:
                comparison = loaded._compare(tokens, progress, against, against_batch, report)
            data["comparison"] = {"first_difference": difference, **comparison.as_dict()}
            if not as_json:
                whose = "the baseline's" if against or against_batch else "the CPU's"
                print(f"\nfirst difference from {whose} text: {difference or 'none'}\n\n{comparison}")
    if as_json:
        print_json(data)
