"""`preset=ttnn` against ttnn 0.81.1 itself, on Tenstorrent's simulator and in reports from cards."""

import hashlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tensix import ttnn_calls

import tiletwin as tw
from tiletwin._ops.op_call import read_call
from tiletwin._ops.stages import observing

from support import assert_same_bits, assert_same_words, shared


def recorded(name):
    return json.loads((Path(__file__).parent / f"ttnn-{name}.json").read_text())["calls"]


RESULTS = recorded("results")


@pytest.mark.parametrize("chip", ttnn_calls.SIMULATED)
def test_every_shared_vector(chip):
    expected = np.load(shared(f"conformance/ttnn/{chip}.npz"))
    cases = [case for case in json.loads(shared("conformance/ttnn/index.json").read_text()) if chip in case["chips"]]
    assert len(cases) == len(expected.files)
    for case in cases:
        op, operands, keywords = ttnn_calls.as_op(case)
        evidence = tw.resolve(op, *operands, device=ttnn_calls.SIMULATED[chip], **keywords).evidence
        assert (evidence.basis, evidence.approximate) == ("simulator", False), case["name"]
        wanted = expected[case["name"]]
        assert_same_words(ttnn_calls.run(case, chip).ravel()[: len(wanted)], wanted, case["name"])


@pytest.mark.parametrize("case", RESULTS, ids=[f"{case['call']}-{case['chip']}" for case in RESULTS])
def test_further_calls(case):
    result = ttnn_calls.run(case, case["chip"])
    assert hashlib.sha256(result.astype("<f4").tobytes()).hexdigest()[:16] == case["sha256"]


def test_the_hosts_choices():
    def without_data(recipe):
        return np.broadcast_to(np.float32(0), recipe["shape"]) if isinstance(recipe, dict) else recipe

    for case in recorded("choices"):
        op, operands, keywords = ttnn_calls.as_op(case, without_data)
        settings = tw.resolve(op, *operands, device=ttnn_calls.SIMULATED[case["chip"]], **keywords).settings
        assert {name: settings[name] for name in case["chosen"]} == case["chosen"], case


@pytest.mark.parametrize("chip", ["n150", "p150"])
def test_rms_norm_of_huge_rows_as_on_a_card(chip):
    """tt-metal issue 55159."""
    rows = np.float32([1e15, 1e18, 1e19, 1e25])[:, None].repeat(512, 1)
    result = tw.rms_norm(rows, eps=1e-12, device=chip, preset="ttnn", dtype="fp32")
    assert [f"{x:.6g}" for x in result[:, 0]] == ["1", "0", "0", "1.00224e+31"]
    assert tw.diagnose("rms_norm", rows, eps=1e-12, observed=result, device=f"{chip}:preset=ttnn").verdict == "exact"


@pytest.mark.parametrize("chip", ["n150", "p150"])
def test_multiply_as_on_a_card(chip):
    """tt-metal pull 35077."""
    assert_same_bits(tw.mul([508], [748], device=chip, preset="ttnn", dtype="bf16"), [380928])


def drawn(*shape):
    return tw.testing.random(shape, seed=sum(shape))


X, ROW, LONG = drawn(2, 40, 70), drawn(70), drawn(3, 13_000)
Q, K, V = drawn(2, 70, 32), drawn(1, 70, 32), drawn(1, 70, 64)
CHUNKS = {"q_chunk_size": 64, "k_chunk_size": 64}
# One call for each kernel.
CALLS = {
    "softmax ttnn": ((X,), {"mask": ROW, "scale": 0.3}),
    "softmax ttnn_large": ((LONG,), {}),
    "softmax moreh": ((X,), {"axis": 1}),
    "softmax moreh_large": ((LONG[:, :2000].T,), {"axis": 0}),
    "log_softmax moreh_batch": ((X,), {"axis": 0}),
    "layer_norm ttnn": ((X, ROW, ROW), {"residual": X[::-1]}),
    "layer_norm ttnn_large": ((LONG,), {"residual": LONG[::-1]}),
    "rms_norm ttnn": ((X, ROW), {"beta": ROW}),
    "mean ttnn": ((LONG[:, :2000].T,), {"axis": 0}),
    "sum ttnn_sfpu": ((X,), {"dtype": "fp32"}),
    "sum ttnn_batch": ((X,), {"axis": 0}),
    "sum ttnn_planes": ((X,), {"axis": (1, 2)}),
    "max ttnn": ((X,), {"axis": 0}),
    "mul ttnn_sfpu": ((X, 0.3), {}),
    "add ttnn": ((X, ROW), {"dtype": "bfp8_b"}),
    "silu_mul ttnn_sfpu": ((X, ROW), {}),
    "softplus ttnn": ((X,), {"beta": 2, "threshold": 3}),
    "typecast ttnn": ((X,), {"dtype": "fp32", "out_dtype": "bf16"}),
    "linear ttnn": ((X, X[0], ROW[:40]), {"activation": "gelu"}),
    "attention ttnn": ((Q, K, V), {"causal": True, **CHUNKS}),
    "attention ttnn masked": ((Q, K, V, np.tri(70, dtype=bool)[::-1, ::-1]), {}),
    "attention ttnn fp32": ((Q, K, V, X[0, :1]), {"fp32_dest_acc_en": True, "mask_padding": "hidden"}),
}
DEVICE = "p150:preset=ttnn,dtype=bf16"


def call_of(key):
    op, kernel, *_ = key.split()
    call, asked = read_call(op, CALLS[key][0], DEVICE, dict(CALLS[key][1]))
    chosen = call.resolve(asked)
    assert chosen.kernel == kernel
    return call, chosen


