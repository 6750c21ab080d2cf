"""PyTorch's vector ops and attention on NVIDIA's cards, through the public calls."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tiletwin as tw
from tiletwin._families.matrix.kernels.flash import attend
from tiletwin._ops.execution import Execution
from tiletwin._ops.stages import observing
from tiletwin._units.cuda import maths, orders
from tiletwin._units.cuda.folds import fold

from support import assert_same_bits, assert_same_words, shared

A100 = "a100:preset=pytorch"
BF16 = ml_dtypes.bfloat16


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 1.5, shape).astype(dtype)


def settings(op, *shapes, device=A100, dtype=np.float32, **options):
    return tw.resolve(op, *(np.broadcast_to(dtype(0), shape) for shape in shapes), device=device, **options)


@pytest.fixture(scope="module")
def aten():
    return np.load(shared("conformance/cuda/aten_kernels.npz"))


@pytest.mark.parametrize("case", ["softmax_200", "log_softmax_200", "softmax_3000", "softmax_12301"])
def test_softmax_vectors(aten, case):
    assert_same_words(getattr(tw, case.rpartition("_")[0])(aten[f"{case}_x"], device=A100), aten[f"{case}_y"])


@pytest.mark.parametrize("width", [100, 768, 2560])
def test_norm_vectors(aten, width):
    x, gamma, beta, layer, rms = (aten[f"norm_{width}_{key}"] for key in ("x", "gamma", "beta", "layer", "rms"))
    assert_same_words(tw.layer_norm(x, gamma, beta, device=A100), layer)
    assert_same_words(tw.rms_norm(x, gamma, device=A100), rms)


def flash_case(case):
    data = np.load(shared("conformance/cuda/flash_kernels.npz"))
    return *(data[f"{case}_{key}"].view(BF16) for key in ("q", "k", "v", "out")), data[f"{case}_lse"]


def attended(q, k, v, causal, device=A100, **more):
    return attend(Execution(tw.resolve("attention", q, k, v, causal=causal, device=device, **more), 1), q, k, v, causal)


@pytest.mark.parametrize(("case", "more"), [("causal64", {}), ("causal128", {"key_splits": 1}), ("split64", {})])
def test_flash_vectors(case, more):
    q, k, v, out, logsumexp = flash_case(case)
    assert_same_bits(tw.attention(q, k, v, causal="causal" in case, device=A100, **more), out)
    assert_same_words(attended(q, k, v, "causal" in case, **more).logsumexp, logsumexp)


def test_the_package_fuses_what_pytorch_rounds_twice():
    """The counts are those of the model that made the vectors."""
    outputs = sums = 0
    for case in ("causal64", "causal128"):
        q, k, v, out, logsumexp = flash_case(case)
        fused = attended(q, k, v, True, "a100:preset=flash-attn", key_splits=1)
        outputs, sums = outputs + (fused.result != out).sum(), sums + (fused.logsumexp != logsumexp).sum()
    assert sums == 46
    assert 0 < outputs < 10


@pytest.mark.parametrize(
    ("device", "q", "k", "causal", "block", "splits"),
    [
        ("a100", (1, 1, 150, 128), (1, 1, 150, 128), True, 128, 2),
        ("a100", (1, 1, 4, 64), (1, 1, 700, 64), False, 256, 3),
        ("a100", (8, 32, 512, 64), (8, 8, 512, 64), True, 128, 1),
        ("a100", (3, 32, 1, 128), (3, 32, 8192, 128), False, 128, 2),
        ("a100", (3, 32, 1, 128), (3, 8, 8192, 128), False, 128, 7),
        ("rtx4090", (8, 32, 512, 128), (8, 32, 512, 128), False, 32, 1),
        ("rtx4090", (8, 32, 512, 128), (8, 32, 512, 128), True, 64, 1),
    ],
)
def test_flash_launches(device, q, k, causal, block, splits):
    chosen = settings("attention", q, k, k, causal=causal, device=f"{device}:preset=pytorch", dtype=BF16)
    assert (chosen.kernel, chosen.key_block, chosen.key_splits) == ("flash", block, splits)
    assert not chosen.evidence.approximate


def test_pytorchs_choice_of_backend():
    def chosen(device, *more, heads=4, dtype=BF16, **options):
        shapes = (1, 4, 64, 64), (1, heads, 64, 64), (1, heads, 64, 64)
        return settings("attention", *shapes, *more, device=f"{device}:preset=pytorch", dtype=dtype, **options)

    for found, name in [
        (chosen("h100"), "cuDNN"),
        (chosen("a100", (64, 64)), "memory-efficient"),
        (chosen("a100", sdpa_kernel="cudnn+flash", sdpa_priority=True), "cuDNN"),
        (chosen("a100", dtype=np.float32), "memory-efficient"),
        (chosen("mi300x"), "mi300x"),
        (chosen("a100", scale=-1), "not positive"),
    ]:
        assert found.evidence.approximate
        assert name in str(found.evidence)
    flash = chosen("h100", sdpa_kernel="FLASH_ATTENTION")
    assert (flash.kernel, flash.instruction, flash.evidence.approximate) == ("flash", "mma.sync", False)
    assert chosen("a100", sdpa_kernel="cudnn+flash").evidence.approximate is False
    assert chosen("a100", heads=2, dtype=np.float32).kernel == "math"
    with pytest.raises(tw.DeviceError, match="flash takes no mask"):
        chosen("a100", (64, 64), sdpa_kernel="flash")


@pytest.mark.parametrize(
    "device", [A100, "a100:preset=flash-attn", f"{A100},sdpa_kernel=math", "mi300x:preset=pytorch"]
)
@pytest.mark.parametrize(("queries", "keys", "size", "causal"), [(300, 300, 40, True), (1, 2500, 72, False)])
def test_attention_is_near_its_definition(device, queries, keys, size, causal):
    q, k, v = normal(2, 4, queries, size, dtype=BF16), *normal(2, 2, 2, keys, size, dtype=BF16)
    expected = tw.reference.attention(q, k, v, causal=causal)
    result = tw.attention(q, k, v, causal=causal, device=device, threads=2)
    assert abs(result - expected).max() < 2**-7 * abs(expected).max()
    assert_same_words(tw.attention(q, k, v, causal=causal, device=device, threads=1), result)


@pytest.mark.parametrize("heads", [2, 1], ids=["memory-efficient", "math"])
def test_float32_attention_keeps_float32s_precision(heads):
    q, k, v = normal(2, 150, 24), *normal(2, heads, 150, 24)
    expected = tw.reference.attention(q, k, v, causal=True)
    tw.testing.assert_matches(expected, tw.attention(q, k, v, causal=True, device=A100), "relative_l2<2e-6")


def test_exact_stages_give_the_definition():
    q, k, v = normal(3, 1, 300, 32)
    result = tw.attention(q, k, v, causal=True, device=f"{A100},dtype=bf16,exact=all")
    np.testing.assert_allclose(result, tw.reference.attention(q, k, v, causal=True), atol=1e-12)
    for op in ("softmax", "log_softmax", "layer_norm", "rms_norm", "mean", "cumsum", "gelu"):
        for x in (q[0], q[0, :, :31]):
            result = getattr(tw, op)(x, device=f"{A100},dtype=bf16,exact=all")
            np.testing.assert_allclose(result, getattr(tw.reference, op)(x), atol=1e-12)


def test_grouped_heads_and_masks_equal_the_plain_call():
    q, k, v = normal(4, 70, 64, dtype=BF16), *normal(2, 2, 70, 64, dtype=BF16)
    grouped = tw.attention(q, k, v, causal=True, device=A100)
    assert_same_words(tw.attention(q, k.repeat(2, 0), v.repeat(2, 0), causal=True, device=A100), grouped)
    seen = np.tri(70, dtype=bool)
    for mask in (seen, np.where(seen, 0, -np.inf)):
        assert_same_words(
            tw.attention(q, k, v, mask, device=f"{A100},kernel=flash,key_block=128,key_splits=1"), grouped
        )
    assert not tw.attention(q, k, v, seen & False, device="a100:preset=flash-attn").any()


@pytest.mark.parametrize(("device", "dtype"), [(A100, BF16), ("a100:preset=flash-attn", np.float16)])
@pytest.mark.parametrize("spoiler", [0, np.inf, np.nan])
def test_attention_in_one_pass_equals_its_stages(device, dtype, spoiler):
    """A run that is watched takes each stage apart, in the card's own tiles."""
    q, k, v = normal(4, 200, 40, dtype=dtype) * dtype(4), *normal(2, 2, 200, 40, dtype=dtype)
    q[0, 7, 3] = k[0, 150, 1] = v[1, 100, 2] = spoiler
    with observing(lambda *_: None):
        expected = attended(q, k, v, True, device, key_splits=1)
    for found, staged in zip(attended(q, k, v, True, device, key_splits=1), expected, strict=True):
        assert_same_bits(found, staged)
    assert np.isfinite(expected.result).mean() > 0.8


