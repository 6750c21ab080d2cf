"""A tuned setting, written as ttnn code."""

from tiletwin._devices.settings import split_pair
from tiletwin._families.tensix.device import TensixDevice, grid_sides
from tiletwin._families.tensix.ttnn_variants import CONFIGURED, LIBRARY
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div

_TYPES = {"bf16": "bfloat16", "fp32": "float32", "tf32": "float32", "bfp8_b": "bfloat8_b", "bfp4_b": "bfloat4_b"}
_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "attention": "transformer.scaled_dot_product_attention"},
    **{f"{line}_{pool}": pool for line in ("row", "column") for pool in ("sum", "max")},
}
_KEYWORDS = {
    **{"axis": "dim", "eps": "epsilon", "gamma": "weight", "residual": "residual_input_tensor"},
    **{"causal": "is_causal", "scaler": "scalar"},
}
_WITHOUT_A_CALL = ("silu_mul", "log_softmax")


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


def _tensors(call: OpCall, device: TensixDevice) -> list[str]:
    first, second = split_pair(str(device.dtype))
    lines = []
    for name in call.inputs:
        is_data = name in call.op.required or name == "residual"
        fmt = first if name == call.op.operands[0] else second if is_data else device.weight_dtype or second
        source = f"{name}.T" if name == "w" else name
        lines.append(f"{name} = ttnn.from_torch({source}, dtype={_type(fmt)}, layout=ttnn.TILE_LAYOUT, device=device)")
    return lines


def _call(call: OpCall, more: list[str]) -> str:
    """Only what was given is passed on."""
    op, spelled = call.op.name, call.spelled()
    name, renamed = _NAMES.get(op, op), dict(_KEYWORDS)
    given = [key for key in spelled if key in call.arguments and key not in call.op.required]
    if op.endswith("_norm"):
        renamed["beta"] = "bias"
        given.remove("axis")
    elif op == "attention":
        renamed["mask"] = "attn_mask"
    elif op == "softmax" and {"mask", "scale"} & set(given):
        name = "scale_mask_softmax"
        given.remove("axis")
    elif op == "gelu":
        given.remove("approximate")
        more = ["variant=ttnn.GeluVariant.Tanh"] if call.arguments["approximate"] == "tanh" else more
    keywords = [f"{renamed.get(key, key)}={spelled[key]}" for key in given]
    return f"y = ttnn.{name}({', '.join([*(str(spelled[key]) for key in call.op.required), *keywords, *more])})"


def code(call: OpCall, device: TensixDevice) -> list[str]:
    lines, op = _tensors(call, device), call.op.name
    if op not in CONFIGURED and device.kernel and op not in _WITHOUT_A_CALL:
        fast = device.fast_and_approximate_mode
        more = [f"fast_and_approximate_mode={fast}"] * (fast is not None)
        return [*lines, _call(call, [_type(device.out_dtype)] if op == "typecast" else more)]
    lines += [
        "config = ttnn.init_device_compute_kernel_config(",
        f"    device.arch(), math_fidelity=ttnn.MathFidelity.{device.math_fidelity},",
        f"    math_approx_mode={bool(device.math_approx_mode)},",
        f"    fp32_dest_acc_en={bool(device.fp32_dest_acc_en)}, packer_l1_acc={bool(device.packer_l1_acc)},",
        ")",
    ]
    if op not in CONFIGURED:
        return [*lines, f"# ttnn's {op} takes no such configuration, so use it in your own kernel."]
    more = ["compute_kernel_config=config"]
    if device.k_chunk_size:
        lines += [
            f"chunks = ttnn.SDPAProgramConfig(compute_with_storage_grid_size={device._cores},",
            f"    q_chunk_size={device.q_chunk_size}, k_chunk_size={device.k_chunk_size},",
            f"    exp_approx_mode={device.exp_approx_mode})",
        ]
        more.append("program_config=chunks")
    if call.geometry.factors:
        more.append(f"dtype={_type(device.out_dtype)}")
        usual = call.resolve(device.replace(preset=LIBRARY, in0_block_w=None)).settings["in0_block_w"]
        if device.in0_block_w and device.in0_block_w != usual:
            lines += _program_config(call, device)
            more.append("program_config=blocks")
        elif device.core_grid:
            more.append("core_grid=ttnn.CoreGrid(x={}, y={})".format(*grid_sides(device.core_grid)))
    return [*lines, _call(call, more)]


def caveat(call: OpCall, device: TensixDevice) -> str | None:
    if call.op.name in CONFIGURED and (device.preset != LIBRARY or device.evidence.approximate):
        return f"The scores are for tiletwin's steps. ttnn's own {call.op.name} may take others, and give other bits."
    return None
