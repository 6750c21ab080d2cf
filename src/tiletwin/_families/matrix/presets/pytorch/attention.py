"""The backend that PyTorch's `scaled_dot_product_attention` takes, as its source chooses it."""

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice
from tiletwin._devices.request import Request
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.kernel_settings import SDPA_BACKENDS
from tiletwin._families.matrix.kernels.flash_launch import (
    LARGEST_HEAD,
    flash_settings,
    has_positive_scale,
    schedule_setting,
)
from tiletwin._families.matrix.kernels.steps import FORMATS
from tiletwin._families.matrix.presets.pytorch.vector import SOURCE, tensor_format, unmodelled

_CLOSED = {"cudnn": "cuDNN's attention", "efficient": "its memory-efficient attention"}


def _objection(backend: str, capability: tuple[int, int], dtype: str, request: Request) -> str | None:
    """Why this backend cannot take the call."""
    q, k, v = map(request.shape, "qkv")
    sizes, is_16_bits = {q[-1], v[-1]}, dtype in ("bf16", "fp16")
    on_tensor_cores = {"needs sm_80 or later": capability >= (8, 0), "needs bf16 or fp16": is_16_bits}
    multiple = 8 if is_16_bits else 4 if capability >= (8, 0) else 1
    whole_vectors = {f"needs head sizes that are multiples of {multiple}": not any(size % multiple for size in sizes)}
    largest = LARGEST_HEAD if capability[0] == 9 else 128
    needs = {
        "math": {},
        "flash": on_tensor_cores
        | {
            "takes no mask": request.get("mask") is None,
            f"needs one head size, of at most {LARGEST_HEAD}": len(sizes) == 1 and q[-1] <= LARGEST_HEAD,
            "is causal only with as many queries as keys": not request.get("causal") or q[-2] == k[-2],
        },
        "efficient": whole_vectors
        | {
            "takes no grouped heads": q[:-2] == k[:-2],
            "takes bf16 only from sm_80": dtype != "bf16" or capability >= (8, 0),
        },
        "cudnn": on_tensor_cores
        | whole_vectors
        | {f"needs head sizes of at most {largest}": max(sizes) <= largest, "needs two keys or more": k[-2] > 1},
    }
    return next((f"{backend} {need}" for need, is_met in needs[backend].items() if not is_met), None)


def _backend(device: MatrixDevice, capability: tuple[int, int], dtype: str, request: Request) -> str:
    order = ("cudnn", *SDPA_BACKENDS[:-1]) if capability[0] in (9, 10) else SDPA_BACKENDS
    enabled = device.sdpa_kernel.split("+") if device.sdpa_kernel else order
    tried = enabled if device.sdpa_priority else [backend for backend in order if backend in enabled]
    objections = {backend: _objection(backend, capability, dtype, request) for backend in tried}
    for backend in (backend for backend, objection in objections.items() if not objection):
        return backend
    reasons = "; ".join(map(str, objections.values()))
    raise DeviceError(f"PyTorch has no kernel for this attention with sdpa_kernel={device.sdpa_kernel}: {reasons}.")


def choose(device: MatrixDevice, request: Request) -> Choice:
    dtype, capability = tensor_format(device, request), device._chip.product(device.name).capability
    if (device.dtype or dtype) not in FORMATS:
        if device.kernel:
            raise NotModelledError(f"kernel={device.kernel} takes {', '.join(FORMATS)}, not dtype={device.dtype}.")
        return Choice({}, unmodelled(f"PyTorch's attention in {device.dtype or dtype}"))
    formats = {"dtype": dtype, "out_dtype": dtype}
    if device._chip.vendor != "NVIDIA" or not capability:
        return Choice(formats, unmodelled(f"PyTorch's attention on {device.name}"))
    backend = _backend(device, capability, dtype, request)
    if backend == "math":
        schedules = ("cuBLAS's usual schedules for the two float32 products of attention's math backend",)
        return Choice(formats | {"kernel": "math"}, Evidence("document", SOURCE, assumed=schedules))
    if not has_positive_scale(request):
        return Choice(formats, unmodelled("fused attention with a scale that is not positive"))
    if setting := schedule_setting(device):
        return Choice(formats, unmodelled(f"fused attention with {setting}"))
    flash, assumed = flash_settings(device, request)
    if backend == "flash":
        return Choice(formats | flash | {"fast_math": False}, Evidence("document", SOURCE, assumed=assumed))
    # FlashAttention-2 is the nearest kernel that is modelled.
    unit = dict.fromkeys(("instruction", "accumulate")) if dtype == "fp32" else {}
    return Choice(formats | flash | unit, unmodelled(f"PyTorch takes {_CLOSED[backend]} here"))
