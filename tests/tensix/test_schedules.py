"""Spilled partial sums, and what ttnn chooses."""

import ml_dtypes
import numpy as np
import pytest

import tiletwin as tw

from support import assert_same_bits

A, B = tw.testing.random((5, 192), seed=1), tw.testing.random((192, 40), seed=2)
WIDE = "n150:dtype=bf16,fp32_dest_acc_en=true"


def block(device, number, c=None):
    k = slice(64 * number, 64 * number + 64)
    return tw.matmul(A[:, k], B[k], c, device)


def test_reloading_a_narrower_partial_sum():
    partial = None
    for number in range(2):
        partial = block(f"{WIDE},out_dtype=bfp8_b", number, partial)
    assert_same_bits(tw.matmul(A, B, device=f"{WIDE},in0_block_w=2,partial_dtype=bfp8_b"), block(WIDE, 2, partial))


def test_float32_partial_sums_lose_bits_only_through_a_source_register():
    assert_same_bits(tw.matmul(A, B, device=f"{WIDE},in0_block_w=2"), tw.matmul(A, B, device=WIDE))
    partial = tw.cast(block(WIDE, 1, tw.cast(block(WIDE, 0), "tf32", rounding="truncate")), "tf32", rounding="truncate")
    assert_same_bits(tw.matmul(A, B, device=f"{WIDE},in0_block_w=2,unpack_to_dest=false"), block(WIDE, 2, partial))


def test_the_packer_adds_all_but_the_last_block():
    device = "n150:dtype=bf16"
    held = (block(device, 0) + block(device, 1)).astype(ml_dtypes.bfloat16)
    assert_same_bits(tw.matmul(A, B, device=f"{device},in0_block_w=2,packer_l1_acc=true"), block(device, 2, held))


@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        ("n150:dtype=bf16", (4096, 4096, 4096), ("HiFi2", False, True, 2, "bf16", "bf16")),
        ("n150:dtype=bf16", (32, 4096, 4096), ("HiFi2", False, True, 2, "bf16", "bf16")),
        ("n150:dtype=bfp8_b", (1024, 1056, 1024), ("LoFi", False, True, 1, "bf16", "bfp8_b")),
        ("n150:dtype=bfp8_b,packer_l1_acc=false", (256, 512, 256), ("LoFi", False, False, 2, "bfp8_b", "bfp8_b")),
        ("n150:dtype=fp32", (1024, 1024, 1024), ("HiFi3", True, False, 4, "fp32", "fp32")),
        ("p150:dtype=fp32", (1024, 1024, 1024), ("HiFi4", True, False, 1, "fp32", "fp32")),
    ],
)
def test_ttnn_defaults(text, shape, expected):
    m, k, n = shape
    device = tw.resolve("matmul", np.broadcast_to(0, (m, k)), np.broadcast_to(0, (k, n)), device=text, preset="ttnn")
    keys = "math_fidelity", "fp32_dest_acc_en", "packer_l1_acc", "in0_block_w", "partial_dtype", "out_dtype"
    assert tuple(device.settings[key] for key in keys) == expected


def test_a_prepared_weight_follows_the_preset():
    prepared = tw.prepare(B, "n150:preset=ttnn,dtype=bf16/bfp8_b")
    assert_same_bits(tw.matmul(A, prepared), tw.matmul(A, B, device="n150:preset=ttnn,dtype=bf16/bfp8_b"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n150:dtype=e4m3", "Choices: bf16, fp32"),
        ("n150:dtype=fp16/bf16", "pairs only with fp16"),
        ("n150:math_fidelity=hifi5", "Choices: LoFi"),
        ("n150:split_k=2", "Unknown wormhole setting"),
        ("n150:partial_dtype=bf16", "needs in0_block_w"),
        ("n150:dtype=bf16,out_dtype=fp16", "only from an fp16 Dst"),
        ("ipu21", "Only the timing"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(tw.DeviceError, match=message):
        tw.matmul(A, B, device=text)
