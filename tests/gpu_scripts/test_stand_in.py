"""CUDA programs as people write them, under `tiletwin exec` and `pytest --tiletwin`."""

import copy
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tiletwin as tw
from tiletwin._cuda import stand_in

from support import assert_same_bits


@pytest.fixture
def card():
    with stand_in("a100") as run:
        torch.manual_seed(0)
        yield run


def values(x):
    return x.detach().float().cpu().numpy()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="cuda"),
        lambda: torch.arange(2, device=0),
        lambda: torch.tensor([1.0, 2.0], device=torch.device("cuda:0")),
        lambda: torch.as_tensor(torch.ones(2).numpy(), device="cuda"),
        lambda: torch.as_tensor(torch.ones(2).cuda()),
        lambda: torch.ones(2).cuda().half()[:1].data,
        lambda: torch.ones(2).pin_memory().to("cuda", torch.int32, non_blocking=True),
        lambda: torch.ones(2).to(torch.ones(1).cuda()),
        lambda: torch.ones(2).type_as(torch.ones(1).cuda()),
        lambda: torch.ones(2).type(torch.cuda.FloatTensor),
        lambda: torch.cuda.LongTensor([1, 2]),
        lambda: torch.ones(2).cuda().new_tensor([3.0]),
        lambda: torch.empty_like(torch.ones(2), device="cuda"),
        lambda: F.one_hot(torch.arange(2).cuda()) * torch.tensor(2),
        lambda: torch.ones(2).cuda()[torch.tensor([0])].sort().indices,
        lambda: torch.eye(2).cuda().to_sparse(),
        lambda: torch.vmap(torch.dot)(*[torch.ones(2, 2).cuda()] * 2),
        lambda: copy.deepcopy(nn.Linear(2, 2).to("cuda")).weight,
        lambda: nn.BatchNorm1d(2, device="cuda").running_mean,
        lambda: ThreadPoolExecutor(1).submit(lambda: torch.ones(2).cuda()).result(),
    ],
)
def test_tensors_say_where_they_are(card, make):
    x = make()
    assert (str(x.device), x.is_cuda, x.is_cpu, x.get_device()) == ("cuda:0", True, False, 0)
    assert (x.cpu().device.type, x.is_cuda) == ("cpu", True)


def test_tensors_stay_on_the_cpu_until_they_are_moved(card):
    x, y = torch.ones(2), torch.ones(2, device="cuda")
    assert not any(
        z.is_cuda for z in (x.copy_(y), x.view_as(y), torch.zeros_like(y, device="cpu"), torch.tensor([y[0]]))
    )
    assert (repr(x), f"{y}") == ("tensor([1., 1.])", "tensor([1., 1.], device='cuda:0')")
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cuda
        assert not torch.ones(2, device="cpu").is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        x + y
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        x.to("cuda:1")


def test_the_cpu_computes_as_it_does_alone():
    def compute():
        torch.manual_seed(0)
        layers = nn.Conv2d(8, 8, 3), nn.LSTM(16, 16), nn.Linear(512, 64).bfloat16()
        x = torch.randn(2, 8, 16, 16, requires_grad=True)
        attended = F.scaled_dot_product_attention(x, x, x)
        results = [layers[0](x), layers[1](x[0])[0], layers[2](x.view(-1, 512).bfloat16()), F.dropout(attended)]
        sum(y.sum() for y in results).backward()
        return [values(y) for y in (*results, x.grad)]

    with stand_in("a100") as run, torch.autocast("cuda"):
        inside = compute()
    for pair in zip(inside, compute(), strict=True):
        assert_same_bits(*pair)
    assert run.ops == {"device": {}, "cpu": {}}
    assert not torch.cuda.is_available()


def test_the_card_has_its_own_random_numbers(card):
    expected, on_cpu = tw.testing.cuda_generator(0, "a100"), torch.get_rng_state()
    assert_same_bits(values(torch.randn(3, 5, device="cuda")), expected.randn(3, 5))
    x = torch.empty(7, 2, dtype=torch.half, device="cuda").t()
    assert_same_bits(values(torch.rand_like(x)), expected.rand(7, 2, dtype="fp16").T)
    assert_same_bits(values(F.dropout(torch.ones(9).cuda(), 0.5)), 2 * (expected.rand(9) < 0.5).astype("f4"))
    own = torch.Generator(device="cuda").manual_seed(5)
    assert_same_bits(values(torch.rand(4, device="cuda", generator=own)), tw.testing.cuda_generator(5).rand(4))
    assert card.report().approximate == []
    assert sorted(torch.randperm(9, device="cuda").tolist()) == list(range(9))
    assert set(torch.randint(3, 6, (99,), device="cuda").tolist()) == {3, 4, 5}
    assert card.report().approximate == ["randint", "randperm"]
    assert torch.get_rng_state().equal(on_cpu)


def test_autocast_is_by_device(card):
    a, b = torch.randn(16, 64), torch.randn(64, 16)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        product = a.cuda() @ b.cuda()
        assert (product.dtype, product.softmax(-1).dtype, (a @ b).dtype) == (torch.bfloat16, *[torch.float32] * 2)
    with torch.autocast("cpu"):
        assert ((a.cuda() @ b.cuda()).dtype, (a @ b).dtype) == (torch.float32, torch.bfloat16)
    assert_same_bits(values(product), tw.matmul(a.numpy(), b.numpy(), device="a100:dtype=bf16,out_dtype=bf16"))


