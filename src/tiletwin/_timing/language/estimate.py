"""`tiletwin.estimate_model`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._errors import NotModelledError
from tiletwin._records import Record
from tiletwin._tables import Block, Table, duration
from tiletwin._timing.calibration import Calibration, CalibrationLike, load
from tiletwin._timing.estimate import estimate
from tiletwin._timing.families import PRICING
from tiletwin._timing.gpu.calls import FP8_BLOCKS, cache_format, read_arithmetic
from tiletwin._timing.gpu.sheets import card_of
from tiletwin._timing.keywords import Keywords
from tiletwin._timing.language.config import read_decoder
from tiletwin._timing.language.passes import SERVER, KernelCall, PassShape, kernel_calls
from tiletwin._timing.model import percent

SERVED = ("h100", "served")
"""The card and the timer of the totals that were fitted."""


@dataclass(frozen=True)
class OpTime(Record):
    op: str
    seconds: float
    """Over every layer."""
    calls: int
    limit: str
    """The largest cause."""


@dataclass(frozen=True)
class ModelEstimate(Record):
    """The predicted times and memory of a language model on one card."""

    device: Device
    prefill_seconds: float
    """For the prompts of the whole batch."""
    token_seconds: float
    """The mean step, which gives each request one token."""
    served_token_seconds: float
    """The same on a server that stays full, where other requests' prompts come between the steps."""
    fits: bool | None
    """Whether the weights and the cache fit in memory. Activations are not counted. None if its size is not known."""
    parameters: int
    weight_bytes: int
    cache_bytes: int
    memory_bytes: int
    prefill: tuple[OpTime, ...]
    """By op, longest first. They add up to `prefill_seconds`."""
    token: tuple[OpTime, ...]
    settings: dict[str, object]
    error: float | None
    """Of `served_token_seconds`, on a served model that the fit did not see. None for a card with no served totals."""
    notes: tuple[str, ...]

    def _tables(self) -> list[Block]:
        weights, cache, memory = (f"{x / 2**30:,.1f}" for x in (self.weight_bytes, self.cache_bytes, self.memory_bytes))
        verdict = {True: f"fit in {memory} GiB", False: f"DO NOT FIT in {memory} GiB", None: "may not fit"}[self.fits]
        fields = [
            ("prefill", duration(self.prefill_seconds)),
            ("a token", f"{duration(self.token_seconds)}, or {duration(self.served_token_seconds)} on a full server"),
            ("memory", f"{weights} GiB of weights and {cache} GiB of cache {verdict}"),
            ("device", self.device),
            ("settings", ",".join(f"{key}={value}" for key, value in self.settings.items())),
            ("error", percent(self.error)),
            *[("note", note) for note in self.notes],
        ]

        def by_op(name: str, ops: tuple[OpTime, ...], whole: float) -> Table:
            rows = [(x.op, duration(x.seconds), f"{x.seconds / whole:.1%}", x.calls, x.limit) for x in ops]
            return Table((name, "time", "share", "calls", "limit"), rows)

        passes = by_op("prefill", self.prefill, self.prefill_seconds), by_op("a token", self.token, self.token_seconds)
        return [Table(None, fields), *passes]


def _is_linear(call: KernelCall) -> bool:
    """Checkpoints leave the logits and the router in 16 bits."""
    return bool(call.weights) and call.name not in ("logits", "router")


class Serving(NamedTuple):
    linear: Device
    """With the settings of the linear layers."""
    rest: Device
    cache_dtype: str | None
    calibration: Calibration

    def launches(self, call: KernelCall) -> float:
        """A narrow linear layer first quantises its input."""
        return call.times * (2 if _is_linear(call) and self.linear != self.rest else 1)

    def causes(self, call: KernelCall) -> dict[str, float]:
        """The cycles of a kernel among others: no launch of its own, and nothing left in L2 by an earlier call."""
        more: Any = {"matmul": {"cache": "cold"}, "attention": {"cache_dtype": self.cache_dtype}}.get(call.kernel, {})
        device = self.linear if _is_linear(call) else self.rest
        found = estimate(call.kernel, device=device, calibration=self.calibration, **call.keywords, **more)
        return {cause: cycles * call.times for cause, cycles in found.breakdown.items() if cause != "launch"}

    def shape(self, calls: Iterable[KernelCall], requests: int) -> PassShape:
        work, kernels = map(
            sum, zip(*((sum(self.causes(call).values()), self.launches(call)) for call in calls), strict=True)
        )
        return PassShape(work, kernels, requests)

    def by_op(self, calls: Iterable[KernelCall], requests: int, hertz: float) -> tuple[OpTime, ...]:
        parameters = self.calibration.find(SERVED[0], SERVER, SERVED[1]).parameters
        causes: dict[str, Counter[str]] = defaultdict(Counter)
        counts: dict[str, float] = defaultdict(float)
        for call in calls:
            causes[call.name].update(self.causes(call))
            causes[call.name].update(SERVER.price(PassShape(0, self.launches(call), 0), parameters))
            counts[call.name] += call.times
        causes["sampling"].update(SERVER.price(PassShape(0, 0, requests), parameters))
        ops = (
            OpTime(op, x.total() / hertz, round(counts[op]) or 1, x.most_common(1)[0][0]) for op, x in causes.items()
        )
        return tuple(sorted(ops, key=lambda op: -op.seconds))


