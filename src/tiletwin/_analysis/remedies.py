"""The settings that might shrink each kind of stage, and the what-ifs that are worth showing."""

from typing import NamedTuple

from tiletwin._analysis.variants import Change, crossed, each
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import WHAT_IFS
from tiletwin._families.tensix.device import TensixDevice

_NEW_FORMAT = dict.fromkeys(("accumulate", "instruction", "scale_dtype", "scale_block", "input_rounding"))
_WIDE_BUFFERS = dict.fromkeys(("map_dtype", "column_dtype", "chain_dtype", "constant_dtype")) | {"buffer_dtype": "fp32"}
_FP32_DST = {"fp32_dest_acc_en": True}


def remedies(device: Device, stage: str) -> list[Change]:
    """The mildest come first."""
    kind = stage.partition(".")[0]
    if kind == "output":
        return [{"out_dtype": "fp32"}]
    if not isinstance(device, TensixDevice):
        formats = crossed([_NEW_FORMAT], each("dtype", ("bf16", "fp16", "tf32", "tf32x3", "fp32")))
        by_kind: dict[str, list[Change]] = {
            "input": [{"input_rounding": "nearest"}, *formats],
            "accumulate": [{"accumulate": "fp32"}, *each("promote_every", (128, 32)), {"instruction": "mma.sync"}],
            "spill": [{"partial_dtype": "fp32"}],
        }
        return by_kind.get(kind, [])
    wide = _WIDE_BUFFERS | _FP32_DST
    if stage == "spill.partial":
        return [{"partial_dtype": "bf16"}, {"partial_dtype": "fp32", "unpack_to_dest": True} | _FP32_DST]
    by_kind = {
        "input": [
            {"input_rounding": "nearest"},
            {"dtype": "bf16"},
            {"dtype": "fp32", "weight_dtype": None} | _FP32_DST,
            wide,
        ],
        "multiply": [{"math_fidelity": "HiFi4"}],
        "accumulate": [_FP32_DST],
        "spill": [{"what_if": "round_before_pack"}, wide],
        "function": [{"math_approx_mode": False}, {"math_approx_mode": False} | _FP32_DST],
    }
    return by_kind[kind]


def finest(device: Device) -> list[Change]:
    """Settings among which the chip's most accurate are, short of fp64."""
    if isinstance(device, TensixDevice):
        best = dict.fromkeys(device.settings) | {"dtype": "fp32", "out_dtype": "fp32", "input_rounding": "nearest"}
        return [best | {"unpack_to_dest": True, "what_if": "round_before_pack"}]
    formats = each("dtype", (device.settings["dtype"], "fp16", "tf32x3", "fp32"))
    return crossed([dict.fromkeys(device.settings)], formats, each("promote_every", (None, 32)))


class Trial(NamedTuple):
    name: str
    meaning: str
    on_card: bool
    change: Change


def what_ifs(device: Device, stages: list[str]) -> list[Trial]:
    """Those that can make a difference to an op with these stages."""

    def named(*names: str) -> Trial:
        changes = [WHAT_IFS[name] for name in names]
        meaning = changes[0].meaning if len(names) == 1 else "A multiplier that sees ten bits of SrcA and nine of SrcB"
        return Trial("+".join(names), meaning, changes[0].on_card, {"what_if": names})

    dtype, is_tensix = str(device.settings["dtype"]), isinstance(device, TensixDevice)
    is_cut = "32" in dtype if is_tensix else dtype == "tf32"
    has_float32_buffer = is_tensix and "fp32" in [
        value for key, value in device.settings.items() if key in _WIDE_BUFFERS
    ]
    has_gamma, has_rsqrt = "input.gamma" in stages, "function.rsqrt" in stages
    multiplies = is_tensix and "32" in dtype and any(stage.startswith("multiply") for stage in stages)
    offered = [
        (has_float32_buffer, named("round_before_pack")),
        (is_cut, Trial("host_pre_round", "Round to nearest Tf32 on the host", True, {"input_rounding": "nearest"})),
        (is_tensix and has_gamma, named("gamma_times_column")),
        (is_tensix and has_gamma and "input.beta" not in stages, named("fold_gamma")),
        (has_rsqrt, Trial("exact_rsqrt", "An exact rsqrt", False, {"exact": "function.rsqrt"})),
        (is_tensix and (is_cut or has_float32_buffer), named("fp32_unpack")),
        (multiplies, named("srca_10_bits")),
        (multiplies, named("srcb_9_bits")),
        (multiplies, named("srca_10_bits", "srcb_9_bits")),
        (is_tensix and has_rsqrt, named("wrong_rsqrt")),
    ]
    return [trial for applies, trial in offered if applies]
