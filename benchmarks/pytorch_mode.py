"""SmolLM2-135M in bf16 with every op exact on an A100, and single small ops, against PyTorch's float32."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import arguments, ratio, report
from transformers import AutoModelForCausalLM

import tiletwin as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALLS = 200
NEW_TOKENS = 16


def emulated(function, options):
    """Each call has a block of its own, so it also pays for planning and for laying out the weights."""
    with tw.torch.emulate("a100", threads=options.threads) as run:
        function()
    assert run.ops["device"]
    assert not run.report().approximate
    assert not run.report().rejected


def compare(name, make, options, limit=None):
    if options.only in name:
        ours, theirs = make(torch.bfloat16), make(torch.float32)
        report(name, ratio(partial(emulated, ours, options), theirs, options.repeats), limit)


def model_and_tokens(dtype, count):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).requires_grad_(False)
    return model, torch.randint(model.config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))


def forward(dtype):
    return partial(*model_and_tokens(dtype, 256))


def decoding(dtype):
    model, prompt = model_and_tokens(dtype, 1)

    def decode():
        cache = None
        for _ in range(NEW_TOKENS):
            cache = model(prompt, past_key_values=cache).past_key_values

    return decode


def repeated(op, dtype):
    x, weight = torch.randn(1, 576, dtype=dtype), torch.nn.Parameter(torch.randn(576, 576, dtype=dtype), False)
    return lambda: [op(x, weight) for _ in range(CALLS)]


chosen = arguments(__doc__)
torch.set_num_threads(chosen.threads)
compare("256-token forward pass", forward, chosen, 5)
compare(f"decoding {NEW_TOKENS} tokens", decoding, chosen)
for label, small in {"add": lambda x, _: x + x, "mean": lambda x, _: x.mean(-1), "linear": F.linear}.items():
    compare(f"one row of 576: {label}", partial(repeated, small), chosen)
