"""Radeons, TPUs, Trainium, x86, Arm and Apple: outside vectors, published cases, and what is refused."""

import json

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._formats.catalogue import UNIT_FORMATS, find_format

from support import SHARED, assert_same_bits, floats, shared

FOLDER = "conformance/more-chips"
INDEX = SHARED / FOLDER / "index.json"
QUARTERS_SWAPPED = np.r_[0:4, 8:12, 4:8, 12:16]


def vectors(file):
    data = np.load(shared(f"{FOLDER}/{file}"))
    return [data[key].view(find_format(data[f"{key}_format"], UNIT_FORMATS).storage) for key in "abcd"]


def dots(a, b, c, device):
    return tw.matmul(a[:, None, :], b[:, :, None], c[:, None, None], device)[:, 0, 0]


@pytest.mark.parametrize(("file", "device"), json.loads(INDEX.read_text()).items() if INDEX.exists() else [("x", "")])
def test_vectors(file, device):
    a, b, c, d = vectors(file)
    assert_same_bits(dots(a, b, c, device), d, lambda row: (a[row], b[row], c[row]))


@pytest.mark.parametrize(("dtype", "natural", "swapped"), [("fp16", 64, 32), ("bf16", 64, 32), ("e4m3", 32, 64)])
def test_rdna4_order_follows_the_wave_size(dtype, natural, swapped):
    a, b, c, d = vectors(f"rdna4-wmma-{dtype}.npz")
    assert_same_bits(dots(a, b, c, f"rdna4:dtype={dtype},wave_size={natural}"), d)
    other = f"rdna4:dtype={dtype},wave_size={swapped}"
    assert_same_bits(dots(a[:, QUARTERS_SWAPPED], b[:, QUARTERS_SWAPPED], c, other), d)
    assert not np.array_equal(dots(a, b, c, other), d, equal_nan=True)


@pytest.mark.parametrize("instruction", ["bfdot", "bfmopa"])
def test_arms_bf16_instructions_agree(instruction):
    a, b, c, d = vectors("arm-bfmmla.npz")
    assert_same_bits(dots(a, b, c, f"arm:instruction={instruction}"), d)


@pytest.mark.parametrize("device", ["tpu-v5e", "tpu-v6e"])
def test_tpu_case_from_jax_issue_9973(device):
    a, b = np.float32([[[0.3744, 0.1656], [0.4707, 0.1663]], [[0.3946, 0.1186], [0.1569, 0.3145]]])
    printed = np.float32([[0.17405128, 0.09669876], [0.21180916, 0.10805416]])
    assert_same_bits(tw.matmul(a, b, device=device), printed)


def test_dual_schedule_adds_two_tiles_first():
    a, b = tw.testing.random((8, 512), seed=1), tw.testing.random((512, 8), seed=2)
    tiles = [tw.matmul(a[:, k : k + 128], b[k : k + 128], device="tpu-v5e") for k in range(0, 512, 128)]
    assert_same_bits(tw.matmul(a, b, device="tpu-v6e:schedule=dual"), (tiles[0] + tiles[1]) + (tiles[2] + tiles[3]))


@pytest.mark.parametrize(("device", "expected"), [("rdna3", [floats(0x425C0001)[0], 2**-23]), ("rdna4", [55, 0])])
def test_small_integers_on_radeons(device, expected):
    cases = [([3, 8], [8, 4], -1), ([1, 1], [1, 1], -2)]
    assert_same_bits([tw.matmul(*case, f"{device}:dtype=fp16") for case in cases], expected)


def test_the_sign_of_a_zero_counts_on_rdna3():
    """An odd K is padded with +0, which opposes a negative c."""
    short, plus, minus = (tw.matmul(a, [1] * len(a), -2, "rdna3:dtype=fp16") for a in ([2], [2, 0.0], [2, -0.0]))
    assert_same_bits([short, plus, minus], [2**-22, 2**-22, 2**-23])


@pytest.mark.parametrize("device", ["tpu-v5e", "tpu-v6e", "trainium3"])
@pytest.mark.parametrize(("a", "c"), [([1, np.inf], 0), ([np.nan, 1], 0), ([3.4e38, 1], 0), ([1, 1], 1)])
def test_input_that_the_evidence_does_not_cover(device, a, c):
    with pytest.raises(tw.NotModelledError, match="finite operands and c = 0"):
        tw.matmul(np.float32(a), np.ones(2), c, device)


