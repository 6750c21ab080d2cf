"""The product that PyTorch asks of cuBLAS, or of AMD's like of it. Which kernel answers is the library's secret."""

from dataclasses import replace

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice
from tiletwin._devices.request import Request
from tiletwin._devices.settings import Change, join_pair, split_pair
from tiletwin._families.matrix.device import MatrixDevice, element_format, fitting_modes, has_unit_for, is_integer
from tiletwin._families.matrix.presets.pytorch.vector import SOURCE, tensor_format, unmodelled
from tiletwin._families.matrix.scaling_settings import fp8_formats
from tiletwin._families.matrix.schedule_settings import SCHEDULE
from tiletwin._families.matrix.shader_cores import FMA, core_modes
from tiletwin._formats.catalogue import FP16, FP32, TF32
from tiletwin._ops.matmul.shapes import shapes_of_any_size

_PROMOTION = 128
_RECORDER = "cuBLASLt's choice on a card, as Naci Cankaya recorded it, which another version may not make"
# For bf16 F.linear, by product and then (m, k, n): the slices, their merge, and the kernel's step along K.
# From NaciCankaya/hardware_rounding_error_predictor (Apache-2.0). No model has matched the one whose merge is None.
_SPLITS: dict[str, dict[tuple[int, int, int], tuple[int, str | None, int]]] = {
    "a100": {
        (100, 9728, 2560): (5, "partials", 64),
        (250, 9728, 2560): (2, "running", 64),
        (1000, 9728, 2560): (4, "running", 64),
    },
    "l40s": {
        (100, 9728, 2560): (3, "partials", 64),
        (250, 9728, 2560): (3, "partials", 32),
        (1000, 9728, 2560): (3, "running", 32),
        (4000, 9728, 2560): (3, "running", 32),
    },
    "h100": {(100, 9728, 2560): (3, None, 64)},
}
_RECORDED = {(m, k, n) for m in (100, 250, 1000, 4000) for k, n in ((9728, 2560), (2560, 9728))}
"""On those products. The ones that are not listed above were not split."""


def _formats(device: MatrixDevice, request: Request, by_vector: bool) -> Change:
    """A product with a vector never takes TF32, and `dot` never takes the matrix unit."""
    if device.scaling and not device.dtype:
        device = device.replace(dtype=fp8_formats(device._chip)[0])
    is_narrow = all(fmt.storage.itemsize == 1 for fmt in request.own)
    dtype = device.dtype or (join_pair(*request.own) if is_narrow else tensor_format(device, request))
    if not device.dtype and dtype == "fp32" and device.allow_tf32 and not by_vector and has_unit_for(device, TF32):
        dtype = "tf32"
    settings: Change = {"dtype": dtype}
    if dtype == "tf32" and device._chip.vendor == "NVIDIA":
        settings["input_rounding"] = "nearest_away"
    elif dtype in ("bf16", "fp16"):
        settings["out_dtype"] = dtype
        is_dot = len(request.shape("a")) == len(request.shape("b")) == 1
        if is_dot or not has_unit_for(device, element_format(dtype)):
            settings["instruction"] = FMA
        elif dtype == "fp16" and device.allow_fp16_accumulation and device._chip.vendor == "NVIDIA":
            settings["accumulate"] = None if device.instruction else FP16.name
    elif element_format(split_pair(dtype)[0]).storage.itemsize == 1:
        # A library that scales returns the format that it was given.
        is_returned = device.scaling and request.own[0] in (FP16, FP32)
        settings["out_dtype"] = request.own[0].name if is_returned else "bf16"
        if device.architecture in ("ada", "hopper") and not device.use_fast_accum:
            modes = fitting_modes(device.replace(dtype=dtype))
            settings["promote_every"] = None if modes[0].scale else _PROMOTION
    return settings


def _recorded(device: MatrixDevice, shape: tuple[int, int, int]) -> Choice:
    slices, merge, step = _SPLITS[device._chip.product(device.name).stands_for or device.name].get(shape, (1, "", 1))
    if slices == 1:
        return Choice({}, Evidence("document", _RECORDER))
    settings: Change = {"split_k": slices, "split_step": step}
    if merge is None:
        return Choice(settings, unmodelled("cuBLAS was seen to split this product in a way of its own"))
    if device.allow_bf16_reduced_precision_reduction is False:
        kept = f"cuBLAS keeps its {slices} slices for {'x'.join(map(str, shape))}, and merges them in fp32"
        return Choice(settings, Evidence("document", _RECORDER, assumed=(kept,)))
    return Choice(settings | {"split_merge": merge, "partial_dtype": "bf16"}, Evidence("document", _RECORDER))


def choose(device: MatrixDevice, request: Request) -> Choice:
    if not core_modes(device._chip):
        return Choice({}, unmodelled(f"PyTorch's product on {device.name}"))
    if is_integer(device):
        return Choice({}, Evidence("document", SOURCE))
    left, right = (request.shape(key) for key in ("ab" if request.op == "matmul" else "xw"))
    shapes = shapes_of_any_size(left, right if request.op == "matmul" else right[::-1])
    settings = _formats(device, request, by_vector=len(right) == 1)
    if request.get("c") is not None:
        settings["c_after_sum"] = True
    if device.instruction or not device.settings.keys().isdisjoint(SCHEDULE):  # the user has named the kernel
        return Choice(settings, Evidence("document", SOURCE))

    shape, card = (shapes.rows, shapes.k, shapes.n), device._chip.product(device.name)
    size = f"{shapes.batches} of " * (shapes.batches > 1) + "x".join(map(str, shape))
    is_plain = shapes.batches == 1 and settings["dtype"] == "bf16" and request.get("bias") is request.get("c") is None
    if is_plain and shape in _RECORDED and (card.stands_for or card.name) in _SPLITS:
        schedule, evidence = _recorded(device, shape)
        if evidence and request.op == "matmul":
            evidence = replace(evidence, assumed=(*evidence.assumed, f"b lies as F.linear's weight does, for {size}"))
        return Choice(settings | dict(schedule), evidence)
    library = "cuBLAS" if device._chip.vendor == "NVIDIA" else "ROCm"
    assumed = [f"{library} takes K in order, with no split, for {settings['dtype']} {size}"]
    assumed += [f"{library} runs one row or column like any other product, though it often does not"] * (
        1 in shape[::2]
    )
    assumed += ["cuBLAS rounds to TF32 with ties away from zero, as one report shows"] * ("input_rounding" in settings)
    return Choice(settings, Evidence("document", SOURCE, assumed=tuple(assumed)))
