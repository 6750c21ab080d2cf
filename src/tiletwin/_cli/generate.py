"""`tiletwin generate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_json, print_piece, showing_progress
from tiletwin._errors import InputError

if TYPE_CHECKING:
    pass

_LARGEST_TEXT = 2**28
_SELECTOR = "A selector is an op, a weight type or a layer, such as MUL_MAT, Q4_0, blk.3 or MUL_MAT@blk.3."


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
    override: Annotated[
        list[str] | None,
        typer.Option(metavar="SELECTOR:SETTINGS", help=f"Other settings, or cpu, for some ops. {_SELECTOR}"),
    ] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Score tokens and layers against the CPU's.")] = False,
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
    from tiletwin.ggml import Model

    corpus = None if text is None else _read_text(text)
    with Model(
        model,
        device,
        layers=layers,
        context=context,
        flash_attention=flash_attention,
        cache_type=cache_type,
        overrides=override,
        save=save or (),
        save_to=save_to,
        threads=threads,
    ) as loaded:
        made = loaded.generate(prompt, limit, chat=chat, stream=None if as_json else print_piece)
        data = {"text": made.text, "tokens": made.tokens, **made.report.as_dict()}
        if not as_json:
            print(f"\n\n{made.report}")
        if compare or corpus is not None:
            difference = loaded.first_difference(prompt, made.tokens, limit, chat=chat)
            with showing_progress("compare") as progress:
                if corpus is None and chat:
                    comparison = loaded._compare(loaded._prompt(prompt, chat) + made.tokens, progress)
                else:
                    comparison = loaded.compare(prompt + made.text if corpus is None else corpus, progress=progress)
            data["comparison"] = {"first_difference": difference, **comparison.as_dict()}
            if not as_json:
                print(f"\nfirst difference  {difference or 'none'}\n{comparison}")
    if as_json:
        print_json(data)


def _read_text(path: Path) -> str:
    from tiletwin._files.table import read_text

    try:
        return read_text(path, _LARGEST_TEXT)
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from None
