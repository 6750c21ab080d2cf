"""`tune` on whole models."""

import json
import re
import shlex
from collections import OrderedDict

import pytest
import torch
from torch import nn

import tiletwin as tw
import tiletwin.ggml
import tiletwin.torch

MANY, WIDTH = 2**12, 1536
"""Large enough for fp8 to be quicker on an L40S."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.touchy, self.idle = (nn.Linear(WIDTH, WIDTH, False) for _ in range(2))

    def forward(self, x):
        return 3 * self.touchy(x) + self.idle(x) / 300


@pytest.fixture(scope="module")
def planted():
    """One kind of layer decides the output, and the other hardly counts."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(Block(), Block()), torch.randn(8, WIDTH)


def divergence(model, x, device, overrides):
    with torch.no_grad():
        wanted = model(x).double().log_softmax(-1)
        with tw.torch.emulate(device, overrides=overrides):
            got = model(x)
    return torch.nn.functional.kl_div(got.double().log_softmax(-1), wanted, reduction="batchmean", log_target=True)


@pytest.mark.parametrize(
    ("device", "coarse"), [("l40s", "e4m3"), pytest.param("wormhole", "LoFi", marks=pytest.mark.slow)]
)
def test_only_the_kind_that_hardly_counts_gets_a_coarse_format(planted, device, coarse):
    told = []
    found = tw.tune(*planted, device=device, gate="kl<=3e-4", price_tokens=MANY, progress=told.append)
    chosen = found.best.overrides
    assert list(chosen) == ["mm@*.touchy", "mm@*.idle"]
    assert [coarse in settings for settings in chosen.values()] == [False, True]
    assert found.best.kl_divergence == pytest.approx(float(divergence(*planted, device, chosen)), rel=0.01)
    assert found.best.kl_divergence <= 3e-4
    assert found.best.seconds < found.untuned.seconds
    assert not any(trial.passes for trial in found.trials if trial.seconds < found.best.seconds)
    assert told == sorted(told)
    assert told[-1] == 1
    names = {"tiletwin": tw}
    exec(found.code, names)
    assert names["overrides"] == chosen
    assert json.loads(json.dumps(found.as_dict()))["best"]["overrides"] == chosen


def test_a_loose_gate_takes_the_quickest_and_its_time_is_the_cost_models(planted):
    found = tw.torch.tune(*planted, device="l40s", gate="top-1>=0.5", price_tokens=MANY)
    assert set(found.best.overrides.values()) == {"dtype=e4m3,scaling=row"}
    assert len(found.trials) == 2
    one = tw.estimate("matmul", m=MANY, k=WIDTH, n=WIDTH, device="l40s:dtype=e4m3,out_dtype=fp32,promote_every=128")
    assert found.best.seconds == pytest.approx(4 * one.seconds)


def test_where_nothing_is_quicker_the_device_stays_as_it_is():
    found = tw.tune(nn.Linear(64, 64).bfloat16(), torch.ones(4, 64).bfloat16(), device="h100", gate="kl<=1")
    assert found.best is found.untuned
    assert "overrides" not in found.code
    assert "price_tokens" in found.summary


def test_settings_that_were_made_stay_and_none_may_pass(planted):
    found = tw.tune(*planted, device="h100:dtype=e4m3", gate="kl<=1e-9")
    assert found.best is None
    assert {x for trial in found.trials for x in trial.overrides.values()} == {"scaling=row", "scaling=block"}
    assert "None of the" in str(found)


def test_a_selector_that_reaches_another_kind_is_laid_first():
    def named(**children):
        return nn.Sequential(OrderedDict(children))

    model = nn.Sequential(named(attention=named(output=nn.Linear(64, 64)), output=nn.Linear(64, 64)))
    found = tw.tune(model, torch.ones(4, 64), device="h100", gate="kl<=1", price_tokens=MANY)
    assert list(found.trials[0].overrides) == ["addmm@*.output", "addmm@*.attention.output"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gate": "pcc>=0.99"}, "kl"),
        ({"gate": "kl>=0.1"}, "upper limit"),
        ({"gate": "top1>=95"}, "fraction"),
        ({"price_tokens": 0}, "price_tokens"),
        ({"device": "h100:dtype=bf16"}, "nothing to tune"),
        ({"resume": "kept.json"}, "for an op"),
    ],
)
def test_refusals(planted, keywords, message):
    with pytest.raises(tw.InputError, match=message):
        tw.tune(*planted, **{"device": "h100", "gate": "kl<=0.1"} | keywords)


@pytest.mark.parametrize(("model", "message"), [(nn.ReLU(), "0 kinds"), (nn.Linear(8, 1), "logits")])
def test_a_model_needs_linear_layers_and_logits(model, message):
    with pytest.raises(tw.InputError, match=message):
        tw.tune(model, torch.ones(2, 8), device="h100", gate="kl<=0.1")


def test_the_command_tunes_a_gguf_file(files, cli):
    words = "tune", str(files["F16"]), "--device", "wormhole", "--prompt", "hello there", "--price-tokens", str(MANY)
    found = json.loads(cli(*words, "--gate", "kl<=10", "--json").out)
    assert {"MUL_MAT@blk.*.ffn_down", "MUL_MAT@blk.*.attn_q"} <= found["best"]["overrides"].keys()
    assert found["best"]["kl_divergence"] > found["untuned"]["kl_divergence"]
    assert found["report"]["unused_selectors"] == []
    assert cli(*shlex.split(found["code"].replace("\\\n", ""))[1:], "-n", "1").status == 0
    failed = cli(*words[:3], "h100:dtype=e4m3", *words[4:], "--gate", "kl<=0", "--all")
    assert failed.status == 1
    assert re.search(r"fails +A A A.*\nA +scaling=(row|block)", failed.out, re.DOTALL)
    assert cli(*words[:4], "--gate", "kl<=1").status == 2
