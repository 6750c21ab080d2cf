"""Each schedule against the same steps composed by hand from plain matmuls and NumPy."""

import csv
import re
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

import tiletwin as tw
from tiletwin.testing import random

from support import assert_same_bits, floats, shared

A, B, C = random((5, 200), seed=1), random((200, 37), seed=2), random((5, 37), seed=3)


def part(device, start, stop, c=None):
    return tw.matmul(A[:, start:stop], B[start:stop], c, device)


@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16])
def test_split_k_adds_slices_of_whole_instructions_in_order(stored):
    device = "a100:dtype=bf16"
    parts = [part(device, 0, 80, C), part(device, 80, 160), part(device, 160, 200)]
    first, second, third = (x.astype(stored).astype(np.float32) for x in parts)
    assert_same_bits(tw.matmul(A, B, C, device, split_k=3, partial_dtype=stored), first + second + third)


def test_promotion_restarts_the_accumulator():
    device = "h100:dtype=e4m3"
    assert_same_bits(tw.matmul(A, B, C, device, promote_every=128), C + part(device, 0, 128) + part(device, 128, 200))


@pytest.mark.parametrize(
    ("rounding", "word"), [(None, 0x3F800000), ("nearest", 0x3F800000), ("nearest_away", 0x3F802000)]
)
def test_tf32_tie(rounding, word):
    assert tw.matmul(floats(0x3F801000), floats(0x3F800000), device="a100", input_rounding=rounding) == floats(word)


def test_tf32_is_truncated_unless_asked():
    x, one = floats(0x3F801FFF), floats(0x3F800000)
    assert tw.matmul(x, one, device="a100") == 1
    assert tw.matmul(x, one, device="a100:input_rounding=nearest") == floats(0x3F802000)


