import ast
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tiletwin as tw
from tiletwin._analysis.tune import cheapest
from tiletwin._ops import op_call

A, B = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((64, 512), (512, 64)))


def passes(device, gate):
    return tw.compare(tw.reference.matmul(A, B), tw.matmul(A, B, device=device)).passes(gate)


@pytest.mark.parametrize(("chip", "gate"), [("wormhole", "pcc>=0.999"), ("a100", "relative_l2<1e-4")])
def test_the_best_passes_and_every_cheaper_one_fails(chip, gate):
    found = tw.tune("matmul", A, B, device=chip, gate=gate)
    cost = tw.estimate("matmul", m=64, k=512, n=64, device=found.best).seconds
    cheaper = [option.device for option in found.options if option.seconds and option.seconds < cost]
    assert passes(found.best, gate)
    assert cheaper
    assert not any(passes(device, gate) for device in cheaper)
    ast.parse(found.code)


def test_fixed_settings_stay_and_the_code_has_the_rest():
    found = tw.tune("matmul", A, B, device="n150:dtype=bf16/bfp8_b", gate="pcc>=0.9999")
    assert {option.device.dtype for option in found.options} == {"bf16/bfp8_b"}
    assert "dtype=ttnn.bfloat8_b" in found.code
    assert f"MathFidelity.{found.best.math_fidelity}" in found.code


def test_the_pytorch_code_runs():
    found = tw.tune("softmax", A, device="mi300x", gate="relative_l2<1e-3")
    names = {"torch": torch, "x": torch.from_numpy(A)}
    exec(found.code, names)
    assert (found.best.dtype, found.options[0].seconds) == ("fp16", None)
    tw.testing.assert_matches(tw.reference.softmax(A), names["y"], "relative_l2<1e-3")


def test_when_none_passes_it_says_what_limits_the_closest():
    found = tw.tune("matmul", A, B, device="v100", gate="relative_l2<1e-9")
    assert (found.best, found.closest.accumulate, found.closest.out_dtype) == (None, "fp32", "fp32")
    assert "limited by the accumulator's rounding" in found.summary


def test_a_pass_on_a_sample_is_checked_on_every_output(monkeypatch):
    monkeypatch.setattr(op_call, "MOST_OUTPUTS", 16)
    error = tw.compare(tw.reference.matmul(A, B), tw.matmul(A, B, device="v100:accumulate=fp16")).max_abs
    gate = f"max_abs<{0.99 * error}"
    assert passes(tw.tune("matmul", A, B, device="v100", gate=gate).best, gate)


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    journal, call = tmp_path / "points.jsonl", {"device": "a100", "gate": "pcc>0.99", "threads": 1}
    whole = tw.tune("matmul", A, B, **call)

    def interrupt(fraction):
        if fraction > 0.4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tw.tune("matmul", A, B, **call, resume=journal, progress=interrupt)
    finished = len(journal.read_text().splitlines()) - 1
    journal.write_text(journal.read_text()[:-40])  # killed in the middle of a line
    scored, score = [], cheapest._score
    monkeypatch.setattr(cheapest, "_score", lambda *arguments: scored.append(1) or score(*arguments))
    assert tw.tune("matmul", A, B, **call, resume=journal) == whole
    assert len(scored) == len(whole.options) - (finished - 1) < len(whole.options)
    assert tw.tune("matmul", A * 3, B, **call, resume=journal) != whole


def test_command(cli):
    np.save("a.npy", A)
    np.save("b.npy", B)
    call = ("tune", "matmul", "a.npy", "b.npy", "--device", "a100", "--gate")
    assert "torch.backends" in cli(*call, "pcc>=0.9999", "--plot", "cost.png").out
    assert Path("cost.png").read_bytes().startswith(b"\x89PNG")
    failed = cli(*call, "max_abs<1e-30", "--json")
    assert (failed.status, failed.json["best"]) == (1, None)
    assert "not a file of sweep results" in cli(*call, "pcc>0", "--resume", "a.npy").err
    Path("newer.jsonl").write_text(json.dumps({"format": "tiletwin-sweep", "format_version": 2}))
    assert "Upgrade" in cli(*call, "pcc>0", "--resume", "newer.jsonl").err
    assert np.array_equal(np.load("a.npy"), A)


@pytest.mark.parametrize("gate", ["relative_l2<0.01", "tt_metal_pcc>=-1", "mismatches>=0", "relative_l2<1e-30"])
def test_a_result_that_overflows_is_never_recommended(gate):
    a = np.array(A)
    a[0, 3] = 70000
    found = tw.tune("matmul", a, B, device="a100", gate=gate)
    assert np.isfinite(tw.matmul(a, B, device=found.closest)).all()
    assert not any(option.passes for option in found.options if option.device.dtype == "fp16")
    assert tw.tune("matmul", a, B, device="a100:dtype=fp16", gate=gate).best is None
