"""The kernels against the plain model."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import tiletwin as tw
from tiletwin._formats.catalogue import BF16, FP16, FP32, find_format
from tiletwin._units.tensix import convert, plain, sfpu
from tiletwin._units.tensix.eltwise import largest
from tiletwin._units.tensix.matrix_unit import MatrixUnit

from support import FLAVOURS, assert_same_words, awkward, run_lanes

seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)
seeds, flavours = st.integers(0, 2**32), st.sampled_from(FLAVOURS)
DEVICES = [
    "wormhole:dtype=bf16,math_fidelity=HiFi4,fp32_dest_acc_en=true",
    "blackhole:dtype=bf16,math_fidelity=LoFi,fp32_dest_acc_en=false",
    "blackhole:dtype=tf32,math_fidelity=HiFi4,fp32_dest_acc_en=true",
    "wormhole:dtype=tf32,math_fidelity=HiFi3,fp32_dest_acc_en=false",
    "wormhole:dtype=fp16,math_fidelity=HiFi4,fp32_dest_acc_en=false",
    "blackhole:dtype=fp16,math_fidelity=HiFi2,fp32_dest_acc_en=true",
]


def patterns(x, fmt):
    return (x.astype(fmt.storage).view(np.uint16) if fmt in (FP16, BF16) else x.view(np.uint32)).tolist()


def setup(text):
    """The device, its unit, its sources' format, and the format of their patterns in the plain model."""
    device = tw.device(text)
    fmt = find_format(device.dtype)
    dst = FP32 if device.fp32_dest_acc_en else FP16 if fmt == FP16 else BF16
    phases = range(["LoFi", "HiFi2", "HiFi3", "HiFi4"].index(device.math_fidelity) + 1)
    unit = MatrixUnit(dst, phases, fmt == FP16, device.architecture == "wormhole")
    return device, unit, fmt, FP16 if fmt == FP16 else FP32


def from_patterns(words, dst):
    return convert.words(np.array(words, f"u{dst.storage.itemsize}").view(dst.storage))


def check_mvmul(text, seed, data, start, tiles, count):
    device, unit, fmt, word = setup(text)
    rng = np.random.default_rng(seed)
    a, b = awkward(rng, 32 * tiles, fmt, data), awkward(rng, (count, 32 * tiles), fmt, data)
    c = awkward(rng, count, unit.dst, start)
    expected, srcb = patterns(c, unit.dst), patterns(a, word)
    for column, srca in enumerate(patterns(b, word)):
        for tile in range(0, 32 * tiles, 32):
            for phase in unit.phases:
                for k in (tile, tile + 16):
                    expected[column] = plain.mvmul(unit, srca[k : k + 16], srcb[k : k + 16], expected[column], phase)
    assert_same_words(tw.matmul(a, b.T, c, device), from_patterns(expected, unit.dst))


@pytest.mark.parametrize("text", DEVICES)
@seeded
@given(seed=seeds, data=flavours, start=flavours, tiles=st.integers(1, 3))
def test_mvmul(text, seed, data, start, tiles):
    check_mvmul(text, seed, data, start, tiles, 12)


def check_eltwise(text, seed, first, second, count):
    device, unit, fmt, word = setup(text)
    rng = np.random.default_rng(seed)
    a, b = awkward(rng, count, fmt, first), awkward(rng, count, fmt, second)
    pairs = list(zip(patterns(a, word), patterns(b, word), strict=True))
    for op, expected in (
        (tw.add, [plain.elwadd(unit, *pair) for pair in pairs]),
        (tw.sub, [plain.elwadd(unit, *pair, sign=-1) for pair in pairs]),
        (tw.mul, [plain.elwmul(unit, *pair) for pair in pairs]),
    ):
        assert_same_words(op(a, b, device=device), from_patterns(expected, unit.dst), op)


@pytest.mark.parametrize("text", DEVICES)
@seeded
@given(seed=seeds, first=flavours, second=flavours)
def test_eltwise(text, seed, first, second):
    check_eltwise(text, seed, first, second, 50)


@seeded
@given(seed=seeds, flavour=flavours)
def test_gmpool(seed, flavour):
    x = awkward(np.random.default_rng(seed), (40, 3), BF16, flavour)
    assert_same_words(largest(x, 1)[:, 0], from_patterns([*map(plain.gmpool, patterns(x, FP32))], FP32))


def check_sfpmad(wormhole, seed, factors, addend, cancel, count):
    rng = np.random.default_rng(seed)
    a, b, c = (awkward(rng, count, FP32, flavour) for flavour in (factors, factors, addend))
    if cancel:
        with np.errstate(all="ignore"):
            c = -a * b
    expected = [plain.sfpmad(*words, wormhole) for words in zip(*(patterns(x, FP32) for x in (a, b, c)), strict=True)]
    assert_same_words(run_lanes(sfpu.Sfpu(wormhole, True).mad, a, b, c), from_patterns(expected, FP32))


@pytest.mark.parametrize("wormhole", [True, False])
@seeded
@given(seed=seeds, factors=flavours, addend=flavours, cancel=st.booleans())
def test_sfpmad(wormhole, seed, factors, addend, cancel):
    check_sfpmad(wormhole, seed, factors, addend, cancel, 400)


@pytest.mark.parametrize("wormhole", [True, False])
@pytest.mark.parametrize("fixed", [{}, {"b": 1}, {"b": -1}, {"c": 0}])
def test_sfpmad_where_an_ieee_fma_may_stand_in(wormhole, fixed):
    """Each triple fills a whole vector, so that no other lane sends it to the general form."""
    rng, count = np.random.default_rng(7), 12_000
    a, b, c = rng.uniform(1, 2, (3, count)) * rng.choice([-1, 1], (3, count))
    a, b = (np.where(rng.random(count) < 0.5, x, np.round(x * 2**9) / 2**9) for x in (a, b))
    size = rng.choice([0, 0, 0, 0, -88, -100, -125, 125], count)
    tilt = np.where((size < 0) & (rng.random(count) < 0.3), -40, 0) * ("b" not in fixed)
    a, b = a * 2.0 ** (size + tilt), b * 2.0**-tilt
    c = c * 2.0 ** np.minimum(size + rng.choice([-30, -20, -3, -2, -1, 0, 1, 2, 3, 8, 26], count), 126)
    named = {"a": a, "b": b, "c": c} | {name: np.full(count, value) for name, value in fixed.items()}
    operands = [x.astype(np.float32) for x in named.values()]
    expected = [plain.sfpmad(*words, wormhole) for words in zip(*(patterns(x, FP32) for x in operands), strict=True)]

    def mad(a, b, c):
        return sfpu.Sfpu(wormhole, True).mad(a, **{"b": b, "c": c} | fixed)

    mad.__qualname__ += str((wormhole, fixed))
    result = run_lanes(mad, *(x.repeat(16) for x in operands))
    assert_same_words(result[::16], from_patterns(expected, FP32))


def test_wormholes_fault_can_be_switched():
    a, b = np.zeros(32), np.zeros(32)
    a[[0, 8]], b[[0, 8]] = (1, 2.0**-23), (1, -1)
    for device, expected in (
        ("blackhole", -(2.0**-23)),
        ("wormhole", -16),
        ("wormhole:renormalisation_fault=0", -(2.0**-23)),
    ):
        assert tw.matmul(a, b, -1, device, dtype="bf16", math_fidelity="LoFi", fp32_dest_acc_en=True) == expected
