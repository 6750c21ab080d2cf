"""`tiletwin.ggml.register` and `tiletwin.ggml.Model`."""

import codecs
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from typing import Self

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._models.comparison import Comparison, Feeding, LayerErrors, PredictionScores
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import OverridesLike
from tiletwin._models.report import RunReport
from tiletwin._parallel import spans
from tiletwin._records import Record
from tiletwin._tables import Block
from tiletwin.ggml._backend import Backend
from tiletwin.ggml._convert import gguf_file
from tiletwin.ggml._library import load_library
from tiletwin.ggml._llama import BATCH, Llama, capture_log


def register(
    device: DeviceLike,
    *,
    overrides: OverridesLike = None,
    save: str | Iterable[str] = (),
    save_to: str | os.PathLike[str] = ".",
    threads: int | None = None,
) -> Backend:
    """Add an emulated device to libggml, for models that this process loads from now on.

    `overrides` maps selectors to settings or to "cpu". The inputs of the ops that `save` selects go to `save_to`.
    """
    ledger = Ledger(device, overrides, save, save_to, threads)
    backend = Backend(load_library(), ledger)
    backend._register()
    return backend


@dataclass(frozen=True)
class Generation(Record):
    text: str
    """What follows the prompt."""
    tokens: list[int]
    report: RunReport

    def _tables(self) -> list[Block]:
        return [self.text, *self.report._tables()]


@dataclass(frozen=True)
class Difference(Record):
    """The first generated token that the CPU would not have chosen. An empty text is the end of text."""

    index: int
    cpu: str
    device: str

    def _tables(self) -> list[Block]:
        return [f"token {self.index}: {self.device!r}, where the CPU has {self.cpu!r}"]


class Model:
    """A GGUF file, or a llama model from Hugging Face or a folder, in llama.cpp on an emulated device.

    `layers` puts only the last so many blocks, and the output, on the device. `context` is the most tokens that
    prompt and answer may take together. `flash_attention` turns on what is llama.cpp's own default.
    `cache_type` is a GGML type such as q8_0, or a pair for keys and values such as q8_0/f16. The other keywords are
    those of `register`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: DeviceLike,
        *,
        layers: int | None = None,
        context: int = 2048,
        flash_attention: bool = False,
        cache_type: str = "f16",
        overrides: OverridesLike = None,
        save: str | Iterable[str] = (),
        save_to: str | os.PathLike[str] = ".",
        threads: int | None = None,
    ) -> None:
        if not 0 <= (layers or 0) < 2**30 or not 2 <= context <= 2**20:
            raise InputError(f"layers must not be negative, and context must be 2 to 2^20, not {layers} and {context}.")
        capture_log()
        with register(device, overrides=overrides, save=save, save_to=save_to, threads=threads) as backend:
            backend._prints_errors = False
            self._ledger = backend._ledger
            self.path = gguf_file(model)
            self._open = partial(
                Llama,
                load_library(),
                self.path,
                context=context,
                threads=self._ledger.threads,
                flash_attention=flash_attention,
                cache_type=cache_type,
            )
            self._on_device: Llama | None = self._open(backend, layers)

    def close(self) -> None:
        if self._on_device:
            self._on_device.close()
        self._on_device = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _llama(self) -> Llama:
        if self._on_device is None:
            raise InputError("The model has been closed.")
        return self._on_device

    def _prompt(self, prompt: str, chat: bool) -> list[int]:
        tokens = self._llama.tokenize_chat(prompt) if chat else self._llama.tokenize(prompt)
        if not 0 < len(tokens) < self._llama.context_length:
            raise InputError(f"The prompt has {len(tokens)} tokens, but needs 1 to {self._llama.context_length - 1}.")
        return tokens

    def generate(
        self, prompt: str, limit: int | None = None, *, chat: bool = False, stream: Callable[[str], None] | None = None
    ) -> Generation:
        """Continue the prompt greedily, until the end of text, `limit` tokens or the end of the context.

        With `chat`, the prompt is a user's message in the model's template. `stream` is given the text as it comes.
        """
        self._ledger.reset_counts()
        decoder, tokens, pieces = codecs.getincrementaldecoder("utf-8")("replace"), [], []
        for token in islice(_greedy(self._llama, self._prompt(prompt, chat)), limit):
            tokens.append(token)
            pieces.append(decoder.decode(self._llama.piece(token)))
            if stream:
                stream(pieces[-1])
        return Generation("".join(pieces), tokens, self._ledger.report())

    def first_difference(
        self, prompt: str, tokens: list[int], limit: int | None = None, *, chat: bool = False
    ) -> Difference | None:
        """Where the CPU's greedy text first leaves `tokens`, which `generate` gave for the same arguments."""
        with closing(self._open(None, 0)) as cpu:
            for index, pair in enumerate(zip_longest(islice(_greedy(cpu, self._prompt(prompt, chat)), limit), tokens)):
                if pair[0] != pair[1]:
                    return Difference(
                        index, *("" if x is None else cpu.piece(x).decode(errors="replace") for x in pair)
                    )
        return None

    def logits(self, text: str) -> Array:
        """The device's logits after each token of the text, as (token, vocabulary)."""
        tokens = self._prompt(text, chat=False)
        self._llama.forget()
        return np.concatenate([self._llama.decode(tokens[part], every=True) for part in spans(len(tokens), BATCH)])

    def compare(self, text: str, *, progress: Callable[[float], None] | None = None) -> Comparison:
        """Score the device's predictions and layers against the CPU's, on windows of up to 512 tokens of the text."""
        return self._compare(self._llama.tokenize(text), progress)

    def _compare(self, tokens: list[int], progress: Callable[[float], None] | None) -> Comparison:
        llama = self._llama
        if len(tokens) < 2:
            raise InputError(f"The text has {len(tokens)} tokens, but a comparison needs at least 2.")
        windows = spans(len(tokens) - 1, min(BATCH, llama.context_length))
        errors, scores = LayerErrors(), PredictionScores()
        expected: dict[str, Array] = {}

        def run(feeding: Feeding, window: slice) -> Array:
            def observe(name: str, values: Array) -> Array | None:
                errors.add(name, feeding, expected[name], values)
                return expected[name] if feeding == "isolated" else None

            llama.forget()
            logits = llama.decode(tokens[window], every=True, observer=observe)
            observe("output", logits)
            return logits

        self._ledger.reset_counts()
        with closing(self._open(None, 0)) as cpu:
            for window in windows:
                cpu.forget()
                expected["output"] = cpu.decode(tokens[window], every=True, observer=expected.__setitem__)
                scores.add(expected["output"], run("accumulated", window), np.array(tokens[1:][window]))
                with self._ledger.uncounted():
                    run("isolated", window)
                if progress:
                    progress(window.stop / windows[-1].stop)
        return Comparison(errors.result(), scores.result(), self._ledger.report())


def _greedy(llama: Llama, prompt: list[int]) -> Iterator[int]:
    llama.forget()
    waiting = prompt
    for _ in range(llama.context_length - len(prompt)):
        for part in spans(len(waiting), BATCH):
            logits = llama.decode(waiting[part])
        waiting = [int(logits.argmax())]
        if llama.ends_text(waiting[0]):
            return
        yield waiting[0]
