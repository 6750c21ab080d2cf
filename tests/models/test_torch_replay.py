"""A small op that is repeated under `emulate` runs as one compiled call. Nothing else about it may change."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models.test_torch import same

import tiletwin as tw
from tiletwin._replay import Replay

A100 = "a100:preset=pytorch"
CALLS = 12


@pytest.fixture
def replays():
    with mock.patch.object(Replay, "run", autospec=True, side_effect=Replay.run) as run:
        yield run


def draws(*shape, dtype=torch.bfloat16):
    return torch.randn(CALLS, *shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


@pytest.mark.parametrize(
    ("op", "direct"),
    [
        (lambda x, w: x * w[0], lambda x, w: tw.mul(x, w[0], device=A100)),
        (lambda x, _: x.T / 3, lambda x, _: tw.div(x.T, 3, device=A100)),
        (lambda x, _: F.silu(x), lambda x, _: tw.silu(x, device=A100)),
        (lambda x, _: x.mean(-1), lambda x, _: tw.mean(x, device=A100)),
        (lambda x, w: F.layer_norm(x, (48,), w[0], w[1]), lambda x, w: tw.layer_norm(x, w[0], w[1], device=A100)),
        (F.linear, lambda x, w: tw.linear(x, w, device=A100)),
        (lambda x, w: F.linear(x, w, w[:, 0]), lambda x, w: tw.linear(x, w, w[:, 0], device=A100)),
    ],
    ids=["mul", "div", "silu", "mean", "layer_norm", "linear", "bias"],
)
def test_a_replay_takes_each_calls_own_values_and_is_counted(replays, op, direct):
    inputs, weights = draws(3, 48), [torch.nn.Parameter(w, False) for w in draws(40, 48)]
    inputs[-1, 0, :2] = torch.tensor([torch.inf, torch.nan])
    with tw.torch.emulate("a100") as run:
        found = list(map(op, inputs, weights))
    assert replays.called
    assert run.report().calls == {"exact": CALLS, "approximate": 0}
    for result, x, weight in zip(found, inputs, weights, strict=True):
        same(result, direct(x, weight).to(result.dtype))


def test_a_replay_sees_a_write_to_its_weight(replays):
    inputs, weights, found = draws(1, 48, dtype=torch.float32), draws(40, 48, dtype=torch.float32), []
    weight = torch.nn.Parameter(weights[0].clone(), False)
    with tw.torch.emulate("h100:dtype=bf16"):
        for x, values in zip(inputs, weights, strict=True):
            found.append(F.linear(x, weight.copy_(values)))
    assert replays.called
    same(torch.stack(found), tw.matmul(inputs, weights.mT, device="h100:dtype=bf16"))


def test_equal_numbers_do_not_share_a_replay(replays):
    x = torch.ones(5)
    with tw.torch.emulate("a100"):
        found = [x * zero for zero in [0.0] * CALLS + [-0.0] * CALLS]
    assert replays.called
    assert [bool(y.signbit().any()) for y in found] == [False] * CALLS + [True] * CALLS


@pytest.mark.parametrize(
    ("device", "dtype"),
    [(A100, torch.float32), ("a100:dtype=bf16,split_k=2,partial_dtype=bf16", torch.float32), ("n150", torch.bfloat16)],
)
def test_a_replay_recorded_on_plain_values_gives_a_plain_runs_bits_on_special_ones(replays, device, dtype):
    inputs, weight = draws(3, 72, dtype=dtype), torch.nn.Parameter(draws(72, 72, dtype=dtype)[0], False)
    inputs[-1, :, :2] = torch.tensor([[torch.inf, -torch.inf], [-torch.nan, 3e38], [-0.0, 1e-39]])

    def run():
        with tw.torch.emulate(device):
            return torch.stack([torch.cat([F.linear(x, weight, weight[0]), x * x, 2 / x - x[0]]) for x in inputs])

    found = run()
    assert replays.called
    with mock.patch("tiletwin.torch._unit.replayed", return_value=None):
        assert torch.equal(found.view(torch.uint8), run().view(torch.uint8))


def test_layers_that_share_a_plan_keep_their_own_overrides_and_saved_inputs(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(48, 48, False) for _ in range(3))).requires_grad_(False)
    x = expected = draws(48, dtype=torch.float32)
    with tw.torch.emulate("h100:dtype=bf16", overrides={"1": "dtype=fp16"}, save="2", save_to=tmp_path):
        found = model(x)
    for layer, dtype in zip(model, ("bf16", "fp16", "bf16"), strict=True):
        expected = tw.matmul(expected, layer.weight.T, device="h100", dtype=dtype)
    same(found, expected)
    assert [path.name for path in tmp_path.iterdir()] == ["2.mm.matmul.npz"]


@pytest.mark.parametrize(("outputs", "is_alone"), [(64, True), (1024, False)])
def test_only_a_long_replay_wakes_other_threads(replays, outputs, is_alone):
    inputs, weight = draws(1, 576), torch.nn.Parameter(draws(outputs, 576)[0], False)
    with tw.torch.emulate("a100", threads=2):
        found = [F.linear(x, weight) for x in inputs]
    assert replays.call_args.kwargs == {"alone": is_alone}
    same(found[-1], tw.linear(inputs[-1], weight, device=A100).bfloat16())