@pytest.mark.parametrize("setting", ["split_k=2", "promote_every=32", "k_lanes=2"])
def test_flash_does_not_ignore_a_schedule(setting):
    q = normal(1, 40, 64, dtype=BF16)
    with pytest.raises(tw.NotModelledError, match=f"takes no {setting.partition('=')[0]}"):
        tw.attention(q, q, q, device=f"a100:kernel=flash,key_block=128,key_splits=1,{setting}")
    for preset in ("pytorch", "flash-attn"):
        chosen = tw.resolve("attention", q, q, q, device=f"a100:preset={preset},{setting}")
        assert chosen.evidence.approximate
        assert setting.partition("=")[0] in str(chosen.evidence)
    assert tw.resolve("attention", q, q, q, device=f"{A100},split_k=1").kernel == "flash"


def test_attention_holds_no_square_of_scores():
    q = normal(1, 3072, 16, dtype=BF16)
    tw.attention(q[:, :300], q, q, device=A100)
    tracemalloc.start()
    tw.attention(q, q, q, causal=True, device=A100, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3072**2 // 2


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "threads", "vector"),
    [
        ((1, 576), -1, np.float32, "128", 4),
        ((5, 576), -1, np.float32, "128", 4),
        ((8, 576), -1, np.float32, "64", 4),
        ((40, 576), -1, BF16, "32", 8),
        ((40, 100), -1, np.float32, "32", 1),
        ((40, 8192), -1, np.float32, "32x16", 4),
        ((2**20,), 0, np.float32, "512x1x128", 4),
        ((10, 512), 0, np.float32, "1", 1),
        ((4096, 512), 0, np.float32, "1x4x64", 1),
        ((64, 3, 64), (0, 2), np.float32, "256", 1),
    ],
)
def test_sum_launches(shape, axis, dtype, threads, vector):
    """Worked out by following PyTorch's setReduceConfig."""
    chosen = settings("sum", shape, axis=axis, dtype=dtype)
    assert (chosen.row_threads, chosen.row_vector) == (threads, vector)


