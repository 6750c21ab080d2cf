"""`scaling` in whole models."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tiletwin as tw
import tiletwin.ggml
import tiletwin.torch

from support import assert_same_bits


def draws(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same(actual, a, b, device):
    assert_same_bits(actual.detach(), tw.matmul(a.detach(), b.detach(), device=device))


BACKWARD = {
    "scaling=tensor": ["scaling=tensor,dtype=e5m2/e4m3,promote_every=128"] * 2,
    "scaling=tensor,dtype=e4m3": ["scaling=tensor,promote_every=128"] * 2,
    "scaling=row": ["scaling=row,promote_every=128"] * 2,
    "scaling=block": ["scaling=block", "scaling=block_1d"],
}


@pytest.mark.parametrize("made", BACKWARD)
def test_a_linear_layer_and_its_gradients(made):
    layer, x, grad = torch.nn.Linear(160, 160, False), draws(160, 160) * 900, draws(160, 160, seed=1) * 1e-7
    with tw.torch.emulate(f"h100:{made}") as run:
        y = layer(x.requires_grad_())
        y.backward(grad)
    same(y, x, layer.weight.T, f"h100:{made}")
    same(x.grad, grad, layer.weight, f"h100:{BACKWARD[made][0]}")
    same(layer.weight.grad, grad.T, x, f"h100:{BACKWARD[made][1]}")
    assert not run.report().warnings


def test_a_gradient_on_the_right_is_the_one_in_e5m2():
    x, w, grad = draws(64, 64), draws(64, 64, seed=1).requires_grad_(), draws(64, 64, seed=2)
    with tw.torch.emulate("h100:scaling=tensor"):
        (x @ w).backward(grad)
    same(w.grad, x.T, grad, "h100:scaling=tensor,dtype=e4m3/e5m2,promote_every=128")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_forward_pass_is_not_taken_for_a_gradients(reentrant):
    model, grads = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)), []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        model.zero_grad()
        with tw.torch.emulate("h100:scaling=tensor"):
            forward(draws(16, 64).requires_grad_()).square().sum().backward()
        grads.append([x.grad for x in model.parameters()])
    assert all(map(torch.equal, *grads))


def test_under_the_preset_a_layer_returns_its_own_format():
    layer, x = torch.nn.Linear(256, 32), draws(8, 256) * 900
    with tw.torch.emulate("h100:preset=pytorch,scaling=row"), torch.no_grad():
        y = layer(x)
        wanted = tw.linear(x, layer.weight, layer.bias, device="h100:scaling=row,promote_every=128")
    assert_same_bits(y, wanted)


@pytest.mark.parametrize("plain", ["h100:dtype=bf16", "h100:preset=pytorch"])
def test_attention_and_convolutions_keep_their_formats(plain):
    q, results = draws(1, 2, 16, 64).bfloat16(), []
    for device in (plain, plain.replace("bf16", "e4m3") + ",scaling=row"):
        with tw.torch.emulate(device) as run:
            results.append([functional.scaled_dot_product_attention(q, q, q), functional.conv2d(q, q[..., :3, :3])])
    assert all(map(torch.equal, *results))
    assert any(choice.startswith("attention keeps") for choice in run.report().assumed)


def test_an_override_to_another_format_ends_the_scaling():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64, False), torch.nn.Linear(64, 8, False)), draws(4, 64)
    with tw.torch.emulate("h100:scaling=row", overrides=["1:dtype=bf16"]):
        y = model(x)
    hidden = tw.matmul(x, model[0].weight.detach().T, device="h100:scaling=row")
    same(y, hidden, model[1].weight.T, "h100:dtype=bf16")


@pytest.mark.parametrize(("size", "words"), [(900, "overflows beyond 448"), (1e-4, "underflows")])
def test_a_run_without_scales_says_where_it_does_not_fit(size, words):
    with tw.torch.emulate("h100:dtype=e4m3,saturate=true") as run:
        torch.nn.ModuleDict({"up": torch.nn.Linear(64, 8)})["up"](draws(4, 64) * size)
    (warning,) = run.report().warnings
    assert words in warning
    assert "scaling=row" in str(run.report())


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_tunes_code_gives_the_bits_that_were_scored(scaling):
    a, b = draws(32, 256) * 900, draws(256, 256, seed=1)
    found = tw.tune("matmul", a, b, device=f"h100:dtype=e4m3,scaling={scaling}", gate="pcc>=0.99")
    names = {"torch": torch, "a": a, "b": b}
    with tw.torch.emulate("h100"):
        exec(found.code, names)
    same(names["y"].float(), a, b, found.best)


def test_llama_cpp_scales_its_weights_products(files, tmp_path):
    def logits(device, **more):
        with tw.ggml.Model(files["F16"], device, context=64, **more) as model:
            return model.logits("hello there"), model.generate("hello", 4)

    fine, _ = logits("h100:dtype=fp16")
    coarse, made = logits("h100:scaling=row")
    assert 0.005 < np.linalg.norm(coarse - fine) / np.linalg.norm(fine) < 0.3
    # Saving takes the weights as they are, and every op step by step.
    again, watched = logits("h100:scaling=row", save="MUL_MAT", save_to=tmp_path)
    assert_same_bits(again, coarse)
    assert watched.tokens == made.tokens
    commands = {saved.file: saved.command for saved in watched.report.saved}
    assert all(("scaling=row" in command) != (".kq" in file) for file, command in commands.items())


@pytest.mark.slow
def test_row_scales_cost_a_trained_model_what_a_plain_quantiser_does():
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    except OSError as error:
        pytest.skip(str(error))
    text = (Path(__file__).parents[2] / "benchmarks" / "prose.txt").read_text("utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :128]
    expected = model(tokens).logits[0].log_softmax(-1)

    def divergence():
        return float((expected.exp() * (expected - model(tokens).logits[0].log_softmax(-1))).sum(-1).mean())

    def rounded(x):
        scale = 448 / x.abs().amax(-1, keepdim=True)
        return (x * scale).to(torch.float8_e4m3fn).float() / scale

    with tw.torch.emulate("h100:scaling=row", overrides=["lm_head:dtype=bf16"]):
        emulated = divergence()
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, w=layer.weight: rounded(x) @ rounded(w).T
    # One code that rounds the other way changes every later layer's roundings, so only the sizes can agree.
    assert emulated == pytest.approx(divergence(), rel=0.3)
    assert emulated < 0.04
