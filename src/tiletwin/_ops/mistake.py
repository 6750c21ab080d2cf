"""A way in which kernels of an op typically go wrong. `diagnose` looks for each in a dump."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Mistake(NamedTuple):
    pattern: str
    detail: str | None = None
    changes: Mapping[str, Any] = MappingProxyType({})
    """The arguments that such a kernel has in effect. None leaves one out."""
    formula: Callable[..., Any] | None = None
    """What it computes in place of the op's formula, from the same arguments."""
    may_be_partial: bool = False
    """Whether more or less of the same change, as from another value of an option, is the same mistake."""
