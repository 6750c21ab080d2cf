"""Fitting devices to black boxes: the built-in modes, units that no vendor makes, and ones that nothing fits."""

import json

import numpy as np
import pytest
from probing.boxes import Box, built_in_modes, random_box

import tiletwin as tw
from tiletwin._families.matrix.device import mode_of
from tiletwin._formats.catalogue import find_format
from tiletwin._probing.dots import Formats

from support import FLAVOURS, assert_same_bits, awkward


def awkward_operands(formats, k, flavour, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (6, k), (k, 8), (6, 8)
    return [
        awkward(rng, shape, fmt, flavour)
        for shape, fmt in zip(shapes, (formats.a, formats.b, formats.accumulate), strict=True)
    ]


def like_another(text):
    """These differ from a mode that is probed anyway only in their length, order or input format."""
    return (
        any(part in text for part in ("amx.k8", "amx.k16", "bfdot", "wave_size", "tpu-v6e", "blackwell-ultra"))
        and "e4m3/e4m3" not in text
    )


@pytest.mark.parametrize(
    "text", [pytest.param(x, marks=[pytest.mark.slow] * like_another(x)) for x in built_in_modes()]
)
def test_recovers_every_built_in_mode(text):
    device = tw.device(text)
    found = tw.probe(lambda a, b, c: tw.matmul(a, b, c, device), dtype=device.dtype, accumulate=device.accumulate)
    mode = mode_of(device)
    assert found.device, found.counter_example
    assert found.features["block"] == min(mode.rule.block, mode.k)
    assert type(mode_of(found.device).rule) is type(mode.rule)
    assert found.features["align_bits"] == mode.rule.facts.get("align_bits")
    assert found.checked > 1000
    for flavour in FLAVOURS:
        operands = awkward_operands(Formats.named(device.dtype, device.accumulate), 96, flavour)
        if mode.rule.is_partly_known:
            a, b, c = awkward_operands(Formats.named(device.dtype), 600, flavour)
            operands = np.nan_to_num(a, posinf=1, neginf=1), np.nan_to_num(b, posinf=1, neginf=1), np.zeros_like(c)
        assert_same_bits(tw.matmul(*operands, found.device), tw.matmul(*operands, device))


def test_names_the_known_unit(tmp_path):
    found = tw.probe(lambda a, b, c: tw.matmul(a, b, c, "gfx1100:dtype=fp16"))
    assert {device.name for device in found.known} == {"rdna3", "rdna3.5"}
    assert "rdna3:dtype=fp16" in str(found)
    found.save(tmp_path / "found.toml")
    assert mode_of(tw.device(tmp_path / "found.toml")).rule == mode_of(found.known[0]).rule


def test_a_tpu_is_recognised_whatever_it_does_with_c():
    found = tw.probe(lambda a, b, c: tw.matmul(a, b, device="tpu-v6e:schedule=dual") + c, dtype="bf16")
    assert [device.schedule for device in found.known] == ["dual"]
    assert "c other than zero" in found.caveats[0].about


@pytest.mark.parametrize(
    ("text", "floor"),
    [("h100:dtype=bf16", -133), ("a100:dtype=tf32", -132), ("v100:accumulate=fp16", -19), ("h100:dtype=fp16", None)],
)
def test_finds_the_floor_where_the_formats_reach_it(text, floor):
    assert tw.probe(text).features["floor"] == floor


@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.slow] * (x >= 8)) for x in range(50)])
def test_recovers_random_units(seed):
    box = random_box(seed)
    found = tw.probe(box, dtype=box.dtype, accumulate=box.accumulate)
    assert found.device, found.counter_example
    for feature in ("block", "align_bits", "flush_inputs"):
        assert found.features[feature] == getattr(box, feature)
    assert found.products < 150_000
    for flavour in ("normal", "tiny", "powers", "sparse"):
        operands = awkward_operands(Formats.named(box.dtype, box.accumulate), box.block + 3, flavour, seed)
        assert np.array_equal(tw.matmul(*operands, found.device), box(*operands))


@pytest.mark.parametrize(
    "box",
    [
        Box("bf16", block=1, align_bits=25, floor=-120),
        Box("bf16", block=2, align_bits=27, rounding="nearest", normalise_products=True),
        Box("bf16", block=64, align_bits=26, rounding="up", floor=-135, flush_inputs=True),
        Box("bf16", block=12, align_bits=25, add_c="end", align_rounding="down"),
        Box("bf16", block=7, align_bits=28, add_c="unaligned", rounding="nearest_away"),
        Box("bf16", block=10, align_bits=24, add_c="last", flush_results=True),
        Box("bf16", block=11, order="neighbours", add_c="last", rounding="nearest"),
        Box("bf16", block=8, order="strided", add_c="last", rounding="down"),
        Box("bf16", block=6, order="backward", add_c="last"),
    ],
    ids=lambda box: f"block {box.block}",
)
def test_reports_every_feature(box):
    features = tw.probe(box, dtype="bf16").features
    expected = {key: value for key, value in vars(box).items() if features.get(key) is not None}
    assert {"block", "rounding", "add_c", "flush_results"} <= expected.keys()
    assert {key: features[key] for key in expected} == expected | ({"order": "forward"} if box.block == 1 else {})
    assert (features["align_bits"], features["floor"]) == (box.align_bits, box.floor)


