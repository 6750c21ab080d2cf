"""The host's choices for softmax, the norms and the reductions. A kernel is chosen by whether its buffers fit."""

import math

from tiletwin._devices.presets import Choice
from tiletwin._families.tensix.kernels.reductions import SUMS
from tiletwin._families.tensix.kernels.softmax import tiles_per_block
from tiletwin._families.tensix.presets.ttnn.call import HostCall, buffer_format, tile_size, unlike_ttnn
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.vector.drivers import axes_of
from tiletwin._parallel import ceil_div

_MOREH_LIMIT = 512 * 1024
_LEAST_TILES_TO_SLICE = 20
_BF16_TILE = tile_size("bf16")


def _line(call: HostCall) -> tuple[int, int]:
    """The reduced axis, counted from the end, and its length."""
    shape = call.request.shape("x")
    (axis,) = axes_of(shape, call.request.get("axis"))
    return axis - len(shape), shape[axis]


def _moreh_kernel(call: HostCall, fp32_dst: bool) -> str:
    axis, length = _line(call)
    data, between = tile_size(call.first), tile_size(buffer_format(fp32_dst))
    needed = 2 * ceil_div(length, TILE) * (data + between) + 2 * max(data, _BF16_TILE) + 3 * between
    return "moreh_batch" if axis < -2 else "moreh" if call.memory.reserved + needed <= _MOREH_LIMIT else "moreh_large"


def _softmax_bytes(call: HostCall, fp32_dst: bool, between: int) -> int:
    _, length = _line(call)
    block, masked, data = (
        tiles_per_block(ceil_div(length, TILE), fp32_dst),
        call.has("mask", "scale"),
        tile_size(call.first),
    )
    row = ceil_div(length, block * TILE) * block
    needed = 2 * block * data + (row + 5) * between
    needed += 2 * block * data + row * between if masked or length % TILE else row * data
    return needed + masked * ((row + block) * between + _BF16_TILE + row * tile_size(call.weight))


def softmax(call: HostCall) -> Choice:
    fp32_dst = call.given("fp32_dest_acc_en", call.op == "softmax" or call.first == "fp32")
    settings: dict[str, object] = {
        "math_fidelity": call.best_fidelity(call.op == "softmax"),
        "math_approx_mode": call.first != "fp32" or call.op != "softmax",
        "fp32_dest_acc_en": fp32_dst,
        "buffer_dtype": buffer_format(fp32_dst),
    }
    is_last = _line(call)[0] == -1 and len(call.request.shape("x")) <= 4
    if call.op == "log_softmax" or not (is_last or call.has("mask", "scale")):
        return Choice(settings | {"kernel": _moreh_kernel(call, fp32_dst)})
    # Only a configuration of the user's own widens the buffers that hold whole rows.
    between = call.given("buffer_dtype", buffer_format(fp32_dst and (call.has_config or call.first == "fp32")))
    fits = _softmax_bytes(call, fp32_dst, tile_size(call.given("map_dtype", between))) <= 0.9 * call.memory.size
    settings |= {"kernel": "ttnn" if fits else "ttnn_large", "map_dtype": between}
    return Choice(settings | ({"weight_dtype": call.weight} if call.has("mask") else {}))


def norm(call: HostCall) -> Choice:
    centred, residual = call.op == "layer_norm", call.has("residual")
    fp32_dst, weights = call.given("fp32_dest_acc_en", centred), call.has("gamma") + call.has("beta")
    block, data, between = 4 if fp32_dst else 8, tile_size(call.first), tile_size(buffer_format(fp32_dst))
    row = ceil_div(_line(call)[1], block * TILE) * block
    needed = (2 * block * (data + tile_size(call.second)) if residual else row * data) + 2 * block * data
    needed += (row * (1 + centred + residual) + 2 * block * bool(weights) + 10 + 2 * centred) * between
    needed += weights * row * tile_size(call.weight) + 4 * _BF16_TILE
    settings = {
        "kernel": "ttnn" if needed < call.memory.free * 95 // 100 else "ttnn_large",
        "math_approx_mode": not centred,
        "fp32_dest_acc_en": fp32_dst,
        "buffer_dtype": buffer_format(fp32_dst),
    }
    return Choice(settings | ({"weight_dtype": call.weight} if weights else {}))


def _slices(call: HostCall, shape: tuple[int, ...], axis: int) -> int:
    """A tall matrix with few columns is cut, so that every core has work."""
    tiles, columns = ceil_div(shape[axis], TILE), math.prod(shape[:-1]) // shape[axis] * ceil_div(shape[-1], TILE)
    return max(min(math.prod(call.device._cores) // max(columns, 1), tiles), 1) if tiles >= _LEAST_TILES_TO_SLICE else 1


def reduction(call: HostCall) -> Choice:
    shape, fp32_dst = call.request.shape("x"), call.given("fp32_dest_acc_en", True)
    axes = axes_of(shape, call.request.get("axis"))
    on_sfpu = call.first == "fp32" and fp32_dst and not call.device.fast_and_approximate_mode
    settings: dict[str, object] = {
        "kernel": "ttnn_sfpu" if on_sfpu else "ttnn",
        "math_fidelity": call.best_fidelity(),
        "fp32_dest_acc_en": fp32_dst,
        "unpack_to_dest": fp32_dst and not call.first.startswith("bfp"),
    }
    if call.op not in SUMS:
        return Choice(settings)
    settings["reduce_slices"] = 1
    if axes == [len(shape) - 2, len(shape) - 1] and call.op in ("sum", "mean") and max(shape[-2:]) > TILE:
        return Choice(
            settings | {"kernel": "ttnn_planes_sfpu" if on_sfpu else "ttnn_planes", "reduce_columns": shape[-1]}
        )
    if len(axes) > 1:
        return Choice(settings, unlike_ttnn("takes these axes one after another"))
    (axis,) = axes
    if (
        call.op == "sum"
        and axis < len(shape) - 2
        and call.first in ("bf16", "bfp8_b")
        and call.request.get("scaler") == 1
    ):
        settings["kernel"] = "ttnn_batch"
    elif axis < len(shape) - 1 and call.op != "row_sum":
        settings["reduce_slices"] = _slices(call, shape, axis)
    return Choice(settings)
