"""The settings that might shrink each kind of stage on these chips, and the what-ifs that are worth showing."""

from tiletwin._devices.scaling import UNSCALED, fp8_pair
from tiletwin._devices.settings import Change, crossed, each
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._ops.family import EXACT_RSQRT, HOST_PRE_ROUND, Trial

_NEW_FORMAT = dict.fromkeys(("accumulate", "instruction", "scale_dtype", "scale_block", "input_rounding")) | UNSCALED
_SCALINGS = {"tensor": "each tensor", "row": "each row and column", "block": "each block of 128"}


def remedies(device: MatrixDevice, stage: str) -> list[Change]:
    formats = crossed([_NEW_FORMAT], each("dtype", ("bf16", "fp16", "tf32", "tf32x3", "fp32")))
    by_kind: dict[str, list[Change]] = {
        "input": [{"input_rounding": "nearest"}, *each("scaling", ("row", "block")), *formats],
        "accumulate": [{"accumulate": "fp32"}, *each("promote_every", (128, 32)), {"instruction": "mma.sync"}],
        "spill": [{"partial_dtype": "fp32"}],
        "output": [{"out_dtype": "fp32"}],
    }
    return by_kind.get(stage.partition(".")[0], [])


def finest(device: MatrixDevice) -> list[Change]:
    formats = each("dtype", (device.dtype, "fp16", "tf32x3", "fp32"))
    return crossed([dict.fromkeys(device.settings.keys() - {"schedule"})], formats, each("promote_every", (None, 32)))


def what_ifs(device: MatrixDevice, stages: list[str]) -> list[Trial]:
    scaled = [
        Trial(f"scale_by_{name}", f"A scale for {extent}", True, {"scaling": name, "scale_rule": None})
        for name, extent in _SCALINGS.items()
        if fp8_pair(device.dtype) and name != device.scaling
    ]
    return scaled + [HOST_PRE_ROUND] * (device.dtype == "tf32") + [EXACT_RSQRT] * ("function.rsqrt" in stages)
