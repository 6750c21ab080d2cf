"""A slice of a real model's layer, and its errors on several devices. NOTICE.md says where it comes from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import BF16
from tiletwin._ops.catalogue import find_op, resolve
from tiletwin._scoring.compare import compare
from tiletwin._scoring.wording import correlation, figure
from tiletwin._tables import Block, Table

CREDIT = "Weights and activations from layer 15 of SmolLM2-135M (Hugging Face, Apache-2.0)."
_RUNS = (
    ("matmul", "h100:dtype=bf16"),
    ("matmul", "a100:dtype=bf16"),
    ("matmul", "mi300x:dtype=bf16"),
    ("matmul", "v100:dtype=fp16,accumulate=fp16"),
    ("matmul", "h100:dtype=e4m3"),
    ("matmul", "h100:dtype=e4m3,promote_every=128"),
    ("matmul", "b200:dtype=e4m3"),
    ("matmul", "b200:dtype=mxfp4"),
    ("matmul", "wormhole:preset=ttnn"),
    ("matmul", "wormhole:dtype=bf16/bfp4_b,math_fidelity=LoFi"),
    ("matmul", "blackhole:math_fidelity=HiFi4,fp32_dest_acc_en=true"),
    ("rms_norm", "blackhole:preset=herrera"),
    ("rms_norm", "h100"),
    ("softmax", "blackhole:preset=herrera"),
    ("softmax", "wormhole:preset=ttnn"),
)


def operands() -> dict[str, tuple[Array, ...]]:
    """Real operands for each op, by its name."""
    with np.load(Path(__file__).with_name("smollm2_layer.npz")) as file:
        data = {key: file[key].view(BF16.storage) for key in file}
    return {
        "matmul": (data["mlp_activations"], data["down_weight"]),
        "rms_norm": (data["residual"], data["norm_weight"]),
        "softmax": (data["attention_scores"],),
    }


def on_many_devices(progress: Callable[[float], None]) -> tuple[list[Block], dict[str, Any]]:
    """As text, and as data."""
    inputs, rows, runs = operands(), [], []
    for number, (name, text) in enumerate(_RUNS):
        progress(number / len(_RUNS))
        op, device = find_op(name), resolve(name, *inputs[name], device=text)
        score = compare(op.reference(*inputs[name]), op.function(*inputs[name], device=device))
        errors = map(figure, (score.max_abs, score.mean_error, score.relative_l2))
        basis = "approximate" if device.evidence.approximate else device.evidence.basis
        rows.append((name, text, correlation(score.pcc), *errors, basis))
        runs.append({"op": name, "device": device, "evidence": vars(device.evidence), **score.as_dict()})
    a, b = inputs["matmul"]
    blocks: list[Block] = [
        f"{CREDIT}\nThe matmul is {a.shape} @ {b.shape}. Errors are against float64.",
        Table(("op", "device", "PCC", "max abs", "mean error", "relative L2", "evidence"), rows),
    ]
    return blocks, {"data": CREDIT, "runs": runs}
