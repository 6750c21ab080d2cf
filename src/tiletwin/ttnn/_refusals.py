"""The errors of the drop-in. Each is also what a program written for ttnn expects to catch."""

from types import SimpleNamespace
from typing import NoReturn

from tiletwin._errors import InputError, NotModelledError


class RefusedCallError(InputError, RuntimeError):
    """ttnn itself refuses the call."""


class MissingNameError(NotModelledError, AttributeError):
    """A name that the drop-in lacks."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RefusedCallError(message)


def missing(name: str) -> NoReturn:
    raise MissingNameError(f"{name} is not modelled by tiletwin. dir(ttnn) lists what is.")


class Namespace(SimpleNamespace):
    """A submodule of ttnn, such as `ttnn.transformer`."""

    def __getattr__(self, name: str) -> NoReturn:
        missing(f"{vars(self).get('__name__')}.{name}")
