"""`tl.dot` in a Triton kernel that takes K in order."""

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._formats.catalogue import FP32, TF32


def _choose(device: MatrixDevice, request: Request) -> Choice:
    """Float32 is cut to TF32 on NVIDIA's units that have it. AMD's default is IEEE float32."""
    if "product" not in request.steps or device.dtype or set(request.own) != {FP32}:
        return Choice({})
    has_tf32 = device._chip.vendor == "NVIDIA" and any(TF32 in mode.inputs for mode in device._chip.modes)
    return Choice({"dtype": "tf32", "input_rounding": "truncate"} if has_tf32 else {"dtype": "fp32"})


PRESET = Preset("Triton", "3.9.0", Evidence("document", "the PTX of Triton 3.7.1 and 3.9.0"), _choose)
