"""The settings that `tune` chooses among on these chips."""

from tiletwin._devices.settings import Change, crossed, each, split_pair
from tiletwin._families.matrix.device import TF32X3, MatrixDevice, element_format, is_integer
from tiletwin._families.matrix.scaling_settings import fp8_formats
from tiletwin._families.matrix.shader_cores import core_modes
from tiletwin._ops.op_call import OpCall

# Four and six bits are of use only under block scales. PyTorch refuses a product of two e5m2 operands.
_NOT_ALONE = ("e3m2", "e2m3", "e2m1", "e5m2", "e5m2fnuz")
_SCALING_EFFORT = {None: 1, "tensor": 1.01, "row": 1.02}


def choices(call: OpCall, device: MatrixDevice) -> list[Change]:
    if is_integer(device):
        return [{}]
    modes = [mode for mode in device._chip.modes if not mode.accumulate.is_integer]
    plain = [fmt.name for mode in modes if not mode.scale for fmt in mode.inputs if fmt.name not in _NOT_ALONE]
    if not call.geometry.factors:
        # The snippet is PyTorch's call, so its own kernels are scored where they are modelled.
        library = [{"preset": "pytorch"} if device._chip.vendor == "NVIDIA" else {}]
        return crossed(library, each("dtype", (name for name in ("bf16", "fp16", "fp32") if name in (*plain, "fp32"))))
    scaled = ["mxfp4", "nvfp4", "mxfp8"] * any(mode.scale for mode in modes)
    mixed = [f"{fmt}/{other}" for fmt, other in (("e5m2", "e4m3"), ("e5m2fnuz", "e4m3fnuz")) if other in plain]
    on_cores = ["fp32"] * bool(core_modes(device._chip))
    changes = []
    names = [*scaled, *plain, *mixed, *[TF32X3] * ("tf32" in plain), *on_cores]
    for name in [device.dtype] if device.dtype else dict.fromkeys(names):
        if name in ("bf16", "fp16"):
            extras = [*each("out_dtype", (name, "fp32")), {"accumulate": "fp16"}]
        elif element_format(split_pair(name)[0]).storage.itemsize == 1:
            promotions = each("promote_every", (None,) if name in scaled else (None, 128))
            scalings = [*crossed(each("scaling", (None, "tensor", "row")), promotions), {"scaling": "block"}]
            extras = crossed(each("out_dtype", ("bf16", "fp32")), scalings)
        elif name == "tf32" and device._chip.vendor == "NVIDIA":  # the snippet's cuBLAS rounds, where the unit cuts
            extras = [{"input_rounding": "nearest_away"}]
        else:
            extras = [{}]
        changes += crossed([{"dtype": name}], extras)
    return changes


def layer_formats(device: MatrixDevice) -> list[Change]:
    """A scale for the whole tensor is left out: it is priced like one for each row, and is no more accurate."""
    offered = {fmt.name for mode in device._chip.modes for fmt in mode.inputs}
    plain = [name for name in ("tf32", "fp16", "bf16") if name in offered]
    fp8 = each("dtype", (fmt.name for fmt in fp8_formats(device._chip)[:1]))
    microscaled = ["mxfp8", "nvfp4", "mxfp4"] * any(mode.scale for mode in device._chip.modes)
    wide = ["fp32"] * bool(core_modes(device._chip))
    return [*each("dtype", wide + plain), *crossed(fp8, each("scaling", ("row", "block"))), *each("dtype", microscaled)]


def effort(device: MatrixDevice) -> float:
    names = (*split_pair(str(device.dtype)), str(device.out_dtype))
    a, b, out = (0.5 if fmt.name == "e2m1" else fmt.storage.itemsize for fmt in map(element_format, names))
    passes = {TF32X3: 3, "fp32": 4}.get(names[0], 1) * (1.1 if device.promote_every else 1)
    passes *= _SCALING_EFFORT.get(device.scaling, 1.15)
    return (a + b + out / 4) * passes
