"""A tuned setting, written as PyTorch code."""

from tiletwin._devices.settings import split_pair
from tiletwin._families.matrix.device import TF32X3, MatrixDevice, element_format, is_integer
from tiletwin._families.matrix.shader_cores import core_modes
from tiletwin._formats.catalogue import UNIT_FORMATS, find_format
from tiletwin._formats.scaling import BLOCK, BY_BLOCKS
from tiletwin._ops.op_call import OpCall

_F = "torch.nn.functional."
# The calls that are not simply torch's function of the same name. An operand that was not given is None.
_CALLS = {
    "attention": _F + "scaled_dot_product_attention(q, k, v, {mask}, 0, {causal}, scale={scale}, enable_gqa=True)",
    "silu_mul": _F + "silu(a) * b",
    **{name: f"{_F}{name}(x)" for name in ("silu", "softplus")},
    "gelu": _F + "gelu(x, approximate={approximate})",
    "fma": "torch.addcmul(c, a, b)",
    **{name: f"x.{name}({{axis}})" for name in ("softmax", "log_softmax", "mean", "cumsum")},
    "rms_norm": _F + "rms_norm(x, x.shape[-1:], {gamma}, {eps})",
    "layer_norm": _F + "layer_norm(x, x.shape[-1:], {gamma}, {beta}, {eps})",
    "l2_norm": "x * (x.square().sum({axis}, keepdim=True) + {eps}).rsqrt()",
    "router_normalize": "x / x.sum({axis}, keepdim=True)",
    **dict.fromkeys(("sum", "row_sum", "column_sum"), "x.sum({axis})"),
    **dict.fromkeys(("max", "row_max", "column_max"), "x.amax({axis})"),
    "run_program": "your_kernel(x)",
}


def _torch_type(name: str | None) -> str:
    return f"torch.{find_format(name, UNIT_FORMATS).storage.name}"


def _scaled_product(device: MatrixDevice) -> list[str]:
    """Finds the scales as `scale_rule` does."""
    out, fast = _torch_type(device.out_dtype), not (device.promote_every or device.scaling in BY_BLOCKS)
    plain = "(top / peak.double().clamp(min=1e-12)).float()"
    scales = {
        "torchao": [f"before = {plain}", "after = 1 / before"],
        "power_of_two": [f"before = 2.0 ** (torch.frexp({plain})[1] - 1)", "after = 1 / before"],
        "deepgemm": ["after = peak.clamp(min=1e-4) / top", "before = 1 / after"],
    }[str(device.scale_rule)]
    peak, factor = (
        {"tensor": "x.abs().amax()", "row": "x.abs().amax(1, keepdim=True)"}.get(str(device.scaling)),
        "before",
    )
    first, second = map(_torch_type, split_pair(str(device.dtype)))
    rows = ("", "")
    if peak is None:
        peak = f"{_F}max_pool2d(x.abs()[None], (rows, {BLOCK}), ceil_mode=True)[0]"
        factor = f"before.repeat_interleave(rows, 0).repeat_interleave({BLOCK}, 1)[: len(x), : x.shape[1]]"
        rows = (", 1", f", {BLOCK if device.scaling == 'block' else 1}")
    turned = ".T" * (device.scaling != "tensor")
    return [
        f"def to_fp8(x, dtype{', rows' * bool(rows[0])}):",
        "    x, top = x.float().contiguous(), torch.finfo(dtype).max",
        *(f"    {line}" for line in (f"peak = {peak}", *scales)),
        f"    return (x * {factor}).clamp(-top, top).to(dtype), after",
        f"a, scale_a = to_fp8(a, {first}{rows[0]})",
        f"b, scale_b = to_fp8(b.T, {second}{rows[1]})",
        *["scale_a = scale_a.T.contiguous().T"] * bool(rows[0]),
        *["scale_b = scale_b.T.contiguous().T"] * (device.scaling == "block_1d"),
        f"y = torch._scaled_mm(a, b.T, scale_a, scale_b{turned}, out_dtype={out}, use_fast_accum={fast})",
    ]