@pytest.mark.parametrize("columns", [37, 1])
def test_3xtf32(columns):
    def split(x):
        big = (x.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return big, (((x - big).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)

    b = B[:, :columns]
    (a_big, a_small), (b_big, b_small) = split(A), split(b)
    chained, staged, tile = C[:, :columns], C[:, :columns], None
    for k in range(0, 200, 8):
        for x, y in ((a_small, b_big), (a_big, b_small), (a_big, b_big)):
            chained, tile = (tw.matmul(x[:, k : k + 8], y[k : k + 8], c, "a100:dtype=tf32") for c in (chained, tile))
        if k % 16 == 0:
            staged, tile = staged + tile, None
    assert_same_bits(tw.matmul(A, b, C[:, :columns], "a100:dtype=3xtf32"), staged)
    assert_same_bits(tw.matmul(A, b, C[:, :columns], "a100:dtype=3xtf32,unstaged=true"), chained)


def test_out_dtype_rounds_once_at_the_end():
    expected = tw.matmul(A, B, device="h100:dtype=fp16").astype(ml_dtypes.bfloat16)
    assert_same_bits(tw.matmul(A, B, device="h100:dtype=fp16,out_dtype=bf16"), expected)


def test_saturation():
    assert np.isnan(tw.matmul([500.0], [1.0], device="h100:dtype=e4m3"))
    assert tw.matmul([500.0], [1.0], device="h100:dtype=e4m3,saturate=true") == 448


def test_volta_reads_only_the_first_c_as_fp16():
    first = tw.matmul(A[:, :4], B[:4], C, "v100:instruction=mma.sync.m8n8k4.f32.f16.f16.f16")
    whole = tw.matmul(A, B, C, "v100:dtype=fp16,accumulate=fp32,c_dtype=fp16")
    assert_same_bits(whole, part("v100:dtype=fp16", 4, 200, first))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp6_e3m2", "mxfp4", "nvfp4"])
def test_block_format_equals_explicit_scales_with_ragged_k(name):
    (a, scale_a), (b, scale_b) = tw.quantize(A, name), tw.quantize(B, name, axis=0)
    element = {"mxfp8": "e4m3", "mxfp6_e3m2": "e3m2"}.get(name, "e2m1")
    explicit = tw.matmul(a, b, device="b200", dtype=element, scale_a=scale_a, scale_b=scale_b)
    assert_same_bits(tw.matmul(A, B, device="b200", dtype=name), explicit)
    assert tw.compare(tw.reference.matmul(a, b, scale_a=scale_a, scale_b=scale_b), explicit).relative_l2 < 1e-6


@pytest.mark.parametrize(
    ("device", "scale_a", "scale_b", "message"),
    [
        ("h100:dtype=e4m3", np.ones((5, 7)), np.ones((7, 37)), "no block-scaled instruction"),
        ("b200:dtype=e4m3", np.ones((5, 7)), None, "needs scale_b"),
        ("b200:dtype=e4m3", np.ones((5, 6)), np.ones((6, 37)), r"needs 7 \(blocks of 32\)"),
        ("b200:dtype=e4m3", np.ones((4, 7)), np.ones((7, 37)), "scale_a has shape"),
        ("b200:dtype=e4m3", np.full((5, 7), 3.0), np.ones((7, 37)), "not ue8m0 scales"),
    ],
)
def test_bad_scales(device, scale_a, scale_b, message):
    with pytest.raises(tw.TiletwinError, match=message):
        tw.matmul(A, B, device=device, scale_a=scale_a, scale_b=scale_b)


def fma_chain(a, b):
    """A float32 product is exact in float64, and no sum here lands on a tie between two float32 values."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(len(b)):
        total = (a[:, k, None].astype(np.float64) * b[k] + total).astype(np.float32)
    return total


def bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("chip", ["v100", "t4", "a100", "l4", "h100", "b200", "rtx5090", "rdna3"])
def test_float32_on_the_ordinary_cores_is_one_chain_and_never_a_default(chip):
    assert_same_bits(tw.matmul(A, B, device=chip, dtype="fp32"), fma_chain(A, B))
    assert_same_bits(tw.matmul(A, B, device=chip, preset="pytorch"), fma_chain(A, B))
    assert tw.resolve("matmul", A, B, device=chip).dtype in ("tf32", "fp16")


def test_a_running_total_is_stored_after_each_slice_of_whole_steps():
    device = "a100:dtype=bf16"
    expected = bf16(bf16(part(device, 0, 128, C)) + part(device, 128, 200))
    settings = {"split_k": 3, "split_step": 64, "split_merge": "running", "out_dtype": "bf16"}
    assert_same_bits(tw.matmul(A, B, C, device, **settings), expected)


@pytest.mark.parametrize("device", ["a100:dtype=bf16", "h100:dtype=fp16", "a100:dtype=tf32x3,unstaged=true"])
@pytest.mark.parametrize("columns", [37, 1])
def test_a_short_step_comes_first_in_each_slice(device, columns):
    def chain(*cuts):
        total = None
        for start, stop in pairwise(cuts):
            total = tw.matmul(A[:, start:stop], B[start:stop, :columns], total, device)
        return total

    a, b = A[:, :197], B[:197, :columns]
    assert_same_bits(tw.matmul(a, b, device=device, short_first=32), chain(0, 5, 197))
    split = tw.matmul(a, b, device=device, short_first=64, split_k=2, split_step=8)
    assert_same_bits(split, chain(0, 40, 104) + chain(104, 133, 197))


def test_a_sliced_kernel_deals_runs_of_32_to_two_accumulators():
    even = np.arange(200) // 32 % 2 == 0
    first, second = (tw.matmul(A[:, x], B[x], c, "a100:dtype=bf16") for x, c in ((even, C), (~even, None)))
    assert_same_bits(tw.matmul(A, B, C, "a100:dtype=bf16,k_lanes=2,lane_run=32"), first + second)


def test_the_orders_for_one_row():
    a, b, device = bf16(A[:1]), bf16(B), "h100:dtype=bf16,instruction=fma,k_lanes=4"
    w, x, y, z = (fma_chain(a[:, own], b[own]) for own in np.arange(200) // 2 % 4 == np.arange(4)[:, None])
    assert_same_bits(tw.matmul(a, b, device=device, lane_run=2, lane_merge="halving"), (w + y) + (x + z))
    w, x, y, z = (
        fma_chain(a[:, k : k + 32], b[k : k + 32]) + fma_chain(a[:, k + 32 : k + 50], b[k + 32 : k + 50])
        for k in range(0, 200, 50)
    )
    assert_same_bits(tw.matmul(a, b, device=device, promote_every=32), w + x + y + z)


@pytest.mark.parametrize("preset", ["pytorch", "cutlass", "triton"])
def test_libraries_cast_and_add_c_in_their_own_ways(preset):
    flags = {"allow_tf32": True} if preset == "pytorch" else {}
    expected = (
        tw.matmul(A, B, C, "a100")
        if preset == "triton"
        else tw.matmul(A, B, device="a100:input_rounding=nearest_away") + C
    )
    assert_same_bits(tw.matmul(A, B, C, "a100", preset=preset, **flags), expected)
    assert_same_bits(tw.matmul(A, B, device="t4", preset=preset, **flags), fma_chain(A, B))


def test_pytorchs_bias_has_the_operands_format_and_joins_the_sum_before_its_rounding():
    expected, device = bf16(tw.matmul(A, B, device="a100:dtype=bf16") + bf16(C[0])), "a100:preset=pytorch,dtype=bf16"
    assert_same_bits(tw.linear(A, B.T, C[0], device=device), expected)
    assert_same_bits(tw.matmul(A, B, C[0], device), expected)


def test_pytorch_takes_a_recorded_choice_or_says_what_it_assumed():
    def resolved(chip, m, k, n, **flags):
        x, w = (np.broadcast_to(ml_dtypes.bfloat16(0), (rows, k)) for rows in (m, n))
        return tw.resolve("linear", x, w, device=chip, preset="pytorch", **flags)

    with shared("conformance/cuda/cublas_choices.csv").open() as rows:
        for row in csv.DictReader(rows):
            found = resolved(row["chip"], *(int(row[key]) for key in "mkn"))
            assert (found.split_k or 1, found.evidence.assumed) == (int(row["split_k"]), ())
            assert (found.split_merge or "") == row["merge"] or found.evidence.approximate
            assert found.evidence.approximate == (row["merge"] == "unmatched")
            if found.split_merge:
                assert re.search(rf"_{found.split_step}x\d_", row["kernel"])
    strict = resolved("a100", 250, 9728, 2560, allow_bf16_reduced_precision_reduction=False)
    assert (strict.split_k, strict.partial_dtype) == (2, "fp32")
    assert "no split, for bf16 251x9728x2560" in resolved("a100", 251, 9728, 2560).evidence.assumed[0]
    assert resolved("a100", 250, 9728, 2560, split_k=7).split_merge is None


@pytest.mark.parametrize(
    ("rows", "depth", "settings"),
    [
        (24, 840, "dtype=bf16,out_dtype=bf16,split_k=3,split_step=64,split_merge=running"),
        (24, 840, "dtype=fp16,out_dtype=fp16,split_k=5,split_step=32,partial_dtype=fp16"),
        (24, 203, "dtype=bf16,short_first=32"),
        (24, 512, "dtype=bf16,k_lanes=2,lane_run=32"),
        (1, 512, "dtype=bf16,instruction=fma,k_lanes=16,lane_run=4,lane_merge=halving"),
        (24, 256, "dtype=tf32,input_rounding=nearest_away"),
    ],
)
def test_diagnose_finds_each_schedule(rows, depth, settings):
    a, b = random((rows, depth), seed=4), random((depth, 64), seed=5)
    dump = tw.matmul(a, b, device=f"a100:{settings}")
    found = tw.diagnose("matmul", a, b, observed=dump, device=f"a100:{settings.split(',')[0]}")
    assert found.verdict == "other_settings"
    assert_same_bits(tw.matmul(a, b, device=found.device), dump)


@pytest.mark.parametrize(
    "settings", ["split_merge=running", "lane_run=4", "k_lanes=3,lane_merge=halving", "dtype=mxfp8,k_lanes=2"]
)
def test_schedules_that_make_no_sense_are_refused(settings):
    with pytest.raises(tw.TiletwinError):
        tw.device(f"b200:{settings}")
