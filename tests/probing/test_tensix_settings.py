"""Finding Tensix's fidelity and Dst."""

from itertools import product
from pathlib import Path

import pytest
from probing.boxes import of_one_shape

import tiletwin as tw

FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")
QUICK = {("LoFi", False, "bf16"), ("HiFi4", True, "fp32")}


def emulating(device, **settings):
    return lambda a, b, c: tw.matmul(a, b, c, device, threads=1, **settings)


def settings_of(features):
    return features["math_fidelity"], features["fp32_dest_acc_en"]


@pytest.mark.parametrize(
    ("fidelity", "is_wide", "result"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK))
        for case in product(FIDELITIES, (False, True), ("bf16", "fp32"))
    ],
)
def test_fidelity_and_dst(fidelity, is_wide, result):
    unit = emulating("n150:dtype=bf16", math_fidelity=fidelity, fp32_dest_acc_en=is_wide, out_dtype=result)
    found = tw.probe(unit, "bf16", result)
    assert (settings_of(found.features), found.features["swap_operands"], found.caveats) == (
        (fidelity, is_wide),
        False,
        (),
    )
    assert found.features["chip"] == ("wormhole" if is_wide else None)
    assert found.checked > 500


@pytest.mark.slow
@pytest.mark.parametrize(
    "device",
    [
        "p150:dtype=fp32,math_fidelity=HiFi4,fp32_dest_acc_en=true",
        "p150:dtype=fp32,math_fidelity=LoFi,fp32_dest_acc_en=false",
        "n150:dtype=fp16,math_fidelity=HiFi4,fp32_dest_acc_en=false",
        "n150:dtype=bf16,math_fidelity=HiFi2,fp32_dest_acc_en=false,swap_operands=true",
    ],
)
def test_other_formats_and_a_swap(device):
    found, device = tw.probe(device), tw.device(device)
    assert (settings_of(found.features), found.caveats) == (settings_of(device.settings), ())
    assert (found.device.architecture, found.device.swap_operands) == (device.architecture, device.swap_operands)


def test_one_tile_against_the_settings_that_were_meant():
    kernel = of_one_shape(emulating("n150:dtype=bf16,math_fidelity=LoFi"), 32, 32, 32)
    found = tw.probe(kernel, shape=(32, 32, 32), device="n150:math_fidelity=HiFi4")
    assert (settings_of(found.features), found.as_expected) == (("LoFi", False), False)


def test_spills_are_a_caveat():
    found = tw.probe("n150:dtype=bf16,fp32_dest_acc_en=true,in0_block_w=1,partial_dtype=bf16")
    assert settings_of(found.features) == ("HiFi4", True)
    assert [caveat.about[:12] for caveat in found.caveats] == ["a K above 16"]
    with pytest.raises(tw.InputError, match="cannot describe Tensix"):
        found.save("unit.toml")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected"), [("", ("HiFi2", False)), ("--math-fidelity HiFi4 --fp32-dest-acc-en", ("HiFi4", True))]
)
def test_a_kit_goes_through_ttnn(cli, run_kit, options, expected):
    import tiletwin.ttnn as ttnn

    assert "run.py ttnn" in cli("probe", "--kit", "kit", "--device", "n150").out
    with ttnn.emulate("n150"):
        run_kit("ttnn", *options.split())
    assert settings_of(cli("probe", "-t", "kit/results.npz", "--json").json["features"]) == expected
    assert "Nothing is saved" in cli("probe", "-t", "kit/results.npz", "-o", "unit.toml").out
    assert not Path("unit.toml").exists()
