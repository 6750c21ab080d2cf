"""SmolLM2-135M in bf16 with every op exact on an A100, and single small ops, against PyTorch's float32."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import arguments, best_times, report
from transformers import AutoModelForCausalLM, logging

import tiletwin as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALLS = 1000
NEW_TOKENS = 16


def emulated(function, options):
    """Each call has a block of its own, so it also pays for planning and for laying out the weights."""
    with tw.torch.emulate("a100", threads=options.threads) as run:
        function()
    assert run.ops["device"]
    assert not run.report().approximate
    assert not run.report().rejected


def compare(name, make, options, limit=None, calls=1):
    if options.only in name:
        ours, theirs = make(torch.bfloat16), make(torch.float32)
        ours, theirs = best_times(partial(emulated, ours, options), theirs, options.repeats)
        report(name, ours / theirs, limit, f"{1e3 * ours / calls:.3f} ms" + " each" * (calls > 1))


def model_and_tokens(dtype, count):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).requires_grad_(False)
    return model, torch.randint(model.config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))


def forward(dtype):
    return partial(*model_and_tokens(dtype, 256))


def decoding(dtype):
    model, prompt = model_and_tokens(dtype, 1)
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **length)


def repeated(op, dtype):
    x, weight = torch.randn(1, 576, dtype=dtype), torch.nn.Parameter(torch.randn(576, 576, dtype=dtype), False)
    return lambda: [op(x, weight) for _ in range(CALLS)]


chosen = arguments(__doc__)
logging.disable_progress_bar()
torch.set_num_threads(chosen.threads)
compare("256-token forward pass", forward, chosen, 5)
compare(f"decoding {NEW_TOKENS} tokens", decoding, chosen, calls=NEW_TOKENS)
for label, small in {"add": lambda x, _: x + x, "mean": lambda x, _: x.mean(-1), "linear": F.linear}.items():
    compare(f"one row of 576: {label}", partial(repeated, small), chosen, calls=CALLS)
