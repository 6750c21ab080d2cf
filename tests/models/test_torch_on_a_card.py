"""`emulate` with a chip alone: PyTorch's own kernels, flags and autocast."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models.test_torch import rand, same
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiletwin as tw

A100 = "a100:preset=pytorch"
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _seeded_with_default_flags():
    torch.manual_seed(0)
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.mkldnn.matmul.fp32_precision = "none"
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize(
    "allow",
    [
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
@pytest.mark.parametrize(
    ("card", "with_tf32"), [("rtx3090", 1025), ("rtx2080", 1024.5), ("mi300x", 1024), ("mi250", 1024.5)]
)
def test_each_flag_allows_tf32_for_mm_alone(allow, card, with_tf32):
    """NVIDIA's two are pytorch issue 53635."""
    x, one = torch.tensor([1024.5]), torch.ones(1, 1)
    with tw.torch.emulate(card):
        before = x @ one
        allow()
        assert [y.item() for y in (before, x @ one, x @ one[0], one @ x)] == [1024.5, with_tf32, 1024.5, 1024.5]


def test_cdist_in_tf32_on_an_mi300x():
    """jeffdaily/tf32_analysis."""
    torch.manual_seed(20)
    x, y = rand(1000, 10), rand(1000, 10)
    expected = torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist").float()
    torch.backends.cuda.matmul.allow_tf32 = True
    with tw.torch.emulate("mi300x") as run:
        actual = torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")
    assert (actual - expected).abs().max().item() == 0.005789041519165039
    assert {"sum", "sqrt"} <= set(run.report().approximate)


def test_convolutions_take_tf32_unless_cudnn_is_told_not_to():
    x, weight = torch.full((1, 1, 4), 1024.5), torch.ones(2, 1, 1)
    with tw.torch.emulate("a100") as run:
        usual = F.conv1d(x, weight)
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        assert (usual.max(), F.conv1d(x, weight).max()) == (1025, 1024.5)
    assert run.report().approximate == ["convolution"]


def test_fp16_accumulation():
    a, b = rand(8, 256, dtype=torch.float16), rand(256, 8, dtype=torch.float16)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    with tw.torch.emulate("a100"):
        y = a @ b
    same(y, tw.matmul(a, b, device="a100:accumulate=fp16"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_follows_cudas_lists(mode):
    layer, x = nn.Linear(64, 32), rand(4, 64)
    with mode(), tw.torch.emulate("a100"), torch.autocast("cuda"):
        y = layer(x)
        assert torch.is_autocast_enabled("cuda")
        wide = (
            y.softmax(-1),
            y.exp(),
            y.sum(),
            y**2,
            F.layer_norm(y, (32,)),
            F.rms_norm(y, (32,)),
            y[0] @ x[0, :32].half() + x,
        )
        narrow = y, F.gelu(y), y.mean(), y.sum(dtype=torch.float16), y.tanh()
        with torch.autocast(x.device.type, enabled=False):
            plain = layer(x)
    assert [{z.dtype for z in group} for group in ((*wide, plain), narrow)] == [{torch.float32}, {torch.float16}]
    same(y, tw.linear(x.half(), layer.weight.half(), layer.bias.half(), device=A100))
    assert not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))


