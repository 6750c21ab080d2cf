"""Seeded dumps for `diagnose`: sound ones, and ones with a planted bug.

A kernel here is a function of the op's arguments. Most come from NumPy or PyTorch, and owe nothing to
tiletwin but the cast of their inputs. The rest are the device's own model, given its inputs in another order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import tiletwin as tw

PRODUCT_DEVICES = [
    "h100:dtype=bf16",
    "h100:dtype=bf16,out_dtype=bf16",
    "a100:dtype=fp16,out_dtype=fp16",
    "a100:dtype=tf32",
    "h100:dtype=e4m3",
    "mi300x:dtype=bf16",
    "n150:dtype=bf16",
    "n150:dtype=bf16,math_fidelity=HiFi2",
    "n150:dtype=bf16,preset=ttnn",
    "p150:dtype=bf16,math_fidelity=LoFi,fp32_dest_acc_en=true",
    "p150:dtype=fp32",
    "n150:dtype=bf16/bfp8_b,fp32_dest_acc_en=true,out_dtype=bf16",
]
VECTOR_DEVICES = [
    "h100:dtype=bf16",
    "h100:dtype=fp32",
    "a100:dtype=fp16,preset=pytorch",
    "mi300x:dtype=fp32",
    "n150:dtype=bf16",
    "n150:dtype=bf16,preset=ttnn",
    "p150:dtype=bf16,fp32_dest_acc_en=true",
    "p150:dtype=fp32",
]
ATTENTION_DEVICES = ["h100:dtype=bf16", "a100:dtype=fp16,preset=flash-attn", "mi300x:dtype=bf16", "n150:dtype=bf16"]
DISTRIBUTIONS = ("normal", "uniform", "heavy-tailed", "offset")
TORCH_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ACTIVATIONS = {"relu": functional.relu, "gelu": functional.gelu, "silu": functional.silu, "tanh": torch.tanh}


class Case(NamedTuple):
    op: str
    arguments: dict
    device: str
    distribution: str
    kernel: str
    bug: str | None
    dump: np.ndarray


class Problem(NamedTuple):
    op: str
    arguments: dict
    device: str
    kernels: dict[str, Callable]
    bugs: dict[str, Callable]
    """Each is given a kernel, and returns its spoilt result."""


def pick(rng, choices):
    return list(choices)[rng.integers(len(choices))]


def draw(rng, distribution, *shape):
    normal = rng.standard_normal(shape, np.float32)
    match distribution:
        case "uniform":
            return rng.random(shape, np.float32)
        case "heavy-tailed":
            return normal * np.exp(0.7 * rng.standard_normal(shape, np.float32))
        case "offset":
            return normal + 1
    return normal


def formats(op, arguments, device):
    """Of the first operand, the second and the result. Block formats have no counterpart outside, so bf16 stands in."""
    resolved = tw.resolve(op, **arguments, device=device)
    first, _, second = resolved.dtype.partition("/")
    return [name.replace("bfp8_b", "bf16") for name in (first, second or first, resolved.out_dtype)]


def stored(y, name):
    return torch.as_tensor(np.asarray(y, np.float32)).to(TORCH_TYPES[name]).float().numpy()


def tensors(arguments, dtype=torch.float32):
    return {
        key: torch.from_numpy(x.copy()).to(dtype) if isinstance(x, np.ndarray) else x for key, x in arguments.items()
    }


def with_arguments(arguments, **changes):
    return lambda kernel: kernel(**{key: x for key, x in (arguments | changes).items() if x is not None})


def output_bugs(rng, arguments):
    """Those that any op can have."""

    def spoil(change):
        def plant(kernel):
            y = np.array(kernel(**arguments))
            change(y.reshape(-1, y.shape[-1]), *(rng.integers(1, n) for n in (y.size // y.shape[-1], y.shape[-1])))
            return y

        return plant

    def scale(region, factor):
        return spoil(lambda y, row, column: y.__setitem__(region(row, column), y[region(row, column)] * factor))

    return {
        "output scaled": scale(lambda *_: ..., pick(rng, (0.9, 0.95, 0.98, 0.99, 1.01, 1.02, 1.05))),
        "one row scaled": scale(lambda row, _: row, pick(rng, (0.8, 1.1, 2))),
        "one column scaled": scale(lambda _, column: np.s_[:, column], pick(rng, (0.8, 1.1, 2))),
        "one tile scaled": scale(lambda *_: np.s_[:32, :32], pick(rng, (0.9, 0.97, 1.05))),
        "stale row": spoil(lambda y, row, _: y.__setitem__(row, y[row - 1])),
        "one wrong element": spoil(lambda y, row, column: y.__setitem__((row, column), np.abs(y).max() * -1)),
        "face transposed": spoil(lambda y, *_: y.__setitem__(np.s_[:16, :16], y[:16, :16].T.copy())),
    }


def product(rng, distribution, op):
    m, k, n = pick(rng, (32, 48, 64, 100)), pick(rng, (64, 100, 256, 320, 512, 1024)), pick(rng, (32, 64, 80, 128))
    device, size = pick(rng, PRODUCT_DEVICES), 1 / math.sqrt(k) if op == "fused linear" else 1
    a, b = draw(rng, distribution, m, k), draw(rng, distribution, k, n) * np.float32(size)
    bias = draw(rng, "normal", n) * np.float32(pick(rng, (0.3, 1)))
    if op == "matmul":
        first, added = "a", "c"
        arguments = {"a": a, "b": b} | ({"c": bias} if rng.random() < 0.4 else {})
    else:
        first, added, arguments = "x", "bias", {"x": a, "w": b.T.copy(), "bias": bias}
        if op == "fused linear":
            arguments |= {"activation": pick(rng, ACTIVATIONS), "w": (b - b.mean()).T.copy()}
        op = "linear"
    left, right, out = formats(op, arguments, device)
    order, step = rng.permutation(k), pick(rng, (16, 32, 64))

    def outside(sums):
        def kernel(a=None, b=None, c=0, x=None, w=None, bias=0, activation=None):
            a, b = (a, b) if x is None else (x, w.T)
            total = torch.as_tensor(sums(tw.cast(a, left), tw.cast(b, right)) + c + bias)
            return stored(ACTIVATIONS[activation](total) if activation else total, out)

        return kernel

    def in_blocks(a, b, keep=lambda x: x):
        total = np.float32(0)
        for start in range(0, k, step):
            total = keep(total + a[:, order[start : start + step]] @ b[order[start : start + step]])
        return total

    def reordered(**given):
        moved = {key: x[order] if key == "b" else x[:, order] for key, x in given.items() if key in "abxw"}
        return getattr(tw, op)(**given | moved, device=device)

    kernels = {
        "NumPy": outside(np.matmul),
        "NumPy, in shuffled blocks": outside(in_blocks),
        "NumPy, each block's sum stored": outside(lambda a, b: in_blocks(a, b, lambda x: stored(x, out))),
        "the device, reordered": reordered,
        "the device, reversed": lambda **given: getattr(tw, op)(
            **given | {key: np.flip(x, 0 if key == "b" else 1) for key, x in given.items() if key in "abxw"},
            device=device,
        ),
    }

    def weighing(block, factor):
        weights = np.ones(k, np.float32)
        weights[block] = factor
        return with_arguments(arguments, **{first: a * weights})

    start, pair = 32 * rng.integers(k // 32), rng.choice(k, 2, replace=False)
    swapped = a.copy()
    swapped[:, pair] = a[:, pair[::-1]]
    bugs = output_bugs(rng, arguments) | {
        "last k lost": weighing(np.s_[-1:], 0),
        "last 8 k lost": weighing(np.s_[-8:], 0),
        "one k lost": weighing(rng.integers(k), 0),
        "K block lost": weighing(np.s_[start : start + 32], 0),
        "K block twice": weighing(np.s_[start : start + 16], 2),
        "two k swapped in one operand": with_arguments(arguments, **{first: swapped}),
    }
    if added in arguments:
        changes = {"left out": None, "halved": bias / 2, "twice": bias * 2, "shifted": np.roll(bias, 1)}
        bugs |= {f"bias {name}": with_arguments(arguments, **{added: x}) for name, x in changes.items()}
    if activation := arguments.get("activation"):
        other = pick(rng, sorted(ACTIVATIONS.keys() - {activation}))
        bugs["activation left out"] = with_arguments(arguments, activation=None)
        bugs["wrong activation"] = with_arguments(arguments, activation=other)
        bugs["activation before the bias"] = lambda kernel: with_arguments(arguments, bias=None)(kernel) + bias
    return Problem(op, arguments, device, kernels, bugs)


def scaled_fp8(rng, distribution, op):
    m, k, n = pick(rng, (32, 64)), pick(rng, (128, 256, 512)), pick(rng, (32, 64))
    device = pick(rng, ("b200:dtype=e4m3", "rtx5090:dtype=e4m3,out_dtype=bf16"))
    a, scale_a = tw.quantize(draw(rng, distribution, m, k) * 2.0 ** rng.integers(-1, 2, (m, 1)), "mxfp8", axis=-1)
    b, scale_b = tw.quantize(draw(rng, distribution, k, n), "mxfp8", axis=-2)
    arguments = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    out, blocks = formats("matmul", arguments, device)[2], rng.permutation(k // 32)
    order = (blocks[:, None] * 32 + np.arange(32)).reshape(-1)
    kernels = {
        "NumPy": lambda a, b, scale_a, scale_b: stored((a * scale_a.repeat(32, 1)) @ (b * scale_b.repeat(32, 0)), out),
        "the device, reordered": lambda a, b, scale_a, scale_b: tw.matmul(
            a[:, order], b[order], scale_a=scale_a[:, blocks], scale_b=scale_b[blocks], device=device
        ),
    }
    one_off = scale_b.copy()
    one_off[rng.integers(k // 32), rng.integers(n)] *= 2
    changes = {
        "scales a block late": {"scale_a": np.roll(scale_a, 1, 1)},
        "scales of the next row": {"scale_a": np.roll(scale_a, 1, 0)},
        "first block's scales throughout": {"scale_b": scale_b[:1].repeat(k // 32, 0)},
        "scales left out": {"scale_b": np.ones_like(scale_b)},
        "scales inverted": {"scale_a": 1 / scale_a},
        "one scale wrong": {"scale_b": one_off},
    }
    bugs = {name: with_arguments(arguments, **change) for name, change in changes.items()}
    return Problem("matmul", arguments, device, kernels, output_bugs(rng, arguments) | bugs)


def by_steps(op, x, gamma=1, beta=0, eps=0, one_pass=False, divisor=None):
    """As a model's eager code has it: each step is rounded to the tensors' format."""
    if op == "softmax":
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)
    mean = x.mean(-1, keepdim=True) if op == "layer_norm" else 0
    if one_pass:
        variance = (x * x).mean(-1, keepdim=True) - mean * mean
    else:
        variance = ((x - mean) ** 2).sum(-1, keepdim=True) / (divisor or x.shape[-1])
    return (x - mean) * (variance + eps).rsqrt() * gamma + beta


def row_op(rng, distribution, op):
    rows, width, device = pick(rng, (17, 32, 64)), pick(rng, (64, 100, 256, 768, 1024)), pick(rng, VECTOR_DEVICES)
    x = draw(rng, distribution, rows, width)
    arguments = {"x": x}
    if op != "softmax":
        x = x * np.float32(pick(rng, (1, 1, 0.01)))
        if op == "layer_norm" and distribution == "offset" and "fp32" in device and "150" not in device:
            x = draw(rng, "normal", rows, width) + 30
        arguments = {"x": x, "gamma": 1 + draw(rng, "normal", width) / 10, "eps": pick(rng, (1e-5, 1e-6))}
        arguments |= {"beta": draw(rng, "normal", width) / 10} if op == "layer_norm" else {}
    name, _, out = formats(op, arguments, device)
    dtype, order = TORCH_TYPES[name], rng.permutation(width)

    def fused(x, gamma=None, beta=None, eps=None):
        if op == "softmax":
            return x.softmax(-1)
        return (
            functional.layer_norm(x, (width,), gamma, beta, eps)
            if op == "layer_norm"
            else (functional.rms_norm(x, (width,), gamma, eps))
        )

    def widened(given):
        return {key: x.float() if torch.is_tensor(x) else x for key, x in tensors(given, dtype).items()}

    def reordered(**given):
        moved = {key: x[..., order] for key, x in given.items() if isinstance(x, np.ndarray)}
        return getattr(tw, op)(**given | moved, device=device)[:, np.argsort(order)]

    kernels = {
        "PyTorch": lambda **given: fused(**tensors(given, dtype)).float().numpy(),
        "PyTorch, step by step": lambda **given: by_steps(op, **tensors(given, dtype)).float().numpy(),
        "PyTorch, in one pass": lambda **given: stored(by_steps(op, **widened(given), one_pass=True), out),
        "the device, reordered": reordered,
        "the device": lambda **given: getattr(tw, op)(**given, device=device),
    }
    bugs = output_bugs(rng, arguments)
    if op == "softmax":
        bugs["wrong temperature"] = with_arguments(arguments, x=x * np.float32(pick(rng, (math.log(2), 0.95, 1.05))))
        bugs["last 8 left out of the sum"] = lambda kernel: (y := kernel(x=x)) / y[:, :-8].sum(1, keepdims=True)
    else:
        gamma, eps = arguments["gamma"], arguments["eps"]
        changes = {"left out": None, "plus one": 1 + gamma, "shifted": np.roll(gamma, 1), "twice": gamma**2}
        bugs |= {f"gamma {name}": with_arguments(arguments, gamma=x) for name, x in changes.items()}
        bugs |= {f"eps times {by:.2g}": with_arguments(arguments, eps=eps * by) for by in (0.1, 10, 32)}
        for label, divisor in {"n - 1": width - 1, "a padded width": width + (-width % 128 or 32)}.items():
            bugs[f"variance over {label}"] = lambda _, by=divisor: by_steps(
                op, **widened(arguments), divisor=by
            ).numpy()
    if op == "layer_norm":
        bugs["beta left out"] = with_arguments(arguments, beta=None)
    return Problem(op, arguments, device, kernels, bugs)


def elementwise(rng, distribution, op):
    shape, device = (pick(rng, (32, 50)), pick(rng, (64, 100))), pick(rng, VECTOR_DEVICES)
    op = pick(rng, ("gelu", "silu", "exp", "add", "mul", "silu_mul", "sum"))
    steps = {
        "gelu": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
        "silu": lambda x: x * torch.sigmoid(x),
        "exp": lambda x: x.exp(),
        "add": lambda a, b: a + b,
        "mul": lambda a, b: a * b,
        "silu_mul": lambda a, b: functional.silu(a) * b,
        "sum": lambda x: x.float().flip(-1).cumsum(-1)[..., -1],
    }[op]
    names, shape = "ab" if op in ("add", "mul", "silu_mul") else "x", (*shape[::-1], 96) if op == "sum" else shape
    arguments = {name: draw(rng, distribution, *shape).clip(-8, 8) for name in names}
    name, _, out = formats(op, arguments, device)
    kernels = {
        "PyTorch, step by step": lambda **given: stored(steps(**tensors(given, TORCH_TYPES[name])).float(), out),
        "PyTorch, in fp32": lambda **given: stored(steps(**tensors(given)), out),
        "the device": lambda **given: getattr(tw, op)(**given, device=device),
    }
    last = arguments[names[-1]]
    bugs = output_bugs(rng, arguments)
    bugs["operand scaled"] = with_arguments(arguments, **{names[-1]: last * np.float32(pick(rng, (0.97, 1.1)))})
    bugs["last column stale"] = with_arguments(arguments, **{names[-1]: np.append(last[..., :-1], last[..., :1], -1)})
    return Problem(op, arguments, device, kernels, bugs)


def online_attention(q, k, v, dtype, block, causal=False, scale=None, mask=None, rescales=True):
    """FlashAttention's recurrence, in fp32 but for the weights."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3).float() for x in (k, v))
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5)
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool) if mask is None else mask.bool()
    scores = scores.masked_fill(~(seen.tril() if causal else seen), -1e30)
    peak, total, out = torch.tensor(-1e30), 0, 0
    for start in range(0, k.shape[-2], block):
        part, before = scores[..., start : start + block], peak
        peak = torch.maximum(peak, part.amax(-1, keepdim=True))
        weights, factor = (part - peak).exp(), (before - peak).exp()
        total = total * factor + weights.sum(-1, keepdim=True)
        out = out * (factor if rescales else 1) + weights.to(dtype).float() @ v[..., start : start + block, :]
    return (out / total).to(dtype).float().numpy()


