"""Fills in the settings that a Tensix device leaves open, for one op."""

import functools

from tiletwin._devices.base import Evidence
from tiletwin._devices.settings import Setting, join_pair, split_pair
from tiletwin._errors import NotModelledError
from tiletwin._families.tensix.device import TTSIM, TensixDevice
from tiletwin._families.tensix.presets import ttnn
from tiletwin._formats.catalogue import BF16, FP16, Format

ACCUMULATED = ("matmul", "add", "sub", "mul")
"""The ops whose result is by default Dst itself."""
POOLS = ("row_sum", "column_sum", "row_max", "column_max")
FUNCTIONS = ("exp", "reciprocal", "rsqrt", "sigmoid", "silu")

_SFPU = Evidence("document", f"the sequences of {ttnn.RELEASE}; SFPMAD matches ttsim 1.10.0")
_CARD = Evidence("silicon", "seven scores that D. Herrera measured on a Blackhole; bits from ttsim 1.10.0")


def _own_dtype(op: str, own: tuple[Format, ...]) -> str:
    if set(own) == {FP16} and op in (*ACCUMULATED, "row_sum", "column_sum"):
        return "fp16"
    names = ["bf16" if BF16.holds(fmt) else "fp32" for fmt in own]
    return join_pair(names[0], names[-1])


def _evidence(op: str, device: TensixDevice) -> Evidence:
    if device.preset == "ttnn":
        if op in ("matmul", *FUNCTIONS):
            return Evidence("document", f"the defaults of {ttnn.RELEASE}; arithmetic from ttsim 1.10.0")
        return Evidence("document", f"the settings of {ttnn.RELEASE}, whose kernel's steps differ", approximate=True)
    if op in (*ACCUMULATED, *POOLS):
        return TTSIM
    herrera = {"preset": "herrera", "dtype": "bf16", "math_fidelity": "HiFi4", "fp32_dest_acc_en": True}
    herrera |= {"math_approx_mode": False, "buffer_dtype": "bf16", "reciprocal": "herrera", "out_dtype": "bf16"}
    if (
        device.architecture == "blackhole"
        and op in ("softmax", "rms_norm", "layer_norm")
        and device.settings == herrera
    ):
        return _CARD
    return _SFPU


def _check_fp16(op: str, device: TensixDevice) -> None:
    fp16_dst = device.dtype == "fp16" and not device.fp32_dest_acc_en
    if device.dtype == "fp16" and (op not in (*ACCUMULATED, "row_sum", "column_sum") or device.preset):
        raise NotModelledError(
            f"fp16 is not modelled for {op} here. It is for matmul, add, sub, mul and sums, with no preset."
        )
    if fp16_dst and device.packer_l1_acc and device.in0_block_w:
        raise NotModelledError("packer_l1_acc is not modelled for an fp16 Dst. Set fp32_dest_acc_en=true.")
    if not fp16_dst and "fp16" in (device.out_dtype, device.partial_dtype, device.weight_dtype):
        raise NotModelledError(
            "Packing to fp16 is modelled only from an fp16 Dst. Choices: bf16, fp32, bfp8_b, bfp4_b."
        )


@functools.lru_cache(maxsize=4096)
def resolved(
    device: TensixDevice, op: str, own: tuple[Format, ...], shape: ttnn.MatmulShape | None = None
) -> TensixDevice:
    """`own` is the formats in which the operands arrive. A setting that the user made always stands."""
    given = device.settings
    dtype = device.dtype or _own_dtype(op, own)
    inputs = split_pair(dtype)
    stored = inputs[0].replace("tf32", "fp32")
    uses_sfpu = op not in (*ACCUMULATED, *POOLS)
    chosen: dict[str, Setting] = {"dtype": dtype, "math_fidelity": "HiFi4", "fp32_dest_acc_en": "32" in dtype}
    if uses_sfpu:
        chosen["math_approx_mode"] = False
    if device.preset == "herrera":
        chosen["fp32_dest_acc_en"] = True
        if uses_sfpu:
            chosen["reciprocal"] = "herrera"
    elif device.preset == "ttnn" and op != "matmul":
        chosen |= ttnn.vector_defaults(op, stored == "fp32")
    elif device.preset == "ttnn" and shape:
        chosen |= ttnn.matmul_defaults(given, inputs, shape, device._cores, device.architecture == "wormhole")
    chosen |= given

    dst = "fp32" if chosen["fp32_dest_acc_en"] else "fp16" if dtype == "fp16" else "bf16"
    keeps_dst = (
        dtype == "fp16" or (op in ACCUMULATED and device.preset is None) or (op, device.preset) == ("matmul", "herrera")
    )
    chosen.setdefault("out_dtype", dst if keeps_dst else stored)
    if op == "matmul" and "in0_block_w" in chosen:
        chosen.setdefault("partial_dtype", dst if dst != "bf16" or chosen.get("packer_l1_acc") else chosen["out_dtype"])
        if dst == "fp32":
            chosen.setdefault("unpack_to_dest", True)
    if device.preset == "ttnn" and op in FUNCTIONS and dst == "fp32":
        chosen.setdefault("unpack_to_dest", True)
    if uses_sfpu and op not in FUNCTIONS:
        wide = dst == "fp32" if device.preset == "ttnn" else stored == "fp32"
        chosen.setdefault("buffer_dtype", "fp32" if wide else "bf16")
    device = device.replace(**chosen)
    _check_fp16(op, device)
    if op == "matmul" and device.swap_operands and "bfp" in f"{dtype} {device.out_dtype} {device.partial_dtype}":
        raise NotModelledError(
            "With bfp formats, swapping changes which values share an exponent. Transpose the operands."
        )
    return device._resting_on(_evidence(op, device))
