"""How many times slower than float32 Tensix is.

The baseline is NumPy for matmul at 1024 cubed and for vector ops on 4096 x 4096, and PyTorch for attention.
"""

from functools import partial
from itertools import product

import numpy as np
import torch
from harness import arguments, ratio, report

import tiletwin as tw


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rms_norm(x, gamma):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gamma


def layer_norm(x, gamma, beta):
    return rms_norm(x - x.mean(-1, keepdims=True), gamma) + beta


def l2_norm(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-12)


def router_normalize(x):
    return x / x.sum(-1, keepdims=True)


def attention(q, k, v, causal):
    return torch.nn.functional.scaled_dot_product_attention(*map(torch.from_numpy, (q, k, v)), is_causal=causal)


def gelu(x):
    return torch.nn.functional.gelu(torch.from_numpy(x))


def main():
    options = arguments(__doc__)
    torch.set_num_threads(options.threads)
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 1024, 1024), np.float32)
    x, (gamma, beta) = rng.standard_normal((4096, 4096), np.float32), rng.standard_normal((2, 4096), np.float32)

    def measure(formula, operands, device, limit, remark="", **keywords):
        name = f"{formula.__name__} {device}{remark}"
        if options.only in name:
            run = partial(getattr(tw, formula.__name__), *operands, device=device, threads=options.threads)
            ours, theirs = (partial(function, **keywords) for function in (run, partial(formula, *operands)))
            report(name, ratio(ours, theirs, options.repeats), limit)

    for (fidelity, limit), wide in product([("LoFi", 11), ("HiFi2", 22), ("HiFi4", 10)], ["false", "true"]):
        measure(np.matmul, (a, b), f"n150:dtype=bf16,math_fidelity={fidelity},fp32_dest_acc_en={wide}", limit)
    for device in ("p150:dtype=fp32", "n150:dtype=fp16", "n150:dtype=bfp8_b", "n150:dtype=bf16,preset=ttnn"):
        measure(np.matmul, (a, b), device, 22)
    masked = a.copy()
    masked[::16] = -np.inf
    measure(np.matmul, (masked, b), "n150:dtype=bf16", 10, ", masked rows of -inf")
    measure(np.matmul, (np.maximum(a, 0), b), "n150:dtype=bf16", 22, ", zeros after ReLU")

    calls = [(softmax, x), (rms_norm, x, gamma), (layer_norm, x, gamma, beta), (l2_norm, x), (router_normalize, x)]
    for (formula, *operands), device in product(calls, ["p150:dtype=bf16,preset=herrera", "n150:dtype=bf16"]):
        measure(formula, operands, device, 10)

    ttnn = "n150:dtype=bf16,preset=ttnn"
    for formula, *operands in [*calls[:3], (np.exp, x), (gelu, x), (np.add, x, x.T.copy())]:
        measure(formula, operands, ttnn, 10)
    heads = rng.standard_normal((3, 1, 8, 1024, 64), np.float32)
    for causal, device in [(True, ttnn), (False, ttnn), (True, f"{ttnn},q_chunk_size=256,k_chunk_size=256")]:
        measure(attention, heads, device, 15, ", causal" * causal, causal=causal)


if __name__ == "__main__":
    main()
