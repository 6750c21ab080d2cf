"""The PyTorch mode. Bits are held against tiletwin's own ops, and meanings against PyTorch's float64."""

import shlex
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tiletwin as tw

from support import assert_same_bits

H100, N150 = "h100:dtype=bf16", "n150:dtype=bf16"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype)


def same(actual, expected):
    __tracebackhide__ = True
    assert_same_bits(actual.detach().double(), expected.detach().double())


@pytest.mark.parametrize(
    "device", [H100, "a100:dtype=tf32", "mi300x:dtype=fp16", "p150:dtype=bf16/bfp8_b,math_fidelity=HiFi2"]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_products_have_the_devices_bits(device, mode):
    a, b, layer = rand(3, 5, 70), rand(3, 70, 9), nn.Linear(70, 33, bias=False)
    with mode(), tw.torch.emulate(device) as run:
        results = a[0] @ b[0], a @ b, layer(a), torch.einsum("bik,bkj->bij", a, b), a[0] @ a[1, 0]
    pairs = (a[0], b[0]), (a, b), (a, layer.weight.T), (a, b), (a[0], a[1, 0])
    for result, pair in zip(results, pairs, strict=True):
        same(result, tw.matmul(*pair, device=device))
    assert run.ops["device"] == {"mm": 2, "bmm": 2, "mv": 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_results_keep_their_dtype_and_the_bias_follows_the_sum(dtype):
    layer, x = nn.Linear(96, 8, dtype=dtype), rand(4, 96, dtype=dtype)
    with tw.torch.emulate("h100:saturate=false") as run:
        y = layer(x)
    assert (y.dtype, run.ops["device"]) == (dtype, {"addmm": 1})
    same(y, (tw.matmul(x, layer.weight.T, device="h100") + layer.bias).to(dtype))


def test_results_go_where_they_are_asked_for():
    a, b, out = rand(4, 40), rand(40, 8), torch.empty(0)
    with tw.torch.emulate(H100):
        assert torch.mm(a, b, out=out) is out
    same(out, tw.matmul(a, b, device=H100))


def test_autocast_chooses_the_format():
    layer, x = nn.Linear(96, 8, bias=False), rand(4, 96)
    with torch.autocast("cpu", torch.bfloat16), tw.torch.emulate("h100"):
        y = layer(x)
    same(y, tw.matmul(x, layer.weight.T, device=H100).bfloat16())


def attention(*shapes, **options):
    return lambda *x: F.scaled_dot_product_attention(*x, **options), *shapes


def convolution(function, *shapes, **options):
    return lambda *x: function(*x, **options), *shapes


HEADS = (2, 4, 6, 8)
MASK = torch.tensor([[True] * 6, [False] * 6, *[[True, False] * 3] * 4])
MATRIX_CASES = {
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.3, alpha=-2), (5,), (4, 7), (7, 5)),
    "addmm in place": (lambda c, a, b: c.clone().addmm_(a, b), (4, 5), (4, 7), (7, 5)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0), (4, 5), (2, 4, 7), (2, 7, 5)),
    "addbmm": (torch.addbmm, (4, 5), (2, 4, 7), (2, 7, 5)),
    "addmv": (torch.addmv, (4,), (4, 7), (7,)),
    "dot": (torch.dot, (7,), (7,)),
    "attention": attention(HEADS, HEADS, HEADS),
    "causal attention": attention(HEADS, (2, 4, 9, 8), (2, 4, 9, 8), is_causal=True, scale=0.2),
    "masked attention": attention(HEADS, HEADS, HEADS, attn_mask=MASK),
    "grouped attention": attention(HEADS, (2, 2, 6, 8), (2, 2, 6, 8), enable_gqa=True),
    "attention with narrower values": attention(HEADS, HEADS, (2, 4, 6, 3)),
    "attention with a learnt bias": attention(HEADS, HEADS, HEADS, (4, 1, 6)),
    "attention without a batch": attention((4, 6, 8), (4, 6, 8), (4, 6, 3), attn_mask=MASK),
    "conv1d": convolution(F.conv1d, (2, 4, 12), (6, 2, 3), (6,), stride=2, padding=3, groups=2),
    "conv2d": convolution(F.conv2d, (2, 3, 9, 8), (4, 3, 3, 2), stride=(2, 3), padding=(1, 0), dilation=(1, 2)),
    "depthwise": convolution(F.conv2d, (4, 6, 6), (4, 1, 3, 3), padding="same", groups=4),
    "conv3d": convolution(F.conv3d, (1, 2, 4, 5, 6), (3, 2, 2, 2, 3), (3,), stride=2),
    "transposed": convolution(
        F.conv_transpose2d, (2, 4, 5, 4), (4, 3, 3, 2), (6,), stride=(2, 3), padding=(3, 0), output_padding=1, groups=2
    ),
    "transposed and dilated": convolution(F.conv_transpose1d, (2, 3, 5), (3, 2, 3), dilation=3, output_padding=2),
}
VECTOR_CASES = {
    "add": (lambda a, b: torch.add(a, b, alpha=3) + 0.3, (4, 7), (7,)),
    "sub": (lambda a, b: (0.3 - a) - b, (4, 7), (4, 1)),
    "mul in place": (lambda a, b: a.clone().mul_(b), (4, 7), (7,)),
    "div": (lambda a, b: a / b / 3, (4, 7), (7,)),
    "functions": (lambda a: a.exp().rsqrt().sigmoid().tanh().neg().abs().log().relu() + F.silu(a), (4, 7)),
    "gelu": (lambda a: F.gelu(a) * F.gelu(a, approximate="tanh") + F.hardswish(a), (4, 7)),
    "powers": (lambda a: a**2 + a**3, (4, 7)),
    "sums": (lambda a: a.sum((0, 2)) * a.mean(1, keepdim=True).amax(-1) + a.mean(), (3, 4, 5)),
    "softmax": (lambda a: a.softmax(1) + a.softmax(-1) + a.softmax(0), (3, 4, 5)),
    "layer_norm": (lambda x, g, b: F.layer_norm(x, (4, 5), g, b), (3, 4, 5), (4, 5), (4, 5)),
    "rms_norm": (lambda x, g: F.rms_norm(x, (5,), g) + torch.rms_norm(x, (4, 5), eps=0.1), (3, 4, 5), (5,)),
}