def test_a_feature_that_cannot_show_is_not_claimed():
    """Four products of 14 bits always fit fp32, so they are never rounded."""
    assert tw.probe(Box(align_bits=12, rounding="up")).features["rounding"] is None


def test_a_wide_sum_behind_a_narrow_result():
    def library(a, b, c):
        total = np.zeros_like(c)
        for k in range(len(b)):
            total += a[:, k, None] * b[k]  # fp16 products are exact in float32
        return (total + c).astype(np.float16)

    found = tw.probe(library, dtype="fp16", accumulate="fp16")
    assert (found.features["sum_format"], found.features["add_c"], found.features["block"]) == ("fp32", "end", 1)


def test_a_custom_target_takes_the_formats_that_are_asked_for():
    found = tw.probe("custom:block=4,align_bits=23", dtype="fp16", accumulate="fp16")
    assert (found.accumulate, found.features["block"]) == ("fp16", 4)


def test_promotion_is_found():
    features = tw.probe("h100:dtype=e4m3,promote_every=128").features
    assert (features["block"], features["k"], features["add_c"], features["align_bits"]) == (32, 128, "last", 13)


def from_hex(words, name):
    storage = find_format(name).storage
    return np.array([int(word, 16) for word in words], f"u{storage.itemsize}").view(storage).astype(np.float32)


@pytest.mark.slow
def test_when_nothing_fits_the_counter_example_is_real(tmp_path):
    def sorts_its_terms(a, b, c):
        terms = np.concatenate([a[:, None] * b.T, c[..., None]], -1)
        return np.cumsum(np.take_along_axis(terms, np.argsort(abs(terms), kind="stable"), -1), -1)[..., -1]

    found = tw.probe(sorts_its_terms, dtype="fp16")
    assert (found.device, found.features, found.checked) == (None, {}, 0)
    example = found.counter_example
    a, b, c = from_hex(example.a, "fp16")[None], from_hex(example.b, "fp16")[:, None], from_hex([example.c], "fp32")
    assert example.target != example.model
    assert sorts_its_terms(a, b, c[None]) == from_hex([example.target], "fp32")
    assert tw.matmul(a, b, c, found.closest) == from_hex([example.model], "fp32")
    assert len(found.probes) == 17
    with pytest.raises(tw.InputError, match="No device fits"):
        found.save(tmp_path / "unit.toml")


@pytest.mark.slow
def test_fresh_data_refutes_what_the_search_cannot_see():
    def odd_when_long(a, b, c):
        return tw.matmul(a, b, c, "mi100:dtype=fp16", split_k=1 + (len(b) > 400))

    found = tw.probe(odd_when_long, dtype="fp16")
    assert found.device is None
    assert len(found.counter_example.a) > 400


def test_differences_at_the_ends_are_caveats():
    def without_nan(a, b, c):
        return np.nan_to_num(tw.matmul(a, b, c, "a100:dtype=bf16"), posinf=np.inf, neginf=-np.inf)

    found = tw.probe(without_nan, dtype="bf16")
    assert [(caveat.about, caveat.example.target) for caveat in found.caveats] == [("infinities and NaN", "00000000")]
    assert tw.probe("a100:dtype=bf16").caveats == ()
    assert "raised" in tw.probe(Box(align_bits=23)).caveats[-1].about


def test_overflow_and_signed_zeros_are_fitted():
    found = tw.probe("custom:dtype=bf16,block=4,align_bits=24,signed_zero=true,ieee_overflow=true")
    assert (found.features["signed_zero"], found.features["ieee_overflow"], found.caveats) == (True, True, ())


@pytest.mark.parametrize(
    "text",
    ["h100:dtype=e4m3/e5m2,instruction=mma.sync", "mi250:dtype=bf16", "h100:dtype=e4m3,promote_every=1073741824"],
)
def test_the_device_file_is_the_device(text, tmp_path):
    found = tw.probe(text)
    found.save(tmp_path / "unit.toml")
    saved = tw.device(tmp_path / "unit.toml")
    assert (tmp_path / "unit.toml").read_text().startswith("format_version = 1\n")
    assert mode_of(saved).rule == mode_of(found.device).rule
    assert saved.settings == found.device.settings
    assert mode_of(saved).evidence.source.startswith("fitted to ")
    assert tw.device(json.loads(json.dumps(found.as_dict()))["device"]) == found.device


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda a, b, c: a,), "must return a @ b \\+ c"),
        ((lambda a, b, c: None,), "must hold real numbers"),
        ((Box(), "fp17"), "Unknown format"),
        ((Box(), "fp16", "e4m3"), "accumulate: e4m3 cannot be used here"),
        (("h100:dtype=int8",), "covers one unit's floats"),
        (("n150:dtype=bfp8_b",), "not independent"),
        ((Box(), "mxfp4/nvfp4"), "the same kind of block scales"),
        (("cdua",), "may also be cuda"),
        ((7,), "A device is a name"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(tw.TiletwinError, match=message):
        tw.probe(*arguments)
