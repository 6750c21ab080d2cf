"""What people saw PyTorch, cuBLAS, CUTLASS and Triton give on real cards."""

import numpy as np
import pytest

import tiletwin as tw

from support import shared

TF32 = {"preset": "pytorch", "allow_tf32": True}
CORNERS = np.ix_([0, 1, 2, -3], [0, 1, 2, -3, -2, -1])
BY_TRITON = [
    [1.1045, -36.9688, 31.4688, -11.3984, 24.4531, -32.3438],
    [6.3555, -19.6094, 34.0938, -5.8945, 5.2891, 6.8867],
    [-32.0625, 5.9492, 15.3984, -21.3906, -23.9844, -10.1328],
    [-5.7031, 7.4492, 8.2656, -10.6953, -40.0, 17.75],
]
BY_CUBLAS = [
    [1.1045, -36.9688, 31.4688, -11.3906, 24.4531, -32.3438],
    [6.3516, -19.6094, 34.0938, -5.8906, 5.2812, 6.8828],
    [-32.0625, 5.9531, 15.3984, -21.4062, -23.9844, -10.1328],
    [-5.7070, 7.4492, 8.2656, -10.6953, -40.0, 17.75],
]


@pytest.mark.parametrize(("card", "expected"), [("rtx3090", 1025), ("rtx2080", 1024.5)])
def test_a_tf32_tie(card, expected):
    """pytorch issue 53635."""
    x, one = np.float32([1024.5]), np.float32([[1]])
    assert tw.matmul(x, one, device=card, **TF32) == expected
    assert tw.matmul(x, one[0], device=card, **TF32) == tw.matmul(x, one, device=card, preset="pytorch") == 1024.5


def test_a_transform_times_its_inverse():
    """pytorch issue 116966."""
    a = np.float32([[0.83899, 0.54414, 3.3142e5], [-0.54414, 0.83899, 4.6909e6], [0, 0, 1]])
    b = np.float32([[0.83899, -0.54414, 2.2745e6], [0.54414, 0.83899, -4.116e6], [0, 0, 1]])
    printed = [[float(f"{x:.4e}") for x in row] for row in tw.matmul(a, b, device="a100", **TF32)]
    assert printed == [[0.99957, 0, 1078], [0, 0.99957, -914], [0, 0, 1]]


def test_tf32_on_an_mi300x():
    """jeffdaily/tf32_analysis."""
    a, b = np.load(shared("cases/mi300x-tf32.npz")).values()
    error = tw.matmul(a, b, device="mi300x", **TF32) - tw.reference.matmul(a, b).astype(np.float32)
    assert np.abs(error).max() == 0.0074214935302734375


def test_the_error_of_cutlass_3xtf32():
    """Triton issue 4603 gives 5.2e-11, for inputs that it does not describe."""
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    assert 1e-11 < np.mean((tw.matmul(a, b, device="a100:dtype=tf32x3") - tw.reference.matmul(a, b)) ** 2) < 1e-10


def test_triton_and_cublas_on_a_v100():
    """Triton issue 2377. Four decimals single out each fp16 value."""
    draws = tw.testing.cuda_generator(0, device="v100")
    a, b = (draws.randn(512, 512, dtype="fp16").astype(np.float16) for _ in range(2))
    a, b = a[CORNERS[0].ravel()], b[:, CORNERS[1].ravel()]
    assert np.array_equal(tw.matmul(a, b, device="v100:preset=triton,out_dtype=fp16"), np.float16(BY_TRITON))
    for believed in ("v100:preset=pytorch", "v100:dtype=fp16,out_dtype=fp16"):
        found = tw.diagnose("matmul", a, b, observed=np.float16(BY_CUBLAS), device=believed)
        assert found.verdict == "other_settings"
        assert (found.device.split_k, found.device.split_merge, found.device.partial_dtype) == (2, "running", "fp16")
