"""`tiletwin.torch.compare`: a model on a device against a baseline, layer by layer and token by token."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tiletwin._devices import lookup
from tiletwin._errors import InputError, TiletwinError
from tiletwin._files.atomic import require_writable
from tiletwin._models.comparison import Comparison, Feeding, LayerErrors, PredictionScores, described, ranked
from tiletwin._models.divergence import DivergenceSearch
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import CPU, OverridesLike
from tiletwin._models.token_texts import Decode, numbered
from tiletwin._models.trace import OpTrace
from tiletwin._parallel import Progress
from tiletwin.torch._inputs import ModelInputs, parameter_names
from tiletwin.torch._layers import WHOLE_MODEL, LayerRecording, Module, chosen_layers, is_data, leading_part
from tiletwin.torch._run import Run, emulate
from tiletwin.torch._traced import TracedRun
from tiletwin.torch._unit import Tensor, array
from tiletwin.torch._wide import is_narrower, widened

_OWN_FORMATS = "the CPU, in the model's own formats"
_PASSES = 4


@dataclass(frozen=True)
class _Side:
    """One way to run the model."""

    name: str
    inputs: ModelInputs
    ledger: Ledger | None = None
    wide: Any = None
    """The dtype that replaces the model's narrower ones."""

    def __call__(self, trace: OpTrace | None = None) -> Any:
        model = self.inputs.model
        inputs = self.inputs.mapped(  # the model may change them
            lambda x: x.to(self.wide) if self.wide and is_narrower(x.dtype, self.wide) else x.clone()
        )
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([]))
            if self.ledger:
                stack.callback(setattr, self.ledger, "watcher", None)
                stack.enter_context(TracedRun(self.ledger, trace) if trace else Run(self.ledger))
            if self.wide:
                stack.enter_context(widened(model, self.wide))
            return model(*inputs.args, **inputs.kwargs)


def _emulated(inputs: ModelInputs, run: Run, across_batches: bool, may_widen: bool = True) -> _Side:
    """`exact=all` means no rounding at all, and so none to 16-bit tensors either."""
    device = run._ledger.device
    is_narrow = any(is_narrower(x.dtype, torch.float32) for x in inputs.model.parameters())
    wide = torch.float32 if may_widen and is_narrow and device.settings.get("exact") == "all" else None
    name = described(run._ledger) + ", in float32 tensors" * bool(wide)
    name += f", in a batch of {inputs.batch}" * across_batches
    return _Side(name, inputs, run._ledger, wide)


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


class _Passes:
    """Runs the sides with their layers recorded, and tells how far it has come."""

    def __init__(self, layers: dict[str, Module], across_batches: bool, progress: Progress | None) -> None:
        self._layers, self._across_batches, self._progress, self._done = layers, across_batches, progress, 0

    def run(
        self, side: _Side, source: LayerRecording | None = None, trace: OpTrace | None = None
    ) -> tuple[LayerRecording, Any]:
        recording = LayerRecording(source, across_batches=self._across_batches)

        def tell() -> None:
            if self._progress:
                self._progress((self._done + len(recording.outputs) / len(self._layers)) / _PASSES)

        with recording.following(self._layers, tell):
            output = side(trace)
        self._done += 1
        return recording, output


def _score(
    errors: LayerErrors, feeding: Feeding, inputs: ModelInputs, expected: LayerRecording, actual: LayerRecording
) -> bool:
    """Returns whether the whole model's outputs differ. The recordings' outputs are used up."""
    differs = False
    for name in list(actual.outputs):
        theirs, ours = expected.outputs[name], actual.outputs.pop(name)
        for index, got in enumerate(ours):
            actual.require_alike(name, theirs[index] if len(theirs) == len(ours) else None, got)
            pairs = [(want, leading_part(got[path], want)) for path, want in theirs[index].items() if path in got]
            pairs = [pair for pair in pairs if pair[0].ndim] or pairs  # a loss is of the whole batch
            for position, (want, part) in enumerate(pairs):
                errors.add(name, feeding, inputs.as_rows(want), inputs.as_rows(part), by_token=not position)
                differs |= name == WHOLE_MODEL and not _same(want, part)
    return differs


