"""The kernels on AArch64, as far as this processor can show it."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._simd import CompiledKernel

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "scripts/run_on_arm.py"


@pytest.mark.parametrize(
    ("device", "kernels"),
    [
        ("h100:dtype=bf16", {"_Multiply", "_OperandPacker"}),
        ("h100:dtype=bf16,out_dtype=bf16", {"FirstPass", "_Redo"}),
        ("n150:dtype=bf16", {"_Mvmul", "TilePacker"}),
    ],
)
def test_a_matmul_compiles_to_neon(device, kernels, monkeypatch):
    used, find = {}, CompiledKernel._function

    def noting(kernel, arrays):
        used[kernel, tuple((x.dtype, x.ndim) for x in arrays)] = None
        return find(kernel, arrays)

    monkeypatch.setattr(CompiledKernel, "_function", noting)
    tw.matmul(*tw.testing.random((2, 256, 256)).astype(np.float32), device=device)
    assert kernels <= {type(kernel).__name__ for kernel, _ in used}
    script = runpy.run_path(SCRIPT)
    for kernel, layout in used:
        code, name = script["arm"]().emit_assembly(script["compiled"](kernel, layout)[0]), type(kernel).__name__
        assert re.search(r"\bv\d+\.(4s|8h|2d|16b)", code), name
        assert not re.search(r"\tfn?m(add|sub)\ts", code), name  # no multiply-add has fallen apart into scalars
        assert set(re.findall(r"\tbl\t(\w+)", code)) <= {"memcpy", "memset"}, name
        if name in kernels and "Packer" not in name:
            assert len(re.findall(r"\tfm(la|ul)\tv\d+\.4s", code)) >= 16, name


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-gcc"))),
    reason="needs Debian's qemu-user and cross compiler",
)
def test_the_same_bits_under_qemu():
    """Each of these tests holds a kernel against a plain model, NumPy or the last release."""
    tests = [
        "tests/compatibility/test_release.py::test_every_mode_keeps_its_bits[ampere]",
        "tests/tensix/test_plain_model.py::test_mvmul[wormhole:dtype=bf16,math_fidelity=HiFi4,fp32_dest_acc_en=true]",
        "tests/tensix/test_quick_form.py::test_more_of_k_than_is_staged_at_a_time",
        "tests/test_filter.py::test_against_the_plain_model",
        "tests/test_filter.py::test_sums_beside_rounding_boundaries",
        "tests/test_packing.py::test_every_value_survives_as_a_code",
        "tests/test_packing.py::test_the_nearest_code_is_numpys",
        "tests/test_packing.py::test_a_weight_is_multiplied_where_it_lies",
    ]
    done = subprocess.run([sys.executable, SCRIPT, "-q", *tests], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ran = set(re.findall(r"(?m)^(\w+) +\d+ kernels +[1-9]", done.stdout))
    assert {"_Multiply", "_Mvmul", "FirstPass", "_Redo", "_OperandPacker", "TilePacker"} <= ran
