"""Makes `import ttnn` give the drop-in."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tiletwin._devices.lookup import DeviceLike
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import OverridesLike
from tiletwin._models.stand_in import Reporting
from tiletwin.ttnn._device import standing_in, under_ttnn
from tiletwin.ttnn._harness import SUBMODULES

__all__ = ["emulate"]

PYTEST_PLUGINS = ("tiletwin.ttnn._fixtures",)


class _OtherModules:
    """The last of the finders. Python's own error would hide why a submodule or a name cannot be imported."""

    @staticmethod
    def find_spec(name: str, *places: object) -> None:
        if (own := name.removeprefix("tiletwin.")).startswith("ttnn."):
            raise ImportError(f"{own} is not modelled by tiletwin. dir(ttnn) lists what is.", name=name)


def _take_modules() -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "ttnn"}


@contextmanager
def emulate(
    device: DeviceLike,
    *,
    overrides: OverridesLike = None,
    save: str | Iterable[str] = (),
    save_to: str | os.PathLike[str] = ".",
    threads: int | None = None,
) -> Iterator[Reporting]:
    """Within `with emulate(device) as run:`, `import ttnn` gives this package, and `open_device` opens that chip.

    `run.report()` counts the exact and approximate calls. `overrides` maps selectors to settings or to "cpu", and the
    inputs of the ops that `save` selects go to `save_to`. A selector is an op, or a caller's module, function or line.
    """
    ledger, finder = Ledger(under_ttnn(device), overrides, save, save_to, threads), _OtherModules()
    before = _take_modules()
    sys.modules["ttnn"] = sys.modules[__package__]
    sys.modules.update({f"ttnn.{name}": module for name, module in SUBMODULES.items()})  # type: ignore[misc]
    sys.meta_path.append(finder)
    standing_in.append(ledger)
    try:
        yield ledger
    finally:
        standing_in.remove(ledger)
        sys.meta_path.remove(finder)
        _take_modules()
        sys.modules.update(before)


stand_in = emulate
