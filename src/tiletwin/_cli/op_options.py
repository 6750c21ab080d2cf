"""Gives the commands that run an op the options that the ops declare."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer


def _declared() -> list[inspect.Parameter]:
    from tiletwin._ops.catalogue import every_op
    from tiletwin._ops.options import array

    options: dict[str, Any] = {}
    for op in every_op().values():
        optional = (name for name in op.operands if name not in op.required)
        options = {name: array(f"The operand {name}, by name.") for name in optional} | op.options | options
    parameters = []
    for name, option in sorted(options.items()):
        spelling, kind = f"--{name.replace('_', '-')}", str if option.from_text else bool
        shown = typer.Option(spelling, metavar=option.from_text and option.metavar, help=option.meaning)
        annotation: Any = Annotated[kind | None, shown]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return parameters


def with_op_options(command: Callable[..., None], is_invoked: bool) -> Callable[..., None]:
    """They take the place of a command's `**op_options`. Finding them imports NumPy, so only an invoked one does."""
    own = dict(inspect.signature(command).parameters)
    if not own.pop("op_options", None):
        return command
    parameters = [*own.values(), *(_declared() if is_invoked else ())]

    @functools.wraps(command)
    def extended(**arguments: Any) -> None:
        command(**arguments)

    extended.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    extended.__annotations__ = {item.name: item.annotation for item in parameters}
    return extended
