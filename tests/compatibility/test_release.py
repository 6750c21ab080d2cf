"""What release 0.1.0 gave, named and stored. The records were made by commit 06dd602, and are never made again."""

import functools
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw

from compatibility import release

HERE = Path(__file__).parent
RECORD = json.loads((HERE / "release-0.1.0.json").read_text())
CORRECTED = {
    f"{op} a100:dtype=tf32x3": "CUTLASS sums each tile of K apart. unstaged=true gives the release's bits."
    for op in ("matmul", "prepared")
}
"""Calls whose results were wrong in the release, each with the reason."""


def hashes_where(chosen):
    return {
        call: digest for call, digest in RECORD["hashes"].items() if chosen(*call.split()) and call not in CORRECTED
    }


def moved(hashes):
    assert hashes
    return [call for call, digest in hashes.items() if release.digest(*call.split()) != digest]


@pytest.mark.parametrize(
    "chip", sorted({name for name in RECORD["products"].values() if name != "ipu21"} - {"wormhole", "blackhole"})
)
def test_every_mode_keeps_its_bits(chip):
    assert moved(hashes_where(lambda op, device: op == "matmul" and device.startswith(f"{chip}:"))) == []


@pytest.mark.parametrize("op", sorted({call.split()[0] for call in RECORD["hashes"]}))
def test_every_op_keeps_its_bits(op):
    assert (
        moved(hashes_where(lambda name, device: name == op and (op != "matmul" or device in release.SCHEDULES))) == []
    )


def test_a_setting_gives_the_releases_3xtf32():
    assert release.digest("matmul", "a100:dtype=tf32x3,unstaged=true") == RECORD["hashes"]["matmul a100:dtype=tf32x3"]


@functools.cache
def interface():
    return release.interface()


def test_public_names_stay():
    assert RECORD["interface"].keys() - interface().keys() == set()


@pytest.mark.parametrize("name", [name for name, parameters in RECORD["interface"].items() if parameters])
def test_calls_keep_working(name):
    """Old parameters keep their places and defaults, and new ones are optional."""
    before, now = RECORD["interface"][name], interface()[name]

    def positional(parameters):
        return [x[0] for x in parameters if x[1].startswith("POSITIONAL")]

    assert positional(now)[: len(positional(before))] == positional(before)
    old, new = ({x[0]: x[2] for x in parameters if not x[1].startswith("VAR")} for parameters in (before, now))
    assert old.keys() <= new.keys()
    assert {key: new[key] for key in old if old[key]} == {key: default for key, default in old.items() if default}
    assert [key for key in new.keys() - old.keys() if new[key] is None] == []
    assert {x[1] for x in before if x[1].startswith("VAR")} <= {x[1] for x in now}


@pytest.mark.parametrize("command", RECORD["flags"])
def test_flags_stay(command):
    assert set(RECORD["flags"][command]) <= set(release.flags(command))


def test_products_and_settings_stay():
    assert {name: tw.device(name).architecture for name in RECORD["products"]} == RECORD["products"]
    for chip, settings in RECORD["settings"].items():
        assert tw.device(chip, **dict.fromkeys(settings)) == tw.device(chip)


@pytest.fixture
def stored(cli):
    shutil.copytree(HERE / "stored", ".", dirs_exist_ok=True)
    return cli


def test_a_device_file_opens(stored):
    a, b = release.DATA["a"], release.DATA["b"]
    tw.testing.assert_matches(tw.matmul(a, b, device="v100"), tw.matmul(a, b, device="device.toml"))


def test_a_calibration_opens(stored):
    shape = {"m": 512, "k": 4096, "n": 1024}
    found = tw.estimate("matmul", **shape, device="a100:dtype=fp16", calibration="calibration.toml")
    assert found.seconds == pytest.approx(4.0042694137784036e-05)


def test_a_capture_opens(stored):
    assert stored("verify", "--target", "capture.npz", "--device", "a100").status == 0
    assert stored("verify", "--target", "capture.npz", "--device", "v100").status == 1


def test_a_kit_comes_back(stored, monkeypatch):
    main = runpy.run_path("kit/run.py")["main"]
    main.__globals__["multiply"] = lambda a, b, c, *_: tw.matmul(a, b, c, "a100:dtype=fp16", threads=1)
    monkeypatch.setattr(sys, "argv", ["run.py", "cpu"])
    main()
    assert stored("verify", "--target", "kit/results.npz", "--device", "a100").status == 0
    found = tw.probe("kit/results.npz", device="a100")
    assert (found.features["block"], found.features["align_bits"], found.as_expected) == (8, 24, True)
    assert found.probes_ran_on == "device"


def test_saved_inputs_open(stored):
    a, b = (tw.load(f"model.mm.matmul.npz:{name}") for name in "ab")
    assert np.array_equal(a, tw.testing.random((3, 32), seed=0))
    assert np.array_equal(b, tw.testing.random((32, 4), seed=1))


def test_sweep_results_open(stored):
    before = Path("sweep.jsonl").read_text()
    outcome = stored("sparse", "--a-density", "1,0.5", "--size", "64", "--resume", "sweep.jsonl", "--json")
    assert outcome.status == 0
    assert Path("sweep.jsonl").read_text().startswith(before)
    for line in before.splitlines()[1:]:
        assert json.dumps(json.loads(line)["result"])[1:-1] in json.dumps(outcome.json)
