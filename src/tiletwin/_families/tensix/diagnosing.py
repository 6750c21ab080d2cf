"""What `diagnose` searches on Tensix, and how far rounding there can go."""

from tiletwin._devices.settings import EITHER, Change, crossed, each
from tiletwin._families.tensix.device import FIDELITIES, TensixDevice, multiplies
from tiletwin._families.tensix.ttnn_variants import attention_programs, library_calls
from tiletwin._formats.catalogue import BF16, FP16, FP32, Format
from tiletwin._formats.tile_formats import BFP4_B, BFP8_B, TILE, TileFormat
from tiletwin._ops.family import Suspects
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div

NARROW_OUTPUTS: tuple[TileFormat, ...] = (BFP4_B, BFP8_B)
HAS_INFINITIES = False
"""The top exponent is an ordinary one to the matrix unit."""
TRACEABLE: tuple[str, ...] = (
    "dtype",
    "input_rounding",
    "math_fidelity",
    "swap_operands",
    "math_approx_mode",
    "what_if",
)
OF_ONE_CHIP: tuple[str, ...] = ("grid", "renormalisation_fault")


def _block_lengths(tiles: int) -> list[int]:
    lengths = {length for length in range(1, min(tiles, 256)) if tiles % length == 0 or length in (2, 4, 8, 16)}
    return sorted(lengths)[:16]


def _schedules(depth: int) -> list[Change]:
    plain = dict.fromkeys(("preset", "in0_block_w", "packer_l1_acc", "partial_dtype", "unpack_to_dest"))
    spills: list[Change] = [{}, {"packer_l1_acc": True}, {"unpack_to_dest": False}]
    spills += [*each("partial_dtype", ("bf16", "bfp8_b")), {"packer_l1_acc": True, "partial_dtype": "bf16"}]
    return [plain, *crossed([plain], each("in0_block_w", _block_lengths(ceil_div(depth, TILE))), spills)]


def suspects(call: OpCall, device: TensixDevice) -> Suspects:
    steps, is_product = call.op.steps, bool(call.geometry.factors)
    formats = ["bf16", "fp32", "bfp8_b", "bfp4_b"]
    if is_product:
        formats += [f"{str(device.dtype).partition('/')[0]}/{second}" for second in formats]
    inputs = [*each("input_rounding", ("nearest", "truncate")), *each("dtype", formats)]
    axes = [each("fp32_dest_acc_en", EITHER)]
    if multiplies(steps):
        axes.append(each("math_fidelity", FIDELITIES))
    if is_product or steps == {"mul"}:
        axes.append(each("swap_operands", (None, True)))
    if "function" in steps:
        axes += [each("math_approx_mode", EITHER), each("reciprocal", (None, "herrera"))]
    if steps == {"function"}:
        axes.append(each("unpack_to_dest", (None, True)))
    if "buffer" in steps:
        axes.append(each("buffer_dtype", ("bf16", "fp32")))
    extras: list[Change] = [{"bfp8_pack_precise": True}]
    if "row_sum" in steps:
        extras += each("row_sum", ("gapool", None))
    if "function.rsqrt" in call.op.stages:
        extras += each("what_if", ("wrong_rsqrt", "round_before_pack", "gamma_times_column"))
    schedules = _schedules(call.depth) if is_product else attention_programs(call) if device.k_chunk_size else [{}]
    if is_product and "c" in call.arguments:
        schedules += crossed([{"c_after_sum": not device.c_after_sum}], schedules)
    # With a kernel, the buffers and much else follow from the configuration, so only the library's own ways are tried.
    units = [*([] if device.kernel and not is_product else crossed(*axes)), *library_calls(call, device)]
    return Suspects(inputs, [*extras, *units], schedules)


def accumulator(device: TensixDevice) -> Format:
    return FP32 if device.fp32_dest_acc_en else FP16 if device.dtype == "fp16" else BF16


def least_noise(call: OpCall, device: TensixDevice) -> float:
    """A sum that rounds the other way moves its column by a last place."""
    if not call.geometry.whole:
        return 0
    wide = device.buffer_dtype == "fp32" and device.fp32_dest_acc_en and not device.column_dtype
    return 2.0 ** -(FP16 if wide else BF16).fraction_bits


def inseparable(device: TensixDevice) -> int:
    return TILE if "bfp" in str(device.dtype) else 1
