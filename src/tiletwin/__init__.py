"""tiletwin: the bits and the cycles that an AI accelerator will give, without the card.

The names in `dir(tiletwin)`, and the frontends such as `tiletwin.torch`, are the public interface.
Modules that start with an underscore are private.
"""

import builtins

import lazy_loader

__version__ = "0.2.0"

# These need an extra, and `import *` would put them in their frameworks' places.
_FRONTENDS = ("ggml", "jax", "torch", "triton", "ttnn")

# Names are imported on first use, so that the command line starts without NumPy and Numba.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
_names = [name for name in _names if name not in _FRONTENDS]
__all__ = [name for name in _names if not hasattr(builtins, name)]  # `import *` leaves Python's sum and max alone


def __dir__() -> list[str]:
    return [*_names, "__version__"]
