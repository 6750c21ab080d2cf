"""The `tiletwin` command. Each command's module imports NumPy and the models only when it runs."""

import sys
from typing import Annotated

import typer

import tiletwin
from tiletwin._cli import (
    audit,
    compare,
    demo,
    devices,
    diagnose,
    estimate,
    execute,
    explain,
    generate,
    plan,
    probe,
    run,
    shim,
    sparse,
    survey,
    tolerance,
    tune,
    verify,
)
from tiletwin._cli.op_options import with_op_options
from tiletwin._cli.output import BAD_INPUT, print_error

COMMANDS = (
    demo.demo,
    devices.devices,
    run.run,
    compare.compare,
    explain.explain,
    diagnose.diagnose,
    tolerance.tolerance,
    tune.tune,
    survey.survey,
    probe.probe,
    verify.verify,
    execute.exec,
    generate.generate,
    shim.shim,
    estimate.estimate,
    audit.audit,
    plan.plan,
    sparse.sparse,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tiletwin {tiletwin.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _app(invoked: str | None) -> typer.Typer:
    app = typer.Typer(
        help="The bits and the cycles that an AI accelerator will give, without the card.",
        epilog="Exit status: 0, 1 for a failed gate or a fault, and 2 for bad input.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for command in COMMANDS:
        app.command()(with_op_options(command, command.__name__ == invoked))
    return app


def main(arguments: list[str] | None = None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    try:
        _app(next(iter(words), None))(words, prog_name="tiletwin")
    except (tiletwin.TiletwinError, OSError) as error:  # a traceback's status would mean a failed gate
        print_error(str(error))
        sys.exit(BAD_INPUT)
    except MemoryError as error:
        print_error(f"There is not enough memory. {error}")
        sys.exit(BAD_INPUT)
