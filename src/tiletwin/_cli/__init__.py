"""The `tiletwin` command. Each command's module imports NumPy and the models only when it runs."""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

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

_GROUPS: dict[str, tuple[Callable[..., None], ...]] = {
    "Start here": (demo.demo, devices.devices),
    "Run your own script or model": (execute.exec, generate.generate, shim.shim),
    "Predict and score one op": (run.run, survey.survey, compare.compare),
    "Find the cause of an error, and its cure": (diagnose.diagnose, explain.explain, tolerance.tolerance, tune.tune),
    "Check a real card": (probe.probe, verify.verify),
    "Predict time, and try designs": (estimate.estimate, audit.audit, plan.plan, sparse.sparse),
}
COMMANDS = tuple(command for group in _GROUPS.values() for command in group)


class _GroupedHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(command.__name__) for command in COMMANDS)
        formatter.write("\nCommands:\n")
        for title, group in _GROUPS.items():
            with formatter.section(title):
                summaries = [(inspect.getdoc(command) or "").partition("\n\n")[0] for command in group]
                formatter.write_dl([(x.__name__.ljust(width), text) for x, text in zip(group, summaries, strict=True)])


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
        cls=_GroupedHelp,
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
