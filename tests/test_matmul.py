"""Shapes, array types, threads and prepared weights."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tiletwin as tw
from tiletwin._ops.matmul import tiling
from tiletwin.testing import random

from support import assert_same_bits

H100 = "h100:dtype=bf16"


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7,), (7,)),
        ((7,), (7, 3)),
        ((70, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 3, 7), (7,)),
        ((2, 3, 7), (7, 40)),
        ((3, 7), (2, 7, 5)),
        ((2, 1, 3, 7), (4, 7, 5)),
        ((2, 3, 4, 2, 7), (2, 1, 4, 7, 5)),
        ((0, 7), (7, 3)),
        ((2, 0), (0, 3)),
        ((0, 2, 7), (1, 7, 3)),
        ((1, 2, 7), (0, 7, 3)),
    ],
)
def test_shapes_follow_numpy(a_shape, b_shape):
    # With 8-bit significands in a narrow range, fp64 makes no error, so NumPy's answer is the only right one.
    a, b = (random(shape, "bf16", seed=seed).astype(float) for seed, shape in enumerate((a_shape, b_shape)))
    c = random((a @ b).shape, "bf16", seed=3)
    assert_same_bits(tw.matmul(a, b, c, "h100"), a @ b + c)
    assert_same_bits(tw.matmul(a, tw.prepare(b, "h100"), c), a @ b + c)


@pytest.mark.parametrize("device", [H100, "h100:dtype=e4m3/e5m2,promote_every=64,split_k=2", "b200:dtype=nvfp4"])
def test_threads_and_chunking_change_nothing(device, monkeypatch):
    a, b, c = random((3, 70, 600), seed=1), random((3, 600, 75), seed=2), random(75, seed=3)
    whole = tw.matmul(a, b, c, device, threads=1)
    assert_same_bits(tw.matmul(a[1], b[1, :, 7], c[7], device), whole[1, :, 7])
    assert_same_bits(tw.matmul(a[2, 5], b[2], c, device), whole[2, 5])
    for name in ("PIECE", "SWEEP", "FRESH", "FRESH_BY_ROWS", "BAND", "LEAST_WORK", "MOST_WORK"):
        monkeypatch.setattr(tiling, name, 1)
    assert_same_bits(tw.matmul(a, b, c, device, threads=3), whole)


def test_any_real_array_gives_the_same_bits_and_is_left_alone():
    a, b = random((6, 40), "e5m2", seed=1), random((40, 5), "e5m2", seed=2)
    expected = tw.matmul(a, b, device="mi250:dtype=bf16")
    for form in (
        a.astype(">f8"),
        a.astype(ml_dtypes.float8_e5m2),
        np.asfortranarray(a),
        a.repeat(2, 1)[:, ::2],
    ):
        form.flags.writeable = False
        assert_same_bits(tw.matmul(form, b.tolist(), device="mi250:dtype=bf16"), expected)
    subnormal = np.full((2, 4), 1e-40, np.float32)
    tw.matmul(subnormal, subnormal.T, subnormal[:, :2], "mi250:dtype=bf16")
    assert (subnormal == np.float32(1e-40)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_torch_in_gives_torch_out(dtype):
    a, b = random((6, 40), dtype, seed=1), random((5, 40), dtype, seed=2)
    result = tw.matmul(
        torch.nn.Parameter(torch.from_numpy(a).to(dtype)), torch.from_numpy(b).to(dtype).T, device="h100"
    )
    assert result.dtype == torch.float32
    assert_same_bits(result, tw.matmul(a, b.T, device="h100", dtype=dtype))


def test_prepared_weight():
    a, b = random((3, 50), seed=1), random((50, 40), seed=2)
    expected, prepared = tw.matmul(a, b, device=H100), tw.prepare(b, H100)
    b[...] = 0
    assert_same_bits(tw.matmul(a, prepared, device=H100), expected)
    with pytest.raises(tw.DeviceError, match="prepared for h100"):
        tw.matmul(a, prepared, device="a100:dtype=bf16")


def test_progress_rises_to_one_and_an_interrupt_stops_the_run(monkeypatch):
    monkeypatch.setattr(tiling, "MOST_WORK", 2**16)
    x, seen = random((256, 256)), []
    tw.matmul(x, x, device=H100, threads=1, progress=seen.append)
    assert seen == sorted(seen)
    assert seen[0] < 0.1 < seen[-1] == 1

    def interrupt(fraction):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tw.matmul(x, x, device=H100, threads=2, progress=interrupt)


@pytest.mark.parametrize(
    ("a", "b", "c", "message"),
    [
        (np.ones((2, 3)), np.ones((4, 3)), None, "a has 3 columns but b has 4 rows. Is b transposed"),
        (np.ones((2, 2, 3)), np.ones((3, 3, 2)), None, "batch axes"),
        (1.0, np.ones(1), None, "at least one axis"),
        (np.ones((2, 3)), np.ones((3, 4)), np.ones(3), "c has shape"),
        (np.ones(2, complex), np.ones(2), None, "real numbers"),
        (["x"], [1], None, "real numbers"),
        ([[1, 2], [3]], [1], None, "cannot be read"),
        (np.ones((10**5, 1)), np.ones((1, 10**5)), None, "past the limit"),
    ],
)
def test_bad_operands(a, b, c, message):
    with pytest.raises(tw.InputError, match=message):
        tw.matmul(a, b, c, H100)
