"""SmolLM2-135M-Instruct's perplexity and KL divergence in llama.cpp, as a Markdown table. Arguments name other devices.

The figures are those of `Model.compare`. The baseline is run once for all devices, and no layer is isolated.
"""

import sys
from pathlib import Path

import numpy as np

import tiletwin as tw
from tiletwin._models.comparison import PredictionScores
from tiletwin._parallel import spans

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("prose.txt").read_text("utf-8")
DEVICES = [
    *(f"h100:dtype={name}" for name in ("fp16", "bf16", "e4m3", "e4m3,saturate=true")),
    *(f"h100:dtype=e4m3,scaling={name}" for name in ("tensor", "row", "block")),
    "b200:dtype=mxfp8",
    "b200:dtype=nvfp4",
    "a100:dtype=fp16,accumulate=fp16",
    "mi300x:dtype=bf16",
    *(f"wormhole:math_fidelity={name}" for name in ("HiFi4", "HiFi2", "LoFi")),
    *(f"wormhole:fp32_dest_acc_en=true,math_fidelity={name}" for name in ("HiFi4", "HiFi2", "LoFi")),
    *(f"wormhole:fp32_dest_acc_en=true,dtype=bf16/{name}" for name in ("bfp8_b", "bfp4_b")),
    "blackhole:fp32_dest_acc_en=true",
    "h100:preset=llama.cpp",
]


def logits(llama, tokens):
    for window in spans(len(tokens) - 1, 512):
        llama.forget()
        yield llama.decode(tokens[window], every=True)


with tw.ggml.Model(MODEL, "h100") as model, model._baseline() as baseline:
    tokens = baseline.llama.tokenize(TEXT)
    expected = np.concatenate(list(logits(baseline.llama, tokens)))

print("| Device | Perplexity | KL divergence | Top-1 agreement |\n| --- | ---: | ---: | ---: |")
for device in sys.argv[1:] or DEVICES:
    totals = PredictionScores()
    with tw.ggml.Model(MODEL, device) as model:
        totals.add(expected, np.concatenate(list(logits(model._llama, tokens))), np.array(tokens[1:]))
    scores = totals.result()
    print(
        f"| `{device}` | {scores.perplexity:.2f} | {scores.kl_divergence:.2g} | {scores.top1_agreement:.1%} |",
        flush=True,
    )
print(f"\nThe baseline's perplexity is {scores.cpu_perplexity:.2f}, over {scores.tokens} tokens.")
