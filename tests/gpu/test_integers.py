"""Integer modes, against NumPy's and Python's integers."""

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._families.matrix.device import mode_of
from tiletwin._units.matrix.plain import Product

RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15)}
MOST = 2**31 - 1


def operands(dtype, k=200, seed=0):
    """c lies so near the ends of int32 that many sums pass them."""
    rng = np.random.default_rng(seed)
    first, second = (RANGES[name] for name in (dtype.split("/") * 2)[:2])
    a, b = rng.integers(*first, (9, k), endpoint=True), rng.integers(*second, (k, 35), endpoint=True)
    return a, b, rng.choice([-1, 1], (9, 35)) * (MOST - rng.integers(0, first[1] * second[1] * 4, (9, 35)))


@pytest.mark.parametrize("text", ["h100:int8", "t4:uint4/int4", "rdna4:int8/uint8", "x86:uint8", "mi300x:int8"])
def test_wrapping(text):
    chip, dtype = text.split(":")
    a, b, c = operands(dtype)
    result = tw.matmul(a, b, c, chip, dtype=dtype)
    assert result.dtype == np.int32
    assert np.array_equal(result, (a @ b + c).astype(np.int32))
    assert not np.array_equal(result, a @ b + c)
    assert np.array_equal(tw.matmul(np.tile(a, (20, 1)), b[:, 0], device=chip, dtype=dtype), np.tile(a @ b[:, 0], 20))
    assert np.array_equal(tw.matmul(a, tw.prepare(b, chip, dtype=dtype)), a @ b)


@pytest.mark.parametrize(
    ("chip", "dtype", "block"),
    [("rdna3", "int8", 2), ("rdna3", "int4", 4), ("rdna4", "int8", 8), ("rdna4", "int4", 16)],
)
def test_radeons_saturate_after_every_block(chip, dtype, block):
    a, b, expected = operands(dtype)
    result = tw.matmul(a, b, expected, chip, dtype=dtype, clamp=True)
    for k in range(0, len(b), block):
        expected = np.clip(expected + a[:, k : k + block] @ b[k : k + block], -MOST - 1, MOST)
    assert np.array_equal(result, expected)


@pytest.mark.parametrize("text", ["h100:dtype=int8", "rdna3:dtype=int8,clamp=true", "h100:dtype=int8,clamp=true"])
def test_kernel_matches_plain_model(text):
    mode = mode_of(tw.device(text))
    a, b, c = operands("int8", mode.k)
    for column, start in zip(b.T, c[0].tolist(), strict=True):
        expected = mode.unit(mode.pairs[0]).plain(list(map(Product, a[0], column)), start)
        if np.isnan(expected):
            with pytest.raises(tw.NotModelledError, match="could overflow"):
                tw.matmul(a[0], column, start, text)
        else:
            assert tw.matmul(a[0], column, start, text) == expected


def test_nvidia_saturation_is_refused_where_a_partial_sum_could_overflow():
    device = "a100:dtype=int8,clamp=true"
    assert tw.matmul([5, -5], [1, 1], MOST - 5, device) == MOST - 5
    with pytest.raises(tw.NotModelledError, match="could overflow"):
        tw.matmul([-5, 5], [1, 1], MOST - 4, device)


@pytest.mark.parametrize(
    ("dtype", "a", "c"),
    [
        *(("int8", value, 0) for value in (128, -129, 0.5, np.nan, np.inf, np.uint8(200))),
        ("uint8", -1, 0),
        ("int4", 8, 0),
        *(("int8", 1, c) for c in (0.5, 2**31, np.float32(2**31))),
    ],
)
def test_only_integers_in_range_are_taken(dtype, a, c):
    with pytest.raises(tw.InputError, match="whole numbers"):
        tw.matmul([a], [1], c, "a100", dtype=dtype)


@pytest.mark.parametrize("setting", ["out_dtype=bf16", "split_k=2", "promote_every=64", "saturate=true"])
def test_settings_for_floats_are_refused(setting):
    with pytest.raises(tw.NotModelledError, match="integer"):
        tw.device(f"a100:dtype=int8,{setting}")


def test_integer_data_is_still_read_as_floats_unless_the_device_says_otherwise():
    a = np.int8([100, 100])
    assert tw.matmul(a, a, device="h100").dtype == np.float32
    assert tw.matmul(a, a, device="h100:accumulate=int32").dtype == np.int32


def test_other_ops_and_tools():
    a, b, _ = operands("int8")
    device = "h100:dtype=int8"
    assert np.array_equal(tw.linear(a, b.T, device=device), a @ b)
    for refused in (lambda: tw.linear(a, b.T, b[0], device=device), lambda: tw.softmax(a, device=device)):
        with pytest.raises(tw.NotModelledError, match="only products"):
            refused()
    assert tw.diagnose("matmul", a, b, observed=a @ b, device=device).verdict == "exact"
    assert tw.diagnose("matmul", a, b, observed=a @ b + np.eye(9, 35), device=device).verdict == "fault"
    assert "torch._int_mm" in tw.tune("matmul", a, b, device=device, gate="max_abs<=0").code
