"""`tl.dot` in a Triton kernel that takes K in order."""

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._families.matrix.device import MatrixDevice, has_unit_for
from tiletwin._formats.catalogue import FP32, FP64, TF32


def _choose(device: MatrixDevice, request: Request) -> Choice:
    """Float32 is cut to TF32 on NVIDIA's units that have it. AMD's default is IEEE float32."""
    if "product" not in request.steps or device.dtype or {FP32, FP64}.isdisjoint(request.own):
        return Choice({})
    if FP64 in request.own:
        return Choice({"dtype": "fp64"})
    is_cut = device._chip.vendor == "NVIDIA" and has_unit_for(device, TF32)
    return Choice({"dtype": "tf32", "input_rounding": "truncate"} if is_cut else {"dtype": "fp32"})


PRESET = Preset("Triton", "3.9.0", Evidence("document", "the PTX of Triton 3.7.1 and 3.9.0"), _choose)
