"""Products that lie within other ops, or that run again in training, reach the device or the report."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models.test_torch import H100, N150, rand, same
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import tiletwin as tw
from tiletwin.torch import _ops


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@torch.library.custom_op("tiletwin_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, x)


@torch.library.custom_op("tiletwin_tests::gram_in_numpy", mutates_args=())
def gram_in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() @ x.numpy().T)


INT8 = torch.arange(-128, 128, dtype=torch.int8).reshape(8, 32)
HEADS = [(1, 2, 16, 16)] * 3
WITHIN = {
    "cdist": (torch.cdist, (30, 8), (30, 8)),
    "affine_grid": (lambda theta: F.affine_grid(theta, (2, 1, 5, 7), align_corners=False), (2, 2, 3)),
    "_convolution": (
        lambda x, w: torch._convolution(x, w, None, [1], [0], [1], False, [0], 1, False, False, True, True),
        *((2, 3, 9), (4, 3, 2)),
    ),
    "conv_tbc": (torch.conv_tbc, (9, 2, 3), (2, 3, 4), (4,)),
    "int8 weights": (lambda x, scales: torch._weight_int8pack_mm(x, INT8, scales), (4, 32), (8,)),
    "custom": (gram, (5, 40)),
    "bilinear": (F.bilinear, (4, 5), (4, 6), (3, 5, 6)),
    "matrix_exp": (torch.linalg.matrix_exp, (6, 6)),
    "activation": (lambda c, a, b: torch._addmm_activation(c, a, b, alpha=2), (5,), (4, 7), (7, 5)),
    "grouped": (torch._grouped_mm, (2, 8, 16), (2, 16, 8)),
    "vdot": (torch.vdot, (70,), (70,)),
    "narrower values": (F.scaled_dot_product_attention, *HEADS[:2], (1, 2, 16, 8)),
    "flex_attention": (lambda *x: flex_attention(*x, score_mod=lambda score, b, h, i, j: score + (i - j) / 8), *HEADS),
    "cond": (lambda x: torch.cond(x.sum() < 1e9, lambda x: x @ x, lambda x: x + 1, (x,)), (8, 8)),
    "while_loop": (
        lambda x: torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x @ x), (torch.tensor(0), x))[1],
        (8, 8),
    ),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", WITHIN)
def test_products_within_other_ops_run_on_the_device(name):
    function, *shapes = WITHIN[name]
    inputs = [rand(*shape) for shape in shapes]
    with tw.torch.emulate(H100, overrides={"*": "cpu"}):
        expected = function(*inputs)
    for device, least, most in ((H100, 1e-4, 0.05), ("a100:preset=pytorch,allow_tf32=false", 0, 1e-5)):
        with tw.torch.emulate(device) as run:
            actual = function(*inputs)
        assert run.report().matmul_time.calls or "attention" in run.ops["device"]
        assert least <= (actual - expected).norm() / expected.norm() < most


def test_products_that_cannot_be_reached_are_reported():
    x = rand(8, 8)
    with tw.torch.emulate(H100) as run:
        (
            gram_in_numpy(x),
            torch.linalg.inv(x),
            torch.cdist(x, x),
            torch._C._nn.thnn_conv2d(x[None, None], x[None, None], 8),
        )
    expected = {"tiletwin_tests::gram_in_numpy", "linalg_inv_ex", "_cdist_forward", "_slow_conv2d_forward"}
    assert run.report().rejected.keys() == expected


def test_every_op_that_pytorch_counts_flops_for_is_taken_or_reported():
    from torch.utils.flop_counter import flop_registry

    names = {_ops.name_of(getattr(op, op.overloads()[0])) for op in flop_registry if hasattr(op, "overloads")}
    assert len(names) > 15
    assert [name for name in names if name not in _ops.MATRIX_OPS and not _ops.multiplies_matrices(name)] == []


def test_a_tensor_subclass_is_emulated_in_the_ops_that_it_becomes():
    rows, weight = rand(5, 40), rand(8, 40)
    jagged = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 5]))
    with torch.no_grad(), tw.torch.emulate(H100):
        y = F.linear(jagged, weight)
    same(y.values(), tw.matmul(rows, weight.T, device=H100))


def test_int_mm():
    with tw.torch.emulate("a100") as run:
        y = torch._int_mm(INT8, INT8.T)
    assert torch.equal(y, INT8.int() @ INT8.int().T)
    assert run.ops["device"] == {"_int_mm": 1}


def test_cond_keeps_the_gradients_of_what_its_branches_close_over():
    layer, x = nn.Linear(40, 8, bias=False), rand(4, 40)
    with tw.torch.emulate(H100):
        torch.cond(torch.tensor(True), lambda x: layer(x), lambda x: x[:, :8], (x,)).sum().backward()
    same(layer.weight.grad, tw.matmul(torch.ones(8, 4), x, device=H100))


@pytest.mark.parametrize("backward_inside", [True, False])
def test_attention_with_dropout(backward_inside):
    q, k = (rand(1, 2, 16, 16, dtype=torch.float64).requires_grad_() for _ in range(2))
    v, grad = torch.eye(16, dtype=torch.float64).expand(1, 2, 16, 16), rand(1, 2, 16, 16, dtype=torch.float64)
    with tw.torch.emulate("h100:exact=all") as run:
        weights = F.scaled_dot_product_attention(q, k, v, dropout_p=0.25)
        gradients = torch.autograd.grad(weights, (q, k), grad) if backward_inside else None
    expected = (q @ k.mT / 4).softmax(-1) * (weights != 0) / 0.75
    assert 0.15 < (weights == 0).double().mean() < 0.35
    assert "attention" in run.report().approximate
    gradients = gradients or torch.autograd.grad(weights, (q, k), grad)
    torch.testing.assert_close((weights, gradients), (expected, torch.autograd.grad(expected, (q, k), grad)))


def test_functorch_differentiates_attention_and_rms_norm():
    def loss(q):
        return F.rms_norm(F.scaled_dot_product_attention(q, q, q), (16,)).sin().sum()

    q = rand(1, 2, 8, 16)
    with tw.torch.emulate("a100") as run:
        gradient = torch.func.grad(loss)(q)
    torch.testing.assert_close(gradient, torch.func.grad(loss)(q), rtol=1e-3, atol=1e-4)
    assert "attention_backward" in run.ops["device"]


class Block(nn.Module):
    def __init__(self, **checkpointing):
        super().__init__()
        self.checkpointing, self.weight = checkpointing, nn.Parameter(rand(32, 32))
        self.inner = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))

    def steps(self, x):
        return F.rms_norm(self.inner((x @ self.weight).tanh()), (32,)).tanh()

    def forward(self, x):
        return checkpoint(self.steps, x, **self.checkpointing) if self.checkpointing else self.steps(x)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("device", [H100, N150])
def test_checkpointing_keeps_the_overrides(device, is_reentrant):
    def gradients(**checkpointing):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Identity(), Block(**checkpointing)), rand(8, 32).requires_grad_()
        coarse = "dtype=e4m3" if device == H100 else "math_fidelity=LoFi"
        overrides = {"Block": coarse, "1.inner.0": coarse, "inner.2.backward": "cpu"}
        with tw.torch.emulate(device, overrides=overrides):
            model(x).sum().backward()
        return x.grad, *(weight.grad for weight in model.parameters())

    for pair in zip(gradients(use_reentrant=is_reentrant), gradients(), strict=True):
        same(*pair)


def by_hand(weight):
    with torch.no_grad():
        weight -= 1e-4 * weight.grad


@pytest.mark.parametrize(
    "step",
    [
        lambda weight: torch.optim.SGD([weight], 1e-4).step(),
        lambda weight: torch.optim.AdamW([weight], 1e-4).step(),
        lambda weight: weight.data.add_(weight.grad, alpha=-1e-4),
        by_hand,
    ],
)
def test_small_steps_reach_the_master_weights(step):
    weight = nn.Parameter(rand(8, 8))
    expected = copy.deepcopy(weight)
    weight.grad = expected.grad = rand(8, 8)
    step(expected)
    with tw.torch.emulate(N150) as run:
        step(weight)
    torch.testing.assert_close(weight, expected, rtol=0, atol=4e-6)
    assert ["the host updates the master weights"] in run.report().rejected.values()


def test_attention_takes_the_same_time_with_data_or_without():
    def seconds(q):
        with tw.torch.emulate("a100") as run:
            F.scaled_dot_product_attention(q, q, q)
        return run.report().matmul_time.seconds

    q = rand(2, 2, 16, 64, dtype=torch.bfloat16)
    assert seconds(q) == seconds(q.to("meta")) > 0


def test_a_model_on_the_meta_device_is_priced():
    with torch.device("meta"):
        layer, x = nn.Linear(8192, 8192, dtype=torch.bfloat16), rand(2**19, 8192, dtype=torch.bfloat16)
    with tw.torch.emulate("h100") as run:
        y = layer(x)
    assert (y.is_meta, y.shape, y.dtype) == (True, x.shape, x.dtype)
    expected = tw.estimate("matmul", m=2**19, k=8192, n=8192, device="h100:dtype=bf16")
    assert run.report().matmul_time.seconds == pytest.approx(expected.seconds)
