"""The card's random numbers, which have a generator of their own."""

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch

from tiletwin._arrays import Array
from tiletwin._cuda.residence import CARD
from tiletwin._formats.catalogue import BF16, FP16, FP32
from tiletwin._units.cuda.philox import PhiloxStream
from tiletwin.torch._unit import Tensor, array

_FORMATS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
_NARROW_RANGE = 1 << 28
"""A wider range of whole numbers takes two words for each."""
_FIRST_SEED = 67280421310721


class CardGenerator(torch.Generator):  # type: ignore[misc]
    """What `torch.Generator("cuda")` gives."""

    device = CARD

    def __new__(cls, resident_threads: int) -> Any:
        return super().__new__(cls)

    def __init__(self, resident_threads: int) -> None:
        self._stream = PhiloxStream(_FIRST_SEED, resident_threads)
        self._is_lost = False
        """Whether a draw that is not modelled has left the offset unknown."""

    def manual_seed(self, seed: int) -> Self:
        self._stream.seed, self._stream.offset, self._is_lost = int(seed) % 2**64, 0, False
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._stream.seed

    def get_offset(self) -> int:
        return self._stream.offset

    def set_offset(self, offset: int) -> Self:
        self._stream.offset = offset
        return self

    def get_state(self) -> Tensor:
        return torch.from_numpy(np.array([self._stream.seed, self._stream.offset], np.uint64).view(np.uint8))

    def set_state(self, state: Tensor) -> Self:
        self._stream.seed, self._stream.offset = map(int, state.numpy().view(np.uint64))
        return self

    @contextmanager
    def _on_cpu(self) -> Iterator[None]:
        """The CPU's generator draws in its place, repeatably, and is then put back as it was."""
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(hash((self._stream.seed, self._stream.offset)))
        self._stream.offset, self._is_lost = self._stream.offset + 4, True
        try:
            yield
        finally:
            torch.default_generator.set_state(before)


def _in_memory_order(x: Tensor) -> Tensor:
    return x.permute(sorted(range(x.ndim), key=lambda axis: -x.stride(axis)))


def _fill(target: Tensor, values: Array) -> Tensor:
    ordered = _in_memory_order(target)
    ordered.copy_(torch.from_numpy(values).reshape(ordered.shape))
    return target


def _sampler(stream: PhiloxStream, op: str, given: dict[str, Any], dtype: Any) -> Callable[[int], Array] | None:
    low, high = given.get("from", given.get("low", 0)), given.get("to", given.get("high"))
    mean, std = given.get("mean", 0), given.get("std", 1)
    if op in ("randint", "random") and isinstance(high, int) and 0 < high - low < _NARROW_RANGE:
        return None if dtype in _FORMATS else lambda count: stream.words(count).astype(np.int64) % (high - low) + low
    if dtype not in _FORMATS or torch.is_tensor(mean) or torch.is_tensor(std):
        return None
    if op in ("rand", "uniform"):
        return lambda count: stream.uniform(count, _FORMATS[dtype], low, 1 if high is None else high)
    return (lambda count: stream.normal(count, _FORMATS[dtype], mean, std)) if op in ("randn", "normal") else None


def drawn(generator: CardGenerator, op: str, call: Callable[[], Any], given: dict[str, Any]) -> tuple[Any, str]:
    """The op's result, and why it is not the card's, if so. `given` has its arguments by name."""
    stream, was_lost = generator._stream, generator._is_lost
    offset = stream.offset
    with generator._on_cpu():
        result = call()  # which checks the arguments, and gives the layout
    first = result[0] if op == "native_dropout" else result
    is_dropout = op == "native_dropout" and first.dtype in _FORMATS and given["train"] and 0 < given["p"] < 1
    sample = _sampler(stream, op.removesuffix("_like"), given, first.dtype) if torch.is_tensor(first) else None
    if not stream.resident_threads or not (sample or is_dropout):
        return result, "the card's numbers are not modelled, so these are others of the same distribution"
    stream.offset, generator._is_lost = offset, was_lost
    if sample:
        _fill(result, sample(math.prod(result.shape)))
    else:
        x = array(_in_memory_order(torch.empty_like(first).copy_(given["input"]))).ravel()
        for target, values in zip(result, stream.dropout(x, given["p"], _FORMATS[first.dtype]), strict=True):
            _fill(target, values)
    return result, "it follows a draw that is not modelled, with no new seed between" * was_lost
