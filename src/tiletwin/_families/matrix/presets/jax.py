"""What XLA makes of JAX's `dot_general`."""

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._devices.settings import Change, join_pair
from tiletwin._errors import NotModelledError
from tiletwin._families.matrix.device import MatrixDevice, has_unit_for
from tiletwin._families.matrix.schedule_settings import SCHEDULE
from tiletwin._formats.catalogue import FP32, TF32

_SOURCE = "JAX's documentation of Precision"
_PROMOTION = 128


def _float32(device: MatrixDevice) -> str:
    precision = device.matmul_precision or "default"
    if device._chip.vendor != "Google":
        return "tf32" if precision != "highest" and has_unit_for(device, TF32) else "fp32"
    if precision != "default":
        raise NotModelledError(
            f"precision={precision} takes several bf16 passes on a TPU, in an order that is not known."
        )
    return "bf16"


def _choose(device: MatrixDevice, request: Request) -> Choice:
    if "product" not in request.steps:
        return Choice({})
    a, b = request.own[0], request.own[-1]
    dtype = device.dtype or (_float32(device) if a == b == FP32 else join_pair(a, b))
    settings: Change = {"dtype": dtype}
    assumed = ["XLA's kernel takes K in order, with no split"] * device.settings.keys().isdisjoint(SCHEDULE)
    if dtype == "tf32" and device._chip.vendor == "NVIDIA":
        settings["input_rounding"] = "nearest_away"
        assumed.append("XLA calls cuBLAS, which rounds to TF32, and not a Triton kernel of its own, which may cut")
    elif dtype == "tf32":
        assumed.append("XLA takes this chip's TF32 as it does NVIDIA's")
    if dtype.startswith("e") and device.architecture in ("ada", "hopper") and not device.use_fast_accum:
        settings["promote_every"] = _PROMOTION
        assumed.append(f"XLA calls cuBLAS, which promotes an fp8 accumulator every {_PROMOTION} products")
    return Choice(settings, Evidence("document", _SOURCE, assumed=tuple(assumed)))


PRESET = Preset("JAX", "0.10", Evidence("document", _SOURCE), _choose)
