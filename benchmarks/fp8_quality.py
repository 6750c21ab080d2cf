"""SmolLM2-135M-Instruct's KL divergence in PyTorch under each fp8 scaling, as a Markdown table."""

from pathlib import Path

import torch
import transformers

import tiletwin as tw
import tiletwin.torch

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
SETTINGS = ("dtype=e4m3", "dtype=e4m3,saturate=true", "scaling=tensor", "scaling=row", "scaling=block")

torch.set_grad_enabled(False)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
text = Path(__file__).with_name("prose.txt").read_text("utf-8")
tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
expected = model(tokens).logits[0].double().log_softmax(-1)


def divergence(device: str, overrides: list[str]) -> float:
    with tw.torch.emulate(device, overrides=overrides):
        logits = model(tokens).logits[0]
    return float((expected.exp() * (expected - logits.double().log_softmax(-1))).sum(-1).mean())


print("| `h100` with | Every linear layer | `lm_head` in bf16 |\n| --- | ---: | ---: |")
for settings in SETTINGS:
    whole, spared = (divergence(f"h100:{settings}", overrides) for overrides in ([], ["lm_head:dtype=bf16"]))
    print(f"| `{settings}` | {whole:.2g} | {spared:.2g} |", flush=True)
