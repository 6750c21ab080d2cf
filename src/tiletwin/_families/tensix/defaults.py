"""Fills in the settings that a Tensix device leaves open, for one call, and says what the result rests on."""

from collections.abc import Mapping

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.request import Request, only_accumulates
from tiletwin._devices.settings import join_pair, split_pair
from tiletwin._errors import NotModelledError
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.catalogue import BF16, FP16
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._units.panels import Side
from tiletwin._units.tensix import sfpu

_SFPU = Evidence("document", "the SFPU sequences in tt-metal's kernels; SFPMAD matches ttsim 1.10.0")
_COMPOSED = Evidence("document", "tiletwin's own sequence of instructions that match ttsim 1.10.0")


def _takes_fp16(request: Request) -> bool:
    return not request.steps & {"function", "max", "buffer"}


def dtype_of(device: TensixDevice, request: Request) -> str:
    if device.dtype:
        return device.dtype
    if set(request.own) == {FP16} and _takes_fp16(request):
        return "fp16"
    names = ["bf16" if BF16.holds(fmt) else "fp32" for fmt in request.own]
    return join_pair(names[0], names[-1])


def stored_as(dtype: str) -> str:
    """The format in memory of the first operand, which a result has by default."""
    return split_pair(dtype)[0].replace("tf32", "fp32")


def _check(device: TensixDevice, request: Request) -> None:
    fp16_dst = device.dtype == "fp16" and not device.fp32_dest_acc_en
    if device.dtype == "fp16" and (not _takes_fp16(request) or device.preset):
        raise NotModelledError(
            f"fp16 is not modelled for {request.op} here. It is for matmul, add, sub, mul and sums, with no preset."
        )
    if fp16_dst and device.packer_l1_acc and device.in0_block_w:
        raise NotModelledError("packer_l1_acc is not modelled for an fp16 Dst. Set fp32_dest_acc_en=true.")
    if not fp16_dst and "fp16" in (device.out_dtype, device.partial_dtype, device.weight_dtype):
        raise NotModelledError(
            "Packing to fp16 is modelled only from an fp16 Dst. Choices: bf16, fp32, bfp8_b, bfp4_b."
        )
    if device.kernel and device._reorders_chain and "mean" in request.steps:
        raise NotModelledError(f"what_if={device.what_if} changes a reduce program, so it cannot go with a kernel.")
    if only_accumulates(request.steps) and "product" in request.steps:
        device._require_blocks()
        if device.swap_operands and "bfp" in f"{device.dtype} {device.out_dtype} {device.partial_dtype}":
            raise NotModelledError(
                "With bfp formats, swapping changes which values share an exponent. Transpose the operands."
            )


def complete(device: TensixDevice, request: Request, preferred: Mapping[str, object]) -> TensixDevice:
    steps, dtype = request.steps, dtype_of(device, request)
    chosen: dict[str, object] = {"dtype": dtype, "math_fidelity": "HiFi4", "fp32_dest_acc_en": "32" in dtype}
    if "function" in steps:
        chosen["math_approx_mode"] = False
    chosen |= {**preferred, **device.settings}

    dst = "fp32" if chosen["fp32_dest_acc_en"] else "fp16" if dtype == "fp16" else "bf16"
    keeps_dst = dtype == "fp16" or (only_accumulates(steps) and device.preset is None)
    chosen.setdefault("out_dtype", dst if keeps_dst else stored_as(dtype))
    if "product" in steps and "in0_block_w" in chosen:
        chosen.setdefault("partial_dtype", dst if dst != "bf16" or chosen.get("packer_l1_acc") else chosen["out_dtype"])
        if dst == "fp32":
            chosen.setdefault("unpack_to_dest", True)
    if "buffer" in steps:
        chosen.setdefault("buffer_dtype", "fp32" if stored_as(dtype) == "fp32" else "bf16")
    device = device.replace(**chosen)
    _check(device, request)
    return device


def with_scales(device: TensixDevice, operands: dict[Side, Matrices]) -> TensixDevice:
    raise NotModelledError("Tensix takes no block scales. Its block formats are bfp8_b and bfp4_b.")


def evidence(device: TensixDevice, request: Request) -> tuple[Evidence | None, Evidence | None]:
    unit = device._unit_evidence()
    if lacking := sorted(request.functions - sfpu.FUNCTIONS.keys()):
        return unit, Evidence("document", f"the true {lacking[0]}, since the SFPU's is not modelled", approximate=True)
    if "function" in request.steps:
        return unit, _SFPU
    return unit, _COMPOSED if "buffer" in request.steps or request.steps == {"product", "add"} else None
