"""PyTorch's grouped product, against the plain products that it stands for."""

import pytest
import torch
import transformers

import tiletwin as tw

from support import assert_same_bits

H100 = "h100:dtype=bf16"
OFFSETS = torch.tensor([8, 8, 24, 40], dtype=torch.int32)
PARTS = slice(0, 8), slice(8, 8), slice(8, 24), slice(24, 40)
FORMS = {
    "rows": ((40, 64), (4, 64, 16), lambda mm, a, b: torch.cat([mm(a[p], b[i]) for i, p in enumerate(PARTS)])),
    "columns": ((4, 16, 64), (64, 40), lambda mm, a, b: torch.cat([mm(a[i], b[:, p]) for i, p in enumerate(PARTS)], 1)),
    "k": ((16, 40), (40, 24), lambda mm, a, b: torch.stack([mm(a[:, p], b[p]) for p in PARTS])),
    "batch": ((4, 16, 64), (4, 64, 8), lambda mm, a, b: mm(a, b)),
}


def rand(*shape, seed=0):
    return torch.from_numpy(tw.testing.random(shape, seed=seed)).float()


def on_h100(a, b):
    return tw.matmul(a, b, device=H100) if a.numel() and b.numel() else a.float() @ b.float()


@pytest.mark.parametrize(("device", "dtype"), [(H100, torch.float32), ("h100", torch.bfloat16)])
@pytest.mark.parametrize("form", FORMS)
def test_each_group_is_a_product_on_the_device(form, device, dtype):
    left, right, by_parts = FORMS[form]
    a, b = rand(*left).to(dtype), rand(*right, seed=1).to(dtype)
    with tw.torch.emulate(device) as run:
        actual = torch._grouped_mm(a, b, None if form == "batch" else OFFSETS)
    assert_same_bits(actual.float().numpy(), by_parts(on_h100, a, b).to(dtype).float().numpy())
    assert (run.ops["device"], run.report().assumed) == ({"_grouped_mm": 1}, [])


def test_other_cards_loop_over_cublas():
    with tw.torch.emulate("a100") as run:
        torch._grouped_mm(rand(40, 64).bfloat16(), rand(4, 64, 16).bfloat16(), OFFSETS)
    assert "cuBLAS" in run.report().assumed[0]


def test_offsets_that_fall_are_refused():
    with tw.torch.emulate(H100), pytest.raises(tw.InputError, match="offsets must rise"):
        torch._grouped_mm(rand(40, 64), rand(4, 64, 16), OFFSETS.flip(0))


def test_tensors_without_data_take_the_time_of_even_groups():
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((4096, 512), (4, 512, 512)))
    with tw.torch.emulate(H100) as grouped:
        torch._grouped_mm(a, b, OFFSETS.to("meta"))
    with tw.torch.emulate(H100) as plain:
        a[:1024] @ b[0]
    assert grouped.report().matmul_time.seconds == pytest.approx(4 * plain.report().matmul_time.seconds)


@pytest.mark.parametrize("device", [H100, "h100:dtype=e4m3,scaling=row"])
def test_a_mixture_trains_as_its_loop_over_experts_does(device):
    shape = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**shape, num_attention_heads=2, num_key_value_heads=2, num_local_experts=4)
    torch.manual_seed(0)
    model, tokens, outcomes = transformers.MixtralForCausalLM(config), torch.arange(24)[None], []
    for implementation in ("eager", "grouped_mm"):
        model.set_experts_implementation(implementation)
        model.zero_grad()
        with tw.torch.emulate(device) as run:
            logits = model(tokens).logits
            logits.square().sum().backward()
        outcomes.append((logits.detach(), model.model.layers[0].mlp.experts.down_proj.grad))
    assert run.ops["device"]["_grouped_mm"] == 6
    for looped, grouped in zip(*outcomes, strict=True):
        assert (looped - grouped).norm() < 1e-5 * looped.norm()
