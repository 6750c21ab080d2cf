"""The PyTorch calls that are checked. Each is the same function on a card and under `emulate`."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tiletwin.testing import random
from tiletwin.torch._unit import Tensor

Shape = tuple[int, ...]
_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}
_TOKENS, _WIDTH, _HIDDEN, _HEADS, _WORDS = 48, 128, 320, 2, 256
_PRODUCTS = ((1, 1024, 256), (8, 1024, 128), (64, 512, 64), (32, 8192, 64), (48, 203, 40))
_MODEL_WEIGHTS = (*[(_WIDTH, _WIDTH)] * 4, (_HIDDEN, _WIDTH), (_HIDDEN, _WIDTH), (_WIDTH, _HIDDEN), (_WORDS, _WIDTH))
MODEL = "a small Llama's logits"


class TorchCall(NamedTuple):
    case: str
    """Calls with one name share a line of the report."""
    function: Callable[..., Tensor]
    dtype: str
    shapes: tuple[Shape, ...]
    has_schedule: bool = False
    """It is `F.linear`, whose order along K is the library's to choose."""

    @property
    def key(self) -> str:
        return f"{self.case} {self.dtype} {self.shapes}"

    def inputs(self, seed: int) -> list[Tensor]:
        first = zlib.crc32(f"{seed} {self.key}".encode())
        arrays = (random(shape, seed=first + number, spread=4) for number, shape in enumerate(self.shapes))
        return [torch.from_numpy(x).to(_TYPES[self.dtype]) for x in arrays]

    def __call__(self, inputs: list[Tensor]) -> Tensor:
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if self.dtype == "tf32" else "ieee"
        try:
            with torch.no_grad():
                return self.function(*inputs).float().cpu()
        finally:
            matmul.fp32_precision = before


def _attention(backend: SDPBackend, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _scaled_mm(is_fast: bool, a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    left, right = (x.to(torch.float8_e4m3fn) for x in (a, b))
    return torch._scaled_mm(left, right.T, rows, columns, out_dtype=torch.bfloat16, use_fast_accum=is_fast)


def _under_autocast(x: Tensor, w: Tensor) -> Tensor:
    with torch.autocast("cuda"):
        return functional.linear(x, w).softmax(-1)


def _llama(x: Tensor, gamma: Tensor, *weights: Tensor) -> Tensor:
    """Two blocks that share their weights, written as Hugging Face writes them."""

    def norm(x: Tensor) -> Tensor:
        wide = x.float()
        return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)

    *projections, out, gate, up, down, head = (weight / 16 for weight in weights)
    steps = torch.arange(0, _WIDTH // _HEADS, 2, device=x.device).float() / (_WIDTH // _HEADS)
    angles = (torch.arange(_TOKENS, device=x.device)[:, None] * (1 / 10000**steps)).repeat(1, 2)
    for _ in range(2):
        q, k, v = (functional.linear(norm(x), w).view(1, _TOKENS, _HEADS, -1).transpose(1, 2) for w in projections)
        attended = _attention(SDPBackend.FLASH_ATTENTION, True, rotated(q), rotated(k), v)
        x = x + functional.linear(attended[0].transpose(0, 1).flatten(1), out)
        x = x + functional.linear(
            functional.silu(functional.linear(norm(x), gate)) * functional.linear(norm(x), up), down
        )
    return functional.linear(norm(x), head)


_OF_ONE: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in ("exp", "exp2", "tanh", "erf", "sigmoid", "sin", "cos", "reciprocal")},
    "log": lambda x: x.abs().log(),
    "sqrt": lambda x: x.abs().sqrt(),
    "rsqrt": lambda x: x.abs().rsqrt(),
    "pow": lambda x: x.abs() ** 1.7,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu with tanh": partial(functional.gelu, approximate="tanh"),
    "division": lambda x: torch.cat([x / x.flip(0), x / 3]),
    "add with alpha": lambda x: x.add(x.flip(0), alpha=0.3),
}
_OF_ROWS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[1:], x[0], x[0].flip(0)),
    "rms_norm": lambda x: functional.rms_norm(x, x.shape[1:], x[0], 1e-5),
    "cumsum": lambda x: x.cumsum(-1),
}


def torch_calls() -> Iterator[TorchCall]:
    """The products come first, since later calls need their schedules."""
    for dtype in _TYPES:
        of_model = ((_TOKENS, *shape[::-1]) for shape in dict.fromkeys(_MODEL_WEIGHTS) if dtype == "bf16")
        for m, k, n in (*_PRODUCTS, *of_model):
            yield TorchCall(f"linear, {dtype} {m}x{k}x{n}", functional.linear, dtype, ((m, k), (n, k)), True)
    yield TorchCall("linear with a bias", functional.linear, "bf16", ((64, 256), (64, 256), (64,)), True)
    yield TorchCall("autocast", _under_autocast, "fp32", ((64, 512), (64, 512)))
    for is_fast in (False, True):
        for name, scales in (("tensor", ((), ())), ("row", ((32, 1), (1, 64)))):
            case = f"_scaled_mm, {name} scales{', fast' * is_fast}"
            yield TorchCall(case, partial(_scaled_mm, is_fast), "fp32", ((32, 1024), (64, 1024), *scales))
    for dtype in ("fp32", "bf16"):
        for name, function in _OF_ONE.items():
            yield TorchCall(name, function, dtype, ((1024,),))
        for name, function in _OF_ROWS.items():
            for shape in ((5, 50), (3, 1000), (2, 3001)) if dtype == "fp32" else ((2, 12296),):
                yield TorchCall(name, function, dtype, (shape,))
        for shape, axis in (((64, 100), 1), ((64, 577), 1), ((3, 40000), 1), ((300, 64), 0)):
            yield TorchCall("sum", partial(torch.sum, dim=axis), dtype, (shape,))
            yield TorchCall("mean", partial(torch.mean, dim=axis), dtype, (shape,))
    for name, causal, queries, keys in (
        ("causal", True, (1, 1, 200, 64), (1, 1, 200, 64)),
        ("grouped", False, (1, 2, 32, 128), (1, 1, 100, 128)),
        ("split keys", False, (1, 8, 1, 64), (1, 2, 1500, 64)),
    ):
        yield TorchCall(
            f"attention, {name}", partial(_attention, SDPBackend.FLASH_ATTENTION, causal), "bf16", (queries, keys, keys)
        )
    yield TorchCall(MODEL, _llama, "bf16", ((_TOKENS, _WIDTH), (_WIDTH,), *_MODEL_WEIGHTS))
