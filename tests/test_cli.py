import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import tiletwin as tw

from support import assert_same_bits

A, B = tw.testing.random((8, 40), seed=1), tw.testing.random((40, 6), seed=2)
RUN = ("run", "matmul", "a.npy", "b.npy")


@pytest.fixture(autouse=True)
def inputs(cli):
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.mark.parametrize("name", ["y.npy", "y.NPZ", "y.pt", "y.safetensors", "y.csv", "y.bin:format=fp32"])
def test_run_saves_the_prediction(cli, name):
    outcome = cli(*RUN, "--device", "h100", "-o", name, "--json")
    assert outcome.status == 0
    assert (outcome.json["settings"]["dtype"], outcome.json["evidence"]["basis"]) == ("tf32", "simulator")
    assert 0.999 < outcome.json["pcc"] < 1
    assert_same_bits(tw.load(name + (",shape=8x6" if ":" in name else "")), tw.matmul(A, B, device="h100"))


@pytest.mark.parametrize(("gate", "status"), [("pcc>=0.99", 0), ("pcc>=0.99,max_abs<0.1", 1)])
def test_compare_gate(cli, gate, status):
    np.save("y.npy", A + 0.25)
    outcome = cli("compare", "a.npy", "y.npy", "--gate", gate)
    assert outcome.status == status
    assert [line.split("  ")[0] for line in outcome.out.splitlines()[:2]] == ["PCC", "max abs error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*RUN, "-d", "h10"), "Did you mean h100"),
        ((*RUN, "-d", "v100:dtype=e4m3"), "Choices: fp16"),
        (("run", "matmull", "a.npy", "b.npy", "-d", "h100"), "Did you mean matmul"),
        (("run", "matmul", "a.npy", "-d", "h100"), "takes the operands a b [c]"),
        (("run", "matmul", "a.npy", "a.npy", "-d", "h100"), "do not fit"),
        (("run", "matmul", "a.npy", "none.npy", "-d", "h100"), "none.npy: There is no such file"),
        ((*RUN, "-d", "h100", "-o", "a.npy"), "one of the inputs"),
        ((*RUN, "-d", "h100", "-o", "nowhere/y.npy"), "no folder"),
        ((*RUN, "-d", "h100", "-o", "y.bin:format=bf16"), "cannot hold the result"),
        ((*RUN, "-d", "h100", "-o", "y.npy", "--gate", "pcc"), "Cannot read"),
        (("compare", "a.npy", "b.npy"), "has shape"),
        (("compare", "a.npy", "\x1b[2J.npy"), "\\x1b[2J"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert sorted(os.listdir()) == ["a.npy", "b.npy"]
    assert_same_bits(np.load("a.npy"), A)


def test_devices(cli):
    assert "mi300x" in cli("devices").out
    assert "wgmma.k32" in cli("devices", "h100").out
    modes = cli("devices", "h100:dtype=e4m3,accumulate=fp32", "--json").json["modes"]
    assert [mode["instruction"] for mode in modes] == ["wgmma.k32", "mma.sync.k32"]


def test_demo(cli):
    data = cli("demo", "--json").json
    errors = {run["device"]: run["relative_l2"] for run in data["runs"]}
    assert len(set(errors.values())) == len(errors) > 5
    assert "mi300x" in cli("demo", "--devices").out
    assert data["digits"]["agrees"]
    assert data["failing_test"]["pcc"] < data["failing_test"]["gate"] < data["failing_test"]["mended"]
    text = cli("demo").out
    assert [
        part for part in ("Every digit is the card's", "FAILED", "LoFi", "passed", "SmolLM2") if part not in text
    ] == []


def test_long_run_reports_progress_and_stops_on_ctrl_c():
    big = "numpy.rand:shape=6000x6000,seed=0,cast=fp16"
    command = [
        sys.executable,
        "-m",
        "tiletwin",
        "run",
        "matmul",
        big,
        big,
        "-d",
        "mi100",
        "--threads",
        "1",
        "-o",
        "y.npy",
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline().startswith("matmul: ")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert not os.path.exists("y.npy")