def test_each_row_of_a_mean_has_its_own_misalignment():
    x = normal(20, 333)
    totals = [fold("sum", row[None], orders.reduction(333, 4, 333 * i % 4, 32, 1, 1)).item() for i, row in enumerate(x)]
    assert_same_words(tw.mean(x, device=A100), np.float32(totals) * (1 / np.float32(333)))


@pytest.mark.parametrize("width", [20, 21])
def test_layer_norm_without_gamma(width):
    """In PyTorch's machine code, the product is fused with beta except in the first place of a vector."""
    x, beta = normal(50, width), normal(width)
    order = orders.by_warps(width, *((512,) if width % 4 else (128, 4, True)))
    mean, spread, _ = fold("divided_moments" if width % 4 else "moments", x, order)[0, ..., None]
    factor = maths.evaluate("rsqrt", spread / width + 1e-5)
    fused = ((x - mean).astype(np.float64) * factor + beta).astype(np.float32)
    is_unfused = (np.arange(width) % 4 == 0) & (width % 4 == 0)
    assert_same_words(
        tw.layer_norm(x, None, beta, device=A100), np.where(is_unfused, (x - mean) * factor + beta, fused)
    )


def test_every_fp16_value_is_read_as_it_is():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_same_bits(tw.mul(x, 1, device=A100), x)


