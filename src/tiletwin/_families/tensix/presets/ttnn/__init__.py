"""The choices that ttnn's host makes, for tiled and interleaved tensors in DRAM.

They were read in tt-metal's source, and checked against the buffers that the release itself allocates.
"""

from collections.abc import Callable

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._families.tensix.kernels.elementwise import FUNCTIONS
from tiletwin._families.tensix.kernels.reductions import MAXIMA, SUMS
from tiletwin._families.tensix.kernels.steps import TTNN
from tiletwin._families.tensix.presets.ttnn import products, rows
from tiletwin._families.tensix.presets.ttnn.call import RELEASE, HostCall, buffer_format, unlike_ttnn

_FAST_TANH = Evidence("document", f"the source of ttnn {RELEASE}, since ttsim cannot run its fast tanh")
WITH_FAST_MODE = ("exp", "gelu", "tanh", "erf", "sigmoid", "log", "add", "sub", "mul", "div")


def _function(call: HostCall) -> Choice:
    fp32_dst = call.given("fp32_dest_acc_en", "fp32" in (call.first, call.out))
    settings = {"kernel": "ttnn", "fp32_dest_acc_en": fp32_dst} | ({"unpack_to_dest": True} if fp32_dst else {})
    if call.op == "typecast":
        return Choice(settings | {"bfp8_pack_precise": call.out == "bfp8_b"})
    is_fast = bool(call.device.fast_and_approximate_mode) and call.op in WITH_FAST_MODE
    is_unsimulated = call.op == "tanh" and call.given("math_approx_mode", is_fast)
    return Choice(settings | {"math_approx_mode": is_fast}, _FAST_TANH if is_unsimulated else None)


def _arithmetic(call: HostCall) -> Choice:
    """The fast way is the matrix unit's. Two Float32 operands never take it, and a bfp product always does."""
    inputs, multiplies = {call.first, call.second}, call.op in ("mul", "silu_mul")
    is_fast = call.given("fast_and_approximate_mode", call.op in ("add", "sub"))
    is_fast |= multiplies and any(name.startswith("bfp") for name in inputs)
    settings: dict[str, object] = {"fp32_dest_acc_en": "fp32" in (*inputs, call.out)}
    if not (call.request.shape("a") and call.request.shape("b")):
        settings["constant_dtype"] = buffer_format(call.first == "fp32")
    if inputs == {"fp32"} or not is_fast:
        return Choice(settings | {"kernel": "ttnn_sfpu", "unpack_to_dest": True})
    return Choice(settings | {"kernel": "ttnn"})


def _without_kernel(call: HostCall, reason: str) -> Choice:
    fp32_dst = call.given("fp32_dest_acc_en", call.first == "fp32" or call.op in ("softmax", "layer_norm"))
    settings: dict[str, object] = {"fp32_dest_acc_en": fp32_dst}
    if "buffer" in call.request.steps:
        settings["buffer_dtype"] = buffer_format(fp32_dst)
    return Choice(settings, unlike_ttnn(reason))


_CHOOSERS: dict[str, Callable[[HostCall], Choice]] = {
    **dict.fromkeys(("matmul", "linear"), products.matmul),
    "attention": products.attention,
    **dict.fromkeys(("softmax", "log_softmax"), rows.softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), rows.norm),
    **dict.fromkeys((*SUMS, *MAXIMA), rows.reduction),
    **dict.fromkeys((*FUNCTIONS, "typecast"), _function),
    **dict.fromkeys(("add", "sub", "mul", "div", "silu_mul"), _arithmetic),
}


def _choose(device: TensixDevice, request: Request) -> Choice:
    call = HostCall(device, request)
    if call.op not in _CHOOSERS:
        return _without_kernel(call, f"has no modelled kernel for {call.op}")
    if "buffer" in request.steps and (call.has("scaler", "eps_tile") or device._reorders_chain):
        return _without_kernel(call, "takes other steps than a reduce program")
    return _CHOOSERS[call.op](call)


PRESET = Preset("ttnn", RELEASE, TTNN, _choose)
