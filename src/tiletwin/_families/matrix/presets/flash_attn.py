"""The `flash-attn` package's `flash_attn_func`, which is built with fast maths and fuses the scaling of its scores."""

from dataclasses import replace

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._errors import NotModelledError
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.kernels.flash_launch import (
    LARGEST_HEAD,
    flash_settings,
    has_positive_scale,
    runs_flash,
    schedule_setting,
)
from tiletwin._families.matrix.presets import pytorch
from tiletwin._families.matrix.presets.pytorch.vector import tensor_format, unmodelled

_SOURCE = Evidence("document", "flash-attn's source and build flags")


def _choose(device: MatrixDevice, request: Request) -> Choice:
    if request.op != "attention":  # the package is used from PyTorch, which runs everything else
        return pytorch.PRESET.choose(device, request)
    q, k, v = map(request.shape, "qkv")
    dtype = tensor_format(device, request)
    if dtype not in ("bf16", "fp16") or not q[-1] == v[-1] <= LARGEST_HEAD:
        raise NotModelledError(
            f"flash-attn takes bf16 or fp16, and one head size of at most {LARGEST_HEAD}, "
            f"not {dtype} with sizes {q[-1]} and {v[-1]}."
        )
    if request.get("causal") and q[-2] != k[-2]:
        raise NotModelledError(
            "With fewer or more queries than keys, flash-attn's causal mask ends at the last key, and tiletwin's "
            "starts at the first. Leave causal out for one query, or pass the mask that you mean."
        )
    formats = {"dtype": dtype, "out_dtype": dtype}
    if not runs_flash(device):
        return Choice(formats, unmodelled(f"flash-attn's kernel on {device.name}"))
    if not has_positive_scale(request):
        return Choice(formats, unmodelled("flash-attn with a scale that is not positive"))
    if setting := schedule_setting(device):
        return Choice(formats, unmodelled(f"flash-attn with {setting}"))
    settings, assumed = flash_settings(device, request)
    assumed += ("the mask stands for the package's own, as it takes none",) * bool(request.get("mask"))
    return Choice(settings | formats | {"fast_math": True}, replace(_SOURCE, assumed=assumed))


PRESET = Preset("flash-attn", "2.8.4", _SOURCE, _choose)
