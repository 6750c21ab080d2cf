"""The values that come out of the bitmaps, OHMMAs and im2col, and of 2:4 metadata."""

import numpy as np
import pytest
import torch
from torch.sparse._semi_structured_conversions import (
    _calculate_meta_reordering_scatter_offsets,
    sparse_semi_structured_from_dense_cutlass,
)

import tiletwin as tw
from tiletwin.sparse_core import TwoFour, prune_2_4, simulate, simulate_conv

from support import assert_same_bits

ONE_TILE = "ld.shared.bitmaps %r1, [%r0]; ld.shared.a %r2, [%r0]; ld.shared.b %r3, [%r0]; mma %r2, %r3, %r1"


def in_order(a, b):
    """A dense float32 product, summed along K."""
    sums = np.zeros((len(a), b.shape[1]), np.float32)
    for column, row in zip(a.T, b, strict=True):
        sums += np.outer(column, row)
    return sums


@pytest.mark.parametrize("shape", [(1, 1, 1), (32, 16, 32), (33, 17, 31), (150, 70, 140)])
@pytest.mark.parametrize("densities", [(1, 1), (0.5, 0.6), (0.9, 0.05), (0.004, 0.004), (0, 1)])
@pytest.mark.parametrize("config", ["", "bomma_steps=1,skipped_issue=true"])
def test_result_has_the_bits_of_a_dense_product(sparse, shape, densities, config):
    a, b = sparse(shape[:2], densities[0]), sparse(shape[1:], densities[1])
    run = simulate(a, b, config=config)
    assert_same_bits(run.result, in_order(a, b))
    assert run.correct
    assert run.a_density == np.count_nonzero(a) / a.size


@pytest.mark.parametrize("density", [1, 0.4, 0.003])
@pytest.mark.parametrize("kernel", [None, f"loop; next.live %r0; exit %r0; {ONE_TILE}"], ids=["built-in", "given"])
def test_blocks_that_were_not_sampled_have_their_result(sparse, density, kernel):
    a, b = sparse((300, 40), density), sparse((40, 390), density)
    run = simulate(a, b, kernel=kernel, sample=4, threads=2)
    assert (run.stepped_blocks, run.blocks) == (4, 12)
    assert_same_bits(run.result, in_order(a, b))


@pytest.mark.parametrize(("rows", "columns", "ommas"), [(1, 1, 1), (8, 16, 1), (9, 16, 2), (20, 11, 3), (25, 17, 8)])
def test_a_step_saves_quarters_of_a_and_halves_of_b(rows, columns, ommas):
    rng = np.random.default_rng(1)
    a, b = np.zeros((32, 16)), np.zeros((16, 32))
    a[rng.permutation(32)[:rows], 5], b[5, rng.permutation(32)[:columns]] = 1, 1
    for kernel in (None, ONE_TILE):  # the first is counted from the bitmaps, and the second as it runs
        run = simulate(a, b, kernel=kernel)
        assert (run.ommas, run.skipped_ommas) == (ommas, 128 - ommas)


