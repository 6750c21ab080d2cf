"""D. Herrera's kernels for Blackhole."""

from tiletwin import programs
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._errors import NotModelledError
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.tile_formats import TILE

_CARD = Evidence("silicon", "seven scores that D. Herrera measured on a Blackhole; bits from ttsim 1.10.0")
_AS_MEASURED = {
    **{"preset": "herrera", "dtype": "bf16", "math_fidelity": "HiFi4", "fp32_dest_acc_en": True},
    **{"math_approx_mode": False, "buffer_dtype": "bf16", "reciprocal": "herrera", "out_dtype": "bf16"},
}


def _choose(device: TensixDevice, request: Request) -> Choice:
    program = programs.LAYER_NORM if request.op == "layer_norm" else request.get("program")
    if program and program.pad is None and (width := request.shape("x")[request.get("axis")]) % TILE:
        raise NotModelledError(
            f"Herrera's kernel refuses {request.op} on rows of {width}, since no pad value suits both passes. "
            "Use a multiple of 32, or leave the preset out to mask the tail."
        )
    settings: dict[str, object] = {"fp32_dest_acc_en": True}
    if "function" in request.steps:
        settings["reciprocal"] = "herrera"
    elif "product" in request.steps:  # the result is Dst as it stands
        settings["out_dtype"] = "bf16" if device.fp32_dest_acc_en is False else "fp32"
    return Choice(settings)


def _measured(device: TensixDevice, request: Request) -> Evidence | None:
    is_his = request.op in ("softmax", "rms_norm", "layer_norm") and request.get("axis") == -1
    return _CARD if is_his and device.architecture == "blackhole" and device.settings == _AS_MEASURED else None


PRESET = Preset(
    "D. Herrera's kernels", "as published", Evidence("document", "D. Herrera's kernels"), _choose, _measured
)
