"""Fills in the settings that a device leaves open, for one call, and says what the result rests on."""

import functools
from collections.abc import Iterable, Mapping

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.request import Request, only_accumulates
from tiletwin._devices.settings import split_pair
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.matrix.device import TF32X3, MatrixDevice, fitting_modes, is_integer, mode_of
from tiletwin._families.matrix.modes import Mode, Pair
from tiletwin._families.matrix.scaling_settings import ONLY_LINEAR, fp8_formats
from tiletwin._families.matrix.schedule_settings import SCHEDULE
from tiletwin._formats.blocks import holds_scales
from tiletwin._formats.catalogue import BF16, FP32, FP64, TF32, Format
from tiletwin._formats.scaling import usual_rule
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._parallel import ceil_div
from tiletwin._units.panels import Side

MATMUL_ONLY = ("accumulate", "instruction", "c_dtype", "c_after_sum", *SCHEDULE)
"""The settings that mean nothing to a vector op."""
ONLY_PRODUCTS = "Integer modes run only products. A bias can start the sum, as matmul's c."
_BIAS = Evidence("document", "the bias joins the fp32 sum, as in cuBLASLt's epilogue")


def nearest_inputs(modes: Iterable[Mode], own: Pair) -> Pair:
    """The data's own formats if the chip has them, else the narrowest that hold the data, else the finest."""
    pairs = [pair for mode in modes for pair in mode.pairs]
    if own in pairs:
        return own
    holding = [pair for pair in pairs if all(map(Format.holds, pair, own)) and FP64 not in pair]
    if holding:
        return min(holding, key=lambda pair: (sum(fmt.storage.itemsize for fmt in pair), TF32 in pair))
    if FP64 in own and (FP64, FP64) in pairs:
        return FP64, FP64
    same = [pair for pair in pairs if pair[0] == pair[1]]
    if pairs[0][0].is_integer:  # arrays do not say which integers they are meant as, so take the chip's first
        return pairs[0]
    return max(same, key=lambda pair: (pair[0] != FP64, pair[0].fraction_bits, pair[0].emax))


@functools.lru_cache(maxsize=4096)
def resolved(device: MatrixDevice, own: Pair = (BF16, BF16)) -> MatrixDevice:
    """Fill in every default of a matmul whose operands arrive in the formats `own`."""
    if device.scaling:
        rule = device.scale_rule or usual_rule(device.scaling)
        device = device.replace(dtype=device.dtype or fp8_formats(device._chip)[0], accumulate=FP32, scale_rule=rule)
    if device.dtype is None:
        modes = fitting_modes(device)
        unscaled = [mode for mode in modes if mode.scale is None]
        floats = [mode for mode in unscaled if not mode.accumulate.is_integer]
        device = device.replace(dtype=nearest_inputs(floats or unscaled or modes, own))
    mode = mode_of(device)
    device = device.replace(
        accumulate=mode.accumulate,
        instruction=mode.instruction,
        scale_dtype=mode.scale,
        scale_block=mode.scale_block,
    )
    summed_in = FP32 if device.promote_every else mode.accumulate
    out_dtype = device.out_dtype or summed_in
    stored = out_dtype if device.split_merge else summed_in
    usual_rounding = "truncate" if device.dtype in ("tf32", TF32X3) else "nearest"
    return device.replace(
        instruction=mode.instruction if mode_of(device) == mode else f"{mode.instruction}.k{mode.k}",
        input_rounding=None if summed_in.is_integer else device.input_rounding or usual_rounding,
        partial_dtype=device.partial_dtype or (stored if device.split_k else None),
        out_dtype=out_dtype,
    )


def _for_vectors(device: MatrixDevice, request: Request) -> MatrixDevice:
    """The ops that the matrix unit has no part in."""
    own, offered = request.own, {fmt for mode in device._chip.modes for fmt in mode.inputs}
    dtype = device.dtype or (own[0].name if len(set(own)) == 1 and own[0] in offered else "fp32")
    if device.scale_dtype:
        raise NotModelledError(f"Block scales exist only in matmul. Choose a plain format instead of {dtype}.")
    dtype = "fp32" if "tf32" in dtype else dtype
    accumulator = device.accumulate or ("fp64" if dtype == "fp64" else "fp32")
    return device.replace(
        **dict.fromkeys(MATMUL_ONLY),
        dtype=dtype,
        input_rounding=device.input_rounding if dtype != "fp32" else None,
        out_dtype=device.out_dtype or (accumulator if only_accumulates(request.steps) else split_pair(dtype)[0]),
    )


def complete(device: MatrixDevice, request: Request, preferred: Mapping[str, object]) -> MatrixDevice:
    if device.scaling and request.steps - {"add"} != {"product"}:
        raise NotModelledError(f"{ONLY_LINEAR}. Leave it out for {request.op}.")
    device = device.replace(**{key: value for key, value in preferred.items() if key not in device.settings})
    if is_integer(device) and request.steps - {"add"} != {"product"}:
        raise NotModelledError(ONLY_PRODUCTS)
    if "product" not in request.steps:
        return _for_vectors(device, request)
    chosen = resolved(device, (request.own[0], request.own[-1]))
    if only_accumulates(request.steps) or device.out_dtype or chosen.dtype not in ("bf16", "fp16"):
        return chosen
    return chosen.replace(out_dtype=chosen.dtype)  # a fused op stores its result like its inputs


def with_scales(device: MatrixDevice, operands: dict[Side, Matrices]) -> MatrixDevice:
    if device.scaling:
        raise InputError("scaling finds the scales itself, so it takes no scale_a or scale_b.")
    scaled = {side: (x.values, x.scales) for side, x in operands.items() if x.scales is not None}
    modes = [mode for mode in fitting_modes(device) if mode.scale]
    if not modes:
        raise NotModelledError(
            f"{device} has no block-scaled instruction. Blackwell and RTX Blackwell have them, for "
            "e4m3, e5m2, e3m2, e2m3 and e2m1."
        )
    for side, (values, scales) in scaled.items():
        depth, count = values.shape[-1 - side], scales.shape[-1 - side]
        needed = {mode.scale_block: ceil_div(depth, mode.scale_block or 1) for mode in modes}
        modes = [mode for mode in modes if needed[mode.scale_block] == count]
        if not modes:
            choices = " or ".join(f"{number} (blocks of {block})" for block, number in needed.items())
            raise InputError(f"scale_{'ab'[side]} has {count} scales along k = {depth}, but needs {choices}.")
    arrays = [scales for _, scales in scaled.values()]
    if len({mode.scale for mode in modes}) > 1:
        # Powers of two may fit either format. The arrays' own type decides then, or else the chip's order.
        own = [mode for mode in modes if mode.scale and all(x.dtype == mode.scale.storage for x in arrays)]
        holding = [mode for mode in modes if mode.scale and all(holds_scales(mode.scale, x) for x in arrays)]
        modes = own or holding or modes
    return device.replace(scale_dtype=modes[0].scale, scale_block=modes[0].scale_block)


def evidence(device: MatrixDevice, request: Request) -> tuple[Evidence | None, Evidence | None]:
    unit = device._unit_evidence() if "product" in request.steps else None
    if unit and only_accumulates(request.steps):
        return unit, device._schedule_evidence() or (_BIAS if "add" in request.steps else None)
    arithmetic = "fp64" if device.dtype == "fp64" else "fp32"
    return unit, Evidence("document", f"IEEE {arithmetic}; vendors' kernels differ", approximate=True)
