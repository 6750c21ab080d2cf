"""The kernels that a decoder calls in one pass, and what a server adds to them."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tiletwin._timing.language.config import Decoder
from tiletwin._timing.model import CostModel, Parameters, Parts

_CONTEXT_SAMPLES = 8


class KernelCall(NamedTuple):
    name: str
    kernel: str
    times: float
    keywords: dict[str, object]
    weights: int = 0
    """Values in each copy of a matmul's right operand, with every expert's."""


def _linear(name: str, times: int, m: int, k: int, n: int) -> KernelCall:
    return KernelCall(name, "matmul", times, {"m": m, "k": k, "n": n}, k * n)


def _mlp(
    model: Decoder, name: str, times: int, tokens: int, width: int, experts: int = 1, active: int = 1
) -> Iterator[KernelCall]:
    """Tokens choose experts evenly and independently, and only those that are chosen are read."""
    chosen = max(active, round(experts * (1 - (1 - active / experts) ** tokens)))
    rows, up = math.ceil(tokens * active / chosen), width * (1 + model.gated)
    for part, k, n in (("up", model.hidden, up), ("down", width, model.hidden)):
        yield KernelCall(
            f"{name} {part}", "matmul", times, {"batch": chosen, "m": rows, "k": k, "n": n}, experts * k * n
        )
    yield KernelCall(
        "activation", "silu_mul" if model.gated else "sigmoid", times, {"rows": tokens * active, "cols": width}
    )


def kernel_calls(model: Decoder, batch: int, queries: int, first_keys: int, steps: int = 1) -> Iterator[KernelCall]:
    """One pass over `queries` tokens of each request, on average while the cache grows for `steps` of them."""
    tokens, layers, width = batch * queries, len(model.windows), model.heads * model.head_dim
    yield _linear("qkv", layers, tokens, model.hidden, width + 2 * model.kv_heads * model.head_dim)
    heads = {"batch": batch, "heads": model.heads, "kv_heads": model.kv_heads, "head_dim": model.head_dim}
    samples = min(steps, _CONTEXT_SAMPLES)
    for window, count in Counter(model.windows).items():
        for sample in range(samples):
            keys = first_keys + (2 * sample + 1) * steps // (2 * samples)
            extents = {"queries": queries, "keys": keys, "window": window}
            yield KernelCall("attention", "attention", count / samples, {**heads, **extents})
    yield _linear("attention out", layers, tokens, width, model.hidden)
    if dense := layers - model.expert_layers:
        yield from _mlp(model, "mlp", dense, tokens, model.mlp)
    if sparse := model.expert_layers:
        yield _linear("router", sparse, tokens, model.hidden, model.experts)
        yield from _mlp(model, "experts", sparse, tokens, model.expert_mlp, model.experts, model.active_experts)
        # One kernel picks the experts, one gathers their rows, and one sums their results.
        yield KernelCall("routing", "softmax", sparse, {"rows": tokens, "cols": model.experts})
        yield KernelCall(
            "routing", "row_sum", 2 * sparse, {"rows": tokens * (model.active_experts + 1), "cols": model.hidden}
        )
        if model.shared_mlp:
            yield from _mlp(model, "shared experts", sparse, tokens, model.shared_mlp)
    # Servers fuse the residual sum into the norm, which then reads and writes two arrays.
    yield KernelCall("norm", "rms_norm", 2 * layers + 1, {"rows": 2 * tokens, "cols": model.hidden})
    yield _linear("logits", 1, batch, model.hidden, model.vocabulary)


class PassShape(NamedTuple):
    work: float
    """Cycles of the kernels, without their launches."""
    kernels: float
    requests: float


def _price(s: PassShape, p: Parameters) -> Parts:
    """A server replays a whole pass as one graph, so a kernel's launch costs less than when it is timed alone."""
    return {"kernels": s.work, "launch": s.kernels * p["kernel_gap"], "sampling": s.requests * p["request"]}


SERVER = CostModel("server", _price, {"kernel_gap": 4000.0, "request": 20000.0}, noise=0.03)