def test_a_masked_infinity_spoils_the_whole_block_of_keys():
    q, k, v = normal(3, 1, 256, 32, dtype=BF16)
    v[0, 200, 0] = np.inf
    assert np.isnan(tw.attention(q, k, v, causal=True, device=f"{A100},key_block=256")[0, :200, 0]).all()
    assert np.isfinite(tw.attention(q, k, v, causal=True, device=A100)[0, :128]).all()


def test_softmax_over_another_axis():
    x = normal(2, 100, 65)
    powers = maths.evaluate("exp", x - x.max(1, keepdims=True))
    assert_same_words(tw.softmax(x, axis=1, device=A100), powers / np.add.accumulate(powers, 1)[:, -1:])
    assert settings("softmax", (2, 100, 24), axis=1).row_threads == "32"


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
def test_cumsum(dtype):
    x = normal(300, 70, dtype=dtype)

    def scanned(row):
        sums, carried = [], dtype(0)
        for start in range(0, 70, 32):
            held = [*row[start : start + 32], *[dtype(0)] * 32]
            held[0] += carried
            for level in range(5):
                for thread in range(16):
                    first = thread >> level << level + 1 | 1 << level
                    held[first + thread % 2**level] += held[first - 1]
            sums, carried = sums + held[:32], held[31]
        return sums[:70]

    assert_same_bits(tw.cumsum(x, device=A100)[:3], np.array([scanned(row) for row in x[:3]]))
    assert_same_bits(tw.cumsum(x, axis=0, device=A100)[-1], sum(x, dtype(0)))
    assert settings("cumsum", (70,)).evidence.approximate


def test_numbers_stay_float32_but_in_pow():
    x = normal(1000, dtype=BF16)
    wide = x.astype(np.float32)
    assert_same_bits(tw.mul(x, 0.1, device=A100), (wide * np.float32(0.1)).astype(BF16))
    assert_same_bits(tw.div(wide, 3, device=A100), wide * (1 / np.float32(3)))
    assert_same_bits(tw.div(wide, wide * 0 + 3, device=A100), wide / 3)
    assert_same_bits(tw.div(3, x, device=A100), ((1 / wide).astype(BF16) * np.float32(3)).astype(BF16))
    assert_same_bits(tw.relu(np.float32([-0.0, -1, np.nan, 2]), device=A100), [0, 0, np.nan, 2])
    assert_same_bits(tw.pow(x, 3, device=A100), x * x * x)
    assert_same_bits(tw.pow(wide, -0.5, device=A100), maths.evaluate("rsqrt", wide))
    assert_same_bits(tw.pow(1.3, x, device=A100), maths.evaluate("pow", np.float32([BF16(1.3)]), wide).astype(BF16))


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("other", [(2, 3, 700, 67), (67,), (2, 1, 700, 1)])
def test_large_operands_broadcast_from_any_layout(dtype, other):
    a, b = normal(2, 700, 3, 67, dtype=dtype).swapaxes(1, 2), normal(*other, dtype=dtype, seed=1)[..., ::-1]
    a[0, 0, 0, :3] = np.inf, np.nan, -0.0
    expected = (a.astype(np.float32) * b.astype(np.float32)).astype(dtype)
    assert_same_bits(tw.mul(a, b, device=A100, threads=2), expected)


