"""Writing a result, or a sweep's journal, loses nothing that was there."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tiletwin as tw
from tiletwin import sparse_core

from support import assert_same_bits

X = tw.testing.random((3, 5), seed=1)
POINTS = [sparse_core.Point(32, 32, 32, density, 1) for density in (0.5, 1)]


@pytest.fixture
def double_into(cli):
    np.save("x.npy", X)
    return lambda output: cli("run", "add", "x.npy", "x.npy", "-d", "h100", "-o", output)


@pytest.mark.parametrize("key", ["pred", "old", "file", "allow_pickle", "/layer/0"])
def test_a_key_joins_a_numpy_archive(double_into, key):
    np.savez_compressed("k.npz", old=X, notes=np.array([{"a": 1}]))
    for name in ("k.npz", "new.npz"):
        assert double_into(f"{name}:{key}").status == 0
    with np.load("k.npz", allow_pickle=True) as saved, np.load("new.npz") as new:
        assert (sorted(saved), list(new)) == (sorted({"old", "notes", key}), [key])
        assert saved["notes"][0] == {"a": 1}
        assert_same_bits(saved[key], 2 * X)
        assert_same_bits(saved["old"], 2 * X if key == "old" else X)


def test_a_key_joins_a_safetensors_file(double_into):
    x = torch.from_numpy(X)
    old = {"fp8": x.to(torch.float8_e4m3fn), "wide": x.double(), "none": x[:0], "pred": x.half()}
    safetensors.torch.save_file(old, "k.safetensors", {"format": "pt"})
    assert double_into("k.safetensors:pred").status == 0
    with safetensors.safe_open("k.safetensors", "pt") as saved:
        assert (saved.metadata(), set(saved.keys())) == ({"format": "pt"}, set(old))
        for key, tensor in (old | {"pred": 2 * x}).items():
            assert saved.get_tensor(key).dtype == tensor.dtype
            assert torch.equal(saved.get_tensor(key).double(), tensor.double())


def test_a_key_joins_a_pytorch_file(double_into):
    torch.save({"layer": {"w": torch.ones(2), "out": torch.ones(2)}, "step": 3}, "k.pt")
    assert double_into("k.pt:layer.out").status == double_into("k.pt:pred").status == 0
    saved = torch.load("k.pt")
    assert (list(saved), saved["step"], saved["layer"]["w"].tolist()) == (["layer", "step", "pred"], 3, [1, 1])
    assert_same_bits(saved["layer"]["out"], 2 * X)


@pytest.mark.parametrize("output", ["k.npz:pred", "k.safetensors:pred", "k.pt:pred", "k.npy:pred"])
def test_a_file_that_cannot_take_a_key_is_left_alone(double_into, output):
    path = Path(output.partition(":")[0])
    torch.save(torch.ones(2), path) if path.suffix == ".pt" else path.write_text("precious")
    before = path.read_bytes()
    assert (double_into(output).status, path.read_bytes()) == (2, before)
    assert sorted(os.listdir()) == [path.name, "x.npy"]


def test_permissions_are_honoured_and_kept(double_into):
    path = Path("y.npy")
    path.write_text("precious")
    path.chmod(0o444)
    refused = double_into(path)
    assert (refused.status, "read-only" in refused.err, path.read_text()) == (2, True, "precious")
    path.chmod(0o600)
    assert (double_into(path).status, path.stat().st_mode & 0o777) == (0, 0o600)


def test_links_that_lead_nowhere(double_into):
    os.symlink("loop.npy", "loop.npy")
    os.symlink("absent/y.npy", "dangling.npy")
    assert "symbolic links" in double_into("loop.npy").err
    assert "no folder" in double_into("dangling.npy").err


def test_sigterm_leaves_no_temporary_file(tmp_path):
    script = (
        "import pathlib, signal; from tiletwin._files.atomic import replacing\n"
        "with replacing(pathlib.Path('y.npy')): signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGTERM
    assert os.listdir(tmp_path) == []


def test_a_read_only_journal_serves_its_points_and_takes_no_more(tmp_path):
    journal = tmp_path / "points.jsonl"
    first = sparse_core.sweep(POINTS[:1], resume=journal)
    journal.chmod(0o444)
    assert sparse_core.sweep(POINTS[:1], resume=journal) == first
    with pytest.raises(tw.InputError, match="read-only"):
        sparse_core.sweep(POINTS, resume=journal)


def test_a_full_journal_is_reported_and_can_be_resumed(tmp_path):
    resource = pytest.importorskip("resource")
    journal, limits = tmp_path / "points.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    sparse_core.sweep(POINTS[:1], resume=journal)
    resource.setrlimit(resource.RLIMIT_FSIZE, (journal.stat().st_size + 10, limits[1]))
    try:
        with pytest.raises(tw.InputError, match="Cannot write"):
            sparse_core.sweep(POINTS, resume=journal)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sparse_core.sweep(POINTS, resume=journal) == sparse_core.sweep(POINTS)


def test_another_release_runs_its_points_again(tmp_path, monkeypatch):
    journal = tmp_path / "points.jsonl"
    sparse_core.sweep(POINTS, resume=journal)
    monkeypatch.setattr(tw, "__version__", "99")
    sparse_core.sweep(POINTS, resume=journal)
    assert len({json.loads(line)["key"] for line in journal.read_text().splitlines()[1:]}) == 4


def test_an_edited_device_file_does_not_reuse_old_passes(tmp_path):
    unit, a = tmp_path / "unit.toml", tw.testing.random((8, 64), "fp16")

    def best(align_bits):
        unit.write_text(f'[[mode]]\ninputs = "fp16"\nblock = 8\nalign_bits = {align_bits}\n')
        return tw.tune("matmul", a, a.T, device=unit, gate="relative_l2<1e-5", resume=tmp_path / "points.jsonl").best

    assert best(25) is not None
    assert best(10) is None