def test_vector_ops_reach_atens_kernels():
    x, gamma = rand(3, 40, 200, dtype=BF16), rand(200, dtype=BF16)
    wide = x.float()
    with tw.torch.emulate("a100") as run:
        results = [
            *(
                x.softmax(1),
                wide.log_softmax(-1),
                F.layer_norm(x, (200,), gamma, gamma),
                F.rms_norm(x, (200,), gamma, 1e-5),
            ),
            *(x * 0.3, wide / 3, wide.add(wide, alpha=0.3), wide**3, F.gelu(wide), wide.cumsum(-1)),
            *(wide.mean(-1), wide.mT.sum(1), x.sum(-1, dtype=torch.float32), torch.arange(9) / 7),
        ]
    on = {"device": A100}
    expected = [
        *(tw.softmax(x, axis=1, **on), tw.log_softmax(wide, **on), tw.layer_norm(x, gamma, gamma, **on)),
        *(tw.rms_norm(x, gamma, eps=1e-5, **on), tw.mul(x, 0.3, **on), wide * np.float32(1 / 3)),
        *(tw.fma(wide, 0.3, wide, **on), wide * wide * wide, tw.gelu(wide, **on), tw.cumsum(wide, **on)),
        *(tw.mean(wide, axis=-1, **on), tw.sum(wide, axis=-1, **on), tw.sum(x, axis=-1, out_dtype="fp32", **on)),
        torch.arange(9.0) * np.float32(1 / 7),
    ]
    for actual, wanted in zip(results, expected, strict=True):
        same(actual, wanted.reshape(actual.shape))
    assert (run.report().approximate, run.report().rejected) == ([], {})


def test_arithmetic_that_stays_on_the_cpu_is_reported():
    x = rand(4, 8)
    with tw.torch.emulate("a100") as run:
        x.var(-1), torch.cat([x, x]).half(), x.argmax()
    assert list(run.report().rejected) == ["var"]


def test_sdpa_kernel_chooses_the_attention():
    q, k, v = rand(3, 1, 2, 70, 64, dtype=BF16)

    def attended(card, *backends):
        with tw.torch.emulate(card) as run, sdpa_kernel(list(backends)):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True), run.report().approximate

    flash, cudnn, math = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH
    for backend in (flash, math):
        y, approximate = attended("h100", backend)
        same(y, tw.attention(q, k, v, causal=True, device="h100:preset=pytorch", sdpa_kernel=[backend]))
        assert approximate == []
    assert attended("h100", flash, cudnn)[1] == attended("a100", SDPBackend.EFFICIENT_ATTENTION)[1] == ["attention"]
    with pytest.raises(tw.DeviceError, match="no kernel"):
        attended("v100", flash)


@pytest.mark.parametrize("is_fast", [False, True])
def test_scaled_mm_promotes_unless_it_is_told_to_be_fast(is_fast):
    a, b, bias = rand(16, 512).to(FP8), rand(32, 512).to(FP8).T, rand(32, dtype=BF16)
    rows, columns = rand(16, 1), rand(1, 32)
    with tw.torch.emulate("h100") as run:
        whole = torch._scaled_mm(a, b, rows[0], columns[0, :1], out_dtype=torch.float32, use_fast_accum=is_fast)
        by_row = torch._scaled_mm(a, b, rows, columns, bias, out_dtype=BF16, use_fast_accum=is_fast)
    sums = tw.matmul(a, b, device="h100", promote_every=None if is_fast else 128)
    same(whole, sums * (rows[0] * columns[0, 0]))
    same(by_row, (sums * rows * columns + bias).bfloat16())
    assert run.report().approximate == []


def test_scaled_mm_with_blocks_of_128():
    a, b = rand(128, 512).to(FP8), rand(256, 512).to(FP8).T
    rows, squares = rand(4, 128).T, rand(2, 4).T
    kinds = F.ScalingType
    with tw.torch.emulate("h100"):
        first = torch._scaled_mm(a, b, rows, squares, out_dtype=torch.float32)
        second = F.scaled_mm(
            a, b, rows, kinds.BlockWise1x128, squares, kinds.BlockWise128x128, output_dtype=torch.float32
        )
    expected = torch.zeros(128, 256)
    for block, (left, right) in enumerate(zip(a.split(128, 1), b.split(128), strict=True)):
        scales = rows[:, block, None] * squares[block].repeat_interleave(128)
        expected = (tw.matmul(left, right, device="h100").double() * scales + expected).float()
    same(first, expected)
    same(second, expected)


