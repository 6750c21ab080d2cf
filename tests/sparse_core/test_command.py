import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from tiletwin.sparse_core import Point, run_point, simulate, simulate_conv

from support import assert_same_bits

FILES = ("sparse", "a.npy", "b.npy")


@pytest.fixture(autouse=True)
def operands(cli, sparse):
    a, b = sparse((70, 40), 0.5), sparse((40, 50), 0.3)
    np.save("a.npy", a)
    np.save("b.npy", b)
    return a, b


def test_two_files(cli, operands):
    Path("gpu.config").write_text("-gpgpu_scheduler lrr\n-gpgpu_num_reg_banks 8\n")
    arguments = (*FILES, "--config", "gpu.config", "--set", "buffer_banks=4", "--set", "register_banks=4")
    run = simulate(*operands, config="policy=lrr,buffer_banks=4,register_banks=4")
    assert cli(*arguments, "--json", "-o", "y.npy").json.items() >= run.as_dict().items()
    assert_same_bits(np.load("y.npy"), run.result)
    text = cli(*arguments).out
    for figure in (run.cycles, run.dense_cycles, run.two_four_cycles, run.skipped_ommas, run.buffer_conflicts):
        assert f"{figure:,}" in text
    assert "shared memory" in text
    assert "no such chip exists" in text


def test_convolution(cli, sparse):
    x, weight = sparse((1, 3, 9, 9), 0.5), sparse((4, 3, 3, 3), 0.5)
    np.savez("layer.npz", x=x, weight=weight)
    assert cli("sparse", "layer.npz:x", "layer.npz:weight", "--stride", 2, "--padding", 1, "-o", "y.npy").status == 0
    assert_same_bits(np.load("y.npy"), simulate_conv(x, weight, stride=2, padding=1).result)


def test_groups_batches_and_a_device(cli, sparse):
    x, y = sparse((2, 4, 6, 9), 0.5), sparse((2, 4, 9, 3), 0.5)
    np.savez("layer.npz", x=x, y=y, weight=y[:, :2, :2])
    assert "--op matmul" in cli("sparse", "layer.npz:x", "layer.npz:y").err
    text = cli("sparse", "layer.npz:x", "layer.npz:y", "--op", "matmul", "-d", "v100", "-o", "y.npy").out
    assert "8 of 6 x 9 x 3" in text
    assert "rounded as v100:dtype=fp16" in text
    assert_same_bits(np.load("y.npy"), simulate(x, y, device="v100").result)
    cli("sparse", "layer.npz:x", "layer.npz:weight", "--groups", 2, "--stride", "2,1", "--dilation", 2, "-o", "y.npy")
    assert_same_bits(np.load("y.npy"), simulate_conv(x, y[:, :2, :2], groups=2, stride=(2, 1), dilation=2).result)


def test_sweep_and_heat_map(cli):
    arguments = ("sparse", "--a-density", "1, 20%", "--b-density", "0.5,0", "--size", "64x32x40")
    reports = [run_point(Point(64, 32, 40, a, b)) for a in (1, 0.2) for b in (0.5, 0)]
    assert [point["cycles"] for point in cli(*arguments, "--json").json["points"]] == [r.cycles for r in reports]
    text = cli(*arguments, "--plot", "map.svg").out
    for report in reports:
        assert f"{report.speedup_dense:.2f}" in text
        assert f"<!-- {report.speedup_two_four:.2f} -->" in Path("map.svg").read_text()


def test_a_wrong_kernel_fails(cli):
    Path("idle.ptx").write_text("next %r0")
    outcome = cli(*FILES, "--kernel", "idle.ptx")
    assert (outcome.status, "DIFFERS" in outcome.out) == (1, True)


@pytest.mark.parametrize(
    "source",
    [FILES, ("sparse", "--a-density", "0.3", "--size", "48", "--set", "skipped_issue=1,omma_rows=32,tensor_units=2")],
)
def test_the_trace_accounts_for_every_slot_and_its_slices_nest(cli, source):
    data = cli(*source, "--trace", "t.json", "--trace-cycles", 20000, "--json").json
    report = data.get("points", [data])[0]
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks, slots = defaultdict(list), defaultdict(int)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        if names[event["tid"]] == "issue":
            slots[event["name"].partition("stall: ")[2]] += event["dur"]
    assert slots == {"": report["instructions"]} | {cause: n for cause, n in report["stalls"].items() if n}
    for slices in tracks.values():
        open_until = []
        for start, end in sorted(slices, key=lambda span: (span[0], -span[1])):
            open_until = [other for other in open_until if other > start]
            assert all(start < end <= other for other in open_until)
            open_until.append(end)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "two arrays, or densities"),
        ("a.npy", "two arrays, or densities"),
        ("a.npy a.npy", "transposed"),
        ("a.npy b.npy --a-density 1", "is for a sweep"),
        ("a.npy b.npy --plot p.png", "is for a sweep"),
        ("a.npy b.npy --stride 2", "is for a convolution"),
        ("a.npy b.npy --trace a.npy", "one of the inputs"),
        ("a.npy b.npy --trace y.npy -o y.npy", "different files"),
        ("a.npy b.npy --trace t.json --trace-cycles 0", "from 1 to"),
        ("a.npy b.npy --kernel a.npy", "not UTF-8"),
        ("a.npy b.npy --config missing", "No such file"),
        ("a.npy b.npy --set banks=2", "Unknown parameter"),
        ("a.npy b.npy --op conv3", "Unknown op"),
        ("a.npy b.npy --prune 2:4", "needs --model"),
        ("a.npy b.npy --entry gemm", "needs --kernel"),
        ("--model net.py", "FILE.py:NAME"),
        ("--model net.py:build", "No such file"),
        ("--model net.py:build --size 8", "not a model"),
        ("--a-density 1 -d v100", "needs two arrays"),
        ("--a-density 50", "from 0 to 1"),
        ("--a-density nan", "from 0 to 1"),
        ("--a-density half", "look like"),
        ("--a-density 1 --size 4x4", "looks like"),
        ("--a-density 1 --size 100000", "limit"),
        ("--a-density 1 --plot p.bmp", ".png"),
        ("--a-density 1,0.5 --trace t.json", "one pair"),
        ("--a-density 1 -o y.npy", "needs two arrays"),
    ],
)
def test_bad_input(cli, arguments, message):
    outcome = cli("sparse", *arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert sorted(path.name for path in Path().iterdir()) == ["a.npy", "b.npy"]
