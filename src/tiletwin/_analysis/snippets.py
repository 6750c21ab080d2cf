"""A tuned setting, written as ttnn or PyTorch code."""

from tiletwin._analysis.problem import Problem
from tiletwin._devices.base import Device
from tiletwin._devices.settings import split_pair
from tiletwin._families.matrix.device import TF32X3, MatrixDevice, element_format
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.catalogue import find_format
from tiletwin._formats.tile_formats import TILE
from tiletwin._parallel import ceil_div

_TTNN_TYPES = {"bf16": "bfloat16", "fp32": "float32", "tf32": "float32", "bfp8_b": "bfloat8_b", "bfp4_b": "bfloat4_b"}
# Each op's call. `config` is the keyword that ttnn takes for that op, if any.
_TTNN_CALLS = {
    "matmul": "ttnn.matmul(a, b, {config})",
    "softmax": "ttnn.softmax(x, -1, {config})",
    "rms_norm": "ttnn.rms_norm(x, epsilon=eps, weight=gamma, {config})",
    "layer_norm": "ttnn.layer_norm(x, epsilon=eps, weight=gamma, bias=beta, {config})",
    "row_sum": "ttnn.sum(x, -1, {config})",
    "column_sum": "ttnn.sum(x, -2, {config})",
}
_TORCH_CALLS = {
    "silu_mul": "torch.nn.functional.silu(a) * b",
    "silu": "torch.nn.functional.silu(x)",
    "softmax": "x.softmax(-1)",
    "rms_norm": "torch.nn.functional.rms_norm(x, x.shape[-1:], gamma, eps)",
    "layer_norm": "torch.nn.functional.layer_norm(x, x.shape[-1:], gamma, beta, eps)",
    "l2_norm": "x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()",
    "router_normalize": "x / x.sum(-1, keepdim=True)",
    "row_sum": "x.sum(-1)",
    "column_sum": "x.sum(-2)",
    "row_max": "x.amax(-1)",
    "column_max": "x.amax(-2)",
    "run_program": "your_kernel(x)",
}


def _operand_formats(problem: Problem, device: Device) -> dict[str, str]:
    first, second = split_pair(str(device.settings["dtype"]))
    given = (name for name in problem.op.operands if name in problem.arguments and name != "c")
    return {name: first if name in ("a", "x") else second for name in given}


def _program_config(problem: Problem, device: TensixDevice) -> list[str]:
    batches, rows, columns = problem.shape
    across, down = device._cores
    return [
        "blocks = ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(",
        f"    compute_with_storage_grid_size={device._cores}, in0_block_w={device.in0_block_w},",
        f"    per_core_M={ceil_div(batches * ceil_div(rows, TILE), down)},",
        f"    per_core_N={ceil_div(columns, TILE * across)},",
        "    out_subblock_h=1, out_subblock_w=1, transpose_mcast=False, fused_activation=None,",
        ")",
    ]


def _ttnn(problem: Problem, device: TensixDevice) -> list[str]:
    def ttnn_type(name: str | None) -> str:
        return f"ttnn.{_TTNN_TYPES.get(name or '', name)}"

    lines = [
        f"{name} = ttnn.from_torch({name}, dtype={ttnn_type(fmt)}, layout=ttnn.TILE_LAYOUT, device=device)"
        for name, fmt in _operand_formats(problem, device).items()
    ]
    lines += [
        "config = ttnn.init_device_compute_kernel_config(",
        f"    device.arch(), math_fidelity=ttnn.MathFidelity.{device.math_fidelity},",
        f"    math_approx_mode={bool(device.math_approx_mode)},",
        f"    fp32_dest_acc_en={bool(device.fp32_dest_acc_en)}, packer_l1_acc={bool(device.packer_l1_acc)},",
        ")",
    ]
    keywords = "compute_kernel_config=config"
    if problem.kind == "matmul":
        keywords += f", dtype={ttnn_type(device.out_dtype)}"
        if (
            device.in0_block_w
            and device.in0_block_w
            != problem.resolve(device.replace(preset="ttnn", in0_block_w=None)).settings["in0_block_w"]
        ):
            lines += _program_config(problem, device)
            keywords += ", program_config=blocks"
    if problem.op.name not in _TTNN_CALLS:
        return [*lines, f"# ttnn's {problem.op.name} takes no such configuration, so use it in your own kernel."]
    return [*lines, f"y = {_TTNN_CALLS[problem.op.name].format(config=keywords)}"]


def _torch_type(name: str | None) -> str:
    return f"torch.{find_format(name).storage.name}"


def _torch_matmul(device: MatrixDevice) -> list[str]:
    dtype, out = split_pair(str(device.dtype))[0], _torch_type(device.out_dtype)
    if device.scale_dtype:
        return [
            f"# Quantise a and b to {dtype} along K, and lay the scales out as cuBLAS wants them.",
            f"y = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype={out})",
        ]
    if dtype == TF32X3:
        return ["# PyTorch has no 3xTF32. In a Triton kernel:", 'acc = tl.dot(a, b, acc, input_precision="tf32x3")']
    if element_format(dtype).storage.itemsize == 1:
        fast = not device.promote_every
        return [
            "one = torch.ones((), device=a.device)",
            f"y = torch._scaled_mm(a, b.T.contiguous().T, one, one, out_dtype={out}, use_fast_accum={fast})",
        ]
    flags = {
        "tf32": ["allow_tf32 = True"],
        "fp32": ["allow_tf32 = False"],
        "bf16": ["allow_bf16_reduced_precision_reduction = False"],
        "fp16": [
            "allow_fp16_accumulation = True"
            if device.accumulate == "fp16"
            else "allow_fp16_reduced_precision_reduction = False"
        ],
    }.get(dtype, [])
    call = "a @ b" if out == _torch_type(dtype) else f"torch.mm(a, b, out_dtype={out})"
    return [*(f"torch.backends.cuda.matmul.{flag}" for flag in flags), f"y = {call}"]


def _torch(problem: Problem, device: MatrixDevice) -> list[str]:
    formats = _operand_formats(problem, device)
    casts = [f"{name} = {name}.to({_torch_type(element_format(fmt).name)})" for name, fmt in formats.items()]
    if problem.kind == "matmul":
        return ([] if device.scale_dtype else casts) + _torch_matmul(device)
    return [*casts, f"y = {_TORCH_CALLS.get(problem.op.name, f'torch.{problem.op.name}(' + ', '.join(formats) + ')')}"]


def code_for(problem: Problem, device: Device) -> str:
    assert isinstance(device, TensixDevice | MatrixDevice)
    return "\n".join(_ttnn(problem, device) if isinstance(device, TensixDevice) else _torch(problem, device))
