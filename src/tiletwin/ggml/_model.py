"""`tiletwin.ggml.register` and `tiletwin.ggml.Model`."""

import codecs
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._files.atomic import require_writable
from tiletwin._models.comparison import Comparison, described
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import CPU, OverridesLike
from tiletwin._models.report import RunReport
from tiletwin._parallel import Progress, spans
from tiletwin._records import Record
from tiletwin._tables import Block
from tiletwin.ggml._backend import Backend
from tiletwin.ggml._compare import Difference, LlamaRun, compare, first_difference
from tiletwin.ggml._convert import gguf_file
from tiletwin.ggml._library import load_library
from tiletwin.ggml._llama import BATCH, Llama, capture_log, write_in_float32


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


class Model:
    """A GGUF file, or a llama or Qwen model from Hugging Face or a folder, in llama.cpp on an emulated device.

    `layers` puts only the last so many blocks, and the output, on the device. `context` is the most tokens that
    prompt and answer may take together. `flash_attention` turns on what is llama.cpp's own default.
    `cache_type` is a GGML type such as q8_0, or a pair for keys and values such as q8_0/f16. `batch` is the most
    tokens that are decoded together, as with llama.cpp's `-ub`. The other keywords are those of `register`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: DeviceLike,
        *,
        layers: int | None = None,
        context: int = 2048,
        batch: int = BATCH,
        flash_attention: bool = False,
        cache_type: str = "f16",
        overrides: OverridesLike = None,
        save: str | Iterable[str] = (),
        save_to: str | os.PathLike[str] = ".",
        threads: int | None = None,
    ) -> None:
        if not 0 <= (layers or 0) < 2**30 or not 2 <= context <= 2**20:
            raise InputError(f"layers must not be negative, and context must be 2 to 2^20, not {layers} and {context}.")
        self._batch = _checked_batch(batch)
        capture_log()
        with register(device, overrides=overrides, save=save, save_to=save_to, threads=threads) as backend:
            backend._prints_errors = False
            self._ledger = backend._ledger
            self.path = gguf_file(model)
            shared: dict[str, Any] = {"context": context, "flash_attention": flash_attention, "cache_type": cache_type}
            shared["threads"] = self._ledger.threads
            self._open: Callable[..., Llama] = lambda *given, **other: Llama(load_library(), *given, **shared | other)
            self._on: Callable[..., Model] = partial(Model, self.path, layers=layers, **shared)
            self._on_device: Llama | None = self._open(self.path, backend, layers)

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
        for token, _ in islice(self._own_run().greedy(self._prompt(prompt, chat)), limit):
            if token is None:
                break
            tokens.append(token)
            pieces.append(decoder.decode(self._llama.piece(token)))
            if stream:
                stream(pieces[-1])
        return Generation("".join(pieces), tokens, self._ledger.report())

    def first_difference(
        self,
        prompt: str,
        tokens: list[int],
        limit: int | None = None,
        *,
        chat: bool = False,
        against: DeviceLike | None = None,
        against_batch: int | None = None,
        progress: Progress | None = None,
    ) -> Difference | None:
        """Where the CPU's greedy text first leaves `tokens`, which `generate` gave for the same arguments.

        `against` and `against_batch` put another device or batch in the CPU's place, as for `compare`.
        """
        with self._baseline(CPU if against is None and against_batch is None else against, against_batch) as baseline:
            return first_difference(self._own_run(), baseline, self._prompt(prompt, chat), tokens, limit, progress)

    def logits(self, text: str) -> Array:
        """The device's logits after each token of the text, as (token, vocabulary)."""
        tokens = self._prompt(text, chat=False)
        self._llama.forget()
        parts = spans(len(tokens), self._batch)
        return np.concatenate([self._llama.decode(tokens[part], every=True) for part in parts])

    def compare(
        self,
        text: str,
        *,
        against: DeviceLike | None = None,
        against_batch: int | None = None,
        report: str | os.PathLike[str] | None = None,
        progress: Progress | None = None,
    ) -> Comparison:
        """Score the device's predictions and layers against a baseline's, on windows of up to 512 tokens of the text.

        The baseline is llama.cpp's CPU backend, with the weights and the cache in float32. `against` names another
        device, which has no overrides, or "cpu" for the file's own formats. `against_batch` is another `batch`. Against
        a device or a batch, the result's `divergence` gives the first op whose bits differ. `report` is an HTML file.
        """
        return self._compare(self._llama.tokenize(text), progress, against, against_batch, report)

    def _compare(
        self,
        tokens: list[int],
        progress: Progress | None,
        against: DeviceLike | None = None,
        against_batch: int | None = None,
        report: str | os.PathLike[str] | None = None,
    ) -> Comparison:
        if report is not None:
            require_writable(Path(report), [self.path])
        with self._baseline(against, against_batch) as baseline:
            sides = [self._own_run(), baseline]
            if against_batch is not None:
                sides = [replace(side, name=f"{side.name}, in batches of {side.batch}") for side in sides]
            result = compare(sides[0], sides[1], tokens, progress)
        if report is not None:
            result.write_report(report)
        return result

    def _own_run(self) -> LlamaRun:
        return LlamaRun(described(self._ledger), self._llama, self._ledger, self._batch)

    @contextmanager
    def _baseline(self, against: DeviceLike | None = None, batch: int | None = None) -> Iterator[LlamaRun]:
        if against is None and batch is not None:
            if _checked_batch(batch) == self._batch:
                raise InputError(f"The batch is {batch} already. Compare it against another.")
            yield replace(self._own_run(), batch=batch)
            return
        batch = self._batch if batch is None else _checked_batch(batch)
        with ExitStack() as stack:
            if against is not None and against != CPU:
                yield stack.enter_context(self._on(against, batch=batch))._own_run()
                return
            name, opening = "llama.cpp's CPU backend, in the file's own formats", partial(self._open, self.path)
            if against is None:
                wide = Path(stack.enter_context(TemporaryDirectory(prefix="tiletwin-")), "float32.gguf")
                try:
                    write_in_float32(load_library(), self.path, wide, self._ledger.threads)
                    name = "the same weights in float32, on llama.cpp's CPU backend"
                    opening = partial(self._open, wide, flash_attention=False, cache_type="f32")
                except InputError as error:
                    name += f", since no float32 copy could be written: {error}"
            yield LlamaRun(
                name, stack.enter_context(closing(opening(None, 0))), batch=BATCH if against is None else batch
            )


def _checked_batch(batch: int) -> int:
    if not isinstance(batch, numbers.Integral) or not 1 <= batch <= BATCH:
        raise InputError(f"A batch must be from 1 to {BATCH} tokens, not {batch!r}.")
    return int(batch)