def test_gradients_return_to_their_tensors_device(card):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            assert grad.is_cuda
            return grad * torch.full((2,), 2.0, device=grad.device)

    x, w = torch.ones(2, requires_grad=True), torch.ones(2, device="cuda", requires_grad=True)
    Doubled.apply(x.cuda() * w).cpu().sum().backward()
    assert (x.grad.is_cuda, w.grad.is_cuda, x.grad.tolist(), w.grad.tolist()) == (False, True, [2, 2], [2, 2])


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_training_loop(card, options):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Embedding(4, 8), block, nn.Flatten(), nn.Linear(24, 4)).cuda()
    optimiser, scaler, losses = (
        torch.optim.AdamW(model.parameters(), 0.02, **options),
        torch.amp.GradScaler(init_scale=8),
        [],
    )
    loader = torch.utils.data.DataLoader(torch.randint(4, (8, 3)), 8, shuffle=True, pin_memory=True)
    for tokens in (batch.to("cuda") for _ in range(6) for batch in loader):
        optimiser.zero_grad()
        with torch.autocast("cuda"):
            loss = F.cross_entropy(checkpoint(model, tokens, use_reentrant=False), tokens[:, 0])
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert all(p.grad.is_cuda for p in model.parameters())
    assert card.ops["device"].keys() >= {"addmm", "mm", "attention", "layer_norm", "native_dropout"}


def test_a_narrow_layer_norm_sums_its_gradients_in_float32(card):
    norm, (x, grad) = nn.LayerNorm(8).cuda().half(), torch.randn(2, 999, 8, device="cuda").half()
    norm(x).backward(grad)
    torch.testing.assert_close(norm.bias.grad.cpu(), grad.cpu().double().sum(0).half())


def test_checkpoints_remember_the_device(card):
    torch.save([torch.ones(2), torch.ones(2).cuda()], file := io.BytesIO())
    for where, expected in ((None, [False, True]), ("cpu", [False, False]), ("cuda", [True, True])):
        assert [x.is_cuda for x in torch.load(io.BytesIO(file.getvalue()), map_location=where)] == expected


def test_questions_about_the_card(card):
    cuda, properties = torch.cuda, torch.cuda.get_device_properties(0)
    assert (cuda.is_available(), cuda.device_count(), cuda.get_device_capability()) == (True, 1, (8, 0))
    assert "A100" in cuda.get_device_name()
    assert (properties.multi_processor_count, properties.total_memory >> 30) == (108, 80)
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    with cuda.device(0), cuda.stream(cuda.Stream()):
        start.record()
        x = torch.ones(1024, device=torch.accelerator.current_accelerator())
        end.record()
    cuda.synchronize()
    with pytest.warns(UserWarning, match="not the card"):
        assert start.elapsed_time(end) > 0
    del x
    assert (cuda.memory_allocated(), cuda.max_memory_allocated()) == (0, 4096)
    with pytest.raises(tw.NotModelledError, match="graphs"):
        cuda.CUDAGraph()


_SCRIPT = """
import torch
from gpu_scripts.test_triton import matmul

torch.manual_seed(0)
a, b = (torch.randn(512, 512, dtype=torch.float16, device="cuda") for _ in "ab")
c = torch.empty_like(a)
matmul[4, 4](a, b, c, 512, 512, 512, TILE=128, STEP=32)
print(" ".join(f"{x:.4f}" for x in c[[0, 1, 2, -3]][:, [0, 1, 2, -3, -2, -1]].flatten().tolist()))
"""
_PRINTED_ON_A_V100 = (
    "1.1045 -36.9688 31.4688 -11.3984 24.4531 -32.3438 6.3555 -19.6094 34.0938 -5.8945 5.2891 6.8867 "
    "-32.0625 5.9492 15.3984 -21.3906 -23.9844 -10.1328 -5.7031 7.4492 8.2656 -10.6953 -40.0000 17.7500"
)


def test_a_script_prints_what_a_v100_printed(cli, tmp_path):
    """Triton's issue 2377."""
    pytest.importorskip("triton")
    (tmp_path / "script.py").write_text(_SCRIPT)
    outcome = cli("exec", "script.py", "--device", "v100", "--json")
    digits, report = outcome.out.splitlines()
    assert (outcome.status, digits) == (0, _PRINTED_ON_A_V100)
    assert json.loads(report)["calls"]["approximate"] == 0
    assert "cannot stand in for cuda" in cli("exec", "script.py", "--device", "tpu-v5e").err


_SUITE = """
import pytest, torch

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")
def test_tf32_differs_from_the_cpu():
    torch.backends.cuda.matmul.allow_tf32 = True
    a = torch.randn(64, 64)
    assert 1e-3 < ((a.cuda() @ a.cuda()).cpu() - a @ a).abs().max() < 0.1
    torch.testing.assert_close(a.cuda() @ a.cuda(), (a @ a).cuda(), atol=0.1, rtol=0)
"""


@pytest.mark.slow
def test_a_suite_that_needs_a_card_runs(tmp_path):
    (tmp_path / "test_card.py").write_text(_SUITE)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tiletwin._pytest_plugin",
        "--disable-plugin-autoload",
        "--tiletwin",
        "h100",
    ]
    assert "1 passed" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
