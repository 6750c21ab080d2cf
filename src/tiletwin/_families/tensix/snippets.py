"""A tuned setting, written as ttnn code."""

from tiletwin._families.tensix.device import TensixDevice
from tiletwin._families.tensix.tuning import LIBRARY
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div

_TYPES = {"bf16": "bfloat16", "fp32": "float32", "tf32": "float32", "bfp8_b": "bfloat8_b", "bfp4_b": "bfloat4_b"}
# The calls that take a configuration. An operand that was not given is None.
_CALLS = {
    "matmul": "matmul(a, b",
    "linear": "linear(x, w, bias={bias}, transpose_b=True",
    "attention": "transformer.scaled_dot_product_attention("
    "q, k, v, attn_mask={mask}, is_causal={causal}, scale={scale}",
    "softmax": "softmax(x, {axis}",
    "rms_norm": "rms_norm(x, epsilon={eps}, weight={gamma}",
    "layer_norm": "layer_norm(x, epsilon={eps}, weight={gamma}, bias={beta}",
    **dict.fromkeys(("sum", "row_sum", "column_sum"), "sum(x, {axis}"),
    "mean": "mean(x, {axis}",
}


def _type(name: str | None) -> str:
    return f"ttnn.{_TYPES.get(name or '', name)}"


def _program_config(call: OpCall, device: TensixDevice) -> list[str]:
    batches, rows, columns = call.shape
    across, down = device._cores
    return [
        "blocks = ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(",
        f"    compute_with_storage_grid_size={device._cores}, in0_block_w={device.in0_block_w},",
        f"    per_core_M={ceil_div(batches * ceil_div(rows, TILE), down)},",
        f"    per_core_N={ceil_div(columns, TILE * across)},",
        "    out_subblock_h=1, out_subblock_w=1, transpose_mcast=False, fused_activation=None,",
        ")",
    ]


def code(call: OpCall, device: TensixDevice) -> list[str]:
    lines = [
        f"{name} = ttnn.from_torch({name}, dtype={_type(fmt)}, layout=ttnn.TILE_LAYOUT, device=device)"
        for name, fmt in call.operand_formats(device).items()
    ]
    lines += [
        "config = ttnn.init_device_compute_kernel_config(",
        f"    device.arch(), math_fidelity=ttnn.MathFidelity.{device.math_fidelity},",
        f"    math_approx_mode={bool(device.math_approx_mode)},",
        f"    fp32_dest_acc_en={bool(device.fp32_dest_acc_en)}, packer_l1_acc={bool(device.packer_l1_acc)},",
        ")",
    ]
    if call.op.name not in _CALLS:
        return [*lines, f"# ttnn's {call.op.name} takes no such configuration, so use it in your own kernel."]
    keywords = "compute_kernel_config=config"
    if call.geometry.factors:
        keywords += f", dtype={_type(device.out_dtype)}"
        usual = call.resolve(device.replace(preset=LIBRARY, in0_block_w=None)).settings["in0_block_w"]
        if device.in0_block_w and device.in0_block_w != usual:
            lines += _program_config(call, device)
            keywords += ", program_config=blocks"
    return [*lines, f"y = ttnn.{_CALLS[call.op.name].format_map(call.spelled())}, {keywords})"]


def caveat(call: OpCall, device: TensixDevice) -> str | None:
    if call.op.name in _CALLS and (device.preset != LIBRARY or device.evidence.approximate):
        return f"The scores are for tiletwin's steps. ttnn's own {call.op.name} may take others, and give other bits."
    return None
