"""The filter against the direct kernel and the plain model, on sums built to get past its bound."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tiletwin as tw
from tiletwin._formats.catalogue import find_format
from tiletwin._ops.family import engine_of
from tiletwin._units.matrix.filter import decide
from tiletwin._units.matrix.filter.bound import Bound
from tiletwin._units.matrix.filter.estimate import WHOLE_LINE, FirstPass
from tiletwin._units.matrix.plain import Product

from support import FLAVOURS, assert_same_bits, assert_same_words, awkward

H100, A100 = (f"{chip}:dtype=bf16,out_dtype=bf16" for chip in ("h100", "a100"))
ROWS, DEPTH, COLUMNS = 53, 432, 300
slow = pytest.mark.slow


def bf16(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def normal(seed=0, depth=DEPTH):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((ROWS, depth), np.float32), rng.standard_normal((depth, COLUMNS), np.float32)


@pytest.fixture
def masks(monkeypatch):
    """What each run of the filter left undecided."""
    seen, run = [], FirstPass.__call__
    monkeypatch.setattr(FirstPass, "__call__", lambda *given: (seen.append(given[6]), run(*given)))
    monkeypatch.setattr(decide, "_LEAST_WORK", 0)
    engine_of.cache_clear()
    yield seen
    engine_of.cache_clear()


def share_decided(masks):
    return 1 - np.mean(np.bitwise_count(np.concatenate([x.ravel() for x in masks]))) / 32


def both_ways(op, *operands, device):
    filtered = op(*operands, device=device, threads=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decide.Filter, "suits", lambda *_: False)
        return filtered, op(*operands, device=device, threads=1)


@pytest.mark.parametrize(
    "device",
    [
        H100,
        A100,
        f"{H100},split_k=3",
        f"{H100},split_k=2,split_merge=running",
        f"{H100},split_k=2,split_merge=carried",
        f"{H100},split_k=3,c_after_sum=true",
        *(f"{A100},split_k=3,partial_dtype=bf16,split_merge={how}" for how in ("partials", "running", "carried")),
        "h100:dtype=bf16,out_dtype=fp32,split_k=2,partial_dtype=bf16",
        *(
            pytest.param(device, marks=slow)
            for device in (
                f"{H100},output_rounding=truncate",
                f"{H100},output_rounding=odd",
                "h100:dtype=fp16,out_dtype=fp16",
                "h100:dtype=tf32,out_dtype=bf16",
                "h100:dtype=bf16,out_dtype=e4m3",
                "b200:dtype=e4m3,out_dtype=bf16",
                "t4:dtype=fp16,out_dtype=bf16",
            )
        ),
    ],
)
def test_schedules_and_formats(device, masks):
    a, b = normal()
    for c in (None, np.random.default_rng(1).standard_normal((ROWS, COLUMNS), np.float32)):
        assert_same_words(*both_ways(tw.matmul, a, b, c, device=device))
    assert 0.7 < share_decided(masks) < 1


@pytest.mark.parametrize("device", [H100, A100])
def test_against_the_plain_model(device, masks, monkeypatch):
    units, of = [], Bound.of
    monkeypatch.setattr(Bound, "of", lambda unit: units.append(unit) or of(unit))
    a, b = map(bf16, normal(2))
    result, unit = tw.matmul(a, b, device=device, threads=1), units[0]
    (undecided,) = masks
    redone = np.argwhere(np.unpackbits(undecided[0].view(np.uint8), axis=1, bitorder="little"))
    for row, column in [*redone[:: len(redone) // 20], *((i, 5 * i) for i in range(20))]:
        products, total = [Product(float(x), float(y)) for x, y in zip(a[row], b[:, column], strict=True)], 0.0
        for k in range(0, DEPTH, unit.k):
            total = unit.plain(products[k : k + unit.k], total)
        assert_same_bits(result[row, column], bf16(total))


@pytest.mark.parametrize("device", ["h100:preset=pytorch,dtype=bf16", A100])
def test_a_bias_is_filtered_and_added_as_the_epilogue_adds_it(device, masks):
    x, b = map(bf16, normal(3))
    bias = bf16(np.random.default_rng(4).standard_normal(COLUMNS))
    bias[:3] = np.inf, np.nan, -0.0
    sums = tw.matmul(x, b, device=device.split(":")[0] + ":dtype=bf16,out_dtype=fp32")
    assert_same_bits(tw.linear(x, b.T, bias, device=device), bf16(sums + bias))
    assert share_decided(masks) > 0.9


@pytest.mark.parametrize("device", [H100, A100])
def test_sums_beside_rounding_boundaries(device, masks):
    """An addend brings a quarter of the sums to within a few float32 steps of a tie."""
    rng = np.random.default_rng(5)
    a, b = normal(5)
    sums = tw.matmul(a, b, device=device.replace("out_dtype=bf16", "out_dtype=fp32"))
    ties = ((sums.view(np.int32) & -0x10000) + 0x8000 + rng.integers(-2, 3, sums.shape, np.int32)).view(np.float32)
    c = np.where(rng.random(sums.shape) < 0.25, ties - sums, 0)
    assert_same_bits(tw.matmul(a, b, c, device=f"{device},c_after_sum=true"), bf16(sums + c))
    assert 0.6 < share_decided(masks) < 0.8


@pytest.mark.parametrize(
    "device", [H100, A100, f"{H100},split_k=2", pytest.param("h100:dtype=fp16,out_dtype=bf16", marks=slow)]
)
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_awkward_rows_and_columns_among_ordinary_ones(device, flavour, masks):
    rng, fmt = np.random.default_rng(6), find_format(tw.device(device).dtype)
    a, b = normal(6)
    c = np.zeros((ROWS, COLUMNS), np.float32)
    a[5::6], b[:, -9:] = awkward(rng, a[5::6].shape, fmt, flavour), awkward(rng, (DEPTH, 9), fmt, flavour)
    c[3::9, ::50] = awkward(rng, c[3::9, ::50].shape, find_format("fp32"), flavour)
    a[7], b[:, 40], a[8, 1::2], b[1::2, 41:44] = -0.0, 0, -a[8, ::2], b[::2, 41:44]  # zeros, and exact cancellation
    assert_same_words(*both_ways(tw.matmul, a, b, c, device=device))
    assert share_decided(masks) > 0.4


def test_a_block_that_overflows_the_quick_form_goes_to_the_direct_kernel(masks):
    a, b = normal(7)
    a[9], b[:, 70] = 1.99, 1.99
    b[16:32, 70], b[32:, 70] = -1.99, 0
    c = np.zeros((ROWS, COLUMNS), np.float32)
    c[9, 70] = 1.875 + 2.0**-8  # a tie, so it is undecided
    assert_same_words(*both_ways(tw.matmul, a, b, c, device=H100))
    assert masks[0][0, 9, 2] == WHOLE_LINE


def test_it_gives_up_early_where_it_decides_nothing(masks):
    a, b = np.random.default_rng(8).standard_normal((2, 256, 256), np.float32)
    a[:, 128:], b[128:] = a[:, :128], -b[:128]
    a[48:] = 0  # these would all be decided, if it got that far
    assert_same_words(*both_ways(tw.matmul, a, b[:, :32], device=H100))
    assert (masks[0] == WHOLE_LINE).all()


def test_batches_and_the_other_vector_width(masks, monkeypatch):
    monkeypatch.setattr(decide, "_LANES", 48 - decide._LANES)
    a, b = np.random.default_rng(9).standard_normal((2, 3, 2, 144, 144), np.float32)
    assert_same_words(*both_ways(tw.matmul, a[..., :70, :], b[..., :90], device=H100))
    assert share_decided(masks) > 0.9


_SLIDE = 2.0**-10 + np.arange(512) * 2.0**-25
"""Totals whose last bf16 place is a few times the errors below, in steps that the unit keeps whole."""


def _lost_beside_the_total(a, b, c):
    """Every product is just too small to count beside c, which stands just below a tie."""
    a[:], b[:], c[:] = 1, 0.99 * 2.0**-25, 1 + 2.0**-8 - 2.0**-23


def _lost_beside_a_product(a, b, c):
    """Two products that cancel take the others with them."""
    a[:, :14], b[:14], a[:, 14:16], b[14], b[15] = 2.0**-12, 0.99 * 2.0**-13, 1, 1, -1
    c[:, 0] = _SLIDE


def _gained_in_the_estimate(a, b, c):
    """Between two products that cancel, the estimate rounds every other one up."""
    a[:, 1:15], b[1:15], a[:, [0, 15]], b[0], b[15] = 2.0**-12, 1.01 * 2.0**-12, 1, 1, -1
    c[:, 0] = _SLIDE


def traps(build):
    """One column of such sums, so that the filter has no cause to give up."""
    a, b = np.zeros((512, 256), np.float32), np.zeros((256, 32), np.float32)
    c = np.zeros((512, 32), np.float32)
    build(a, b[:, :1], c[:, :1])
    return a, b, c


@pytest.mark.parametrize(
    ("build", "factor", "part"),
    [
        (_lost_beside_the_total, "of_totals", 0.6),
        (_lost_beside_a_product, "of_products", 0.2),
        (_gained_in_the_estimate, "of_partial_sums", 0),
    ],
)
def test_each_part_of_the_bound_is_needed(build, factor, part, masks, monkeypatch):
    operands = traps(build)
    assert_same_words(*both_ways(tw.matmul, *operands, device=H100))
    sound = Bound.of
    monkeypatch.setattr(Bound, "of", lambda unit: replace(sound(unit), **{factor: getattr(sound(unit), factor) * part}))
    engine_of.cache_clear()
    filtered, direct = both_ways(tw.matmul, *operands, device=H100)
    assert (filtered != direct).any()