@pytest.mark.parametrize(("name", "scale_type"), [("mxfp8", torch.float8_e8m0fnu), ("nvfp4", FP8)])
def test_scaled_mm_with_swizzled_microscales(name, scale_type):
    a, b = rand(256, 256) * rand(256, 1).exp(), rand(128, 256) * rand(256).exp()

    def quantised(x):
        elements, scales = tw.quantize(x, name)
        swizzled = torch.empty(scales.numel())
        line, block = np.indices(scales.shape)
        tile = line // 128 * (scales.shape[1] // 4) + block // 4
        swizzled[tile * 512 + line % 32 * 16 + line % 128 // 32 * 4 + block % 4] = scales  # as cuBLAS's manual has it
        if name == "mxfp8":
            return elements.to(FP8), swizzled.to(scale_type)
        codes = torch.from_numpy(elements.numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
        return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2), swizzled.to(scale_type)

    (left, scale_a), (right, scale_b) = quantised(a), quantised(b)
    with tw.torch.emulate("b200"):
        y = torch._scaled_mm(left, right.T, scale_a, scale_b, out_dtype=torch.float32)
    same(y, tw.matmul(a, b.T, device="b200", dtype=name))


def test_a_schedule_that_diagnose_found_is_kept_for_emulate(cli):
    layer, x = nn.Linear(512, 32, bias=False, dtype=torch.float16), rand(20, 512, dtype=torch.float16)
    dump = tw.linear(x, layer.weight, device="v100:out_dtype=fp16,split_k=2,split_merge=running")
    np.savez("call.npz", x=x, w=layer.weight.detach(), y=dump)
    arguments = ["call.npz:x", "call.npz:w", "--observed", "call.npz:y", "--device", "v100:preset=pytorch"]
    assert cli("diagnose", "linear", *arguments, "--keep", "found.toml").status == 0
    tw.keep_schedule("found.toml", "linear", x[:1], layer.weight, device="v100:instruction=fma,k_lanes=4")
    with tw.torch.emulate("v100", schedules="found.toml") as run:
        results = layer(x), layer(x[:1])
        assert run.report().assumed == []
        layer(x[:2])
    same(results[0], dump)
    same(results[1], tw.linear(x[:1], layer.weight, device="v100:instruction=fma,k_lanes=4,out_dtype=fp16"))
    assert run.report().assumed == ["cuBLAS takes K in order, with no split, for fp16 2x512x32"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version = 2", "Upgrade"),
        ("[[schedule]]\ndevice = 'a100'\nm = 1", "schedule 1: It lacks dtype, k, n"),
        ("[[schedule]]\ndevice = 'a100'\ndtype = 'bf16'\nm = 1\nk = 2\nn = 3\nsplitk = 2", "split_k"),
        ("[[mode]]", "not a file of schedules"),
        ("= 3", "not valid TOML"),
    ],
)
def test_a_bad_file_of_schedules_is_refused_and_kept(tmp_path, text, message):
    (path := tmp_path / "found.toml").write_text(text)
    with pytest.raises(tw.InputError, match=message):
        tw.torch.emulate("a100", schedules=path)
    with pytest.raises(tw.InputError, match=message):
        tw.keep_schedule(path, "matmul", rand(2, 8), rand(8, 2), device="a100")
    assert path.read_text() == text


def test_a_tensix_chip_alone_means_ttnn():
    layer, x = nn.Linear(96, 40, dtype=BF16), rand(5, 96, dtype=BF16)
    with tw.torch.emulate("n150"):
        results = layer(x), x.softmax(-1), x * 0.3, x.mean(-1)
    on = {"device": "n150:preset=ttnn"}
    expected = tw.linear(x, layer.weight, layer.bias, **on), tw.softmax(x, **on), tw.mul(x, 0.3, **on), tw.mean(x, **on)
    for actual, wanted in zip(results, expected, strict=True):
        same(actual, wanted.reshape(actual.shape))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_narrow_layer_norm_sums_its_gradients_in_float32(dtype):
    norm, (x, grad) = nn.LayerNorm(8, dtype=dtype), torch.randn(2, 999, 8).to(dtype)
    with tw.torch.emulate("a100") as run:
        norm(x).backward(grad)
    torch.testing.assert_close(norm.bias.grad, grad.double().sum(0).to(dtype))
    assert "native_layer_norm_backward" in run.report().rejected
