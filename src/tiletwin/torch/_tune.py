"""`tiletwin.torch.tune`."""

import os
from typing import Any

import torch

from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError, TiletwinError
from tiletwin._models.comparison import Predictions, PredictionScores
from tiletwin._models.ledger import Ledger
from tiletwin._models.tune.quickest import ModelTuner, ModelTuning
from tiletwin._parallel import Progress
from tiletwin.torch._compare import _evaluating, _Side
from tiletwin.torch._inputs import ModelInputs
from tiletwin.torch._layers import Module, is_data
from tiletwin.torch._pretrained import pretrained, samples
from tiletwin.torch._run import emulate
from tiletwin.torch._unit import Tensor, array, tensors_in


def _logits(inputs: ModelInputs, output: Any) -> Tensor:
    """As (prediction, class), without the padding."""
    x = next((x for x in tensors_in(getattr(output, "logits", output)) if is_data(x) and x.ndim), None)
    if x is None or x.shape[-1] < 2 or not x.numel():
        raise InputError("tune needs a model whose output is logits, over 2 or more classes along its last axis.")
    is_by_token = inputs.is_real is not None and x.shape[:-1] == inputs.is_real.shape
    return x[inputs.is_real] if is_by_token else x.reshape(-1, x.shape[-1])


def _baseline(inputs: ModelInputs) -> tuple[str, Tensor]:
    side = _Side("the same weights in float64", inputs, wide=torch.float64)
    try:
        output = side()
    except (RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, TiletwinError):
            raise
        side = _Side("the CPU, in the model's own formats, since it does not run in float64", inputs)
        output = side()
    logits = _logits(inputs, output)
    if not len(logits) or not logits.amax(-1).isfinite().all():
        raise InputError("The model gives no finite logits on the CPU, so there is nothing to hold it to.")
    return side.name, logits


def tune(
    model: Module | str | os.PathLike[str],
    *inputs: object,
    device: DeviceLike,
    gate: str,
    price_tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **keywords: object,
) -> ModelTuning:
    """Find the quickest formats, by kind of linear layer, with which `model(*inputs, **keywords)` keeps a gate.

    `gate` is such as "kl<=0.01" or "top1>=0.95", against the same weights in float64. The output's last axis is taken
    as logits. A Hugging Face name or folder takes `text=` in place of inputs. Settings that `device` has made stay.

    Times are predicted for the input's own size, or for `price_tokens` tokens a pass: 1 is decoding for one user.
    `threads` defaults to every core, and `progress` is given the fraction done.
    """
    chosen = emulate(device, threads=threads)._ledger.device
    tuner = ModelTuner(chosen, gate, price_tokens, progress)
    if isinstance(model, str | os.PathLike):
        if inputs or keywords.keys() != {"text"}:
            raise InputError("A model that is given by name takes text=, and no other input.")
        model, tokenizer = pretrained(os.fspath(model), None)
        inputs, keywords = (samples(model, tokenizer, str(keywords["text"]), 1)[0],), {}
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Expected an op's name, a torch.nn.Module or a model's name, not {model!r}.")
    given = ModelInputs(model, inputs, keywords)

    def run(overrides: dict[str, str]) -> tuple[Predictions, Ledger]:
        ledger, scores = Ledger(chosen, overrides, threads=threads), PredictionScores()
        ledger.keeps_sites = True
        scores.add(array(expected), array(_logits(given, _Side("", given, ledger)())), None)
        found = scores.result()
        assert found
        return found, ledger

    def code(overrides: dict[str, str]) -> str:
        if not overrides:
            return f"run = tiletwin.torch.emulate({str(chosen)!r})"
        lines = ["overrides = {", *(f"    {key!r}: {value!r}," for key, value in overrides.items()), "}"]
        return "\n".join([*lines, f"run = tiletwin.torch.emulate({str(chosen)!r}, overrides=overrides)"])

    with _evaluating(model):
        baseline, expected = _baseline(given)
        return tuner.tune(run, len(expected) if given.is_real is None else given.is_real.numel(), baseline, code)
