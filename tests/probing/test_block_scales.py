"""Probing block-scaled units."""

import json
from pathlib import Path

import numpy as np
import pytest
from probing.boxes import ScaledBox, of_one_shape

import tiletwin as tw
from tiletwin._probing.dots import Formats
from tiletwin._probing.verify import edge_cases

from support import assert_same_bits

KEYS = ("block", "run", "align_bits", "floor", "rounding")
BLACKWELL = {"mxfp8": (32, 1, 25, -133), "mxfp4": (64, 16, 35, -139), "nvfp4": (64, 16, 35, None)}
"""MMA-Sim's parameters. ue4m3 scales cannot reach the floor."""


def emulating(device):
    return lambda a, b, c, s, t: tw.matmul(a, b, c, device, scale_a=s, scale_b=t, threads=1)


def assert_same_unit(first, second, dtype):
    for call in edge_cases(Formats.named(dtype), 7, with_c=True):
        assert_same_bits(emulating(first)(*call.arguments), emulating(second)(*call.arguments))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", BLACKWELL)
def test_a_kit_goes_to_a_kernel_and_comes_back(cli, run_kit, dtype):
    Path("unit.py").write_text(
        "import tiletwin as tw\n"
        f"def unit(a, b, c, s, t): return tw.matmul(a, b, c, 'b200:dtype={dtype}', scale_a=s, scale_b=t, threads=1)\n"
    )
    assert cli("probe", "--kit", "kit", "--dtype", dtype).status == 0
    run_kit("unit.py:unit")
    found = cli("probe", "-t", "kit/results.npz", "-d", "b200", "-o", "unit.toml", "--json").json
    assert tuple(found["features"][key] for key in KEYS) == (*BLACKWELL[dtype], "truncate")
    assert (found["caveats"], found["as_expected"], found["probes_ran_on"], found["dtype"]) == (
        [],
        True,
        "target",
        dtype,
    )
    assert_same_unit("unit.toml", f"b200:dtype={dtype}", dtype)
    assert cli("verify", "-t", "kit/results.npz", "-d", "b200").status == 0


def test_a_tile_with_scales():
    found = tw.probe(of_one_shape(emulating("b200:dtype=mxfp4"), 16, 8, 64), "mxfp4", shape=(16, 8, 64))
    assert tuple(found.features[key] for key in KEYS) == (*BLACKWELL["mxfp4"], "truncate")
    assert tw.device(json.loads(json.dumps(found.as_dict()))["device"]) == found.device


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "box"),
    [
        ("mxfp4", ScaledBox("e2m1", block=64, run=8, align_bits=30, floor=-130, rounding="nearest")),
        ("mxfp4", ScaledBox("e2m1", block=32, run=1, align_bits=24, align_rounding="down")),
        ("mxfp4", ScaledBox("e2m1", block=64, run=32, align_bits=27, add_c="last")),
        ("nvfp4", ScaledBox("e2m1", block=32, run=16, align_bits=26, least_scale=-6, add_c="end")),
        ("mxfp8_e5m2", ScaledBox("e5m2", block=16, align_bits=27, floor=-128, rounding="nearest")),
        ("mxfp8", ScaledBox("e4m3", block=64, align_bits=22, add_c="unaligned")),
    ],
)
def test_units_that_no_vendor_makes(dtype, box):
    found = tw.probe(box, dtype)
    assert found.device, found.counter_example
    keys = (*KEYS, "add_c", "align_rounding")
    assert {key: found.features[key] for key in keys} == {key: getattr(box, key) for key in keys}


@pytest.mark.slow
def test_a_kernel_that_mixes_up_its_scales_fits_nothing():
    right = emulating("b200:dtype=nvfp4")
    found = tw.probe(lambda a, b, c, s, t: right(a, b, c, s, t[::-1]), "nvfp4")
    assert found.device is None
    assert "scale_b" in str(found.counter_example)


def test_verify_notices_a_shorter_alignment(cli):
    other = "custom:dtype=e2m1,scale_dtype=ue8m0,scale_block=32,block=64,align_bits=35,floor=-139,run=16"
    assert tw.verify(other, "b200", output="unit.npz").passed
    found = tw.verify("unit.npz", other.replace("align_bits=35", "align_bits=24"))
    assert not found.passed
    assert "scale_a" in str(found)
    assert np.load("unit.npz")["format_version"] == 2


def test_scales_that_no_format_names():
    device = "b200:dtype=e2m1,scale_dtype=ue8m0,scale_block=16"
    assert tw.verify(emulating(device), device).passed


@pytest.mark.parametrize("dtype", ["mxfp8", "nvfp4"])
def test_the_kits_call_of_pytorch(dtype):
    """On the emulated card, which reads the scales as cuBLAS lays them out."""
    from tiletwin._probing.targets.runner import multiply_scaled

    formats = Formats.named(dtype)
    call = next(x for x in edge_cases(formats, 0, with_c=False) if x.case == "long K")
    with tw.torch.emulate("b200"):
        result = multiply_scaled(*call.arguments, [formats.a.name, formats.b.name, "fp32", formats.scale.name], "cpu")
    assert_same_bits(result, emulating(f"b200:dtype={dtype}")(*call.arguments))
