"""The setting `scaling`, against the libraries' quantisers and the unit's own unscaled product."""

import hashlib
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tiletwin as tw
from tiletwin._ops.op_call import read_call

from support import assert_same_bits

E4M3, F32 = ml_dtypes.float8_e4m3fn, np.float32
SCALINGS = ("tensor", "row", "block", "block_1d")


def spread_out(rows, columns, seed=0):
    """Rows of very different sizes, many far outside fp8's range."""
    draws = np.random.RandomState(seed)
    return (draws.standard_normal((rows, columns)) * np.exp2(draws.randint(-12, 12, (rows, 1)))).astype(F32)


def quantised(x, rows, columns, rule):
    """Tile by tile: the codes, and the scale that undoes each tile's."""
    codes, scales = np.empty(x.shape, E4M3), np.empty((-(-len(x) // rows), -(-x.shape[1] // columns)), F32)
    for i, j in np.ndindex(scales.shape):
        tile = np.s_[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
        peak = np.abs(x[tile]).max()
        if rule == "deepgemm":
            scales[i, j] = max(peak, F32(1e-4)) / F32(448)
            factor = F32(1) / scales[i, j]
        else:
            factor = F32(448 / max(float(peak), 1e-12))
            factor = F32(2 ** np.floor(np.log2(float(factor)))) if rule == "power_of_two" else factor
            scales[i, j] = F32(1) / factor
        codes[tile] = np.clip(x[tile] * factor, -448, 448)
    return codes, scales


@pytest.mark.parametrize(
    ("tile", "rule", "digest"),
    [
        # Recorded from torchao 0.18.0's tensor_to_scale and to_fp8_saturated,
        ((200, 300), "torchao", "f63472c1a2fd"),
        ((1, 300), "torchao", "dbcc72feac2b"),
        ((1, 300), "power_of_two", "586e0f58108a"),
        # and from per_token_cast_to_fp8 and per_block_cast_to_fp8 in DeepGEMM 54e2261, all on a CPU.
        ((1, 128), "deepgemm", "d44541f16ca0"),
        ((128, 128), "deepgemm", "64cd219284b4"),
    ],
)
def test_the_plain_quantiser_is_the_libraries(tile, rule, digest):
    codes, scales = quantised(spread_out(200, 300), *tile, rule)
    assert hashlib.sha256(codes.tobytes() + scales.tobytes()).hexdigest().startswith(digest)


def fma(x, y, z):
    """Rounding to odd in float64 first makes the second rounding the only one."""
    exact = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
    near = np.float64(exact)
    if near != exact and not near.view(np.int64) & 1:
        near = np.nextafter(near, np.inf if exact > near else -np.inf)
    return F32(near)


def expected(x, w, scaling, rule):
    def unit(a, b):
        return tw.matmul(a, b.T, device="h100:dtype=e4m3")

    depth = x.shape[1]
    tiles = {"tensor": (x.shape, w.shape), "row": ((1, depth),) * 2, "block": ((1, 128), (128, 128))}
    tiles = tiles.get(scaling, ((1, 128),) * 2)
    (a, scale_a), (b, scale_b) = (quantised(values, *tile, rule) for values, tile in zip((x, w), tiles, strict=True))
    if scaling == "tensor":
        return unit(a, b) * (scale_a * scale_b)
    if scaling == "row":
        return unit(a, b) * scale_a * scale_b.T
    total, scale_b = np.zeros((len(x), len(w)), F32), scale_b.repeat(tiles[1][0], 0)[: len(w)]
    for j in range(scale_a.shape[1]):
        k = slice(128 * j, 128 * j + 128)
        total = np.vectorize(fma)(unit(a[:, k], b[:, k]), np.outer(scale_a[:, j], scale_b[:, j]), total)
    return total


@pytest.mark.parametrize("rule", [None, "torchao", "power_of_two", "deepgemm"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_every_bit_of_a_ragged_product(scaling, rule):
    x, w = spread_out(3, 300, 1), spread_out(140, 300, 2)
    x[1], w[5, 128:256] = 0, 0
    wanted = expected(x, w, scaling, rule or ("deepgemm" if "block" in scaling else "torchao"))
    device = tw.device("h100", scaling=scaling, scale_rule=rule)
    assert_same_bits(tw.matmul(x, w.T, device=device), wanted)
    assert_same_bits(tw.matmul(x, tw.prepare(w.T, device)), wanted)
    bias = spread_out(1, 140, 3)[0]
    rounded = (wanted + bias).astype(ml_dtypes.bfloat16)
    assert_same_bits(tw.linear(x, w, bias, device=device, out_dtype="bf16"), rounded)
    assert_same_bits(tw.matmul(x, w.T, bias, device=device, out_dtype="bf16"), rounded)


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("chip", ["h100", "b200"])
def test_a_bias_follows_the_scales_in_a_layer_large_enough_for_the_filter(chip, scaling):
    x, w = tw.testing.random((70, 512), seed=1) * 900, tw.testing.random((128, 512), seed=2)
    bias, device = tw.testing.random((128,), seed=3) * 2e4, f"{chip}:scaling={scaling}"
    wanted = tw.linear(x, w, device=device) + bias
    assert_same_bits(tw.linear(x, w, bias, device=device, out_dtype="bf16"), wanted.astype(ml_dtypes.bfloat16))
    assert_same_bits(tw.linear(x, w, bias, device=device, activation="relu"), np.maximum(wanted, 0))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_shapes(scaling):
    device, a, b = f"h100:scaling={scaling}", spread_out(120, 150, 1), spread_out(70, 150, 2).T
    whole = tw.matmul(a, b, device=device)
    assert_same_bits(tw.matmul(a, tw.prepare(b, device)), whole)
    assert_same_bits(tw.matmul(a.reshape(4, 30, 150), b, device=device), whole.reshape(4, 30, 70))
    assert_same_bits(tw.matmul(a, np.stack([b, b]), device=device), np.stack([whole, whole]))
    assert_same_bits(tw.matmul(a[0], b[:, 0], device=device), tw.matmul(a[:1], b[:, :1], device=device)[0, 0])
    assert tw.matmul(a[:0], b, device=device).shape == (0, 70)
    assert tw.matmul(a, b[:, :0], device=device).shape == (120, 0)
    assert_same_bits(tw.matmul(a[:, :0], b[:0], device=device), np.zeros((120, 70)))
    np.testing.assert_allclose(tw.matmul(a, b, device=device, exact="all"), tw.reference.matmul(a, b), 1e-9)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_value_spoils_what_shares_its_scale(bad):
    a, b = spread_out(4, 64), spread_out(64, 8)
    a[2, 7] = bad
    assert np.isnan(tw.matmul(a, b, device="h100:scaling=tensor")).all()
    assert np.isnan(tw.matmul(a, b, device="h100:scaling=row")).all(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("op", ["matmul", "linear"])
def test_a_window_has_the_scales_of_the_whole(op, scaling):
    x, w = spread_out(40, 300, 1).reshape(2, 20, 300), spread_out(600, 300, 2)
    right = w if op == "linear" else w.reshape(2, 300, 300).mT
    call, asked = read_call(op, (x, right), f"h100:scaling={scaling}", {})
    device, window = call.resolve(asked), call.window([1], [3, 9], [17, 150, 299])
    wanted, part = window.of(call.run(device)), call.part(window)
    assert_same_bits(part.run(device), wanted)
    assert_same_bits(part.along_k(np.arange(300)).run(device), wanted)
    inner = part.window([0], [1], [20])
    assert_same_bits(part.part(inner).run(device), inner.of(wanted))
    sent = pickle.dumps(call.part(window))
    assert len(sent) < w.nbytes / 2
    assert_same_bits(pickle.loads(sent).run(device), wanted)


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("a100:scaling=row", "no fp8 instruction"),
        ("h100:dtype=bf16,scaling=row", "not bf16"),
        ("b200:dtype=mxfp8,scaling=row", "not mxfp8"),
        ("h100:scaling=column", "tensor"),
        ("h100:scale_rule=deepgemm", "needs scaling"),
        ("h100:scaling=row,accumulate=fp16", "accumulate=fp16"),
        ("h100:scaling=block,split_k=2", "split_k=2"),
        ("h100:scaling=row,preset=triton", "preset=triton"),
        ("wormhole:scaling=row", "scaling"),
    ],
)
def test_refusals(device, message):
    with pytest.raises(tw.TiletwinError, match=message):
        tw.device(device)


def test_only_linear_layers_are_scaled():
    x = spread_out(4, 64)[None]
    for call in (lambda **how: tw.softmax(x, **how), lambda **how: tw.attention(x, x, x, **how)):
        with pytest.raises(tw.NotModelledError, match="matmul and linear"):
            call(device="h100:scaling=row")


def test_each_chip_has_its_own_fp8_and_evidence():
    a = spread_out(4, 64)
    assert tw.resolve("matmul", a, a.T, device="mi300x:scaling=row").dtype == "e4m3fnuz"
    assert tw.resolve("matmul", a, a.T, device="b200:scaling=block").evidence.approximate
    evidence = tw.resolve("matmul", a, a.T, device="h100:scaling=block").evidence
    assert (evidence.basis, evidence.approximate) == ("document", False)


def test_an_overflow_points_to_scaling(cli):
    a, b = tw.testing.random((16, 256), seed=1) * 2000, tw.testing.random((256, 32), seed=2)
    found = tw.explain("matmul", a, b, device="h100:dtype=e4m3")
    assert found.remedy.scaling == "row"
    assert "overflows beyond 448" in found.summary
    assert [trial.device.scaling for trial in found.what_ifs] == ["tensor", "row", "block"]
    np.save("a.npy", a)
    np.save("b.npy", b)
    assert "scaling=row" in cli("run", "matmul", "a.npy", "b.npy", "--device", "h100:dtype=e4m3,saturate=true").out
    assert "warning" not in cli("run", "matmul", "a.npy", "b.npy", "--device", "h100:scaling=tensor").out
    assert "warning" not in cli("run", "linear", "b.npy", "b.npy", "--device", "h100:dtype=e4m3").out


@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_explain_traces_the_scales(scaling):
    a, b, device = spread_out(8, 300, 1), spread_out(140, 300, 2).T, f"h100:scaling={scaling}"
    found = tw.explain("matmul", a, b, device=device, element=(5, 133))
    assert found.trace[-1].value == tw.matmul(a, b, device=device)[5, 133]
    assert [step.k for step in found.trace if step.k] == [(k, min(k + 32, 300)) for k in range(0, 300, 32)]
    alone = {stage.name: stage.alone for stage in found.stages}
    assert 0 < alone["rescale"] < 2e-7 < 0.005 < alone["input.a"] < 0.1


def test_tune_scales_what_would_overflow():
    a, b = spread_out(32, 256, 1), tw.testing.random((256, 32), seed=2)
    found = tw.tune("matmul", a, b, device="h100:dtype=e4m3", gate="worst_row_error<0.15")
    assert found.best.scaling in ("row", "block")
    assert not any(option.passes for option in found.options if option.device.scaling in (None, "tensor"))


@pytest.mark.parametrize("made", ["scaling=tensor", "scaling=row,scale_rule=power_of_two", "scaling=block"])
def test_diagnose_finds_the_scaling(made):
    a, b = tw.testing.random((48, 256), seed=1), tw.testing.random((256, 160), seed=2) * spread_out(1, 160) * 2.0**-9
    dump = tw.matmul(a, b, device=f"h100:{made}")
    found = tw.diagnose("matmul", a, b, observed=dump, device="h100:dtype=e4m3,scaling=row")
    assert found.verdict == "other_settings"
    assert tw.device(f"h100:{made}").settings.items() <= found.device.settings.items()


@pytest.mark.slow
@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_diagnose_tells_rounding_from_a_fault(scaling):
    a, b = tw.testing.random((48, 512), seed=1) * 900, tw.testing.random((512, 160), seed=2)
    device, order = f"h100:scaling={scaling}", np.arange(512).reshape(4, 128)[::-1, ::-1].ravel()
    sound = tw.matmul(a[:, order], b[order], device=device)
    assert tw.diagnose("matmul", a, b, observed=sound, device=device).verdict == "rounding"
    lossy = tw.matmul(a[:, :384], b[:384], device=device)
    assert tw.diagnose("matmul", a, b, observed=lossy, device=device).fault.pattern == "K block lost"
