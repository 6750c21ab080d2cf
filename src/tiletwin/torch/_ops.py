"""Which of ATen's ops a device takes, by name."""

import functools
import re
from collections.abc import Callable
from typing import Any

from tiletwin._models.functions import FUNCTIONS
from tiletwin.torch import _attention, _convolution, _library, _matmuls, _scaled_mm, _vectors

Op = Callable[..., Any]
"""Called with the site's unit and ATen's arguments. Its results are then given ATen's dtypes and layouts."""

# ATen's functions of these names take further arguments, or give whole numbers, so they are left to the CPU.
_FUNCTIONS = sorted(set(FUNCTIONS) - {"elu", "softplus", "round", "floor", "ceil", "trunc", "sgn"})

MATRIX_OPS: dict[str, Op] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _matmuls.mm),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _matmuls.addmm),
    "addbmm": _matmuls.addbmm,
    "_addmm_activation": _matmuls.addmm_activation,
    "_grouped_mm": _matmuls.grouped_mm,
    "_int_mm": _matmuls.int_mm,
    "_weight_int8pack_mm": _matmuls.int8_weight_mm,
    "_scaled_mm": _scaled_mm.first_form,
    "_scaled_mm_v2": _scaled_mm.second_form,
    "convolution": _convolution.forward,
    "convolution_backward": _convolution.backward,
    "attention": _attention.cpu_forward,
    "attention_backward": _attention.cpu_backward,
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
LIBRARY_OPS = EVERY_OP | _library.LIBRARY_OPS
NATIVE_OPS = LIBRARY_OPS | _library.NATIVE_OPS

CALLS_PRODUCTS = frozenset(
    (
        *("_euclidean_dist", "_cdist_forward", "affine_grid_generator", "conv_tbc", "_trilinear"),
        *("_foreach_mm", "linalg_matrix_exp", "linalg_pinv", "linear"),
        *("_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
    )
)
"""Their kernels call ATen's products, as a custom op's may."""

_PRODUCTS = re.compile(
    r"mm(_|$)|matmul|gemm|(?<!bi)(?<!tri)(?<!upsample_)linear|conv(?!ert)|attention|lstm|gru|rnn|cdist"
    r"|linalg_(?!vector_norm|cross|_powsum|check_errors)|solve|cholesky|geqrf|ormqr"
)
_ROUNDS_NOTHING = re.compile(
    r"(new_|_?to_|_?unsafe_)?(copy|clone|cat|stack|empty|zero|ones|full|fill|scalar_tensor|lift|detach|alias|set|resize"
    r"|index(?!_add|_reduce)|gather|scatter(?!_add|_reduce)|embedding$|masked_|where|tril|triu|flip|roll|repeat|take|sort|topk"
    r"|max|min|amin|clamp|hardtanh|threshold|sign|sgn|floor$|ceil|trunc|round|nan_to_num|constant_pad|.*_pad\dd$|im2col"
    r"|pixel_|split|unbind|(slice|select|diagonal)_|upsample_nearest\dd$|_?unique)"
)
_PLAIN_NAMES = {
    "_scaled_dot_product_flash_attention_for_cpu": "attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "attention_backward",
    "_convolution": "convolution",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "_safe_softmax": "safe_softmax",
    "native_layer_norm": "layer_norm",
}


@functools.cache
def name_of(func: Any) -> str:
    """An op that works in place goes by the name of the plain one, and another library's by its whole name."""
    name: str = func.overloadpacket.__name__
    if func.namespace != "aten":
        return f"{func.namespace}::{name}"
    return _PLAIN_NAMES.get(name, name if name.endswith("__") else name.removesuffix("_"))


@functools.cache
def multiplies_matrices(op: str) -> bool:
    """A user would expect such an op on the device, so the report says if it was not."""
    return bool(_PRODUCTS.search(op)) and not re.search("pack$|prepack|reorder", op)


@functools.cache
def rounds_nothing(op: str) -> bool:
    """Such an op only moves, chooses or casts values, so the CPU gives a card's bits."""
    return bool(_ROUNDS_NOTHING.match(op))
