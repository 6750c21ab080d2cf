import numpy as np
import pytest

import tiletwin as tw
from tiletwin._ops.catalogue import every_op

from support import Xorshift, assert_same_bits

X, Y, GAMMA, BETA = (tw.testing.random(shape, seed=seed) for seed, shape in enumerate([(9, 70), (70, 9), 70, 70]))
OPERANDS = {"a": X, "b": GAMMA, "c": X, "x": abs(X), "gamma": GAMMA, "beta": BETA}
PLAIN = "accumulate+function"
FLOAT32_NORM = "blackhole:preset=herrera,dtype=fp32"


def controls(name, operands, device, **parameters):
    everything_exact = getattr(tw, name)(*operands, **parameters, device=device, exact="all")
    tw.testing.assert_matches(
        getattr(tw.reference, name)(*operands, **parameters), everything_exact, "relative_l2<1e-14"
    )
    # No op has both of these stages, so one of the two runs takes the switched path with nothing switched.
    idle = "function.square" if name in ("matmul", "silu_mul") else "spill.silu"
    nothing_exact = getattr(tw, name)(*operands, **parameters, device=device, exact=idle)
    assert_same_bits(nothing_exact, getattr(tw, name)(*operands, **parameters, device=device))


@pytest.mark.parametrize("name", sorted(name for name, op in every_op().items() if "product" not in op.steps))
@pytest.mark.parametrize("device", ["p150:dtype=fp32", "h100:dtype=bf16"])
def test_controls_of_the_vector_ops(name, device):
    parameters = {"program": tw.programs.LAYER_NORM} if name == "run_program" else {}
    controls(name, [OPERANDS[key] for key in every_op()[name].operands], device, **parameters)


@pytest.mark.parametrize(
    "device",
    [
        "h100:dtype=e4m3,promote_every=32,split_k=2,partial_dtype=bf16",
        "h100:dtype=tf32x3",
        "b200:dtype=nvfp4",
        "mi250:dtype=fp16",
        "mi300x:dtype=e4m3fnuz",
        "n150:dtype=bf16/bfp4_b,math_fidelity=LoFi,in0_block_w=1,packer_l1_acc=true",
    ],
)
def test_controls_of_matmul(device):
    controls("matmul", (X, Y, GAMMA[:9]), device)


def test_an_input_stage_alone_is_the_cast_alone():
    stages = {stage.name: stage for stage in tw.explain("matmul", X, Y, device="h100:dtype=bf16").stages}
    exact = tw.reference.matmul(X, Y)
    alone, without = (
        tw.compare(exact, tw.reference.matmul(*x)) for x in ((tw.cast(X, "bf16"), Y), (X, tw.cast(Y, "bf16")))
    )
    assert stages["input.a"].alone == pytest.approx(alone.relative_l2)
    assert stages["input.a"].bias == pytest.approx(alone.mean_error)
    assert stages["input.a"].without == pytest.approx(without.relative_l2, rel=1e-2)


@pytest.mark.parametrize(
    ("device", "fmt", "cause", "remedy"),
    [
        ("n150:dtype=bf16,math_fidelity=LoFi,fp32_dest_acc_en=true", "bf16", "multiply", "math_fidelity=HiFi4"),
        ("n150:dtype=bf16", "bf16", "accumulate.round", "fp32_dest_acc_en=true"),
        ("h100:dtype=e4m3", "e4m3", "accumulate", "promote_every=128"),
        ("h100:dtype=bf16,out_dtype=bf16", "bf16", "output", "out_dtype=fp32"),
        ("h100:dtype=bf16,split_k=4,partial_dtype=bf16", "bf16", "spill", "partial_dtype=fp32"),
    ],
)
def test_the_largest_cause_and_its_remedy(device, fmt, cause, remedy):
    a, b = abs(tw.testing.random((8, 2048), fmt, seed=1)), abs(tw.testing.random((2048, 16), fmt, seed=2))
    found = tw.explain("matmul", a, b, device=device)
    assert found.stages[0].name.startswith(cause)
    assert remedy in found.summary
    assert found.floor < found.score.relative_l2 / 5


def head_norm_data():
    draw = Xorshift(0x1220E8)
    return draw.u(1536, 128), np.float32(0.5) + draw.u(128) / 4, draw.u(1536, 128)


def worst_row(op, operands, device, **settings):
    result = getattr(tw, op)(*operands, eps=1e-6, device=device, **settings)
    return tw.compare(getattr(tw.reference, op)(*operands, eps=1e-6), result).worst_row_error


