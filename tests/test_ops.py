"""What every op gets from its declaration, and the ops that are made of others."""

import inspect
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import tiletwin as tw
from tiletwin._ops import catalogue
from tiletwin._ops.op_call import read_call

from support import assert_same_bits

X, W, BIAS, GAMMA = (tw.testing.random(shape, seed=i) for i, shape in enumerate([(3, 37, 70), (40, 70), 40, 37]))
Q, K, V = (tw.testing.random(shape, seed=i) for i, shape in enumerate([(2, 4, 9, 32), (2, 2, 21, 32), (2, 2, 21, 16)]))
MASK = tw.testing.random((9, 21), seed=5)
FAMILIES = ("h100:dtype=bf16", "n150:dtype=bf16")
# Each call, and the same in PyTorch.
CALLS = {
    "linear": ("linear", (X, W, BIAS), {}, functional.linear),
    "div": ("div", (X, W[0]), {}, torch.div),
    "fma": ("fma", (X, W[0], X[0]), {}, lambda a, b, c: a * b + c),
    **{
        name: (name, (abs(X),), {}, getattr(torch, name))
        for name in ["exp2", "log", "sqrt", "square", "sin", "cos", "tanh", "erf"]
    },
    "pow": ("pow", (abs(X), W[0]), {}, torch.pow),
    "cumsum": ("cumsum", (X,), {"axis": -2}, lambda x: x.cumsum(-2)),
    "softplus": ("softplus", (X,), {}, functional.softplus),
    "softplus with options": ("softplus", (X,), {"beta": 2, "threshold": 3}, lambda x: functional.softplus(x, 2, 3)),
    "relu": ("relu", (X,), {}, torch.relu),
    "typecast": ("typecast", (X,), {}, torch.clone),
    "masked softmax": (
        *("softmax", (X,), {"scale": 0.5, "mask": W[0] > -1}),
        lambda x: (x / 2).masked_fill(torch.from_numpy(W[0] <= -1), -torch.inf).softmax(-1),
    ),
    "rms_norm with a residual": (
        *("rms_norm", (X, W[0]), {"residual": X[0], "beta": W[1]}),
        lambda x, gamma: functional.rms_norm(x + x[0], (70,), gamma, 1e-5) + torch.from_numpy(W[1]),
    ),
    "gelu": ("gelu", (X,), {}, functional.gelu),
    "gelu by tanh": ("gelu", (X,), {"approximate": "tanh"}, lambda x: functional.gelu(x, approximate="tanh")),
    "sum": ("sum", (X,), {}, lambda x: x.sum(-1)),
    "sum of two axes": ("sum", (X,), {"axis": (0, 2)}, lambda x: x.sum((0, 2))),
    "mean of the first axis": ("mean", (X,), {"axis": 0}, lambda x: x.mean(0)),
    "max": ("max", (X,), {"axis": -2}, lambda x: x.amax(-2)),
    "row_sum of the first axis": ("row_sum", (X,), {"axis": 0}, lambda x: x.sum(0)),
    "column_max of the last axis": ("column_max", (X,), {"axis": -1}, lambda x: x.amax(-1)),
    "log_softmax": ("log_softmax", (X,), {}, lambda x: x.log_softmax(-1)),
    "softmax of the first axis": ("softmax", (X,), {"axis": 0}, lambda x: x.softmax(0)),
    "layer_norm down columns": (
        *("layer_norm", (X, GAMMA, GAMMA[::-1].copy()), {"axis": -2}),
        lambda x, gamma, beta: functional.layer_norm(x.mT, (37,), gamma, beta).mT,
    ),
    **{
        f"attention {name}": (
            *("attention", (Q, K, V, *mask), options),
            lambda *x, options=options: functional.scaled_dot_product_attention(
                *x, is_causal="causal" in options, scale=options.get("scale"), enable_gqa=True
            ),
        )
        for name, mask, options in [
            ("causal", (), {"causal": True}),
            ("with an added mask", (MASK,), {"scale": 0.3}),
            ("with a boolean mask", (MASK * np.arange(9)[:, None] > 0,), {}),
        ]
    },
}
each_call = pytest.mark.parametrize(("name", "operands", "options", "in_torch"), CALLS.values(), ids=CALLS)


@each_call
def test_references_agree_with_pytorch(name, operands, options, in_torch):
    expected = in_torch(*(torch.from_numpy(x if x.dtype == bool else x.astype(np.float64)) for x in operands))
    tw.testing.assert_matches(expected, getattr(tw.reference, name)(*operands, **options), "relative_l2<1e-14")


@each_call
@pytest.mark.parametrize("device", FAMILIES)
def test_stages_are_the_reference_but_for_rounding(name, operands, options, in_torch, device):
    expected, run = getattr(tw.reference, name)(*operands, **options), getattr(tw, name)
    tw.testing.assert_matches(expected, run(*operands, **options, device=device, exact="all"), "relative_l2<1e-14")
    tw.testing.assert_matches(expected, run(*operands, **options, device=device), "relative_l2<0.04,mismatches>0")


@each_call
@pytest.mark.parametrize("device", FAMILIES)
def test_a_window_of_the_inputs_gives_that_window_of_the_result(name, operands, options, in_torch, device):
    call, asked = read_call(name, operands, device, dict(options))
    window, chosen = call.sample(2, 16, seed=3), call.resolve(asked)
    assert_same_bits(call.part(window).run(chosen), window.of(call.run(chosen)))