@pytest.mark.parametrize("key", CALLS)
def test_a_kernel_is_its_reference_but_for_its_stages(key):
    call, chosen = call_of(key)
    tw.testing.assert_matches(call.reference, call.run(chosen.replace(exact="all")), "relative_l2<1e-13")
    tw.testing.assert_matches(call.reference, call.run(chosen), "relative_l2<0.06,mismatches>0")


@pytest.mark.parametrize("key", CALLS)
def test_a_window_gives_the_same_bits(key):
    call, chosen = call_of(key)
    window = call.sample(2, 16, seed=3)
    assert_same_bits(call.part(window).run(chosen), window.of(call.run(chosen)))


@pytest.mark.parametrize(
    ("op", "operands", "keywords", "reason"),
    [
        ("l2_norm", (X,), {}, "no modelled kernel"),
        ("softmax", (X,), {"scaler": 2}, "reduce program"),
        ("sum", (X,), {"axis": (0, 2)}, "one after another"),
        ("attention", (Q, K[:, :40], V[:, :40]), {"causal": True}, "as many queries as keys"),
        ("attention", (Q[..., :20], K[..., :20], V), {}, "multiple of 32"),
    ],
)
def test_calls_that_ttnn_does_not_have_are_labelled(op, operands, keywords, reason):
    evidence = tw.resolve(op, *operands, device=DEVICE, **keywords).evidence
    assert evidence.approximate
    assert reason in evidence.source


def test_a_kernel_refuses_what_it_does_not_take():
    with pytest.raises(tw.NotModelledError, match="kernel=moreh is not modelled for softmax with mask"):
        tw.softmax(X, mask=ROW, device=DEVICE, kernel="moreh")
    with pytest.raises(tw.NotModelledError, match="positive scale"):
        tw.attention(Q, K, V, scale=-1, device=DEVICE)
    with pytest.raises(tw.InputError, match="negative"):
        tw.rms_norm(X, eps=-1, device=DEVICE)
    with pytest.raises(tw.DeviceError, match="multiple of 32"):
        tw.attention(Q, K, V, device=DEVICE, k_chunk_size=48)


@pytest.mark.parametrize("fp32_dst", [False, True])
def test_attention_gives_the_same_bits_while_it_is_watched(fp32_dst):
    """Its running sums then go step by step, and not through their one kernel."""
    run = partial(tw.attention, Q, K, V, causal=True, device=DEVICE, fp32_dest_acc_en=fp32_dst, threads=1)
    with observing(lambda *_: None):
        watched = run()
    assert_same_bits(watched, run())


def test_threads_and_pieces_change_no_bits():
    q, k = drawn(5, 200, 32), drawn(5, 700, 32)
    whole = tw.attention(q, k, k, device=DEVICE, threads=2)
    assert_same_bits(whole[3, 150:], tw.attention(q[3, 150:], k[3], k[3], device=DEVICE, threads=1))


@pytest.mark.parametrize("key", ["softmax ttnn", "layer_norm ttnn", "mean ttnn", "mul ttnn_sfpu", "attention ttnn"])
def test_explain_accounts_for_a_kernels_error(key):
    operands, keywords = CALLS[key]
    found = tw.explain(key.split()[0], *operands, **keywords, device=DEVICE)
    assert found.device.kernel == key.split()[1]
    assert 0.3 < sum(stage.share for stage in found.stages) < 3


def test_explain_names_the_padding_that_a_mask_leaves_open():
    found = tw.explain("attention", Q, K, V, X[0, :1], device=DEVICE)
    assert found.stages[0].name == "input.padding"
    assert "mask_padding=hidden" in found.summary


@pytest.mark.parametrize(
    ("op", "operands", "believed", "really"),
    [
        ("softmax", (X,), DEVICE, {"math_fidelity": "HiFi4", "fp32_dest_acc_en": True, "math_approx_mode": False}),
        ("rms_norm", (X, ROW), "p150:dtype=bf16", {}),
        ("mul", (X, ROW), DEVICE, {"fast_and_approximate_mode": True}),
        ("attention", (Q, K, V), DEVICE, CHUNKS),
    ],
)
def test_diagnose_finds_how_ttnn_was_called(op, operands, believed, really):
    observed = getattr(tw, op)(*operands, device=DEVICE, **really)
    found = tw.diagnose(op, *operands, observed=observed, device=believed)
    assert found.verdict == "other_settings"
    assert_same_bits(getattr(tw, op)(*operands, device=found.device), observed)


@pytest.mark.parametrize(
    ("key", "ending"),
    [
        ("softmax ttnn", "scale_mask_softmax(x, scale=0.3, mask=mask, compute_kernel_config=config)"),
        ("rms_norm ttnn", "rms_norm(x, weight=gamma, epsilon=1e-05, bias=beta, compute_kernel_config=config)"),
        ("attention ttnn", "is_causal=True, compute_kernel_config=config, program_config=chunks)"),
        ("mul ttnn_sfpu", "multiply(a, 0.3, fast_and_approximate_mode=True)"),
    ],
)
def test_tune_writes_the_call_that_it_scored(key, ending):
    operands, keywords = CALLS[key]
    found = tw.tune(key.split()[0], *operands, **keywords, device=f"{DEVICE},math_fidelity=HiFi4", gate="pcc>0.999")
    assert found.best.kernel
    assert found.code.endswith(ending)
    assert "Approximate" not in found.code
