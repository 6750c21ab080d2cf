"""`tiletwin probe` and `tiletwin verify`, with their targets."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw


def test_probe_prints_the_groups_and_saves_a_device_that_runs(cli):
    outcome = cli("probe", "--target", "v100", "--hex", "-o", "unit.toml")
    assert outcome.status == 0
    for text in ("A. Subnormal", "B. Accuracy", "C. Rounding", "D. The accumulator", "not monotonic", "align_bits"):
        assert text in outcome.out
    assert "c bf7fffff gives target 34000000" in outcome.out  # D1: 1 + (2^-24 - 1) gives 2^-23
    np.save("a.npy", np.eye(8))
    assert cli("run", "matmul", "a.npy", "a.npy", "--device", "unit.toml").status == 0
    assert cli("verify", "--target", "v100", "--device", "unit.toml").status == 0


def test_a_function_in_a_file(cli):
    Path("unit.py").write_text(
        "import tiletwin as tw\n"
        "def unit(a, b, c): return tw.matmul(a, b, c, 'mi100:dtype=bf16')\n"
        "def broken(a, b, c): raise KeyError('k')\n"
    )
    found = cli("probe", "-t", "unit.py:unit", "--dtype", "bf16", "--json").json
    assert (found["features"]["block"], found["features"]["rule"], len(found["probes"])) == (2, "exact", 17)
    assert "raised KeyError" in cli("probe", "-t", "unit.py:broken").err
    assert "has no function 'other'" in cli("probe", "-t", "unit.py:other").err
    assert "one of the inputs" in cli("probe", "-t", "unit.py:unit", "-o", "unit.py").err


def test_nothing_fits(cli):
    Path("unit.py").write_text("def unit(a, b, c): return a @ b + 2 * c\n")
    outcome = cli("probe", "-t", "unit.py:unit", "--dtype", "fp64", "-o", "unit.toml")
    assert outcome.status == 1
    assert "No device fits" in outcome.out
    assert "counter-example" in outcome.out
    assert not Path("unit.toml").exists()


def test_verify_shows_mismatches_and_replays_its_capture(cli):
    outcome = cli("verify", "-t", "a100:dtype=bf16", "-d", "h100", "-o", "capture.npz", "--seed", 3, "--json")
    assert outcome.status == 1
    cases = {case["case"]: case for case in outcome.json["cases"]}
    for name in ("cancellation", "subnormals", "overflow", "infinities and NaN", "long K"):
        assert 0 < cases[name]["mismatches"] < cases[name]["compared"]
    assert cli("verify", "-t", "capture.npz", "-d", "h100", "--json").json["cases"] == outcome.json["cases"]
    assert cli("verify", "-t", "capture.npz").status == 0
    assert cli("verify", "-t", "capture.npz", "-d", "h100", "--show", 2).out.count("gives target") == 2
    assert "lacks answers" in cli("probe", "-t", "capture.npz").err


@pytest.mark.parametrize(
    ("change", "case"),
    [
        ("floor=-131", "subnormals"),
        ("floor=-132,flush_inputs=true", "subnormals"),
        ("floor=-132,signed_zero=true", "subnormals"),
        ("floor=-132,ieee_overflow=true", "overflow"),
    ],
)
def test_verify_notices_small_faults(cli, change, case):
    outcome = cli("verify", "-t", f"custom:dtype=bf16,block=8,align_bits=24,{change}", "-d", "a100", "--json")
    assert [x["case"] for x in outcome.json["cases"] if x["mismatches"]] == [case]


def test_a_kit_goes_to_a_card_and_comes_back(cli, monkeypatch, capsys):
    pytest.importorskip("torch")
    assert cli("probe", "--kit", "kit", "--dtype", "bf16").status == 0
    assert "no results" in cli("probe", "-t", "kit/inputs.npz").err
    assert "exists already" in cli("probe", "--kit", "kit").err
    assert "import tiletwin" not in Path("kit/run.py").read_text()
    main = runpy.run_path("kit/run.py")["main"]
    main.__globals__["multiply"] = lambda a, b, c, *_: tw.matmul(a, b, c, "mi300x:dtype=bf16", threads=1)
    monkeypatch.setattr(sys, "argv", ["run.py", "cpu"])
    main()
    capsys.readouterr()
    found = cli("probe", "-t", "kit/results.npz", "--json").json
    assert found["device"] == "custom:block=8,rule=late_c,dtype=bf16,accumulate=fp32"
    assert found["probes_ran_on"] == "target"
    assert cli("verify", "-t", "kit/results.npz", "-d", "mi300x").status == 0
    assert cli("verify", "-t", "kit/results.npz", "-d", "mi250").status == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no matmul in e2m3"),
        ("ttnn", "ttnn takes bf16"),
        ("unit.py", "no function"),
        ("unit.py:flat", "must return"),
    ],
)
def test_a_kits_script_says_what_it_cannot_do(cli, run_kit, arguments, message):
    Path("unit.py").write_text("def flat(a, b, c): return c.ravel()")
    cli("probe", "--kit", "kit", "--dtype", "e2m3")
    with pytest.raises(SystemExit, match=message):
        run_kit(*arguments.split())
    assert not Path("kit/results.npz").exists()


@pytest.mark.parametrize(
    ("target", "dtype"), [("numpy", "fp32"), ("numpy", "fp16"), ("torch:cpu", "bf16"), ("torch:cpu", "fp64")]
)
def test_libraries_multiply(target, dtype):
    """Their order of addition depends on the processor, so these sums are exact in any order."""
    from tiletwin._probing.targets.lookup import open_target

    pytest.importorskip(target.partition(":")[0])
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((3, 20), (20, 70), (3, 70)))
    assert np.array_equal(open_target(target, dtype, dtype).multiply(a, b, c), a @ b + c)


def test_torch_on_an_accelerator(cli):
    torch = pytest.importorskip("torch")
    outcome = cli("probe", "-t", "torch", "--accumulate", "fp16", "--json")
    if not torch.accelerator.is_available():
        assert (outcome.status, "sees no accelerator" in outcome.err) == (2, True)
        pytest.skip("needs an accelerator that PyTorch can use")
    assert len(outcome.json["probes"]) == 17


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("probe", "Name a target"),
        ("probe -t h100 --kit kit", "cannot go with"),
        ("probe -t h100 -o absent/unit.toml", "no folder"),
        ("probe -t v100 --dtype bf16", "has no dtype=bf16"),
        ("probe -t numpy --instruction wgmma", "not for NumPy"),
        ("probe -t numpy --dtype bf16 --accumulate bf16", "NumPy multiplies in"),
        ("probe -t absent.npz", "Cannot read"),
        ("probe -t junk.npz", "not a capture"),
        ("probe -t arrays.npz", "not a capture"),
        ("probe -t future.npz", "Upgrade"),
        ("probe -t absent.py:unit", "Cannot run"),
        ("probe -t h100 --shape 16x16", "shape must be m, n and k"),
        ("probe --kit kit --dtype mxfp4 --shape 16x8x16", "multiple of the scales' block"),
        ("probe -t numpy --dtype mxfp8", "NumPy multiplies in"),
        ("probe -t h100 --dtype fp16 -d a100:dtype=bf16", "but the model takes bf16"),
        ("verify -t n150", "does not cover Tensix"),
        ("verify -t numpy", "Name the model"),
        ("verify -t h100 -o capture.txt", "must end in .npz"),
        ("verify -t h100 --dtype fp16 -d a100:dtype=bf16", "but the model takes bf16"),
    ],
)
def test_bad_input(cli, arguments, message):
    Path("junk.npz").write_text("junk")
    np.savez("arrays.npz", a=np.ones(3))
    np.savez("future.npz", format_version=3)
    outcome = cli(*arguments.split())
    assert outcome.status == 2
    assert message in outcome.err
