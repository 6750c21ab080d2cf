"""Every op from its definition, in float64, with the operands and options of its function in `tiletwin`."""

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tiletwin._ops.catalogue import every_op

globals().update({name: op.reference for name, op in every_op().items()})
__all__ = sorted(every_op().keys() - vars(builtins).keys())  # `import *` leaves Python's own sum and max alone

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
