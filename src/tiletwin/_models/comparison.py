"""What a comparison of two runs of a model finds, and the sums that lead to it."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.settings import spell
from tiletwin._models.divergence import Divergence
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import CPU
from tiletwin._models.report import RunReport
from tiletwin._models.token_texts import Decode, numbered, token_texts
from tiletwin._parallel import spans
from tiletwin._records import Record
from tiletwin._tables import Block, Table

Feeding = Literal["isolated", "accumulated"]
_WORST_SHOWN = 3


@dataclass(frozen=True)
class LayerError(Record):
    """The L2 norm of the error in a layer's output, over that of the baseline's output.

    Isolated, both sides' layers are given the same input, so the error is this layer's own. Accumulated, each has its
    own input. A token is a row of the output, or a sample if the output has more than three axes.
    """

    name: str
    isolated: float
    """Over the whole output, which one huge token can swamp."""
    accumulated: float
    token_isolated: float
    """The mean of the tokens' own relative errors. Layers are ranked by it."""
    token_accumulated: float
    worst_token: int
    """The one with the largest isolated error."""
    by_token: list[float] = field(repr=False)
    """Each token's isolated error."""


@dataclass(frozen=True)
class TokenError(Record):
    """How the predictions at one token of the input differ."""

    text: str
    """Empty if the token ends within a character."""
    kl_divergence: float
    agrees: bool


@dataclass(frozen=True)
class FirstToken(Record):
    """The first position of the input at which the two sides' top tokens differ."""

    index: int
    """Among the comparison's `tokens`."""
    device: str
    baseline: str
    device_margin: float
    """The largest logit less the second largest."""
    baseline_margin: float

    def _worded(self) -> str:
        return (
            f"at token {self.index}, {self.device!r} by a margin of {self.device_margin:.3g}, "
            f"where the baseline has {self.baseline!r} by {self.baseline_margin:.3g}"
        )


@dataclass(frozen=True)
class Predictions(Record):
    """How the distributions over the vocabulary differ."""

    tokens: int
    top1_agreement: float
    kl_divergence: float
    """The mean of KL(baseline || device), in nats."""
    perplexity: float | None
    """None for a model that sees later tokens, such as a masked one, and for one step of decoding."""
    cpu_perplexity: float | None
    """The baseline's."""
    first_token: FirstToken | None = None


