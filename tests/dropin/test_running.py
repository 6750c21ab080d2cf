"""`tiletwin exec` and `pytest --tiletwin`, on programs that know nothing of tiletwin."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw

SCRIPT = """
import sys
import numpy as np
import ttnn

device = ttnn.open_device(device_id=0)
values = np.random.default_rng(0).standard_normal((64, 64), np.float32)
x = ttnn.from_torch(values, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
y = x @ x
ttnn.matmul(x, x, memory_config=ttnn.L1_MEMORY_CONFIG)
np.save("y.npy", y.to_numpy())
print(__name__, sys.argv[1:])
"""
TESTS = """
import numpy as np
import pytest
import ttnn

@pytest.mark.parametrize("device_params", [{"l1_small_size": 16}], indirect=True)
def test_one(device):
    assert device.arch() == ttnn.Arch.BLACKHOLE
    x = ttnn.ones((32, 32), layout=ttnn.TILE_LAYOUT, device=device)
    assert (x + x).to_list()[0][0] == 2

@pytest.mark.parametrize("mesh_device", [(1, 1), (2, 4)], indirect=True)
def test_mesh(mesh_device):
    ttnn.softmax(ttnn.ones((32, 32), device=mesh_device))
"""


def test_exec_runs_a_script_and_counts(cli):
    Path("script.py").write_text(SCRIPT)
    outcome = cli("exec", "script.py", "--device", "n150", "--", "--size", "3")
    assert outcome.status == 0
    assert outcome.out.startswith("__main__ ['--size', '3']\n")
    assert re.search(r"calls +1 exact, 1 approximate\n$", outcome.out)
    values = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    assert np.array_equal(np.load("y.npy"), tw.matmul(values, values, device="n150:preset=ttnn,dtype=bf16"))
    assert "ttnn" not in sys.modules


@pytest.mark.parametrize("call", ["x @ x", "x * 0.3", "x - -0.3", "ttnn.sum(x, (0, 1))"])
def test_a_saved_command_gives_the_same_bits_again(cli, call):
    Path("script.py").write_text(SCRIPT.replace("x @ x", call))
    report = json.loads(cli("exec", "script.py", "-d", "n150", "--save", "9", "--json").out.splitlines()[-1])
    assert cli("run", "--output", "again.npy", *shlex.split(report["saved"][0]["command"])[2:]).status == 0
    assert np.array_equal(np.load("again.npy"), np.load("y.npy"))


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("sys.exit(3)", 3, ""), ("sys.exit()", 0, ""), ("ttnn.conv2d", 1, "ttnn.conv2d is not modelled")],
)
def test_exec_keeps_the_scripts_status(cli, ending, status, words):
    Path("beside.py").write_text(SCRIPT)
    Path("script.py").write_text(f"import sys, ttnn, beside\ndel sys.modules['beside']\n{ending}")
    outcome = cli("exec", "script.py", "--device", "n150")
    assert outcome.status == status
    assert "1 exact" in outcome.out
    assert words in outcome.err
    assert "runpy" not in outcome.err


@pytest.mark.parametrize(
    ("script", "device", "words"), [("none.py", "n150", "no such file"), ("a.py", "c600", "not modelled")]
)
def test_exec_refuses(cli, script, device, words):
    Path("a.py").touch()
    outcome = cli("exec", script, "--device", device)
    assert outcome.status == 2
    assert words in outcome.err


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-p", "tiletwin._pytest_plugin", *options]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("options", [(), pytest.param(("-p", "xdist.plugin", "-n", "2"), marks=pytest.mark.slow)])
def test_the_plugin(tmp_path, options):
    (tmp_path / "conftest.py").write_text("import ttnn")
    (tmp_path / "test_card.py").write_text(TESTS)
    outcome = run_pytest(tmp_path, "--tiletwin", "p150", *options)
    assert "2 passed, 1 skipped" in outcome.stdout, outcome
    assert "1 exact, 1 approximate" in outcome.stdout


def test_the_plugin_does_nothing_unless_asked(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_modules(): assert not {'numpy', 'ttnn', 'tiletwin.ttnn'} & sys.modules.keys()\n"
        "def test_fixture(device): pass\n"
    )
    outcome = run_pytest(tmp_path)
    assert "fixture 'device' not found" in outcome.stdout
    assert "1 passed, 1 error" in outcome.stdout
    assert "approximate" not in outcome.stdout


def test_the_plugin_names_a_bad_device(tmp_path):
    outcome = run_pytest(tmp_path, "--tiletwin", "n15")
    assert outcome.returncode == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean n150" in outcome.stderr


@pytest.mark.slow
def test_the_manuals_way_to_a_cause(cli):
    """Each line that the page or the README shows after a command is part of what that command prints."""
    readme, page = ((Path(__file__).parents[2] / name).read_text("utf-8") for name in ("README.md", "docs/ttnn.md"))
    page = page.partition("## From a failing test")[2]
    for name, text in (("test_mlp.py", page), ("script.py", readme)):
        Path(name).write_text(re.search(r"```py\n(.*?)```", text, re.DOTALL)[1])
    steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)+)", (readme + page).replace("\\\n", ""), re.MULTILINE)
    assert len(steps) == 10
    for command, shown in steps:
        program, *words = shlex.split(command)
        printed = run_pytest(".", *words).stdout if program == "pytest" else cli(*words).out
        assert [line for line in shown.splitlines() if line not in printed] == [], command