def test_head_norm_figures():
    """ttsim's scores for D. Herrera's head norms on uniform data."""
    x, gamma, z = head_norm_data()
    want = tw.reference.l2_norm(x, eps=1e-6)
    for dtype, figure, off, gated in (
        ("fp32", "1.207e-03", 27_521, "1.080e-02"),
        ("bf16", "8.331e-03", 147_461, "1.464e-02"),
    ):
        device = tw.device(FLOAT32_NORM, dtype=dtype)
        assert f"{worst_row('l2_norm', [x], device):.3e}" == figure
        # A few elements lie so near the threshold that the last bit of the reference decides.
        assert abs((abs(tw.l2_norm(x, eps=1e-6, device=device) - want) > 1e-3 * abs(want)).sum() - off) <= 2
        result = tw.silu_mul(z, tw.rms_norm(x, gamma, eps=1e-6, device=device), device=device, dtype="bf16")
        expected = tw.reference.silu_mul(z, tw.reference.rms_norm(x, gamma, eps=1e-6))
        assert f"{tw.compare(expected, result).worst_row_error:.3e}" == gated
    assert f"{worst_row('rms_norm', [x, gamma], FLOAT32_NORM):.3e}" == "2.958e-03"


@pytest.mark.parametrize(
    ("what_if", "l2", "rms"), [("srca_10_bits", "8.406e-04", "1.847e-03"), ("srcb_9_bits", "1.74e-03", "3.99e-03")]
)
def test_head_norms_with_nine_or_ten_bits(what_if, l2, rms):
    """The published figures are for plain arithmetic on operands that are cut to these bits."""
    x, gamma, _ = head_norm_data()
    for op, operands, figure in (("l2_norm", [x], l2), ("rms_norm", [x, gamma], rms)):
        assert f"{worst_row(op, operands, FLOAT32_NORM, what_if=what_if, exact=PLAIN):.{len(figure) - 6}e}" == figure


def test_float32_norm_stages_and_what_ifs():
    x, gamma, _ = head_norm_data()
    found = tw.explain("rms_norm", x[:128], gamma, eps=1e-6, device=FLOAT32_NORM)
    alone = {stage.name: stage.alone for stage in found.stages}
    reads = ("input.map_read", "spill.map", "input.chain_read", "spill.column.rsqrt", "input.gamma", "spill.chain")
    assert all(1e-4 < alone[name] < 1e-3 for name in reads)
    assert list(alone.values()) == sorted(alone.values(), reverse=True)
    errors = {trial.name: trial.score.relative_l2 for trial in found.what_ifs}
    assert {trial.name for trial in found.what_ifs if trial.on_card} == {
        "round_before_pack",
        "host_pre_round",
        "gamma_times_column",
        "fold_gamma",
    }
    whole = found.score.relative_l2
    assert errors["fp32_unpack"] < whole > errors["fold_gamma"]
    assert errors["exact_rsqrt"] == pytest.approx(whole, rel=0.01)
    wrong = next(trial.score for trial in found.what_ifs if trial.name == "wrong_rsqrt")
    assert abs(wrong.relative_l2 - whole) > 0.2 * whole


def test_an_overflowing_stage_comes_first():
    found = tw.explain("matmul", X * 1000, Y, device="h100:dtype=e4m3")
    assert (found.stages[0].name, found.stages[0].alone) == ("input.a", np.inf)
    assert "scaling=row" in found.summary


def test_a_large_op_is_sampled():
    x = tw.testing.random((1024, 1024))
    found = tw.explain("matmul", x, x, device="h100:dtype=bf16")
    assert found.sampled
    assert not found.interacting
    assert found.score.elements < x.size / 4


@pytest.mark.parametrize(("device", "step"), [("h100:dtype=bf16", 16), ("n150:dtype=bf16", 32)])
def test_matmul_trace_holds_each_partial_sum(device, step):
    *steps, last = tw.explain("matmul", X, Y, device=device, element=(3, 5)).trace
    assert [x.k for x in steps] == [(k, min(k + step, 70)) for k in range(0, 70, step)]
    assert [x.value for x in steps] == [tw.matmul(X[3, : x.k[1]], Y[: x.k[1], 5], device=device) for x in steps]
    assert int(steps[1].b[2], 16) == tw.cast(Y[step + 2, 5], "bf16").view(np.uint32)
    assert (last.stage, last.value) == ("output", tw.matmul(X, Y, device=device)[3, 5])


def test_program_trace():
    steps = tw.explain("rms_norm", X, GAMMA, device=FLOAT32_NORM, element=(2, 41)).trace
    values = {step.stage: step.value for step in steps}
    assert (values["input.x"], values["output"]) == (X[2, 41], tw.rms_norm(X, GAMMA, device=FLOAT32_NORM)[2, 41])
    assert values["accumulate.sum"] == pytest.approx((X[2] ** 2).mean(), rel=5e-3)
    with pytest.raises(tw.InputError, match="not an element"):
        tw.explain("rms_norm", X, GAMMA, device=FLOAT32_NORM, element=(9, 0))


def test_a_stages_gain_shows_truncation_on_signed_data():
    a, b = tw.testing.random((32, 64), seed=1), tw.testing.random((64, 32), "tf32", seed=2)
    found = tw.explain("matmul", a, b, device="a100:dtype=tf32")
    exact, cut = a.astype(float) @ b, (a.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(float) @ b
    assert found.stages[0].gain == pytest.approx(np.vdot(cut, exact) / np.vdot(exact, exact) - 1)
    assert found.stages[0].gain < -2e-4
    assert "gain" in str(found).partition("alone ")[2]
