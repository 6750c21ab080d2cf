"""The kernels that PyTorch launches for the vector ops."""

import numpy as np

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice
from tiletwin._devices.request import Request
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.kernels import aten_elementwise, aten_launch as launches, aten_rows
from tiletwin._families.matrix.kernels.steps import FORMATS
from tiletwin._formats.catalogue import FP32, FP64, find_format

SOURCE = "PyTorch 2.13's CUDA source"
_OPS = {kernel.op for module in (aten_elementwise, aten_rows) for kernel in module.KERNELS}
_ARGUMENTS = ("x", "a", "b", "c", "gamma", "axis", "eps", "approximate")


def tensor_format(device: MatrixDevice, request: Request) -> str:
    """The user's dtype, or else the one that PyTorch promotes the operands to."""
    own = set(request.own)
    if device.dtype:
        return FP32.name if "tf32" in device.dtype else device.dtype
    return (FP64 if FP64 in own else own.pop() if len(own) == 1 else FP32).name


def unmodelled(reason: str) -> Evidence:
    return Evidence("document", f"{reason}, which is not modelled", approximate=True)


def _is_one_kernel(request: Request) -> bool:
    """Other libraries fuse a mask, a residual and so on into these ops, but ATen does not."""
    own = {"layer_norm": "beta"}.get(request.op, "scaler" if request.op in launches.SUMS else "x")
    return request.op in _OPS and all(name in (*_ARGUMENTS, own) for name, _ in request.arguments)


def choose(device: MatrixDevice, request: Request) -> Choice:
    op, dtype, card = request.op, tensor_format(device, request), device._chip.product(device.name)
    if device._chip.vendor != "NVIDIA" or not card.sms:
        return Choice(
            {"out_dtype": dtype} if dtype in FORMATS else {}, unmodelled(f"PyTorch's kernel on {device.name}")
        )
    if dtype not in FORMATS:
        return Choice({}, unmodelled(f"PyTorch's kernel for {dtype}"))
    settings: dict[str, object] = {"dtype": dtype, "out_dtype": dtype}
    if not _is_one_kernel(request):
        return Choice(settings, unmodelled("PyTorch has no one kernel for this call, but a sequence"))
    settings["kernel"] = "aten"
    if request.get("axis") is None or request.steps == {"max"}:
        return Choice(settings, Evidence("document", SOURCE))

    fmt, lines = find_format(dtype), launches.lines_of(request.shape("x"), request.get("axis"))
    evidence = Evidence("document", SOURCE)
    if op in launches.SUMS:
        launch, size = launches.sum_launch(lines, fmt, card), lines.number * lines.length
        if size * fmt.storage.itemsize > 2**31:
            evidence = unmodelled("PyTorch cuts a sum of over 2 GiB into several launches")
        elif op == "mean" and size and np.float32(lines.number) / np.float32(size) != np.float32(1 / lines.length):
            evidence = unmodelled(f"PyTorch's factor for a mean first rounds the count of {size} elements")
        elif launch.blocks > 1:
            evidence = Evidence("document", SOURCE, assumed=launches.assumed_card(card))
    elif op == "cumsum":
        dimensions = len(request.shape("x"))
        launch = launches.scan_launch(lines, request.get("axis") % dimensions == dimensions - 1)
        if lines.number == 1:
            evidence = unmodelled("PyTorch gives a single line to CUB's scan")
    elif op.endswith("softmax"):
        launch = launches.softmax_launch(lines, fmt, find_format(device.out_dtype or dtype))
    else:
        launch = launches.norm_launch(lines)
        if op == "rms_norm" and card.capability and card.capability[0] in (9, 10):
            evidence = Evidence("document", SOURCE, assumed=("CuTe DSL, which has another rms_norm, is not installed",))
    return Choice(settings | launch.settings, evidence)
