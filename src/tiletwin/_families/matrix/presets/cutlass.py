"""CUTLASS's default GEMM."""

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._formats.catalogue import FP32, TF32


def _choose(device: MatrixDevice, request: Request) -> Choice:
    """Float32 is rounded to TF32, with ties away from zero, where the unit has it."""
    is_float32 = device.dtype == "tf32" or (device.dtype is None and set(request.own) == {FP32})
    if "product" not in request.steps or not is_float32:
        return Choice({})
    has_tf32 = any(TF32 in mode.inputs for mode in device._chip.modes)
    return Choice({"dtype": "tf32", "input_rounding": "nearest_away"} if has_tf32 else {"dtype": "fp32"})


PRESET = Preset("CUTLASS", "4", Evidence("document", "CUTLASS's numeric_conversion.h"), _choose)