@pytest.mark.parametrize(
    "key", ["linear", "gelu by tanh", "mean of the first axis", "layer_norm down columns", "attention causal"]
)
@pytest.mark.parametrize("device", FAMILIES)
def test_the_analyses_follow_the_declaration(key, device):
    name, operands, options, _ = CALLS[key]
    result = getattr(tw, name)(*operands, **options, device=device)
    assert tw.diagnose(name, *operands, **options, observed=result, device=device).verdict == "exact"
    element = None if name == "attention" else (2,) * result.ndim
    explained = tw.explain(name, *operands, **options, device=device, element=element)
    assert explained.stages[0].alone > 1e-4
    assert element is None or explained.trace[-1].value == result[element]
    assert tw.tune(name, *operands, **options, device=device, gate="relative_l2<0.05").best

    result[(1,) * result.ndim] += 3
    assert tw.diagnose(name, *operands, **options, observed=result, device=device).fault.first == (1,) * result.ndim


def test_linear_adds_the_bias_after_the_sum_and_before_the_last_rounding():
    sums = tw.matmul(X, W.T, device="a100:dtype=bf16")
    result = tw.linear(X, W, BIAS, device="a100:dtype=bf16,out_dtype=bf16")
    assert_same_bits(result, (torch.from_numpy(sums) + torch.from_numpy(BIAS)).bfloat16().float())
    assert tw.compare(
        tw.linear(X, W, BIAS, device="a100:dtype=bf16"), tw.matmul(X, W.T, BIAS, "a100:dtype=bf16")
    ).mismatches
    assert_same_bits(tw.linear(X, W, device="n150"), tw.matmul(X, W.T, device="n150"))


def test_a_gpu_fuses_fma():
    a, b = W[:2]
    exact = [
        float(Fraction(x) * Fraction(y) - Fraction(z))
        for x, y, z in zip(*np.array([a, b, a * b]).tolist(), strict=True)
    ]
    assert_same_bits(tw.fma(a, b, -(a * b), device="h100"), exact)


def test_a_sum_follows_its_stated_tree():
    lanes = [np.float32(0)] * 4
    for index, value in enumerate(W[0]):
        lanes[index % 4] += value
    assert_same_bits(tw.sum(W[0], device="h100:sum_lanes=4"), (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]))


def test_the_manuals_new_op_needs_only_its_declaration(cli, monkeypatch):
    monkeypatch.setitem(catalogue.every_op(), "axpy", None)
    manual = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    exec(re.search(r"(?s)```py\n(.*?)```", manual)[1], {})

    np.savez("in.npz", a=W, b=W[0])
    call = "axpy", "in.npz:a", "in.npz:b", "--alpha", "0.3"
    assert cli("run", *call, "-d", "h100", "-o", "y.npy").status == 0
    assert_same_bits(np.load("y.npy"), np.float32(0.3) * W + W[0])
    assert "spill.scaled" in cli("explain", *call, "-d", "n150").out
    assert cli("diagnose", *call, "--observed", "y.npy", "-d", "h100", "--json").json["verdict"] == "exact"
    assert cli("tune", *call, "-d", "n150", "--gate", "pcc>0.99").status == 0


def test_options_reach_the_command_line(cli):
    np.savez("in.npz", q=Q, k=K, v=V, x=X, gamma=GAMMA)
    assert (
        cli("run", "attention", "in.npz:q", "in.npz:k", "in.npz:v", "--causal", "-d", "a100", "-o", "y.npy").status == 0
    )
    assert_same_bits(np.load("y.npy"), tw.attention(Q, K, V, causal=True, device="a100"))
    assert (
        cli(
            "run", "--axis", "-2", "layer_norm", "in.npz:x", "--beta", "in.npz:gamma", "-d", "n150", "-o", "y.npy"
        ).status
        == 0
    )
    assert_same_bits(np.load("y.npy"), tw.layer_norm(X, beta=GAMMA, axis=-2, device="n150"))
    assert "Cannot read 'last' as --axis" in cli("run", "sum", "in.npz:x", "--axis", "last", "-d", "n150").err
    assert "exp takes no --causal" in cli("run", "exp", "in.npz:x", "--causal", "-d", "n150").err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.linear(X, W.T, device="h100"), "Is w transposed"),
        (lambda: tw.linear(X, W, GAMMA, device="h100"), "one value for each of w's 40 rows"),
        (lambda: tw.softmax(X, axis=3, device="h100"), "cannot be reduced along axis 3"),
        (lambda: tw.sum(X, axis=(0, -3), device="h100"), "cannot be reduced"),
        (lambda: tw.sum(X, axis=1.5, device="h100"), "whole number"),
        (lambda: tw.gelu(X, approximate="fast", device="h100"), "none or tanh"),
        (lambda: tw.attention(Q[:, :3], K, V, device="h100"), "heads must divide"),
        (lambda: tw.attention(Q, K, V, MASK.T, device="h100"), "does not fit the scores"),
        (lambda: tw.exp(X, device="h100:kernel=mine"), "kernel=mine is not modelled for exp"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(tw.TiletwinError, match=message):
        call()


def test_help_shows_the_real_keywords():
    assert " ".join(inspect.signature(tw.log_softmax).parameters) == "x axis device threads progress settings"
    assert list(inspect.signature(tw.reference.sum).parameters) == ["x", "axis", "scaler"]


def test_a_star_import_leaves_pythons_names_alone():
    names = {}
    exec("from tiletwin import *\nfrom tiletwin.reference import *", names)
    assert "mean" in names
    assert not {"sum", "max", "torch"} & names.keys()
