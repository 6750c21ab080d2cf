"""`tiletwin exec`."""

import json
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import FAILED
from tiletwin._errors import InputError

_SELECTOR = "A selector is an op, or the module, function or line that calls it, as in softmax or matmul@mlp."


def exec(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    device: options.DeviceText,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="The script's own arguments.")
    ] = None,
    override: Annotated[
        list[str] | None,
        typer.Option(metavar="SELECTOR:SETTINGS", help=f"Other settings, or cpu, for some ops. {_SELECTOR}"),
    ] = None,
    save: Annotated[
        list[str] | None, typer.Option(metavar="SELECTOR", help="Save these ops' first inputs, for explain.")
    ] = None,
    save_to: Annotated[Path, typer.Option(metavar="FOLDER", help="Where --save writes.")] = Path(),
    threads: options.Threads = None,
    as_json: Annotated[bool, typer.Option("--json", help="End with the report as one line of JSON.")] = False,
) -> None:
    """Run an unmodified script with an emulated device for its card, and count the exact and approximate calls."""
    from tiletwin._models.stand_in import stand_in_for

    if not script.is_file():
        raise InputError(f"Cannot run {script}: there is no such file.")
    frontend = stand_in_for(device)
    with frontend.stand_in(
        device, overrides=override, save=save or (), save_to=save_to.absolute(), threads=threads
    ) as run:
        status = _run(script, arguments or [])
    report = run.report()
    print(json.dumps(report.as_dict()) if as_json else f"\n{report}")
    sys.exit(status)


def _run(script: Path, arguments: list[str]) -> str | int | None:
    """As Python itself runs it. Gives what the script would have exited with."""
    before = sys.argv, sys.path[:]
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        return ending.code or 0
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return FAILED
    finally:
        sys.argv, sys.path[:] = before
    return 0
