"""Which of ATen's ops a device takes, by name."""

from collections.abc import Callable
from typing import Any

from tiletwin._models.functions import FUNCTIONS
from tiletwin.torch import _attention, _convolution, _matmuls, _vectors

Op = Callable[..., Any]
"""Called with the site's unit and ATen's arguments. Its results are then given ATen's dtypes and layouts."""

# ATen's functions of these names take further arguments, or give whole numbers, so they are left to the CPU.
_FUNCTIONS = sorted(set(FUNCTIONS) - {"elu", "softplus", "round", "floor", "ceil", "trunc", "sgn"})

MATRIX_OPS: dict[str, Op] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _matmuls.mm),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _matmuls.addmm),
    "addbmm": _matmuls.addbmm,
    "_scaled_mm": _matmuls.scaled_mm,
    "_scaled_mm_v2": _matmuls.scaled_mm_v2,
    "convolution": _convolution.forward,
    "convolution_backward": _convolution.backward,
    "attention": _attention.forward,
    "attention_backward": _attention.backward,
}
EVERY_OP: dict[str, Op] = {
    **MATRIX_OPS,
    **{name: _vectors.sum_or_difference(name) for name in ("add", "sub", "rsub")},
    "mul": _vectors.mul,
    "div": _vectors.div,
    **{name: _vectors.function(name) for name in _FUNCTIONS},
    "gelu": _vectors.gelu,
    "pow": _vectors.power,
    **{name: _vectors.pool(name) for name in ("sum", "mean", "amax")},
    "softmax": _vectors.softmax,
    "safe_softmax": _vectors.safe_softmax,
    "layer_norm": _vectors.layer_norm,
    "rms_norm": _vectors.rms_norm,
}
OTHER_MATRIX_OPS = frozenset(
    ("_addmm_activation", "_cdist_forward", "_grouped_mm", "_int_mm", "_scaled_grouped_mm", "_trilinear", "vdot")
)
"""A user would expect these on the device, so the report says that they were not."""

_PLAIN_NAMES = {
    "_scaled_dot_product_flash_attention_for_cpu": "attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "attention_backward",
    "_softmax": "softmax",
    "_safe_softmax": "safe_softmax",
    "native_layer_norm": "layer_norm",
}


def name_of(func: Any) -> str:
    """An op that works in place goes by the name of the plain one."""
    name: str = func.overloadpacket.__name__
    return _PLAIN_NAMES.get(name, name if name.endswith("__") else name.removesuffix("_"))
