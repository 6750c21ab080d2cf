"""Whole models, against their layers simulated one at a time and against torch's own pruning."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import tiletwin as tw
from tiletwin.sparse_core import prune_2_4, simulate, simulate_conv, simulate_model

SCRIPT = """
import torch
from torch import nn
print("loading")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 4))
def build():
    return net, torch.ones(3, 8)
"""


@pytest.fixture
def net():
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 16, 3, padding=1, groups=2), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)
    return nn.Sequential(*layers), torch.randn(2, 8, 6, 6)


@pytest.mark.parametrize("method", [None, 0.7, "2:4"])
def test_layers_get_the_pruned_models_weights_and_activations(net, method):
    model, x = net
    before, pruned = copy.deepcopy(model.state_dict()), copy.deepcopy(model).eval().requires_grad_(False)
    for layer in (pruned[0], pruned[4]):
        if method == 0.7:
            prune.l1_unstructured(layer, "weight", method)
        elif method:
            rows = layer.weight.movedim(1, -1)
            rows.copy_(torch.from_numpy(prune_2_4(rows.flatten(0, -2)).dense()).view(rows.shape))
    found = simulate_model(model, x, prune=method)

    alone = simulate_conv(x, pruned[0].weight, padding=1, groups=2), simulate(pruned[:4](x), pruned[4].weight.T)
    assert [(layer.name, layer.op) for layer in found.layers] == [("0", "conv"), ("4", "linear")]
    for key in ("cycles", "dense_cycles", "a_density", "b_density", "ommas"):
        assert [getattr(layer, key) for layer in found.layers] == [getattr(run, key) for run in alone]
    assert found.speedup_dense == sum(run.dense_cycles for run in alone) / sum(run.cycles for run in alone)
    torch.testing.assert_close(found.output, pruned(x))
    assert all(module.training and not module._forward_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_attention_is_batched_and_never_pruned(mode):
    with mode():
        model, x = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), torch.randn(1, 5, 16)
        found = simulate_model(model, {"src": x}, prune={"*": "50%", "linear2": None})
    assert [(x.op, x.batches, x.m, x.k, x.n, x.b_density) for x in found.layers] == [
        ("linear", 1, 5, 16, 48, 0.5),
        ("matmul", 2, 5, 8, 5, 1),
        ("matmul", 2, 5, 5, 8, 1),
        ("linear", 1, 5, 16, 16, 0.5),
        ("linear", 1, 5, 16, 24, 0.5),
        ("linear", 1, 5, 24, 16, 1),
    ]
    assert found.layers[1].two_four_cycles == found.layers[1].dense_cycles
    assert torch.backends.mha.get_fastpath_enabled()


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.normed, self.up = parametrizations.weight_norm(nn.Linear(8, 8)), nn.ConvTranspose1d(8, 2, 3)
        self.left, self.table = nn.Parameter(torch.ones(3, 8)), nn.Buffer(torch.ones(8, 8))

    def forward(self, x):
        return self.normed(x), self.left @ x[0], x @ self.table, x @ self.left.T.clone().add_(x[0, 0]), self.up(x.T)


def test_weights_are_whatever_comes_from_parameters_alone():
    found = simulate_model(Awkward(), torch.randn(2, 8), prune=0.75)
    assert [(x.a_density, x.b_density) for x in found.layers] == [(1, 0.25), (0.25, 1), (1, 1), (1, 1)]
    assert found.left_out == ("up (transposed convolution)",)
    assert "not in the total: up" in str(found)


def test_the_command(cli):
    Path("net.py").write_text(SCRIPT)
    np.save("x.npy", np.ones((3, 8)))
    data = cli("sparse", "--model", "net.py:build", "--prune", "2:4", "--prune", "2=0.9", "--json").json
    assert [layer["b_density"] for layer in data["layers"]] == [0.5, 0.1]
    outcome = cli("sparse", "x.npy", "--model", "net.py:net", "--prune", "2:4", "--prune", "2=0.9", "--plot", "p.svg")
    assert f"{data['cycles']:,}" in outcome.out.partition("total")[2]
    for part in (data, *data["layers"]):
        assert f"<!-- {part['speedup_dense']:.2f}" in Path("p.svg").read_text()
    assert "needs an input" in cli("sparse", "--model", "net.py:net").err
    assert "must be a torch.nn.Module" in cli("sparse", "--model", "net.py:nothing").err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: simulate_model(model, x, prune=80), "share of weights"),
        (lambda model, x: simulate_model(model, x, prune={"head": 0.5}), "No module matches 'head'"),
        (lambda model, x: simulate_model(model, x / 0), "In 0: .*infinity"),
        (lambda model, x: simulate_model(model[2], x), "no matmul"),
        (lambda model, x: simulate_model(model.forward, x), "torch.nn.Module"),
    ],
)
def test_bad_input(net, call, message):
    with pytest.raises(tw.InputError, match=message):
        call(*net)
    assert net[0].training