@pytest.mark.parametrize(
    ("device", "name"),
    [("h100:dtype=bf16,exact=all", name) for name in MATRIX_CASES]
    + [
        (device, name)
        for device in ("n150:dtype=bf16,exact=all", "a100:preset=pytorch")
        for name in MATRIX_CASES | VECTOR_CASES
    ],
)
def test_with_exact_arithmetic_values_and_gradients_are_pytorchs(device, name):
    function, *shapes = (MATRIX_CASES | VECTOR_CASES)[name]
    inputs = [rand(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    expected = function(*inputs)
    grad = torch.randn_like(expected)
    with tw.torch.emulate(device) as run:
        actual = function(*inputs)
        forward, rejected = sum(run.ops["device"].values()), run.report().rejected
        gradients = torch.autograd.grad(actual, inputs, grad)
    assert forward > 0
    assert rejected == {}
    assert actual.stride() == expected.stride()
    if name in MATRIX_CASES.keys() - {"dot"}:
        assert sum(run.ops["device"].values()) > forward
    torch.testing.assert_close((actual, gradients), (expected, torch.autograd.grad(expected, inputs, grad)))


@pytest.mark.parametrize(
    ("device", "dtype"), [("n150", torch.bfloat16), ("n150", torch.float16), ("a100", torch.bfloat16)]
)
@pytest.mark.parametrize("name", MATRIX_CASES | VECTOR_CASES)
def test_every_op_takes_16_bit_tensors(name, device, dtype):
    function, *shapes = (MATRIX_CASES | VECTOR_CASES)[name]
    inputs = [rand(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    expected = function(*(x.double() for x in inputs))
    with tw.torch.emulate(device) as run:
        actual = function(*inputs)
        gradients = torch.autograd.grad(actual.sum(), inputs)
    assert run.ops["device"]
    assert {x.dtype for x in (actual, *gradients)} == {dtype}
    assert (actual - expected).norm() <= 0.05 * expected.norm()


def test_backward_matmuls_have_the_devices_bits_and_their_own_overrides():
    model, x, grad = nn.Sequential(nn.Linear(80, 48, bias=False)), rand(40, 80).requires_grad_(), rand(40, 48)
    with tw.torch.emulate(H100, overrides={"0.backward": "dtype=e5m2"}) as run:
        y = model(x)
        y.backward(grad)
    same(y, tw.matmul(x, model[0].weight.T, device=H100))
    same(x.grad, tw.matmul(grad, model[0].weight, device="h100:dtype=e5m2"))
    same(model[0].weight.grad, tw.matmul(grad.T, x, device="h100:dtype=e5m2"))
    assert run.ops["device"] == {"mm": 3}


def test_a_convolution_is_the_matmul_of_its_unfolded_input():
    x, weight = rand(2, 5, 8, 8), rand(6, 5, 3, 3)
    with tw.torch.emulate(H100):
        y = F.conv2d(x, weight, padding=1)
    same(y.flatten(2).mT, tw.matmul(F.unfold(x, 3, padding=1).mT, weight.flatten(1).T, device=H100))


def test_attention_is_two_matmuls_around_a_softmax():
    q, k, v = rand(3, 1, 2, 20, 64)
    with tw.torch.emulate(H100) as run:
        y = F.scaled_dot_product_attention(q, k, v)
    same(y, tw.matmul((tw.matmul(q, k.mT, device=H100) / 8).softmax(-1), v, device=H100))
    assert run.report().approximate == ["attention"]


@pytest.mark.parametrize("by_row", [False, True])
def test_scaled_mm_uses_the_fp8_unit(by_row):
    a, b = rand(16, 256).to(torch.float8_e4m3fn), rand(32, 256).to(torch.float8_e5m2).T
    scale_a, scale_b = (rand(16, 1), rand(1, 32)) if by_row else (rand(), rand())
    kind = F.ScalingType.RowWise if by_row else F.ScalingType.TensorWise
    with tw.torch.emulate(H100) as run:
        first = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32, use_fast_accum=True)
        assert run.report().approximate == []
        second = F.scaled_mm(a, b, scale_a, kind, scale_b, kind)
    same(first, tw.matmul(a, b, device="h100") * (scale_a * scale_b))
    same(second, first.bfloat16())
    assert run.report().approximate == ["_scaled_mm_v2"]


def test_without_a_preset_only_tensix_takes_the_vector_ops():
    x, gamma = rand(2, 5, 70, dtype=torch.bfloat16), rand(70, dtype=torch.bfloat16)

    def ops():
        return (
            x.softmax(-1),
            F.layer_norm(x, (70,), gamma, gamma),
            F.rms_norm(x, (70,), gamma, 1e-5),
            x * gamma,
            x.exp(),
        )

    with tw.torch.emulate(N150) as run:
        results = ops()
    expected = (
        tw.softmax(x, device=N150),
        tw.layer_norm(x, gamma, gamma, device=N150),
        tw.rms_norm(x, gamma, device=N150),
        tw.mul(x, gamma, device=N150),
        tw.exp(x, device=N150),
    )
    for pair in zip(results, expected, strict=True):
        same(*pair)
    assert run.ops == {"device": dict.fromkeys(("softmax", "layer_norm", "rms_norm", "mul", "exp"), 1), "cpu": {}}
    with tw.torch.emulate(H100) as run:
        results = ops()
    assert all(map(torch.equal, results, ops()))
    assert run.ops["device"] == {}


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), {"addmm": 4, "attention": 1}),
        (lambda: nn.LSTM(16, 8, batch_first=True), {"addmm": 5}),
    ],
)
def test_fused_layers_do_not_hide_their_matmuls(make, counts):
    model = make().eval()
    with torch.no_grad(), tw.torch.emulate(H100) as run:
        model(rand(1, 4, 16))
    assert run.ops["device"] == counts
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mkldnn.enabled


