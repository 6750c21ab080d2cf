"""The ways in which a user of ttnn can make a call, for `diagnose` and `tune` to search."""

from tiletwin._devices.settings import EITHER, Change, crossed, each
from tiletwin._errors import TiletwinError
from tiletwin._families.tensix.device import FIDELITIES, TensixDevice, multiplies
from tiletwin._families.tensix.presets.ttnn import WITH_FAST_MODE
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div

LIBRARY = "ttnn"
CONFIGURED = (
    "matmul",
    "linear",
    "attention",
    "softmax",
    "rms_norm",
    "layer_norm",
    "sum",
    "row_sum",
    "column_sum",
    "mean",
)
"""The ops whose calls take a compute kernel config."""
_OF_THE_CALL = ("grid", "core_grid", "dtype", "weight_dtype", "out_dtype", "input_rounding", "exact")
_CHUNKS = (32, 64, 128, 256, 512)


def configs(call: OpCall) -> list[Change]:
    if call.op.name not in CONFIGURED:
        return each("fast_and_approximate_mode", EITHER if call.op.name in WITH_FAST_MODE else [None])
    axes = [each("fp32_dest_acc_en", EITHER)]
    if multiplies(call.op.steps):
        axes.append(each("math_fidelity", FIDELITIES))
    if "function" in call.op.steps:
        axes.append(each("math_approx_mode", EITHER[::-1]))
    return crossed(*axes)


def chunk_sizes(call: OpCall, name: str) -> list[int]:
    """For attention's operand of this name."""
    return [size for size in _CHUNKS if size < 2 * ceil_div(call.arguments[name].shape[-2], TILE) * TILE]


def library_calls(call: OpCall, device: TensixDevice) -> list[Change]:
    """Each changes every setting to what ttnn gives this whole call, since a sample of it might get another kernel."""
    bare = device.replace(**dict.fromkeys(device.settings.keys() - _OF_THE_CALL) | {"preset": LIBRARY})
    asked = [{}, *configs(call)]
    if call.op.name == "softmax":
        asked.append({"numeric_stable": False})
    if call.op.name in ("sum", "mean", "max"):
        asked.append({"fast_and_approximate_mode": True})
    if "activation" in call.arguments:
        asked = crossed(asked, each("fuse_activation", EITHER))
    changes: list[Change] = []
    for config in asked:
        try:
            settings = call.resolve(bare.replace(**config)).settings
        except TiletwinError:  # such as fp16, which ttnn lacks
            continue
        if "kernel" in settings:
            changes.append(dict.fromkeys(device.settings) | settings)
    return changes


def attention_programs(call: OpCall) -> list[Change]:
    sizes = (each(f"{name}_chunk_size", chunk_sizes(call, name)) for name in "kq")
    programs = crossed(*sizes, each("exp_approx_mode", EITHER[::-1]))
    return [{}, *programs, *each("mask_padding", ("zero", "hidden") if "mask" in call.arguments else ())]
