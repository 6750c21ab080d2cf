"""Runs a model in llama.cpp in two ways, and compares the runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._models.comparison import Comparison, Feeding, LayerErrors, PredictionScores, margin, ranked
from tiletwin._models.divergence import DivergenceSearch
from tiletwin._models.ledger import Ledger
from tiletwin._models.trace import OpTrace
from tiletwin._parallel import Progress, spans
from tiletwin._records import Record
from tiletwin._tables import Block
from tiletwin.ggml._llama import BATCH, Llama
from tiletwin.ggml._traced import GraphWatcher

_OUTPUT = "output"
_PASSES = 3


@dataclass(frozen=True)
class Difference(Record):
    """The first generated token that the baseline would not have chosen. An empty text is the end of text."""

    index: int
    cpu: str
    """The baseline's token."""
    device: str
    cpu_margin: float
    """The baseline's largest logit there, less its second largest."""
    device_margin: float

    def _tables(self) -> list[Block]:
        return [
            f"token {self.index}: {self.device!r} by a margin of {self.device_margin:.3g}, "
            f"where the baseline has {self.cpu!r} by {self.cpu_margin:.3g}"
        ]


@dataclass(frozen=True)
class LlamaRun:
    """One way to run the model."""

    name: str
    llama: Llama
    ledger: Ledger | None = None
    batch: int = BATCH
    """The most tokens that are decoded together."""

    def greedy(self, prompt: list[int]) -> Iterator[tuple[int | None, Array]]:
        """Each token, with the logits that chose it. None is the end of text."""
        self.llama.forget()
        waiting = prompt
        for _ in range(self.llama.context_length - len(prompt)):
            for part in spans(len(waiting), self.batch):
                logits = self.llama.decode(waiting[part])
            waiting = [int(logits.argmax())]
            if self.llama.ends_text(waiting[0]):
                yield None, logits[0]
                return
            yield waiting[0], logits[0]

    def decode(self, tokens: list[int]) -> str:
        return b"".join(self.llama.piece(token, special=True) for token in tokens).decode(errors="replace")

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.decode([token])

    def layers(
        self,
        tokens: list[int],
        tell: Callable[[int, int], None],
        *,
        fed: Mapping[str, Array] | None = None,
        trace: OpTrace | None = None,
        is_counted: bool = False,
    ) -> dict[str, Array]:
        """Each layer's output as (token, value). With `fed`, the next layer is given that in its place."""
        outputs: defaultdict[str, list[Array]] = defaultdict(list)

        def observe(name: str, values: Array) -> Array | None:
            outputs[name].append(values.reshape(-1, values.shape[-1]))
            tell(part.stop - part.start, self.llama.block_count + 1)
            return None if fed is None else fed[name][part]

        self.llama.forget()
        with ExitStack() as stack:
            if self.ledger and not is_counted:
                stack.enter_context(self.ledger.uncounted())
            if self.ledger and trace:
                self.ledger.watcher = GraphWatcher(trace)
                stack.callback(setattr, self.ledger, "watcher", None)
            for part in spans(len(tokens), self.batch):
                observe(_OUTPUT, self.llama.decode(tokens[part], every=True, observer=observe))
        return {name: parts[0] if len(parts) == 1 else np.concatenate(parts) for name, parts in outputs.items()}


def first_difference(
    subject: LlamaRun,
    baseline: LlamaRun,
    prompt: list[int],
    tokens: list[int],
    limit: int | None,
    progress: Progress | None,
) -> Difference | None:
    with ExitStack() as stack:
        for ledger in filter(None, (subject.ledger, baseline.ledger)):
            stack.enter_context(ledger.uncounted())
        for index, (theirs, logits) in enumerate(islice(baseline.greedy(prompt), limit)):
            if theirs != (ours := tokens[index] if index < len(tokens) else None):
                *_, (_, own) = islice(subject.greedy(prompt), index + 1)
                return Difference(index, baseline.text_of(theirs), subject.text_of(ours), margin(logits), margin(own))
            if progress:
                progress(min((index + 1) / max(len(tokens), 1), 1))
    return None


def compare(subject: LlamaRun, baseline: LlamaRun, tokens: list[int], progress: Progress | None) -> Comparison:
    if len(tokens) < 2:
        raise InputError(f"The text has {len(tokens)} tokens, but a comparison needs at least 2.")
    assert subject.ledger
    windows = spans(len(tokens) - 1, min(BATCH, subject.llama.context_length))
    across_batches, done = subject.batch != baseline.batch, 0.0
    if across_batches and windows[0].stop <= min(subject.batch, baseline.batch):
        raise InputError(f"Both batches hold all {windows[0].stop} tokens, so they are one run. Give a longer text.")
    errors, scores, search = LayerErrors(), PredictionScores(subject.decode), DivergenceSearch(across_batches)

    def tell(count: int, layers: int) -> None:
        nonlocal done
        done += count / layers / _PASSES / (len(tokens) - 1)
        if progress:
            progress(min(done, 1))

    def score(feeding: Feeding, expected: dict[str, Array], actual: dict[str, Array]) -> None:
        for name, values in actual.items():
            errors.add(name, feeding, expected[name], values)

    subject.ledger.reset_counts()
    for window in windows:
        given = tokens[window]
        ours, theirs = search.traces() if baseline.ledger and not search.first_op else (None, None)
        expected = baseline.layers(given, tell, trace=theirs, is_counted=baseline.ledger is not subject.ledger)
        actual = subject.layers(given, tell, trace=ours, is_counted=True)
        score("accumulated", expected, actual)
        scores.add(expected[_OUTPUT], actual[_OUTPUT], np.array(tokens[1:][window]), given)
        search.outputs_differ |= not np.array_equal(expected[_OUTPUT], actual[_OUTPUT], equal_nan=True)
        if ours and theirs:  # the larger batch has the ops in the graph's order
            part, whole = (theirs, ours) if baseline.batch > subject.batch else (ours, theirs)
            search.add(part, whole, part_is_baseline=part is theirs)
        del actual
        score("isolated", expected, subject.layers(given, tell, fed=expected))
    if progress:
        progress(1.0)

    divergence = None
    if baseline.ledger:
        left = {op for ledger in (subject.ledger, baseline.ledger) for op in ledger.on_cpu} - {"GET_ROWS"}
        search.note(f"{op} ran on the CPU, where its bits are not followed" for op in sorted(left))
        divergence = search.result(subject.ledger, baseline.ledger)
    layers, report = errors.result(), subject.ledger.report()
    return Comparison(
        layers, scores.result(), report, subject.name, baseline.name, ranked(layers), scores.tokens, divergence
    )
