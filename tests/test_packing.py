"""Operands that are cast as they are packed, and weights that are kept as codes."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tiletwin as tw
from tiletwin._formats.catalogue import BF16, E2M1, E2M3, E3M2, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16, FP32
from tiletwin._ops.matmul import tiling
from tiletwin._simd import LaneKernel
from tiletwin._units.layout.codes import code_type, decoded, encoded, nearest_code

from support import FLAVOURS, assert_same_bits, awkward

H100 = "h100:dtype=bf16"


class Decode(LaneKernel):
    def __init__(self, fmt):
        self.fmt = fmt

    def __repr__(self):
        return f"{type(self).__name__} {self.fmt}"

    def compute(self, codes):
        return decoded(codes, self.fmt)


class DecodeByShifts(Decode):
    def compute(self, codes):
        return decoded(codes, self.fmt, keeps_payloads=True)


class RoundTrip(Decode):
    def compute(self, x):
        return decoded(encoded(x, self.fmt), self.fmt)


class Nearest(Decode):
    def compute(self, x):
        return nearest_code(x, self.fmt)


def every_value(fmt):
    codes = np.arange(2 ** ml_dtypes.finfo(fmt.storage).bits).astype(code_type(fmt))
    with np.errstate(invalid="ignore"):
        return codes, codes.view(fmt.storage).astype(np.float32)


@pytest.mark.parametrize("fmt", [BF16, FP16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ])
def test_every_code_has_the_value_that_numpy_gives_it(fmt):
    codes, values = every_value(fmt)
    assert_same_bits(Decode(fmt).apply(np.float32, codes), values)
    assert_same_bits(DecodeByShifts(fmt).apply(np.float32, codes), values)


@pytest.mark.parametrize("fmt", [BF16, FP16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E3M2, E2M3, E2M1])
def test_every_value_survives_as_a_code(fmt):
    _, values = every_value(fmt)
    assert_same_bits(RoundTrip(fmt).apply(np.float32, values), values)


@pytest.mark.parametrize("fmt", [BF16, FP16, E4M3, E5M2])
def test_the_nearest_code_is_numpys(fmt):
    """Every exponent and leading fraction, at each format's ties and on both sides of them."""
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | low).view(np.float32)
    with np.errstate(all="ignore"):
        assert_same_bits(Nearest(fmt).apply(code_type(fmt), x).view(fmt.storage), x.astype(fmt.storage))


def by_columns(x):
    return np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)


@pytest.mark.parametrize(
    ("device", "source"),
    [
        (H100, FP32),
        (H100, BF16),
        ("h100:dtype=e4m3", E4M3),
        ("n150:dtype=bf16", FP16),
        ("mi300x:dtype=bf16", FP32),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("h100:dtype=fp16,saturate=true", BF16),
                ("a100:dtype=tf32", FP32),
                ("mi250x:dtype=fp16", FP16),
                ("mi250x:dtype=fp16", FP32),
                ("h100:dtype=e5m2", FP32),
                ("n150:dtype=bf16", FP32),
                ("mi300x:dtype=e4m3fnuz", E5M2),
                ("h100:dtype=bf16,k_lanes=2,split_k=2", BF16),
            ]
        ),
    ],
)
def test_one_pass_gives_the_bits_of_a_separate_cast(device, source, monkeypatch):
    """Float64 operands are cast and then laid out, and so stand for the slow route."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(tiling, "PIECE", 2**10)  # so that these weights count as large
    for flavour in FLAVOURS:
        a, b = (awkward(rng, shape, source, flavour) for shape in ((2, 35, 77), (2, 77, 45)))
        expected = tw.matmul(a.astype(float), b.astype(float), device=device)
        a, b = a.astype(source.storage), b.astype(source.storage)
        for weight in (b, by_columns(b), tw.prepare(by_columns(b), device)):
            assert_same_bits(tw.matmul(a, weight, device=device), expected)
            assert_same_bits(tw.matmul(a[:, :3], weight, device=device), expected[:, :3])
        assert_same_bits(tw.matmul(by_columns(a), b[..., ::-1], device=device), expected[..., ::-1])


@pytest.mark.parametrize(
    ("device", "fmt"),
    [
        (H100, BF16),
        ("a100:dtype=fp16,split_k=3", FP16),
        ("h100:dtype=e4m3", E4M3),
        pytest.param("h100:dtype=bf16,out_dtype=bf16,k_lanes=2", BF16, marks=pytest.mark.slow),
        pytest.param("h100:dtype=e5m2,instruction=mma.sync", E5M2, marks=pytest.mark.slow),
        pytest.param("mi300x:dtype=e4m3fnuz", E4M3FNUZ, marks=pytest.mark.slow),
    ],
)
def test_a_weight_is_multiplied_where_it_lies(device, fmt, monkeypatch):
    rng = np.random.default_rng(0)
    for flavour in FLAVOURS:
        a, w = (awkward(rng, shape, fmt, flavour) for shape in ((2, 35, 160), (2, 64, 160)))
        expected = tw.matmul(a, w.mT, device=device)
        w = w.astype(fmt.storage)
        with monkeypatch.context() as patch:
            patch.setattr(tiling, "pack_b", None)
            assert_same_bits(tw.matmul(a, w.mT, device=device), expected)
            assert_same_bits(tw.matmul(a[:, :2], w[:, ::-1].mT, device=device), expected[:, :2, ::-1])


@pytest.mark.parametrize("dtype", ["mxfp8", "nvfp4", pytest.param("mxfp4", marks=pytest.mark.slow)])
def test_block_scales_survive_as_codes(dtype):
    rng, device = np.random.default_rng(0), f"b200:dtype={dtype}"
    for flavour in FLAVOURS:
        a, b = awkward(rng, (35, 150), FP32, "normal"), awkward(rng, (150, 45), FP32, flavour)
        b[:32, 3] = 0
        expected, prepared = tw.matmul(a, b, device=device), tw.prepare(b, device)
        assert_same_bits(tw.matmul(a, prepared), expected)
        assert_same_bits(tw.matmul(a[:2], prepared), expected[:2])


def test_a_long_transposed_weight():
    a, w = tw.testing.random((2, 4200), seed=1), tw.testing.random((40, 4200), seed=2)
    assert_same_bits(tw.matmul(a, tw.prepare(w.T, H100)), tw.matmul(a, w.T.astype(float), device=H100))


def bytes_taken(call):
    """What the call still holds when it ends, and the most that it held."""
    call()
    tracemalloc.start()
    kept = call()  # noqa: F841
    taken = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return taken


@pytest.mark.parametrize(("device", "size"), [(H100, 2), ("h100:dtype=e4m3", 1), ("b200:dtype=mxfp8", 2)])
def test_a_prepared_weight_takes_16_or_8_bits(device, size):
    weight = np.ones((1024, 1024), np.float32)
    held, _ = bytes_taken(lambda: tw.prepare(weight, device))
    assert held < 1.05 * weight.size * size


def test_few_rows_never_copy_a_whole_weight():
    weight = np.ones((4096, 4096), np.float16)
    _, peak = bytes_taken(lambda: tw.matmul(weight[:2], weight.T, device=H100, threads=1))
    assert peak < weight.nbytes / 8
