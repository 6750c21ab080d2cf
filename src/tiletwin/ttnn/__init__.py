"""A drop-in for `import ttnn`, which gives a Tenstorrent card's bits without the card.

    import tiletwin.ttnn as ttnn
    device = ttnn.open_device(device_id=0, chip="n150")

A result that may differ from the card's lists the reasons in `.approximate`. A name that is not here is not modelled.
"""

import sys as _sys
from typing import Any as _Any

from tiletwin.ttnn import (
    _call,
    _configs,
    _device,
    _elementwise,
    _golden,
    _harness,
    _memory,
    _movement,
    _products,
    _refusals,
    _rows,
    _stand_in,
    _tensor,
    _transfer,
    _types,
)

_PARTS = (
    _types,
    _memory,
    _configs,
    _device,
    _tensor,
    _golden,
    _call,
    _elementwise,
    _transfer,
    _movement,
    _products,
    _rows,
    _harness,
    _stand_in,
)
_NAMES: dict[str, _Any] = {
    **{name: getattr(part, name) for part in _PARTS for name in part.__all__},
    **_elementwise.FUNCTIONS,
    **_elementwise.ARITHMETIC,
    **_elementwise.GATED,
    **_rows.NORMS_AND_REDUCTIONS,
    **_harness.SUBMODULES,
}
__all__ = sorted(_NAMES)
_subscript = _movement.subscript
_sys.modules.update({f"{__name__}.{name}": module for name, module in _harness.SUBMODULES.items()})  # type: ignore[misc]
globals().update(_NAMES)


def __getattr__(name: str) -> _Any:
    _refusals.missing(f"ttnn.{name}")


def __dir__() -> list[str]:
    return __all__