def _product(device: MatrixDevice) -> list[str]:
    dtype, out = split_pair(str(device.dtype))[0], _torch_type(device.out_dtype)
    if device.scaling:
        return _scaled_product(device)
    if device.scale_dtype:
        return [
            f"# Quantise a and b to {dtype} along K, and lay the scales out as cuBLAS wants them.",
            f"y = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype={out})",
        ]
    if is_integer(device):
        return ["y = torch._int_mm(a, b)"]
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
    }.get(dtype, []) * bool(core_modes(device._chip))
    call = "a @ b" if out == _torch_type(dtype) else f"torch.mm(a, b, out_dtype={out})"
    return [*(f"torch.backends.cuda.matmul.{flag}" for flag in flags), f"y = {call}"]


def _has_epilogue(call: OpCall, device: MatrixDevice) -> bool:
    """Whether PyTorch's own call adds the bias to the sum."""
    return "bias" in call.arguments and device.out_dtype == str(device.dtype).replace("tf32", "fp32")


def _attention(call: OpCall, device: MatrixDevice) -> list[str]:
    if device.preset == "flash-attn":
        line = "flash_attn.flash_attn_func(q, k, v, softmax_scale={scale}, causal={causal})".format_map(call.spelled())
        return ["q, k, v = (x.transpose(1, 2) for x in (q, k, v))", f"y = {line}.transpose(1, 2)"]
    line = f"y = {_CALLS['attention'].format_map(call.spelled())}"
    if not device.sdpa_kernel:
        return [line]
    names = (name.upper() + "_ATTENTION" * (name != "math") for name in device.sdpa_kernel.split("+"))
    backends = ", ".join(f"torch.nn.attention.SDPBackend.{name}" for name in names)
    return [f"with torch.nn.attention.sdpa_kernel([{backends}], {bool(device.sdpa_priority)}):", f"    {line}"]


def code(call: OpCall, device: MatrixDevice) -> list[str]:
    formats, geometry = call.operand_formats(device), call.geometry
    casts = [f"{name} = {name}.to({_torch_type(element_format(fmt).name)})" for name, fmt in formats.items()]
    if call.op.name == "attention":
        return [*casts, *_attention(call, device)]
    if not geometry.factors:
        plain = f"torch.{call.op.name}({', '.join(call.op.required)})"
        return [*casts, f"y = {_CALLS.get(call.op.name, plain).format_map(call.spelled())}"]
    lines = [] if device.scale_dtype or device.scaling else casts
    if _has_epilogue(call, device):
        return [
            *lines,
            f"bias = bias.to({_torch_type(device.out_dtype)})",
            *_product(device)[:-1],
            f"y = {_F}linear(x, w, bias)",
        ]
    if geometry.factors != ("a", "b"):
        left, right = geometry.factors
        lines.append(f"a, b = {left}, {right}{'.T' * (call.inputs[right].axes == 'nk')}")
    return [*lines, *_product(device), *(f"y += {name}" for name in call.addends())]


def caveat(call: OpCall, device: MatrixDevice) -> str | None:
    if device.evidence.approximate and (device.preset or device.scaling):
        return f"The card's bits may differ from those scored: {device.evidence.source}."
    if device.evidence.approximate:
        return f"The scores are for plain IEEE steps. PyTorch's own {call.op.name} takes others, and gives other bits."
    if not core_modes(device._chip):
        return (
            f"The scores are for the instruction with K in order. What PyTorch runs on {device.name} is not modelled."
        )
    if is_integer(device) and (device.dtype != "int8" or device.clamp):
        return "PyTorch multiplies only int8, and its sums wrap."
    if device.dtype == TF32X3:
        return "The scores are for CUTLASS's OpMultiplyAddFastF32. Triton adds the three products in another order."
    if call.geometry.factors and call.addends() and not _has_epilogue(call, device):
        return "These lines add after the product's rounding, where the scores are for a kernel that adds before it."
    return None