def test_a_changed_parameter_is_converted_again():
    layer, x = nn.Linear(40, 8, bias=False), rand(3, 40)
    optimiser, run, seen = torch.optim.SGD(layer.parameters(), 0.1), tw.torch.emulate(H100), []

    def train():
        layer(x).square().sum().backward()
        optimiser.step()

    def replace():
        layer.weight.data = rand(8, 40)

    with run:
        for change in (train, lambda: layer.weight.data[2].mul_(3), replace, train):
            change()
            seen.append((layer(x), layer.weight.detach().clone()))
    layer.weight.data.mul_(5)
    with run:
        seen.append((layer(x), layer.weight))
    for y, weight in seen:
        same(y, tw.matmul(x, weight.T, device=H100))


def mlp():
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64, bias=False), nn.Linear(64, 8))


def test_overrides_by_op_layer_and_class():
    model, x = mlp(), rand(5, 64)
    overrides = {"Linear": "dtype=fp16", "2": {"dtype": "e4m3"}, "addmm": "cpu", "nowhere": "cpu"}
    with tw.torch.emulate(H100, overrides=overrides) as run:
        y = model(x)
    hidden = tw.matmul(x, model[0].weight.T, device="h100:dtype=fp16").relu()
    same(y, model[3](tw.matmul(hidden, model[2].weight.T, device="h100:dtype=e4m3")))
    report = run.report()
    assert (report.rejected, report.unused_selectors) == ({"addmm": ["an override leaves it to the CPU"]}, ["nowhere"])
    assert report.ops == {"device": {"mm": 2}, "cpu": {"relu": 1, "addmm": 1}}