def _same(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _predictions(baseline: _Side, expected: Any, actual: Any, decode: Decode) -> PredictionScores:
    inputs, scores = baseline.inputs, PredictionScores(decode)
    if (want := inputs.logits_in(expected)) is None:
        return scores
    got = leading_part(getattr(actual, "logits", actual if is_data(actual) else actual[0]), want)
    # A device's scales may span the tokens, so the model itself is asked on the CPU.
    asked = replace(baseline, ledger=None, wide=torch.float64) if baseline.ledger else baseline
    try:
        unchanged = inputs.logits_in(asked()) if baseline.ledger else want
    except (RuntimeError, TypeError, ValueError):
        asked = replace(asked, wide=None)
        unchanged = inputs.logits_in(asked())
    real, following = inputs.is_real, None
    if not inputs.sees_later_tokens(unchanged, lambda changed: replace(asked, inputs=changed)()):
        following = torch.nn.functional.pad(inputs.tokens.where(real, -1)[:, 1:], (0, 1), value=-1)[real].numpy()
    scores.add(array(want[real]), array(got[real]), following, inputs.tokens[real].tolist())
    return scores


def compare(
    model: Module,
    *inputs: object,
    device: lookup.DeviceLike,
    against: lookup.DeviceLike | None = None,
    against_batch: int | None = None,
    layers: str | Iterable[str] | None = None,
    overrides: OverridesLike = None,
    threads: int | None = None,
    schedules: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    report: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **keywords: object,
) -> Comparison:
    """Run `model(*inputs, **keywords)` in evaluation mode on the device and on a baseline, and score each layer.

    The baseline is the same weights in float64. `against` names another device, or "cpu" for the model's own formats.
    With `against_batch`, it is the first so many samples run without the others. Against a device or a batch, the
    result's `divergence` gives the first op whose bits differ. `overrides` do not apply to `against`.

    `layers` are patterns for module names, such as `*.mlp`. The default is the model's blocks and the modules beside
    them. A language model also gets the scores of its predictions, with texts from `tokenizer.decode`. `report` is an
    HTML file to write, and `progress` is given the fraction done. `threads` and `schedules` are as for `emulate`.
    A keyword that the model's `forward` names is the model's, but for `device`, `layers`, `overrides` and `threads`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {model!r}.")
    added: dict[str, Any] = {"against": against, "against_batch": against_batch, "schedules": schedules}
    added |= {"tokenizer": tokenizer, "report": report, "progress": progress}
    keywords |= {name: added[name] for name in parameter_names(model) if added.get(name) is not None}
    against, against_batch, schedules, tokenizer, report, progress = (
        None if name in keywords else value for name, value in added.items()
    )
    if report is not None:
        require_writable(Path(report))
    given, across_batches = ModelInputs(model, inputs, keywords), against_batch is not None
    fewer = given if against_batch is None else given.first_samples(against_batch)
    overrides = list(overrides) if isinstance(overrides, Iterator) else overrides
    on = partial(emulate, threads=threads, schedules=schedules)
    subject = _emulated(given, on(device, overrides=overrides), across_batches, may_widen=against != CPU)
    if against == CPU:
        baseline = _Side(_OWN_FORMATS + f", in a batch of {fewer.batch}" * across_batches, fewer)
    elif against is not None:
        baseline = _emulated(fewer, on(against), across_batches)
    elif across_batches:
        baseline = _emulated(fewer, on(device, overrides=overrides), across_batches)
    else:
        baseline = _Side("the same weights in float64", fewer, wide=torch.float64)
    decode = numbered if tokenizer is None else tokenizer.decode
    with _evaluating(model):
        chosen = chosen_layers(model, layers)
        result = _compared(subject, baseline, _Passes(chosen, across_batches, progress), across_batches, decode)
    if progress:
        progress(1.0)
    if report is not None:
        result.write_report(report)
    return result


def _compared(subject: _Side, baseline: _Side, passes: _Passes, across_batches: bool, decode: Decode) -> Comparison:
    assert subject.ledger
    errors, search = LayerErrors(), DivergenceSearch(across_batches)
    ours, theirs = search.traces() if baseline.ledger else (None, None)
    try:
        expected, wanted = passes.run(baseline, trace=theirs)
    except (RuntimeError, TypeError, ValueError) as error:
        if baseline.ledger or not baseline.wide or isinstance(error, TiletwinError):
            raise
        reason = str(error).partition("\n")[0]
        baseline = _Side(f"{_OWN_FORMATS}, since it does not run in float64: {reason}", baseline.inputs)
        expected, wanted = passes.run(baseline)

    actual, output = passes.run(subject, trace=ours)
    search.outputs_differ = _score(errors, "accumulated", baseline.inputs, expected, actual)
    if ours and theirs:
        search.add(theirs, ours, part_is_baseline=True)
    scores = _predictions(baseline, wanted, output, decode)
    del actual, wanted, output

    with subject.ledger.uncounted():
        isolated, _ = passes.run(subject, expected)
    if isolated.has_rounded and not across_batches:  # or a layer would be blamed for the rounding of its input
        del expected
        expected, _ = passes.run(baseline, isolated)
    _score(errors, "isolated", baseline.inputs, expected, isolated)

    layers = errors.result()
    return Comparison(
        layers,
        scores.result(),
        subject.ledger.report(),
        subject.name,
        baseline.name,
        ranked(layers, unranked=[WHOLE_MODEL] * (len(layers) > 1)),
        scores.tokens,
        search.result(subject.ledger, baseline.ledger) if baseline.ledger else None,
    )
