"""tiletwin: the bits and the cycles that an AI accelerator will give, without the card.

The names in `__all__`, `tiletwin.ggml` and `tiletwin.torch` are the public interface.
Modules that start with an underscore are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tiletwin._errors import DeviceError, InputError, NotModelledError, TiletwinError

if TYPE_CHECKING:
    from tiletwin import ggml as ggml
    from tiletwin import programs, reference, sparse_core, testing, tiles
    from tiletwin import torch as torch
    from tiletwin._analysis.diagnose.verdict import diagnose
    from tiletwin._analysis.explain.attribution import explain
    from tiletwin._analysis.tune.cheapest import tune
    from tiletwin._devices.base import Device, Evidence
    from tiletwin._devices.lookup import device
    from tiletwin._files.sources import load
    from tiletwin._ops.catalogue import resolve
    from tiletwin._ops.conversions import cast, quantize
    from tiletwin._ops.matmul.call import Prepared, matmul, prepare
    from tiletwin._ops.vector.calls import (
        add,
        column_max,
        column_sum,
        exp,
        l2_norm,
        layer_norm,
        mul,
        reciprocal,
        rms_norm,
        router_normalize,
        row_max,
        row_sum,
        rsqrt,
        run_program,
        sigmoid,
        silu,
        silu_mul,
        softmax,
        sub,
    )
    from tiletwin._probing.fit import probe
    from tiletwin._scoring.compare import compare
    from tiletwin._scoring.score import Score
    from tiletwin._timing.estimate import Estimate, estimate

__version__ = "0.1.0"

__all__ = [
    "Device",
    "DeviceError",
    "Estimate",
    "Evidence",
    "InputError",
    "NotModelledError",
    "Prepared",
    "Score",
    "TiletwinError",
    "add",
    "cast",
    "column_max",
    "column_sum",
    "compare",
    "device",
    "diagnose",
    "estimate",
    "exp",
    "explain",
    "l2_norm",
    "layer_norm",
    "load",
    "matmul",
    "mul",
    "prepare",
    "probe",
    "programs",
    "quantize",
    "reciprocal",
    "reference",
    "resolve",
    "rms_norm",
    "router_normalize",
    "row_max",
    "row_sum",
    "rsqrt",
    "run_program",
    "sigmoid",
    "silu",
    "silu_mul",
    "softmax",
    "sparse_core",
    "sub",
    "testing",
    "tiles",
    "tune",
]

# Names are imported on first use, so that the command line starts without NumPy and Numba.
_HOMES = {
    "_analysis.diagnose.verdict": "diagnose",
    "_analysis.explain.attribution": "explain",
    "_analysis.tune.cheapest": "tune",
    "_devices.base": "Device Evidence",
    "_devices.lookup": "device",
    "_files.sources": "load",
    "_ops.catalogue": "resolve",
    "_ops.conversions": "cast quantize",
    "_ops.matmul.call": "Prepared matmul prepare",
    "_ops.vector.calls": "add column_max column_sum exp l2_norm layer_norm mul reciprocal rms_norm router_normalize "
    "row_max row_sum rsqrt run_program sigmoid silu silu_mul softmax sub",
    "_probing.fit": "probe",
    "_scoring.compare": "compare",
    "_scoring.score": "Score",
    "_timing.estimate": "Estimate estimate",
}
_FRAMEWORKS = ("ggml", "torch")  # not in __all__, where `import *` would put this torch in PyTorch's place


def __getattr__(name: str) -> Any:
    if name not in __all__ and name not in _FRAMEWORKS:
        raise AttributeError(f"module 'tiletwin' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names.split()), None)
    module = importlib.import_module(f"tiletwin.{home or name}")
    globals()[name] = getattr(module, name) if home else module
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