def test_saved_inputs_go_to_explain(cli):
    model, x = mlp(), rand(5, 64)
    with tw.torch.emulate(H100, save="0") as run:
        model(x)
    (saved,) = run.report().saved
    assert np.array_equal(np.load(saved.file)["a"], x)
    assert cli(*shlex.split(saved.command)[1:], "--json").json["stages"][0]["name"].startswith("input")


def test_comparison_tells_the_cause_from_its_effects():
    model = mlp()
    result = tw.torch.compare(model, rand(32, 64), device="h100:dtype=fp16", overrides={"0": "dtype=e4m3"})
    errors = {layer.name: layer for layer in result.layers}
    assert list(errors) == ["0", "1", "2", "3", "output"]
    assert errors["0"].isolated == errors["0"].accumulated > 0.01
    assert errors["1"].isolated == 0
    assert errors["2"].isolated < 0.001 < 0.01 < errors["2"].accumulated
    assert result.report.ops["device"] == {"mm": 2, "addmm": 1}
    assert result.report.matmul_time.calls == 3
    assert (result.predictions, model.training) == (None, True)
    with pytest.raises(tw.InputError, match="Unknown layer"):
        tw.torch.compare(model, rand(32, 64), device=H100, layers="9")


@pytest.mark.parametrize("device", [H100, N150])
def test_a_language_model(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    model, tokens = (
        LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=2, **shape)),
        torch.randint(99, (2, 9)),
    )
    result = tw.torch.compare(model, input_ids=tokens, device=device)
    assert result.predictions.tokens == 16
    assert result.predictions.cpu_perplexity == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), 1e-5)
    assert 0 < result.predictions.kl_divergence < 1e-4
    assert {"model.layers.1", "lm_head"} <= {layer.name for layer in result.layers}
    assert all(layer.accumulated < 0.03 for layer in result.layers)
    assert (result.report.ops["device"]["mm"], result.report.ops["device"]["attention"]) == (15, 2)
    assert result.report.matmul_time.seconds > 0
    assert ("cos" in result.report.rejected) == (device == N150)


def test_what_is_not_modelled_is_reported():
    whole, x = torch.ones(2, 2, dtype=torch.int64), rand(2, 2)
    with tw.torch.emulate(N150) as run:
        results = whole @ whole, whole + 1, x**5, x[:0] @ x, x.to_sparse() @ x
    assert results[0].tolist() == results[1].tolist() == [[2, 2], [2, 2]]
    assert run.ops["device"] == {}
    assert {op: len(reasons) for op, reasons in run.report().rejected.items()} == {"mm": 2, "pow": 1}


def test_small_ops_take_one_of_pytorchs_threads_and_the_setting_comes_back(request):
    @torch.library.custom_op("tiletwin_threads::thread_count", mutates_args=())
    def thread_count(x: torch.Tensor) -> int:
        return torch.get_num_threads()

    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)
    with tw.torch.emulate(H100):
        assert [thread_count(torch.empty(size)) for size in (1000, 2_000_000)] == [1, 3]
        with pytest.raises(RuntimeError):
            rand(2, 3) @ rand(2, 3)
        assert torch.get_num_threads() == 3


def test_a_thread_that_starts_during_a_small_op_keeps_all_of_pytorchs_threads(request):
    @torch.library.custom_op("tiletwin_threads::count_on_a_new_thread", mutates_args=())
    def count_on_a_new_thread(x: torch.Tensor) -> int:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)
    with tw.torch.emulate(H100):
        assert count_on_a_new_thread(torch.empty(10)) == 3


def test_errors_end_the_mode_and_other_threads_are_left_alone():
    a, results = rand(4, 64), []
    with pytest.raises(RuntimeError), tw.torch.emulate(H100):
        a @ a
    with tw.torch.emulate(H100) as run:
        thread = threading.Thread(target=lambda: results.append(a @ a.T))
        thread.start()
        thread.join()
    assert run.ops["device"] == {}
    assert torch.equal(results[0], a @ a.T)
    with pytest.raises(tw.NotModelledError, match="Only the timing"):
        tw.torch.emulate("ipu21")
