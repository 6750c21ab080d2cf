"""Faults that are no larger than a lower fidelity's error, and sound dumps that look like faults."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import tiletwin as tw

from support import assert_same_bits

N150, H100 = "n150:dtype=bf16", "h100:dtype=bf16"
RNG = np.random.default_rng(0)
A, B, BIAS = (RNG.standard_normal(shape, np.float32) for shape in ((64, 256), (256, 64), 64))
GAMMA, BETA = (centre + RNG.standard_normal(256, np.float32) / 10 for centre in (1, 0))
ORDER = RNG.permutation(256)
CASES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/planted_bugs.py"))


def bf16(x):
    return np.asarray(x).astype(ml_dtypes.bfloat16).astype(np.float32)


def pattern_of(op, *operands, **keywords):
    found = tw.diagnose(op, *operands, **keywords)
    assert found.verdict == "fault", found.summary
    return found.fault.pattern, found.fault.detail


@pytest.mark.parametrize(("factor", "name"), [(0, "left out"), (0.5, "halved"), (2, "added twice")])
def test_a_wrong_bias(factor, name):
    dump = tw.matmul(A[:, ORDER], B[ORDER], BIAS * factor, N150)
    fault = tw.diagnose("matmul", A, B, BIAS, observed=dump, device=N150).fault
    assert (fault.pattern, fault.extent) == (f"bias {name}", "everywhere")


@pytest.mark.parametrize(
    ("gamma", "beta", "pattern"),
    [(GAMMA * 0 + 1, BETA, "gamma left out"), (GAMMA, BETA * 0, "beta left out"), (1 + GAMMA, BETA, "1 + gamma")],
)
def test_a_norms_wrong_weights(gamma, beta, pattern):
    x, gamma, beta = (torch.from_numpy(x).bfloat16() for x in (A, gamma, beta))
    dump = torch.nn.functional.layer_norm(x, (256,), gamma, beta)
    assert pattern_of("layer_norm", A, GAMMA, BETA, observed=dump, device=N150)[0].startswith(pattern)


@pytest.mark.parametrize("factor", [1.02, 1.05])
def test_a_scaled_norm(factor):
    dump = bf16(tw.rms_norm(A, device=N150) * factor)
    pattern, detail = pattern_of("rms_norm", A, observed=dump, device=N150)
    assert (pattern, float(detail.split()[1].rstrip(";"))) == ("output scaled", pytest.approx(factor, abs=1e-3))


@pytest.mark.parametrize("eps", [1e-4, 1e-6, 3.2e-4])
def test_a_wrong_eps(eps):
    dump = tw.rms_norm(A / 100, eps=eps, device=N150)
    assert pattern_of("rms_norm", A / 100, observed=dump, device=N150) == ("wrong eps", f"{eps:.3g} in place of 1e-05")


@pytest.mark.parametrize("device", [N150, f"{H100},out_dtype=bf16"])
@pytest.mark.parametrize(("kept", "detail"), [(255, "k 255"), (248, "k 248 to 255")])
def test_the_last_k_lost_from_a_sum_of_positive_terms(device, kept, detail):
    rng, order = np.random.default_rng(1), ORDER[kept > ORDER]
    a, b = rng.random((64, 256), np.float32), rng.random((256, 64), np.float32)
    dump = tw.matmul(a[:, order], b[order], device=device)
    assert pattern_of("matmul", a, b, observed=dump, device=device) == ("K block lost", detail)
    sound = tw.matmul(a[:, ORDER], b[ORDER], device=device)
    assert tw.diagnose("matmul", a, b, observed=sound, device=device).fault is None


def test_a_lower_fidelity_in_another_order_is_told_from_a_factor():
    dump = tw.matmul(A[:, ORDER], B[ORDER], device=N150, math_fidelity="LoFi")
    found = tw.diagnose("matmul", A, B, observed=dump, device=N150)
    assert (found.verdict, found.device.math_fidelity) == ("rounding", "LoFi")
    dump = bf16(tw.matmul(A[:, ORDER], B[ORDER], device=N150) * 0.975)
    assert pattern_of("matmul", A, B, observed=dump, device=N150)[0] == "output scaled"


def stored_after_each_64(is_carried):
    total = np.zeros((64, 64), np.float32)
    for start in range(0, 256, 64):
        a, b = A[:, start : start + 64], B[start : start + 64]
        total = bf16(tw.matmul(a, b, total, H100) if is_carried else total + tw.matmul(a, b, device=H100))
    return total


@pytest.mark.parametrize(
    ("make", "c", "device", "phrase"),
    [
        (lambda: stored_after_each_64(True), None, H100, "partial_dtype=bf16"),
        (lambda: stored_after_each_64(False), None, H100, "partial_dtype=bf16"),
        (lambda: (tw.matmul(A, B, device=H100).view("u4") >> 16 << 16).view("f4"), None, H100, "rounding=truncate"),
        (lambda: tw.matmul(A, B, device=H100) + BIAS, BIAS, H100, "with c_after_sum=true"),
        (lambda: bf16(bf16(tw.matmul(A, B, device=H100)) + BIAS), BIAS, H100, "c_after_sum=true"),
        (lambda: tw.add(tw.matmul(A, B, device=N150), BIAS, device=N150), BIAS, N150, "with c_after_sum=true"),
        (lambda: tw.matmul(A, B, device="a100:dtype=bf16"), None, H100, "on a100 (ampere)"),
        (lambda: tw.matmul(A, B, device="mi300x:dtype=bf16"), None, H100, "on mi300x (cdna3)"),
    ],
)
def test_other_schedules_and_chips(make, c, device, phrase):
    found = tw.diagnose("matmul", A, B, c, observed=make(), device=device)
    assert (found.verdict, found.decisive) == ("other_settings", True)
    assert phrase in found.summary
    assert_same_bits(tw.matmul(A, B, c, found.device), make())


def test_a_wrong_rsqrt():
    dump = tw.rms_norm(A, device="p150:dtype=fp32,what_if=wrong_rsqrt")
    found = tw.diagnose("rms_norm", A, observed=dump, device="p150:dtype=fp32")
    assert (found.verdict, found.device.what_if) == ("other_settings", "wrong_rsqrt")


def test_a_printout_from_a_card():
    """pytorch issue 116966."""
    a = np.float32([[0.83899, 0.54414, 3.3142e5], [-0.54414, 0.83899, 4.6909e6], [0, 0, 1]])
    b = np.float32([[0.83899, -0.54414, 2.2745e6], [0.54414, 0.83899, -4.116e6], [0, 0, 1]])
    printed = [[0.99957, 0, 1078], [0, 0.99957, -914], [0, 0, 1]]
    found = tw.diagnose("matmul", a, b, observed=printed, device="rtx3090:dtype=tf32")
    assert (found.verdict, found.digits, found.device.input_rounding[:7]) == ("other_settings", 5, "nearest")


@pytest.mark.parametrize("style", [".4f", ".4g", ".4e", ".9g"])
@pytest.mark.parametrize("device", [H100, N150])
def test_a_dump_is_judged_to_the_digits_given(style, device):
    def verdict(y):
        printed = [[float(format(x, style)) for x in row] for row in y]
        return tw.diagnose("matmul", A[:8], B, observed=printed, device=device).verdict

    sound = tw.matmul(A[:8], B, device=device)
    assert verdict(sound) == "exact"
    sound[3, 3] += 4
    assert verdict(sound) == "fault"


def test_a_variance_in_one_pass_is_no_fault():
    x = A + 30
    mean = x.mean(1, keepdims=True)
    dump = (x - mean) / np.sqrt((x * x).mean(1, keepdims=True) - mean * mean + np.float32(1e-5))
    found = tw.diagnose("layer_norm", x, observed=dump, device="h100:dtype=fp32")
    assert found.verdict == "rounding"
    assert "only approximated" in found.summary
    assert pattern_of("layer_norm", x, observed=dump * np.float32(1.01), device="h100:dtype=fp32")[0] == "output scaled"


def test_the_zeros_of_a_relu_say_nothing_of_the_noise():
    bias = BIAS * 16 - 8
    dump = np.maximum(A @ B + bias, 0)
    assert tw.diagnose("linear", A, B.T, bias, activation="relu", observed=dump, device="p150:dtype=fp32").fault is None


def test_a_match_on_few_bits_may_be_luck():
    a, b = A[:1], B[:, :2]
    found = tw.diagnose("matmul", a, b, observed=tw.matmul(a, b, device=H100, split_k=8), device=H100)
    assert (found.verdict, found.decisive) == ("other_settings", False)
    assert "too few telling bits" in found.summary
    ones = np.ones((32, 32), np.float32)
    assert not tw.diagnose("matmul", ones, ones, observed=ones * 32, device=H100).decisive
    assert tw.diagnose("matmul", A, B, observed=tw.matmul(A, B, device=H100), device=H100).decisive


class TestFusedKernels:
    Q, K, V = (RNG.standard_normal((1, heads, 96, 32), np.float32) for heads in (4, 2, 2))
    KEY = np.arange(96)

    @pytest.mark.parametrize(
        ("change", "pattern"),
        [
            ({}, None),
            ({"causal": False}, "wrong mask"),
            ({"causal": False, "mask": KEY[:, None] + 1 >= KEY}, "wrong mask"),
            ({"scale": 1 / 32}, "wrong scale"),
            ({"k": K[:, [0, 1, 0, 1]], "v": V[:, [0, 1, 0, 1]]}, "wrong head mapping"),
            ({"mask": np.tile(KEY // 32 != 1, (96, 1))}, "key block lost"),
            ({"rescales": False}, "missed rescale"),
        ],
    )
    def test_attention(self, change, pattern):
        given = {"q": self.Q, "k": self.K, "v": self.V, "causal": True}
        dump = CASES["online_attention"](
            **CASES["tensors"](given | change, torch.bfloat16), dtype=torch.bfloat16, block=32
        )
        found = tw.diagnose("attention", **given, observed=dump, device=H100)
        assert (found.fault.pattern if found.fault else found.verdict) == (pattern or "rounding")

    @pytest.mark.parametrize(
        ("finish", "pattern"),
        [
            (lambda y, bias: torch.nn.functional.gelu(y + bias), None),
            (lambda y, bias: y + bias, "activation left out"),
            (lambda y, bias: torch.relu(y + bias), "wrong activation"),
            (lambda y, bias: torch.nn.functional.gelu(y) + bias, "activation before the bias"),
        ],
    )
    def test_linear_with_an_activation(self, finish, pattern):
        dump = finish(torch.from_numpy(bf16(A) @ bf16(B / 16)), torch.from_numpy(BIAS)).bfloat16()
        found = tw.diagnose(
            "linear", A, B.T / 16, BIAS, activation="gelu", observed=dump, device=f"{H100},out_dtype=bf16"
        )
        assert (found.fault and found.fault.pattern) == pattern
        assert "only approximated" in found.summary

    @pytest.mark.parametrize(
        ("spoil", "pattern"),
        [(np.copy, None), (lambda x: np.roll(x, 1, 1), "scale_a misaligned"), (np.ones_like, "scale_a left out")],
    )
    def test_fp8_with_its_scales(self, spoil, pattern):
        (a, scale_a), (b, scale_b) = tw.quantize(A, "mxfp8", axis=-1), tw.quantize(B, "mxfp8", axis=-2)
        dump = (a * spoil(scale_a).repeat(32, 1)) @ (b * scale_b.repeat(32, 0))
        found = tw.diagnose("matmul", a, b, scale_a=scale_a, scale_b=scale_b, observed=dump, device="b200:dtype=e4m3")
        assert (found.fault and found.fault.pattern) == pattern


def test_the_assertion_fails_only_on_a_fault():
    sound = bf16(A) @ bf16(B)
    assert tw.testing.assert_no_fault("matmul", A, B, observed=sound, device=H100).verdict != "fault"
    with pytest.raises(AssertionError, match="bias left out"):
        tw.testing.assert_no_fault("matmul", A, B, BIAS, observed=sound, device=H100)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("has_bug", [False, True])
def test_a_slice_of_the_benchmark(seed, has_bug):
    case = CASES["case"](seed, has_bug)
    found = tw.diagnose(case.op, **case.arguments, observed=case.dump, device=case.device)
    assert (found.verdict == "fault") == has_bug, found.summary
