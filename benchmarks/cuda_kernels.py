"""PyTorch's CUDA kernels as tiletwin computes them, against PyTorch's own on the CPU."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import arguments, ratio, report

import tiletwin as tw


def cases():
    for heads, shared, queries, keys, size, causal, limit in [
        (8, 8, 1024, 1024, 64, True, 8),
        (8, 8, 1024, 1024, 64, False, 12),
        (16, 4, 512, 512, 128, True, 12),
        (32, 8, 1, 4096, 128, False, 12),
    ]:
        q, k, v = (torch.randn(1, *shape, size) for shape in [(heads, queries), *[(shared, keys)] * 2])
        yield (
            f"{'causal ' * causal}attention, {heads} heads on {shared}, {queries} x {keys} x {size}",
            partial(tw.attention, q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=causal),
            partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal, enable_gqa=True),
            limit,
        )
    for rows, width, dtype in [(2048, 1024, torch.float32), (512, 4096, torch.bfloat16), (32, 50257, torch.float32)]:
        x, (gamma, beta) = torch.randn(rows, width, dtype=dtype), torch.randn(2, width, dtype=dtype)
        name = f"{rows} x {width}, {str(dtype).removeprefix('torch.')}"
        yield f"softmax, {name}", partial(tw.softmax, x), partial(x.softmax, -1), 6
        if width < 50257:
            layer_norm = partial(F.layer_norm, x, (width,), gamma, beta)
            yield f"layer_norm, {name}", partial(tw.layer_norm, x, gamma, beta), layer_norm, 6
            yield f"rms_norm, {name}", partial(tw.rms_norm, x, gamma), partial(F.rms_norm, x, (width,), gamma), 6


options = arguments(__doc__)
torch.set_num_threads(options.threads)
torch.manual_seed(0)
for name, ours, theirs, limit in cases():
    if options.only in name:
        on_card = partial(ours, device="a100:preset=pytorch", threads=options.threads)
        report(name, ratio(on_card, theirs, options.repeats), limit)
