"""Kernels that take one shape."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from probing.boxes import Box, of_one_shape

import tiletwin as tw
from tiletwin._probing.dots import Formats
from tiletwin._probing.targets.shapes import read_shape
from tiletwin._probing.targets.tiling import tiled

KERNEL = """
import tiletwin as tw
def tile(a, b, c):
    return tw.matmul(a.reshape(16, 16), b.reshape(16, 16), c.reshape(16, 16), "a100:dtype=fp16")
"""


def emulating(device):
    return lambda a, b, c: tw.matmul(a, b, c, device, threads=1)


def test_tiles_cover_a_ragged_product():
    rng = np.random.default_rng(0)
    a, b, c, scale_a, scale_b = (rng.integers(1, 9, x) * 1.0 for x in ((7, 10), (10, 5), (7, 5), (7, 5), (5, 5)))

    def scaled(a, b, c, scale_a, scale_b):
        return (a * scale_a.repeat(2, 1)) @ (b * scale_b.repeat(2, 0)) + c

    assert np.array_equal(tiled(of_one_shape(lambda a, b, c: a @ b + c, 3, 2, 4), (3, 2, 4))(a, b, c), a @ b + c)
    operands = a, b, c, scale_a, scale_b
    assert np.array_equal(tiled(of_one_shape(scaled, 3, 2, 4), (3, 2, 4))(*operands), scaled(*operands))


@pytest.mark.parametrize(
    ("device", "shape", "block", "align_bits"),
    [
        ("v100:dtype=fp16", (16, 16, 16), 4, 23),
        ("h100:dtype=bf16", (16, 8, 16), 16, 25),
        ("a100:dtype=fp16", (2, 24, 4), 4, 24),
    ],
)
def test_a_tile_is_fitted(device, shape, block, align_bits):
    found = tw.probe(of_one_shape(emulating(device), *shape), tw.device(device).dtype, shape=shape)
    assert (found.features["block"], found.features["align_bits"], found.caveats) == (block, align_bits, ())


@pytest.mark.slow
def test_a_tile_of_many_blocks_whose_zeros_cut_the_sum():
    box = Box(block=2, align_bits=20)
    found = tw.probe(of_one_shape(box, 1, 4, 24), shape=(1, 4, 24))
    assert [found.features[key] for key in ("block", "k", "align_bits")] == [2, 24, 20]


@pytest.mark.parametrize(
    ("device", "chip"), [("gfx1100:dtype=fp16", "rdna3"), ("x86:dtype=bf16,instruction=amx.k16", "x86")]
)
def test_a_tile_of_a_known_unit_is_named(device, chip):
    found = tw.probe(of_one_shape(emulating(device), 16, 16, 16), tw.device(device).dtype, shape="16x16x16")
    assert (chip in {x.name for x in found.known}, found.caveats) == (True, ())


def test_the_commands_take_a_shape_and_ask_for_one(cli):
    Path("unit.py").write_text(KERNEL)
    assert "--shape" in cli("probe", "-t", "unit.py:tile").err
    assert cli("probe", "-t", "unit.py:tile", "--shape", "m16n16k16", "--json").json["features"]["block"] == 8
    assert cli("verify", "-t", "unit.py:tile", "--shape", "16x16x16", "-d", "a100", "-o", "unit.npz").status == 0
    assert cli("verify", "-t", "unit.npz", "-d", "h100").status == 1
    assert "when the kit is written" in cli("verify", "-t", "unit.npz", "--shape", "8x8x8").err


def test_a_functions_own_error_gains_a_hint():
    with pytest.raises(AssertionError) as raised:
        tw.probe(of_one_shape(Box(), 16, 16, 16))
    assert "--shape" in raised.value.__notes__[0]


@pytest.mark.slow
def test_a_kit_tiles_with_numpy_alone(cli):
    Path("unit.py").write_text(
        "import sys\n"
        "def tile(a, b, c):\n"
        "    assert (a.shape, b.shape) == ((8, 16), (16, 32)) and not {'torch', 'tiletwin'} & set(sys.modules)\n"
        "    for k in range(16):\n"
        "        c += a[:, k, None] * b[k]\n"
        "    return c\n"
    )
    assert "FILE.py:FUNCTION" in cli("probe", "--kit", "kit", "--shape", "8x32x16").out
    subprocess.run([sys.executable, "kit/run.py", "unit.py:tile"], check=True)
    found = tw.probe("kit/results.npz")
    assert (found.features["rule"], found.caveats) == ("fma", ())


@pytest.mark.parametrize("shape", [(16, 8, 4), [16, 8, 4], np.array([16, 8, 4]), "16X8X4", "m16n8k4", "(16, 8, 4)"])
def test_spellings(shape):
    assert read_shape(shape, Formats.named("fp16")) == (16, 8, 4)


@pytest.mark.parametrize(
    "shape", [16, (), (16, 16), (16, 0, 16), (16, -1, 16), (1, 1, 1.5), (1, 1, 10**12), "16x16x1025", ""]
)
def test_bad_shapes(shape):
    with pytest.raises(tw.InputError, match="m, n and k"):
        tw.probe(Box(), shape=shape)