@dataclass(frozen=True)
class Comparison(Record):
    layers: list[LayerError]
    """In the order in which they ran."""
    predictions: Predictions | None
    """For a language model."""
    report: RunReport
    """Of one pass over the input, with the predicted time of its matmuls."""
    subject: str
    """The device and its overrides, and its batch if batches are compared."""
    baseline: str
    ranking: list[str]
    """The layers' names, from the largest `token_isolated` down. NaN comes first."""
    tokens: list[TokenError]
    divergence: Divergence | None
    """Against another device or batch."""

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, with the error by layer and by token."""
        from tiletwin._models.comparison_page import comparison_page

        comparison_page(self).save(Path(path))

    def _worst(self) -> list[LayerError]:
        by_name = {layer.name: layer for layer in self.layers}
        return [by_name[name] for name in self.ranking[:_WORST_SHOWN] if by_name[name].token_isolated]

    def _fields(self) -> list[tuple[str, object]]:
        fields: list[tuple[str, object]] = [("device", self.subject), ("baseline", self.baseline)]
        if scores := self.predictions:
            fields += [
                ("top-1 agreement", f"{scores.top1_agreement:.1%} of {scores.tokens} tokens"),
                ("first top-1 change", scores.first_token._worded() if scores.first_token else "none"),
                ("KL divergence", f"{scores.kl_divergence:.3g}"),
                (
                    "perplexity",
                    "none: the model sees later tokens, or no token follows another"
                    if scores.perplexity is None
                    else f"{scores.perplexity:.5g}, against the baseline's {scores.cpu_perplexity:.5g}",
                ),
            ]
        worst = ", ".join(f"{layer.name} ({layer.token_isolated:.2e})" for layer in self._worst())
        fields += [("largest own error", worst or "none"), ("matmuls", self.report.matmul_time._worded())]
        warnings = [
            *self.report.warnings,
            *(f"{x} matched no op" for x in self.report.unused_selectors),
        ]
        return [*fields, *(("warning", warning) for warning in warnings)]

    def _tables(self) -> list[Block]:
        ranks = {name: rank for rank, name in enumerate(self.ranking, 1)}
        header = "layer", "rank", "isolated by token", "accumulated by token", "isolated whole", "accumulated whole"
        layers = [
            (
                x.name,
                ranks.get(x.name, ""),
                *(f"{error:.2e}" for error in (x.token_isolated, x.token_accumulated, x.isolated, x.accumulated)),
            )
            for x in self.layers
        ]
        bits = self.divergence._fields() if self.divergence else []
        return [Table(None, self._fields()), Table(None, bits), Table(header, layers)]


def described(ledger: Ledger) -> str:
    """The device with its overrides, as they would be typed."""
    changes = [f"{x.selector}:{CPU if x.settings is None else spell(dict(x.settings))}" for x in ledger._overrides]
    return " with ".join(filter(None, [str(ledger.device), " and ".join(changes)]))


def ranked(layers: Sequence[LayerError], unranked: Collection[str] = ()) -> list[str]:
    def badness(layer: LayerError) -> float:
        return math.inf if math.isnan(layer.token_isolated) else layer.token_isolated

    return [layer.name for layer in sorted(layers, key=badness, reverse=True) if layer.name not in unranked]


def _squares(expected: Array, actual: Array) -> Array:
    """For each row, the sum of the error's squares and that of the finite expected values'."""
    sums = np.empty((2, len(expected)))
    for rows in spans(len(expected), max(2**18 // max(expected.shape[1], 1), 1)):
        want, got = expected[rows].astype(np.float64), actual[rows].astype(np.float64)
        with np.errstate(all="ignore"):
            differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
            parts = np.where(differs, got - want, 0), np.where(np.isfinite(want), want, 0)
            sums[:, rows] = [np.einsum("ij,ij->i", x, x) for x in parts]
    return sums


def _relative(errors: Array, sizes: Array) -> Array:
    """A row of zeros is measured against the mean row."""
    with np.errstate(all="ignore"):
        return np.where(errors == 0, 0, np.sqrt(errors / np.where(sizes == 0, sizes.mean(), sizes)))


class LayerErrors:
    def __init__(self) -> None:
        self._whole: defaultdict[tuple[str, Feeding], Array] = defaultdict(lambda: np.zeros((2, 1)))
        self._tokens: defaultdict[tuple[str, Feeding], list[Array]] = defaultdict(list)

    def add(self, name: str, feeding: Feeding, expected: Array, actual: Array, *, by_token: bool = True) -> None:
        """Outputs as (token, value). A layer's further outputs count only towards the whole."""
        squares = _squares(expected, actual)
        self._whole[name, feeding] += squares.sum(1, keepdims=True)
        if by_token and len(expected):
            self._tokens[name, feeding].append(squares)

    def _layer(self, name: str) -> LayerError:
        keys: list[tuple[str, Feeding]] = [(name, "isolated"), (name, "accumulated")]
        whole = [_relative(*self._whole[key]).item() for key in keys]
        own, total = (_relative(*np.concatenate(self._tokens[key] or [self._whole[key]], 1)) for key in keys)
        return LayerError(
            name, whole[0], whole[1], float(own.mean()), float(total.mean()), int(own.argmax()), own.tolist()
        )

    def result(self) -> list[LayerError]:
        return [self._layer(name) for name in dict.fromkeys(name for name, _ in self._whole)]


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def margin(logits: Array) -> float:
    """How far the largest logit lies above the next."""
    top = np.sort(logits.astype(np.float64))[-2:].tolist()
    return float(top[-1] - top[0])


class PredictionScores:
    def __init__(self, decode: Decode = numbered) -> None:
        self.tokens: list[TokenError] = []
        self._scored: list[TokenError] = []
        self._decode, self._surprise, self._is_causal = decode, np.zeros(2), True
        self._first: FirstToken | None = None

    def add(self, expected: Array, actual: Array, following: Array | None, given: Sequence[int] | None = None) -> None:
        """Logits of shape (token, vocabulary), and the `given` tokens that they belong to.

        `following` has the token that really comes after each, or -1 where the text ends. It is None for a model that
        does not predict the next token.
        """
        self._is_causal &= following is not None
        texts = [""] * len(expected) if given is None else token_texts(self._decode, given)
        for rows in spans(len(expected), 32):
            with np.errstate(all="ignore"):
                baseline, device = _log_softmax(expected[rows]), _log_softmax(actual[rows])
                divergences = np.sum(np.exp(baseline) * (baseline - device), -1, where=baseline != -np.inf)
            for row, divergence in enumerate(divergences.tolist(), rows.start):
                ours, theirs = int(actual[row].argmax()), int(expected[row].argmax())
                agrees = ours == theirs and not math.isnan(divergence)
                if not agrees and not self._first:
                    margins = margin(actual[row]), margin(expected[row])
                    self._first = FirstToken(len(self.tokens), self._decode([ours]), self._decode([theirs]), *margins)
                self.tokens.append(TokenError(texts[row], divergence, agrees))
                if following is None or following[row] >= 0:
                    self._scored.append(self.tokens[-1])
                if following is not None and following[row] >= 0:
                    self._surprise -= [x[row - rows.start, following[row]] for x in (device, baseline)]

    def result(self) -> Predictions | None:
        scored = self._scored or self.tokens  # in a step of decoding, no token has another after it
        if not (count := len(scored)):
            return None
        has_perplexity = self._is_causal and self._scored
        with np.errstate(over="ignore"):
            device, baseline = np.exp(self._surprise / count).tolist() if has_perplexity else (None, None)
        agreement = sum(token.agrees for token in scored) / count
        divergence = sum(token.kl_divergence for token in scored) / count
        return Predictions(count, agreement, divergence, device, baseline, self._first)