def estimate_model(
    config: object,
    *,
    device: lookup.DeviceLike,
    batch: int = 1,
    prompt: int = 1024,
    generate: int = 128,
    dtype: object = None,
    cache_dtype: object = None,
    calibration: CalibrationLike = None,
) -> ModelEstimate:
    """Predict a dense or mixture-of-experts decoder's prefill time, time a token and memory, on one GPU.

    `config` is a Hugging Face `config.json`: a path, a mapping, a model's name, or a model or configuration of
    transformers, which may be on the meta device. No weights are read. `batch` requests each have `prompt` tokens and
    `generate` more. `dtype` is the format of the linear layers, such as bf16, fp8 or nvfp4; the default is the
    device's, or else 16 bits. `cache_dtype` is fp8 beside narrow linear layers, as on the timed servers, and otherwise
    16 bits. `calibration` is a file from `tiletwin.audit`.
    """
    chosen: Any = lookup.device(device)
    if "attention" not in PRICING[chosen._family].kernels:
        raise NotModelledError(f"Attention has no cost model on {chosen.name}, so a whole model has none either.")
    card, model, fitted = card_of(chosen), read_decoder(config), load(calibration)
    given = Keywords(
        "estimate_model", {"batch": batch, "prompt": prompt, "generate": generate, "cache_dtype": cache_dtype}
    )
    batch, prompt, generate = map(given.need, ("batch", "prompt", "generate"))
    notes = list(card.notes)
    if not (dtype or chosen.dtype) and model.quantised_by:
        dtype = "fp8_block" if model.quantised_by == "fp8" and "fp8" in card.fma_per_sm else None
        notes.append(f"The checkpoint is quantised by {model.quantised_by}, and is priced in {dtype or '16 bits'}.")
    linear, unit = read_arithmetic(chosen, Keywords("estimate_model", {"dtype": dtype}))
    if unit.in_bytes > 2:
        raise NotModelledError(f"Models are priced in 16 bits or fewer, not {unit.dtype}.")
    rest = linear if unit.in_bytes == 2 else chosen.replace(**dict.fromkeys(chosen.settings))
    usual_cache = "fp8" if unit.in_bytes < 2 and FP8_BLOCKS not in unit.traits else None
    serving = Serving(linear, rest, given.take(cache_format, "cache_dtype") or usual_cache, fitted)

    calls = list(kernel_calls(model, batch, 1, prompt + 1, generate))
    token = serving.by_op(calls, batch, card.hertz)
    prefill, one_prompt = (serving.by_op(kernel_calls(model, n, prompt, prompt), n, card.hertz) for n in (batch, 1))
    token_seconds, prefill_seconds, prompt_seconds = (
        sum(x.seconds for x in ops) for ops in (token, prefill, one_prompt)
    )

    embedding = model.vocabulary * model.hidden * (not model.tied)
    parameters = embedding + sum(call.weights * call.times for call in calls)
    narrow = sum(call.weights * call.times for call in calls if _is_linear(call))
    weight_bytes = round(narrow * unit.in_bytes + (parameters - narrow) * 2)
    kept = sum(min(window or prompt + generate, prompt + generate) for window in model.windows)
    cache_bytes = 2 * batch * kept * model.kv_heads * model.head_dim * (1 if serving.cache_dtype == "fp8" else 2)

    server = fitted.find(SERVED[0], SERVER, SERVED[1])
    notes.append(
        f"A full server's step was fitted to TensorRT-LLM on {SERVED[0]}, with an error of {percent(server.error)}."
    )
    if model.expert_layers:
        notes.append("Tokens are taken to choose experts evenly. No mixture of experts was among the timings.")
    return ModelEstimate(
        device=chosen,
        prefill_seconds=prefill_seconds,
        token_seconds=token_seconds,
        served_token_seconds=token_seconds + (batch - 1) * prompt_seconds / generate,
        fits=weight_bytes + cache_bytes <= card.memory_bytes if card.memory_bytes else None,
        parameters=round(parameters),
        weight_bytes=weight_bytes,
        cache_bytes=cache_bytes,
        memory_bytes=round(card.memory_bytes),
        prefill=prefill,
        token=token,
        settings={
            **{"batch": batch, "prompt": prompt, "generate": generate, "dtype": unit.dtype},
            "cache_dtype": serving.cache_dtype or "16-bit",
        },
        error=server.error if card.name == SERVED[0] and not model.expert_layers else None,
        notes=tuple(notes),
    )