@pytest.mark.parametrize(("height", "width"), [(4, 4), (4, 32), (8, 16), (16, 8), (32, 32)])
def test_any_outer_product_makes_every_product_once(sparse, height, width):
    a, b, config = sparse((32, 16), 0.6), sparse((16, 32), 0.4), f"omma_rows={height},omma_columns={width}"
    ommas = (np.ceil(np.count_nonzero(a, 0) / height) * np.ceil(np.count_nonzero(b, 1) / width)).sum()
    for kernel in (None, ONE_TILE):
        run = simulate(a, b, kernel=kernel, config=config)
        assert (run.ommas, run.ommas + run.skipped_ommas) == (ommas, 32 * 32 * 16 // (height * width))
        assert_same_bits(run.result, in_order(a, b))


@pytest.mark.parametrize(
    ("a", "b"), [((2, 3, 33, 20), (2, 3, 20, 130)), ((2, 3, 5, 7), (3, 7, 4)), ((5, 7), (2, 1, 7, 4))]
)
@pytest.mark.parametrize("kernel", [None, f"loop; next.live %r0; exit %r0; {ONE_TILE}"], ids=["built-in", "given"])
def test_a_batched_b_broadcasts_as_in_numpy(sparse, a, b, kernel):
    a, b = sparse(a, 0.5), sparse(b, 0.5)
    run = simulate(a, b, kernel=kernel, sample=4)
    assert_same_bits(run.result, np.vectorize(in_order, signature="(m,k),(k,n)->(m,n)")(a, b))
    assert (run.batches, run.b_density, run.correct) == (b[..., 0, 0].size, np.count_nonzero(b) / b.size, True)


def test_batches_share_one_launch(sparse):
    a, b = sparse((3, 40, 50), 0.5), sparse((3, 50, 140), 0.3)
    alone = [simulate(x, y, config="sms=1") for x, y in zip(a, b, strict=True)]
    queued, spread = simulate(a, b, config="sms=1"), simulate(a, b)
    for key in ("cycles", "dense_cycles", "ommas", "skipped_ommas", "instructions", "blocks"):
        assert getattr(queued, key) == sum(getattr(run, key) for run in alone)
    assert queued.limits["dram"] == pytest.approx(sum(run.limits["dram"] for run in alone), abs=3)
    assert spread.limits["sm"] == max(simulate(x, y).limits["sm"] for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize(
    ("x", "weight", "geometry"),
    [
        ((2, 6, 9, 40), (4, 3, 3, 2), {"groups": 2, "stride": (1, 2), "padding": (2, 0), "dilation": (2, 3)}),
        ((5, 12, 12), (10, 1, 3, 3), {"groups": 5, "padding": 1}),
        ((2, 4, 70), (6, 2, 5), {"groups": 2, "stride": 3}),
        ((1, 4, 5, 6, 7), (4, 2, 2, 3, 2), {"groups": 2, "padding": (1, 0, 1)}),
    ],
)
def test_grouped_convolutions_are_torchs(sparse, x, weight, geometry):
    x, weight = (torch.from_numpy(np.round(8 * sparse(shape, 0.5))) for shape in (x, weight))  # sums are then exact
    run = simulate_conv(x, weight, **geometry, sample=4)
    assert torch.equal(run.result, getattr(torch, f"conv{weight.ndim - 2}d")(x, weight, **geometry))
    assert (run.batches, run.correct) == (geometry["groups"], True)


@pytest.mark.parametrize(
    "device", ["v100:dtype=fp16", "h100:dtype=e4m3", "a100:dtype=tf32,split_k=2", "n150:dtype=bf16"]
)
def test_a_device_rounds_stepped_blocks_and_the_others(sparse, device):
    a, b = sparse((2, 130, 70), 0.5), sparse((2, 70, 140), 0.5)
    run, wanted = simulate(a, b, device=device, sample=4), tw.matmul(a, b, device=device)
    assert_same_bits(run.result, wanted)
    assert run.correct
    assert simulate(a, b).max_abs_error * 10 < run.max_abs_error <= np.abs(wanted - a.astype(float) @ b).max() + 1e-9


@pytest.mark.parametrize(("device", "bits"), [("v100:dtype=fp16", 10), ("a100:dtype=tf32", 10), ("n150:dtype=bf16", 7)])
def test_float64_operands_are_cast_as_matmul_casts_them(device, bits):
    beside_ties = 1 + 2.0 ** -(bits + 1) * np.array([[1], [1], [3], [3]]) + 2.0**-40 * np.array([[1], [-1], [1], [-1]])
    one = np.ones((1, 1))
    assert_same_bits(simulate(beside_ties, one, device=device).result, tw.matmul(beside_ties, one, device=device))


def test_a_devices_unit_truncates_what_float32_keeps():
    """Fasi et al. (2021): Volta drops terms of 2^-24 beside a 1, and Ampere keeps one more bit."""
    a, b = [[2.0**-12] * 3 + [1]], [[2.0**-12]] * 2 + [[0], [1]]
    results = [simulate(a, b, device=device).result.item() for device in (None, "v100", "a100")]
    assert results == [1 + 2**-23, 1, 1 + 2**-23]


def test_what_the_cast_makes_zero_is_skipped():
    a = np.full((32, 16), 1e-9, np.float32)
    assert [simulate(a, a.T, device=device).ommas for device in (None, "a100:dtype=bf16", "a100")] == [128, 128, 0]


def test_a_device_does_not_hide_a_wrong_kernel(sparse):
    a, b = sparse((32, 32), 1), sparse((32, 32), 1)
    run = simulate(a, b, device="v100", kernel=ONE_TILE)
    assert not run.correct
    assert_same_bits(run.result, in_order(*(tw.cast(x, "fp16") for x in (a[:, :16], b[:16]))))


@pytest.mark.parametrize("device", ["b200:dtype=mxfp8", "a100:dtype=int8", "a100:dtype=fp64", "a100:dtype=tf32x3"])
def test_formats_that_the_core_cannot_hold(device):
    with pytest.raises(tw.NotModelledError, match="plain floats"):
        simulate([[1]], [[1]], device=device)


def test_the_warp_bitmap_skips_whole_tiles():
    a, b = np.ones((32, 1600)), np.ones((1600, 32))
    a[:, 16:800], b[800:] = 0, 0
    assert simulate(a, b).instructions == simulate(a[:, :16], b[:16]).instructions


def test_leading_axes_and_tensors(sparse):
    a, b = torch.from_numpy(sparse((2, 5, 20), 0.5)).bfloat16(), torch.from_numpy(sparse((20, 3), 0.5))
    result = simulate(a, b).result
    assert isinstance(result, torch.Tensor)
    assert_same_bits(result.numpy(), in_order(a.float().numpy().reshape(10, 20), b.numpy()).reshape(2, 5, 3))


@pytest.mark.parametrize(
    ("x", "weight", "stride", "padding"),
    [
        ((2, 5, 9, 11), (7, 5, 3, 3), 1, 1),
        ((1, 3, 6, 100), (40, 3, 2, 5), 1, 0),
        ((2, 2, 13, 77), (3, 2, 7, 7), 2, 3),
        ((1, 2, 7, 120), (3, 2, 1, 2), 3, 0),
        ((1, 2, 90, 90), (3, 2, 2, 2), 40, 0),
        ((40, 4, 3, 3), (2, 4, 3, 3), 1, 0),
    ],
)
@pytest.mark.parametrize("density", [1, 0.3, 0])
def test_convolution_has_the_bits_of_torchs_im2col(sparse, x, weight, stride, padding, density):
    x, weight = sparse(x, density), sparse(weight, 0.5)
    run = simulate_conv(x, weight, stride=stride, padding=padding)
    columns = torch.nn.functional.unfold(torch.from_numpy(x), weight.shape[2:], stride=stride, padding=padding).numpy()
    shape = torch.conv2d(torch.from_numpy(x), torch.from_numpy(weight), stride=stride, padding=padding).shape
    wanted = [in_order(weight.reshape(len(weight), -1), image) for image in columns]
    assert_same_bits(run.result, np.reshape(wanted, shape))
    assert run.correct


def test_convolution_pays_for_its_windows_but_stores_no_lowered_matrix(sparse):
    x, weight = sparse((16, 34, 34), 0.5), sparse((32, 16, 3, 3), 0.5)
    columns = torch.nn.functional.unfold(torch.from_numpy(x), 3).numpy()
    conv, matmul = simulate_conv(x, weight), simulate(columns.T, weight.reshape(32, -1).T)
    assert conv.result.shape == (32, 32, 32)
    assert conv.ommas == matmul.ommas
    assert conv.instructions > matmul.instructions
    assert conv.limits["dram"] < matmul.limits["dram"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate(np.ones((4, 5)), np.ones((6, 5))), "transposed"),
        (lambda: simulate(np.ones((0, 5)), np.ones((5, 5))), "no empty axis"),
        (lambda: simulate(1, 2), "must be"),
        (lambda: simulate([[np.nan]], [[0]]), "NaN"),
        (lambda: simulate([[1]], [[1e300]]), "too large"),
        (lambda: simulate([[1e30]], [[1e30]]), "overflow"),
        (lambda: simulate(np.ones((1, 2**17 + 1)), np.ones((2**17 + 1, 1))), "limit"),
        (lambda: simulate([[1]], [[1]], sample=1), "sample"),
        (lambda: simulate([[1]], [[1]], stepper="fast"), "compiled, plain"),
        (lambda: simulate([[1]], [[1]], kernel=3), "text"),
        (lambda: simulate_conv(np.ones((2, 4, 4)), np.ones((1, 3, 2, 2))), "channels"),
        (lambda: simulate_conv(np.ones((2, 4, 4)), np.ones((1, 2, 5, 5))), "does not fit"),
        (lambda: simulate_conv(np.ones((2, 4, 4)), np.ones((1, 2, 2, 2)), stride=0), "stride"),
        (lambda: simulate_conv(np.ones((2, 4, 4)), np.ones((3, 1, 2, 2)), groups=2), "groups=2"),
        (lambda: simulate_conv(np.ones((2, 4, 4)), np.ones((1, 2, 2, 2)), stride=(1, 1, 1)), "2 axes"),
        (lambda: simulate_conv(np.ones((2, 4, 4)), np.ones((1, 2, 2, 2)), dilation=4), "5x5 filter does not fit"),
        (lambda: simulate(np.ones((2, 1, 1)), np.ones((3, 1, 1))), "broadcast"),
        (lambda: simulate([[1e5]], [[1]], device="v100"), "too large for fp16"),
        (lambda: prune_2_4([[1, np.nan]]), "NaN"),
        (lambda: prune_2_4([[1, 2]]).matmul(np.ones((3, 1))), "2 rows"),
        (lambda: TwoFour(np.ones((1, 1, 2)), np.array([[0b0101]]), 4), "row 0, group 0"),
        (lambda: TwoFour(np.ones((1, 1, 2)), np.array([[0b0100]]), 9), "K = 9"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tw.InputError, match=message):
        call()


def test_pruning_keeps_the_two_largest_and_the_earlier_of_a_tie():
    pruned = prune_2_4(np.array([[1, -128, 3, 2, 5, 5, 5, 5, 0, 7]], np.int8))
    assert pruned.dense().tolist() == [[0, -128, 3, 0, 5, 5, 0, 0, 0, 7]]
    assert pruned.metadata.tolist() == [[0b1001, 0b0100, 0b0100]]


def test_metadata_is_that_of_torchs_cutlass_layout(sparse):
    pruned = prune_2_4(sparse((32, 64), 1).astype(np.float16))
    values, words = sparse_semi_structured_from_dense_cutlass(torch.from_numpy(pruned.dense()))
    in_rows = words.flatten()[_calculate_meta_reordering_scatter_offsets(32, 4, torch.int16, "cpu")].numpy()
    assert_same_bits(pruned.values.reshape(32, 32), values.numpy())
    assert (pruned.metadata.reshape(-1, 4) == in_rows[:, None] >> np.arange(0, 16, 4) & 15).all()


@pytest.mark.parametrize("density", [1, 0.4])
def test_metadata_selects_the_rows_of_b(sparse, density):
    a, b = sparse((9, 38), density), sparse((38, 5), 1)
    pruned = prune_2_4(a)
    assert_same_bits(pruned.matmul(b), in_order(pruned.dense(), b))
    lost = 1 - np.count_nonzero(pruned.dense()) / np.count_nonzero(a)
    assert simulate(a, b).two_four_dropped == pytest.approx(lost)
