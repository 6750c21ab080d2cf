"""The x86 modes against the processor that runs the tests, where it has their instructions."""

import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tiletwin as tw
from tiletwin._formats.catalogue import BF16, FP32

from support import FLAVOURS, assert_same_bits, awkward

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("cc"),
    reason="needs x86-64 Linux and a C compiler",
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("x86") / "units.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", path, Path(__file__).with_name("x86_units.c")], check=True)
    return ctypes.CDLL(str(path))


@pytest.mark.parametrize(("instruction", "k", "flag"), [("vdpbf16ps", 2, "avx512_bf16"), ("amx", 32, "amx_bf16")])
def test_against_the_instruction(request, library, instruction, k, flag):
    processor = Path("/proc/cpuinfo").read_text().split()
    if flag not in processor:
        pytest.skip(f"this processor has no {flag}")
    if "GenuineIntel" not in processor:
        request.applymarker(pytest.mark.xfail(reason="the rule is Intel's, and is not claimed for others"))
    rng = np.random.default_rng(0)
    for flavour in FLAVOURS * 20:
        a, b = (awkward(rng, shape, BF16, flavour).astype(ml_dtypes.bfloat16) for shape in ((16, k), (k, 16)))
        c = awkward(rng, (16, 16), FP32, rng.choice([flavour, "sparse"]))
        pairs, d = b.reshape(k // 2, 2, 16).swapaxes(1, 2).copy(), c.copy()
        if getattr(library, instruction)(*(ctypes.c_void_p(x.ctypes.data) for x in (a, pairs, d))):
            pytest.skip("the operating system does not allow AMX")
        assert_same_bits(tw.matmul(a, b, c, "x86:dtype=bf16", instruction=instruction), d)
