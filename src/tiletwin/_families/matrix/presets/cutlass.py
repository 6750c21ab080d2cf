"""CUTLASS's default GEMM."""

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request, only_accumulates
from tiletwin._devices.settings import Change
from tiletwin._errors import NotModelledError
from tiletwin._families.matrix.device import MatrixDevice, has_unit_for, is_integer
from tiletwin._formats.catalogue import FP32, FP64, TF32

_SOURCE = "CUTLASS's numeric_conversion.h and its default GEMM"


def _choose(device: MatrixDevice, request: Request) -> Choice:
    """Float32 is rounded to TF32, with ties away from zero, where the unit has it. c is added in the epilogue."""
    if device._chip.vendor != "NVIDIA":
        raise NotModelledError(f"CUTLASS runs on NVIDIA's chips, and {device.name} is not one.")
    if "product" not in request.steps or is_integer(device):
        return Choice({})
    settings: Change = {"c_after_sum": True} if request.get("c") is not None else {}
    if device.dtype is None and FP64 in request.own:
        settings["dtype"] = "fp64"
    elif device.dtype == "tf32" or (device.dtype is None and FP32 in request.own):
        is_tf32 = has_unit_for(device, TF32)
        settings |= {"dtype": "tf32", "input_rounding": "nearest_away"} if is_tf32 else {"dtype": "fp32"}
    depth = request.shape("a" if request.op == "matmul" else "x")[-1:]
    if only_accumulates(request.steps) and depth[0] % 64 and not device.short_first:
        ragged = "the short step along K comes last; CUTLASS 2's kernels run it first, as short_first does"
        return Choice(settings, Evidence("document", _SOURCE, assumed=(ragged,)))
    return Choice(settings)


PRESET = Preset("CUTLASS", "4", Evidence("document", _SOURCE), _choose)
