"""The Tensix settings that might shrink each kind of stage, and the what-ifs that are worth showing."""

from tiletwin._devices.settings import Change
from tiletwin._families.tensix.device import WHAT_IFS, TensixDevice
from tiletwin._ops.family import EXACT_RSQRT, HOST_PRE_ROUND, Trial

_WIDE_BUFFERS = dict.fromkeys(("map_dtype", "column_dtype", "chain_dtype", "constant_dtype")) | {"buffer_dtype": "fp32"}
_LONG_CHUNK = 256
_FP32_DST = {"fp32_dest_acc_en": True}


def remedies(device: TensixDevice, stage: str) -> list[Change]:
    wide = _WIDE_BUFFERS | _FP32_DST
    if stage == "spill.partial" and not device.k_chunk_size:
        return [{"partial_dtype": "bf16"}, {"partial_dtype": "fp32", "unpack_to_dest": True} | _FP32_DST]
    if stage == "input.padding":
        return [{"mask_padding": "hidden"}]
    by_kind: dict[str, list[Change]] = {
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
        "output": [{"out_dtype": "fp32"}],
    }
    if device.k_chunk_size:  # attention rescales its sums once for each chunk
        by_kind["function"].append({"exp_approx_mode": False, **_FP32_DST})
        for kind in ("multiply", "accumulate", "spill"):
            by_kind[kind].append({"k_chunk_size": max(device.k_chunk_size, _LONG_CHUNK), **_FP32_DST})
    return by_kind.get(stage.partition(".")[0], [])


def finest(device: TensixDevice) -> list[Change]:
    best = dict.fromkeys(device.settings) | {"dtype": "fp32", "out_dtype": "fp32", "input_rounding": "nearest"}
    return [best | {"unpack_to_dest": True, "what_if": "round_before_pack"}]


def _named(*names: str) -> Trial:
    first = WHAT_IFS[names[0]]
    meaning = first.meaning if len(names) == 1 else "A multiplier that sees ten bits of SrcA and nine of SrcB"
    return Trial("+".join(names), meaning, first.on_card, {"what_if": names})


def what_ifs(device: TensixDevice, stages: list[str]) -> list[Trial]:
    is_cut = "32" in str(device.dtype)
    has_float32_buffer = "fp32" in [getattr(device, key) for key in _WIDE_BUFFERS]
    has_gamma, has_rsqrt = "input.gamma" in stages and not device.kernel, "function.rsqrt" in stages
    multiplies = is_cut and any(stage.startswith("multiply") for stage in stages)
    offered = [
        (has_float32_buffer, _named("round_before_pack")),
        (is_cut, HOST_PRE_ROUND),
        (has_gamma, _named("gamma_times_column")),
        (has_gamma and "input.beta" not in stages, _named("fold_gamma")),
        (has_rsqrt, EXACT_RSQRT),
        (is_cut or has_float32_buffer, _named("fp32_unpack")),
        (multiplies, _named("srca_10_bits")),
        (multiplies, _named("srcb_9_bits")),
        (multiplies, _named("srca_10_bits", "srcb_9_bits")),
        (has_rsqrt, _named("wrong_rsqrt")),
    ]
    return [trial for applies, trial in offered if applies]
