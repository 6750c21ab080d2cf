"""The Tensix settings that `tune` chooses among."""

from tiletwin._devices.settings import EITHER, Change, crossed, each, split_pair
from tiletwin._families.tensix.device import FIDELITIES, TensixDevice, multiplies
from tiletwin._families.tensix.ttnn_variants import CONFIGURED, LIBRARY, chunk_sizes, configs
from tiletwin._formats.tile_formats import TILE, find_tile_format, tile_bytes
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div

_PAIRS = ("bfp4_b", "bfp8_b/bfp4_b", "bf16/bfp4_b", "bfp8_b", "bf16/bfp8_b", "bf16", "fp32")
_LONG_BLOCK = 8


def _library_choices(call: OpCall) -> list[Change]:
    """Only what a call of ttnn can ask for. Its result has its input's format."""
    if call.op.name != "attention":
        return crossed([{"preset": LIBRARY}], each("dtype", ("bfp8_b", "bf16", "fp32")), configs(call))
    longest = {f"{name}_chunk_size": min(chunk_sizes(call, name)[-1], _LONG_BLOCK * TILE) for name in "qk"}
    programs: list[Change] = [{}, longest | {"exp_approx_mode": False}]
    return crossed([{"preset": LIBRARY}], each("dtype", ("bfp8_b", "bf16/bfp8_b", "bf16")), configs(call), programs)


def choices(call: OpCall, device: TensixDevice) -> list[Change]:
    in_library = device.preset == LIBRARY or (device.preset is None and call.op.name in CONFIGURED)
    if in_library and not call.geometry.factors:
        return _library_choices(call)
    destinations: list[Change] = [{"fp32_dest_acc_en": wide, "out_dtype": "bf16"} for wide in EITHER]
    axes = [[*destinations, {"fp32_dest_acc_en": True, "out_dtype": "fp32"}]]
    if multiplies(call.op.steps):
        axes.append(each("math_fidelity", FIDELITIES))
    if "function" in call.op.steps:
        axes.append(each("math_approx_mode", EITHER[::-1]))
    if not call.geometry.factors:
        return crossed(each("dtype", ("bfp8_b", "bf16", "fp32")), *axes)
    # The library always cuts K into blocks, so only its own schedules can be written as its code.
    schedules = each("packer_l1_acc", EITHER[::-1])
    if call.depth > _LONG_BLOCK * TILE and ceil_div(call.depth, TILE) % _LONG_BLOCK == 0:
        schedules.append({"packer_l1_acc": True, "in0_block_w": _LONG_BLOCK})
    return crossed([{"preset": LIBRARY}], each("dtype", _PAIRS), *axes, schedules)


def layer_formats(device: TensixDevice) -> list[Change]:
    """A fidelity is paired with the weights whose bits it reads."""
    pairs = (("bf16", "HiFi2"), ("bf16/bfp8_b", "HiFi2"), ("bf16/bfp8_b", "LoFi"), ("bf16/bfp4_b", "LoFi"))
    finest: Change = {"dtype": "bf16", "math_fidelity": "HiFi4", "fp32_dest_acc_en": True}
    formats: list[Change] = [{"dtype": dtype, "math_fidelity": fidelity} for dtype, fidelity in pairs]
    return [finest, *crossed(formats, each("fp32_dest_acc_en", (True, False)))]


def effort(device: TensixDevice) -> float:
    a, b, out = (tile_bytes(find_tile_format(x)) / TILE**2 for x in (*split_pair(str(device.dtype)), device.out_dtype))
    passes = (FIDELITIES.index(str(device.math_fidelity)) + 1) * (1.2 if device.fp32_dest_acc_en else 1)
    return (a + b + out / 4) * passes * (0.8 if device.math_approx_mode or device.fast_and_approximate_mode else 1)
