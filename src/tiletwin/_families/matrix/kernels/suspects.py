"""The kernels and launches that `diagnose` tries for the vector ops and attention."""

import contextlib

from tiletwin._devices.settings import Change, crossed, each
from tiletwin._errors import DeviceError
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.kernels.aten_launch import SUMS, lines_of, sum_launch
from tiletwin._formats.catalogue import BF16, FP16, FP32, find_format
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div

_LAUNCH = (
    "preset",
    "kernel",
    "row_threads",
    "row_vector",
    "key_block",
    "key_splits",
    "fast_math",
    "sdpa_kernel",
    "instruction",
    "accumulate",
)
_ATTENTIONS = [
    *crossed([{"preset": "pytorch"}], each("sdpa_kernel", (None, "flash", "math"))),
    {"preset": "flash-attn"},
]
_ROW_COUNTS = (1, 2, 4, 8, 16, 2**20)


def _variants(call: OpCall, device: MatrixDevice) -> list[Change]:
    """What the same kernel does on another card, or for a larger batch of which the dump is a slice."""
    if device.kernel == "flash":
        keys = call.arguments["k"].shape[-2]
        return [
            {"key_block": block, "key_splits": splits}
            for block in (128, 64, 32, 256)
            for blocks in [ceil_div(keys, block)]
            for splits in range(1, min(blocks, 1 if block == 32 else 128) + 1)
            if splits == 1 or ceil_div(blocks, splits) != ceil_div(blocks, splits - 1)
        ]
    if device.kernel == "aten" and call.op.name in SUMS:
        lines, card = lines_of(call.arguments["x"].shape, call.arguments["axis"]), device._chip.product(device.name)
        found = (sum_launch(lines._replace(number=count), fmt, card) for count in _ROW_COUNTS for fmt in (FP32, BF16))
        return [launch.settings for launch in dict.fromkeys(found)]
    if device.kernel == "aten" and device.row_threads == "1024":
        return each("row_vector", (1, 4, 8))
    return []


def launches(call: OpCall, device: MatrixDevice) -> list[Change]:
    """Each library's own choice for this call, and its variants. The first changes nothing."""
    found: list[Change] = [{}]
    for library in _ATTENTIONS if call.op.name == "attention" else each("preset", ["pytorch"]):
        with contextlib.suppress(DeviceError):  # this library has no kernel for the call
            chosen = call.resolve(device.replace(**dict.fromkeys(_LAUNCH) | library))
            assert isinstance(chosen, MatrixDevice)
            if chosen.kernel and not chosen.evidence.approximate:
                found += crossed([{key: getattr(chosen, key) for key in _LAUNCH}], [{}, *_variants(call, chosen)])
    return found


def noise_of_weights(call: OpCall, device: MatrixDevice) -> float:
    """Each attention kernel rounds its weights at a scale of its own, which no reordering of one kernel shows.

    Two last places leave room for the outputs whose sensitivity `diagnose` underestimates.
    """
    is_narrow = call.op.name == "attention" and device.dtype in (BF16.name, FP16.name)
    return 2 * 2.0 ** -find_format(device.dtype).fraction_bits if is_narrow else 0