def attention(rng, distribution, op):
    shared, tokens, size = pick(rng, (2, 4)), pick(rng, (64, 80, 128)), pick(rng, (32, 64))
    device, causal, block = pick(rng, ATTENTION_DEVICES), bool(rng.integers(2)), pick(rng, (16, 32))
    q, k, v = (draw(rng, distribution, 1, heads, tokens, size) for heads in (4, shared, shared))
    arguments = {"q": q, "k": k, "v": v, "causal": causal}
    dtype, key = TORCH_TYPES[formats(op, arguments, device)[0]], np.arange(tokens)

    def fused(q, k, v, causal, scale=None, mask=None):
        if mask is not None:
            mask, causal = mask.bool().tril() if causal else mask.bool(), False
        y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
        return y.float().numpy()

    def reordered(q, k, **rest):
        plain = {"preset": None} if "mask" in rest else {}
        return tw.attention(q[..., ::-1], k[..., ::-1], **rest, device=tw.device(device, **plain))

    kernels = {
        "PyTorch": lambda **given: fused(**tensors(given, dtype)),
        "PyTorch, online softmax": lambda **given: online_attention(**tensors(given, dtype), dtype=dtype, block=block),
        "the device, reordered": reordered,
    }
    lost = pick(rng, range(1, tokens // 16))
    changes = {
        "causal flipped": {"causal": not causal},
        "wrong scale": {"scale": size**-0.5 * pick(rng, (math.log(2), 0.9, 1.1, 2**0.5))},
        "heads mapped in turn": {name: x[:, [0, 1, 0, 1]] for name, x in (("k", k), ("v", v))},
        "key block lost": {"mask": np.tile(key // 16 != lost, (tokens, 1))},
        "last key lost": {"mask": np.tile(key < tokens - 1, (tokens, 1))},
    }
    if causal:
        changes["mask off by one"] = {"causal": False, "mask": key <= key[:, None] + 1}
    bugs = output_bugs(rng, arguments) | {name: with_arguments(arguments, **x) for name, x in changes.items()}
    bugs["missed rescale"] = lambda _: online_attention(
        **tensors(arguments, dtype), dtype=dtype, block=block, rescales=False
    )
    return Problem(op, arguments, device, kernels, bugs)


KINDS = [
    *[(product, "matmul")] * 4,
    *((product, "linear"), (product, "fused linear"), (scaled_fp8, "fp8 with scales"), (attention, "attention")),
    *((row_op, "softmax"), (row_op, "rms_norm"), (row_op, "layer_norm"), (elementwise, "elementwise")),
]


def kind_of(seed):
    return KINDS[seed % len(KINDS)][1]


def case(seed, has_bug):
    """A bug counts if it at least doubles the declared device's own relative L2 error. Others are drawn again."""
    rng, (make, kind) = np.random.default_rng([seed, has_bug]), KINDS[seed % len(KINDS)]
    while True:
        distribution = pick(rng, DISTRIBUTIONS)
        op, arguments, device, kernels, bugs = make(rng, distribution, kind)
        kernel = pick(rng, [name for name in kernels if has_bug or name != "the device"])
        sound = kernels[kernel](**arguments)
        if not has_bug:
            return Case(op, arguments, device, distribution, kernel, None, sound)
        common, own = list(bugs)[:7], list(bugs)[7:]
        bug = pick(rng, own if rng.random() < 0.65 else common)
        dump = stored(bugs[bug](kernels[kernel]), formats(op, arguments, device)[2])
        exact, declared = getattr(tw.reference, op)(**arguments), getattr(tw, op)(**arguments, device=device)
        errors = [np.linalg.norm(y - exact) for y in (dump, declared, sound)]
        if errors[0] >= 2 * max(errors[1:]):
            return Case(op, arguments, device, distribution, kernel, bug, dump)
