"""`tiletwin shim`."""

from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_json, print_text


def shim(
    output: Annotated[str, typer.Argument(metavar="FILE", help="Where to put the library.")] = "libggml-tiletwin.so",
    as_json: options.Json = False,
) -> None:
    """Build the library that lets llama.cpp's own programs use an emulated device."""
    import shlex

    from tiletwin.ggml import build_shim

    path = build_shim(output)
    if as_json:
        print_json({"path": path})
    else:
        print_text(f"Built {path}. Use it like this, and keep -dev, without which the CPU may run instead:")
        variables = f"GGML_BACKEND_PATH={shlex.quote(str(path))} TILETWIN_DEVICE=wormhole"
        print_text(f"{variables} llama-completion -dev TILETWIN -ngl 99 -m MODEL.gguf")