def test_nan_is_the_cards_and_inputs_are_untouched():
    x = np.float32([[np.nan, 1], [-np.inf, -np.inf]])
    before = x.copy()
    assert (tw.softmax(x, device=A100).view(np.uint32) == 0x7FFFFFFF).all()
    assert tw.pow(x, 1, device=A100).view(np.uint32)[0, 0] == 0x7FFFFFFF
    assert_same_words(x, before)


def test_what_is_not_modelled_is_labelled():
    assert not settings("gelu", (4,)).evidence.approximate
    assert settings("gelu", (4,), device="mi300x:preset=pytorch").evidence.approximate
    assert settings("gelu", (4,), dtype=np.float64).evidence.approximate
    assert settings("mean", (4099, 4105)).evidence.approximate
    assert settings("rms_norm", (4,), beta=np.ones(4)).evidence.approximate
    assert settings("softmax", (4,), scale=2).evidence.approximate
    assert settings("l2_norm", (4,)).evidence.approximate
    assert "108 SMs" in str(settings("sum", (2**22,), device="ampere:preset=pytorch").evidence)


@pytest.mark.parametrize("op", ["softmax", "sum", "layer_norm"])
def test_explain_follows_a_misaligned_row(op):
    x = normal(7, 9219)
    result = getattr(tw, op)(x, device=A100)
    for row in range(7):
        element = (row, 5)[: result.ndim]
        explained = tw.explain(op, x, device=A100, element=element)
        assert explained.trace[-1].value == result[element]


def test_explain_blames_the_weights_of_attention():
    q, k, v = normal(3, 1, 2, 130, 32, dtype=BF16)
    explained = tw.explain("attention", q, k, v, device=f"{A100},out_dtype=fp32")
    assert explained.stages[0].name == "spill.weights"


def test_diagnose_finds_the_launch():
    q, k, v = normal(1, 2, 8, 64, dtype=BF16), *normal(2, 1, 2, 1500, 64, dtype=BF16)
    dump = tw.attention(q, k, v, device=f"{A100},key_splits=2")
    found = tw.diagnose("attention", q, k, v, observed=dump, device=A100)
    assert found.device.key_splits == 2
    x = normal(64, 576)
    found = tw.diagnose("mean", x[:2], observed=tw.mean(x, device=A100)[:2], device="a100")
    assert found.device.row_threads == "32"


@pytest.mark.parametrize(
    ("op", "shapes", "device"),
    [("cumsum", [(4, 40)], "a100"), ("attention", [(1, 2, 9, 8)] * 3, "h100:sdpa_kernel=flash+math")],
)
def test_tune_scores_the_call_that_it_prints(op, shapes, device):
    torch = pytest.importorskip("torch")
    operands = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    tuned = tw.tune(op, *operands, device=device, gate="relative_l2<0.02")
    assert tuned.best.preset == "pytorch"
    assert not tuned.best.evidence.approximate
    names = dict(zip("qkv" if op == "attention" else "x", map(torch.from_numpy, operands), strict=True), torch=torch)
    exec(tuned.code, names)
    tw.testing.assert_matches(getattr(tw.reference, op)(*operands), names["y"], "relative_l2<0.02")


@pytest.mark.parametrize(("seen", "verdict"), [(64, "rounding"), (63, "fault")])
def test_diagnose_allows_for_another_attention_kernel(seen, verdict):
    torch = pytest.importorskip("torch")
    q, k, v = torch.from_numpy(normal(3, 1, 2, 64, 64)).bfloat16()
    dump = torch.nn.functional.scaled_dot_product_attention(q, k[:, :, :seen], v[:, :, :seen])
    assert tw.diagnose("attention", q, k, v, observed=dump, device="h100:preset=pytorch").verdict == verdict
