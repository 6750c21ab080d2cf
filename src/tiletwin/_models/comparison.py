"""Scores a model's run on a device against its run on the CPU."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tiletwin._arrays import Array
from tiletwin._models.report import RunReport
from tiletwin._parallel import spans
from tiletwin._records import Record
from tiletwin._tables import Block, Table

Feeding = Literal["isolated", "accumulated"]


@dataclass(frozen=True)
class LayerError(Record):
    """The L2 norm of the error in a layer's output, over that of the CPU's output."""

    name: str
    isolated: float
    """With the CPU's input to the layer: what this layer alone does."""
    accumulated: float
    """With the device's own input: everything up to and including this layer."""


@dataclass(frozen=True)
class Predictions(Record):
    """How the next-token distributions differ."""

    tokens: int
    top1_agreement: float
    kl_divergence: float
    """The mean of KL(CPU || device), in nats."""
    perplexity: float
    cpu_perplexity: float


@dataclass(frozen=True)
class Comparison(Record):
    layers: list[LayerError]
    predictions: Predictions | None
    """For a language model."""
    report: RunReport
    """Of one pass over the input, with the predicted time of its matmuls."""

    def _tables(self) -> list[Block]:
        fields = []
        if scores := self.predictions:
            fields += [
                ("top-1 agreement", f"{scores.top1_agreement:.1%} of {scores.tokens} tokens"),
                ("KL divergence", f"{scores.kl_divergence:.3g}"),
                ("perplexity", f"{scores.perplexity:.5g}, against the CPU's {scores.cpu_perplexity:.5g}"),
            ]
        layers = [(layer.name, f"{layer.isolated:.2e}", f"{layer.accumulated:.2e}") for layer in self.layers]
        return [
            Table(None, [*fields, ("matmuls", self.report.matmul_time._worded())]),
            Table(("layer", "isolated error", "accumulated error"), layers),
        ]


class LayerErrors:
    def __init__(self) -> None:
        self._squares: defaultdict[str, defaultdict[Feeding, Array]] = defaultdict(
            lambda: defaultdict(lambda: np.zeros(2))
        )

    def add(self, name: str, feeding: Feeding, expected: Array, actual: Array) -> None:
        with np.errstate(all="ignore"):
            error = np.subtract(actual, expected, dtype=np.float32, where=actual != expected, out=np.zeros_like(actual))
            size = np.where(np.isfinite(expected), expected, 0)
            self._squares[name][feeding] += [np.square(x).sum(dtype=np.float64) for x in (error, size)]

    def result(self) -> list[LayerError]:
        def relative(error: float, size: float) -> float:
            return math.sqrt(error / size) if size else math.inf if error else 0.0

        return [
            LayerError(name, relative(*sums["isolated"]), relative(*sums["accumulated"]))
            for name, sums in self._squares.items()
        ]


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


class PredictionScores:
    def __init__(self) -> None:
        self._tokens, self._totals = 0, np.zeros(4)

    def add(self, expected: Array, actual: Array, following: Array) -> None:
        """Logits of shape (token, vocabulary), and the token that really follows each."""
        self._tokens += len(following)
        for rows in spans(len(following), 32):
            with np.errstate(all="ignore"):
                cpu, device = _log_softmax(expected[rows]), _log_softmax(actual[rows])
                truth = np.arange(len(cpu)), following[rows]
                divergence = np.sum(np.exp(cpu) * (cpu - device), where=cpu > -np.inf)
            agreeing = np.sum(cpu.argmax(-1) == device.argmax(-1))
            self._totals += [agreeing, divergence, -device[truth].sum(), -cpu[truth].sum()]

    def result(self) -> Predictions | None:
        if not self._tokens:
            return None
        means = self._totals / self._tokens
        with np.errstate(over="ignore"):
            return Predictions(self._tokens, *means[:2].tolist(), *np.exp(means[2:]).tolist())
