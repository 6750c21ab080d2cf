"""`tiletwin.ggml.tune`."""

import os
import shlex

from tiletwin._devices import lookup
from tiletwin._errors import InputError
from tiletwin._models.comparison import Predictions, PredictionScores
from tiletwin._models.ledger import Ledger
from tiletwin._models.tune.quickest import ModelTuner, ModelTuning, as_options
from tiletwin._parallel import Progress
from tiletwin.ggml._llama import BATCH
from tiletwin.ggml._model import Model


def tune(
    model: str | os.PathLike[str],
    text: str,
    *,
    device: lookup.DeviceLike,
    gate: str,
    price_tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> ModelTuning:
    """Find the quickest formats, by kind of weight, with which a model in llama.cpp keeps a gate.

    `model` is as for `Model`, and is scored on up to 512 tokens of the text. `gate` is such as "kl<=0.01" or
    "top1>=0.95", against the same weights in float32. The other keywords are as for `tiletwin.torch.tune`.
    """
    chosen = lookup.device(device)
    tuner = ModelTuner(chosen, gate, price_tokens, progress)
    with Model(model, chosen, context=BATCH, threads=threads) as loaded, loaded._baseline() as baseline:
        path, tokens = loaded.path, loaded._llama.tokenize(text)[: loaded._llama.context_length]
        if len(tokens) < 2:
            raise InputError(f"The text has {len(tokens)} tokens, but tune needs at least 2.")
        expected = baseline.llama.decode(tokens, every=True).copy()

    def run(overrides: dict[str, str]) -> tuple[Predictions, Ledger]:
        scores = PredictionScores()
        with Model(path, chosen, context=BATCH, overrides=overrides, threads=threads) as trial:
            trial._ledger.reset_counts()
            trial._ledger.keeps_sites = True
            scores.add(expected, trial._llama.decode(tokens, every=True), None)
        found = scores.result()
        assert found
        return found, trial._ledger

    def code(overrides: dict[str, str]) -> str:
        command = shlex.join(["tiletwin", "generate", os.fspath(model), "--device", str(chosen)])
        return " \\\n    ".join([command, *as_options(overrides)])

    return tuner.tune(run, len(tokens), baseline.name, code)