def test_v6e_needs_its_schedule_for_a_long_k():
    with pytest.raises(tw.NotModelledError, match="schedule=wide or schedule=dual"):
        tw.matmul(np.ones(129), np.ones(129), device="tpu-v6e")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("AMD Instinct MI355X", "CDNA4"),
        ("gfx950", "CDNA4"),
        ("cdna4:dtype=bf16", "CDNA4"),
        ("xe", "DPAS"),
        ("Intel(R) Arc(TM) A770 Graphics", "DPAS"),
        ("Intel(R) Data Center GPU Max 1550", "DPAS"),
        ("apple-gpu", "Apple's GPU"),
        ("Apple M3 Max", "Apple's GPU"),
        ("TPU v4", "TPUs"),
        ("trainium2", "trainium3"),
        ("a100:instruction=mma.sp", "2:4"),
        ("h100:instruction=wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16", "2:4"),
    ],
)
def test_no_rule_is_refused_by_name(text, reason):
    with pytest.raises(tw.NotModelledError, match=f"{reason}.*tiletwin probe"):
        tw.device(text)


@pytest.mark.parametrize(
    "text",
    [
        "h100:wave_size=32",
        "rdna4:wave_size=16",
        "rdna3:dtype=bf16,clamp=true",
        "tpu-v5e:schedule=wide",
        "graviton3:ebf16=true",
        "apple-m1-amx:dtype=bf16",
        "sapphire-rapids:dtype=fp16",
        "cooper-lake:instruction=amx",
    ],
)
def test_what_a_product_lacks(text):
    with pytest.raises(tw.NotModelledError, match="has no"):
        tw.device(text)


@pytest.mark.parametrize(
    ("text", "basis"),
    [
        ("mi300x:dtype=bf16", "silicon"),
        ("rdna3:dtype=fp16", "silicon"),
        ("rdna3.5:dtype=fp16", "simulator"),
        ("rdna4:dtype=e4m3/e5m2", "simulator"),
        ("h100:dtype=e4m3/e5m2", "simulator"),
        ("h100:dtype=e4m3/e5m2,instruction=mma.sync", "document"),
        ("b300:dtype=e4m3,instruction=mma.sync", "document"),
        *((name, "simulator") for name in ("tpu-v5e", "trainium3", "x86", "arm", "apple-amx")),
    ],
)
def test_evidence(text, basis):
    assert tw.device(text).evidence.basis == basis


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("rdna4:instruction=v_wmma_f32_16x16x16_fp8_bf8", "dtype=e4m3/e5m2,accumulate=fp32,instruction=wmma.k16"),
        ("rdna3:instruction=v_dot2_f32_bf16", "dtype=bf16,accumulate=fp32,instruction=dot2"),
        ("x86:instruction=tdpfp16ps", "dtype=fp16,instruction=amx"),
        (
            "a100:instruction=mma.sync.aligned.m16n8k32.row.col.satfinite.s32.u8.s8.s32",
            "dtype=uint8/int8,accumulate=int32,instruction=mma.sync.k32,clamp=true",
        ),
    ],
)
def test_mnemonics(text, settings):
    assert tw.device(text) == tw.device(f"{text.partition(':')[0]}:{settings}")


@pytest.mark.parametrize(
    ("device", "other"),
    [
        ("rdna4:dtype=bf16", "wave_size=32"),
        ("arm:dtype=bf16", "ebf16=true"),
        ("tpu-v6e:schedule=dual", "schedule=wide"),
    ],
)
def test_the_tools_work_on_them(device, other):
    a, b = np.random.default_rng(0).standard_normal((2, 32, 256), np.float32)
    call = ("matmul", a, b.T)
    found = tw.diagnose(
        *call, observed=tw.matmul(a, b.T, device=tw.device(device, **dict([other.split("=")]))), device=device
    )
    assert (found.verdict, other in str(found.device)) == ("other_settings", True)
    assert tw.explain(*call, device=device).stages[0].name.startswith("input")
    tuned = tw.tune(*call, device=device, gate="pcc>0.99")
    assert tuned.best.dtype == "bf16"
    assert ("torch.backends.cuda" in tuned.code) == device.startswith("rdna")
    assert tw.verify(device).mismatches == 0


@pytest.mark.parametrize("spread", [0, 4])
def test_rdna4_fp16_sums_beside_ties(spread):
    """The kernel estimates most of these sums. A NaN beside them sends the same sums through its general form."""
    rng = np.random.default_rng(spread)
    a, b = rng.standard_normal((2, 256, 256)) * np.exp2(rng.integers(-spread, 1, (2, 256, 256)))
    spoilt, device = b.copy(), "rdna4:dtype=fp16,accumulate=fp16"
    spoilt[:, ::32] = np.nan
    kept = np.arange(256) % 32 > 0
    assert_same_bits(tw.matmul(a, b, device=device)[:, kept], tw.matmul(a, spoilt, device=device)[:, kept])
