"""Tunes a whole model, in whichever framework runs it."""

import math
import numbers
import shlex
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tiletwin._devices.base import Device
from tiletwin._devices.scaling import displacing
from tiletwin._devices.settings import spell
from tiletwin._errors import InputError, TiletwinError
from tiletwin._models.comparison import Predictions
from tiletwin._models.ledger import Ledger
from tiletwin._models.report import RunReport
from tiletwin._models.tune.gate import ModelGate
from tiletwin._models.tune.kinds import LayerKind, Price, kinds_in, price
from tiletwin._models.tune.search import FormatSearch, Outcome, Picks
from tiletwin._ops.family import family_of
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._tables import Block, Table, duration

ModelRunner = Callable[[dict[str, str]], tuple[Predictions, Ledger]]
"""Runs the model once under these overrides, with a ledger that `keeps_sites`."""
MOST_KINDS = 64
_MOST_TOKENS = 2**24
_MANY_TOKENS = 4096


@dataclass(frozen=True)
class ModelTrial(Record):
    """One run of the model."""

    overrides: dict[str, str]
    """As `emulate` and `Model` take them."""
    kl_divergence: float
    top1_agreement: float
    passes: bool
    seconds: float | None
    """The predicted time of the linear layers in one pass, where the card has a cost model."""
    _price: Price
    _report: RunReport

    def _cells(self) -> tuple[str, ...]:
        time = "-" if self.seconds is None else duration(self.seconds)
        return time, f"{self.kl_divergence:.3g}", f"{self.top1_agreement:.1%}", "passes" if self.passes else "fails"


@dataclass(frozen=True)
class ModelTuning(Record):
    """What `tune` finds for a whole model: the quickest formats, by kind of layer, that keep a gate."""

    device: Device
    gate: str
    baseline: str
    tokens: int
    """How many predictions were scored."""
    best: ModelTrial | None
    """The quickest run that passed. None if none did."""
    closest: ModelTrial
    """`best`, or else the run with the least KL divergence."""
    untuned: ModelTrial
    """The device as it was given."""
    trials: tuple[ModelTrial, ...]
    """Every run, the quickest first."""
    report: RunReport
    """Of `closest`."""
    code: str
    """How to run the model with the overrides of `closest`."""
    summary: str

    def _tables(self, every: bool = False) -> list[Block]:
        header = "linear layers", "KL", "top-1", "gate"
        runs = [("best" if self.best else "closest", self.closest), ("untuned", self.untuned)]
        blocks: list[Block] = [
            Table(None, [("device", self.device), ("baseline", self.baseline), ("tokens", self.tokens)]),
            Table(("layers", "settings"), self.closest.overrides.items()) if self.closest.overrides else "",
            Table(("run", *header), [(name, *trial._cells()) for name, trial in runs]),
        ]
        if every:
            blocks += _every_run(self.trials, header)
        return [*blocks, self.summary, self.code]


def _every_run(trials: Sequence[ModelTrial], header: tuple[str, ...]) -> list[Block]:
    """Each format gets a letter, since a mixture's settings in full would not fit on a line."""
    formats = dict.fromkeys(x for trial in trials for x in trial.overrides.values())
    kinds = dict.fromkeys(x for trial in trials for x in trial.overrides)
    letters = dict(zip(formats, string.ascii_uppercase, strict=False))
    rows = [(*x._cells(), " ".join(letters[y] for y in x.overrides.values()) or "untuned") for x in trials]
    return [
        Table((*header, "formats"), rows),
        Table(("format", "settings"), [(letter, x) for x, letter in letters.items()]),
        f"A run's formats are those of {', '.join(kinds)}, in that order.",
    ]


def as_options(overrides: Mapping[str, str]) -> list[str]:
    return [f"--override {shlex.quote(f'{selector}:{settings}')}" for selector, settings in overrides.items()]


def _formats(device: Device) -> dict[str, Device]:
    """By their spelling as an override. The settings that the user has made stay as they are."""
    found = {}
    for change in family_of(device).tuning.layer_formats(device):
        free = {key: value for key, value in change.items() if key not in device.settings}
        try:
            found[spell(free)] = device.replace(**displacing(device, free))
        except TiletwinError:
            continue
    found.pop("", None)
    return found


def _costs(kinds: list[LayerKind], formats: list[Device], stretch: float) -> list[list[float]]:
    """Predicted times if every kind has some, and otherwise efforts."""

    def priced(kind: LayerKind, device: Device) -> Price | None:
        try:
            return price(kind.on(device), stretch)
        except TiletwinError:
            return None

    prices = [[priced(kind, device) for device in formats] for kind in kinds]
    is_timed = all(any(x and x.seconds for x in row) for row in prices)
    return [[(x and (x.seconds if is_timed else x.effort)) or math.inf for x in row] for row in prices]


def _summary(gate: ModelGate, chosen: ModelTrial, untuned: ModelTrial, runs: int, tokens: int) -> str:
    if not chosen.passes:
        return (
            f"None of the {runs} runs keeps {gate}. Only the linear layers' formats were varied, so look at the "
            "device's own settings, which attention and the other ops take."
        )
    said = [f"Of {runs} runs, this is the quickest that keeps {gate} on this input."]
    if chosen.seconds is None:
        said.append("No cost model covers it, so formats are ordered by their bytes and passes of the unit.")
    elif chosen is untuned:
        said.append(f"At {tokens:,} tokens a pass, no change that keeps the gate is predicted to save time.")
        if tokens < _MANY_TOKENS:
            said.append("A coarser format may pay in a larger pass, which price_tokens (--price-tokens) sets.")
    elif untuned.seconds:
        ratio = chosen.seconds / untuned.seconds
        said.append(
            f"At {tokens:,} tokens a pass, its linear layers are predicted to take {ratio:.0%} of the untuned time."
        )
    if outside := chosen._price.calls_outside:
        said.append(f"{outside} of its products lie outside what the cost model was fitted to.")
    return " ".join(said)


class ModelTuner:
    """Made before the model is loaded, so that a slip is refused at once."""

    def __init__(self, device: Device, gate: str, price_tokens: int | None, progress: Progress | None) -> None:
        is_count = isinstance(price_tokens, numbers.Integral) and 0 < price_tokens <= _MOST_TOKENS
        if price_tokens is not None and not is_count:
            raise InputError(f"price_tokens must be a whole number from 1 to 2^24, not {price_tokens!r}.")
        self._device, self._gate, self._formats = device, ModelGate(gate), _formats(device)
        self._price_tokens, self._progress = price_tokens, progress or (lambda fraction: None)
        if not self._formats:
            raise InputError(f"{device} leaves nothing to tune. Leave out its dtype, or use compare to score it.")

    def tune(self, run: ModelRunner, tokens: int, baseline: str, code: Callable[[dict[str, str]], str]) -> ModelTuning:
        """`tokens` is how many go through the layers in one run."""
        priced_at, trials = self._price_tokens or tokens, list[ModelTrial]()

        def attempt(overrides: dict[str, str]) -> tuple[Predictions, Ledger]:
            scores, ledger = run(overrides)
            cost, figures = (
                price(ledger.site_products, priced_at / tokens),
                (scores.kl_divergence, scores.top1_agreement),
            )
            trials.append(
                ModelTrial(overrides, *figures, self._gate.holds(scores), cost.seconds, cost, ledger.report())
            )
            return scores, ledger

        def outcome(picks: Picks) -> Outcome:
            attempt({kind.selector: spellings[pick] for kind, pick in zip(kinds, picks, strict=True)})
            self._progress(len(trials) / max(search.likely_runs, len(trials) + 1))
            return Outcome(trials[-1].kl_divergence, trials[-1].passes)

        scores, ledger = attempt({})
        kinds, spellings = kinds_in(ledger.site_products), list(self._formats)
        if not 0 < len(kinds) <= MOST_KINDS:
            raise InputError(f"The model ran {len(kinds)} kinds of linear layer, and tune takes 1 to {MOST_KINDS}.")
        costs = _costs(kinds, list(self._formats.values()), priced_at / tokens)
        for kind in (kind for kind, row in zip(kinds, costs, strict=True) if min(row) == math.inf):
            raise InputError(f"With the settings of {self._device}, {kind.selector} can take no other format.")
        search = FormatSearch(costs, outcome)
        search.run()
        self._progress(1.0)

        untuned, is_timed = trials[0], all(trial.seconds for trial in trials)
        trials.sort(key=lambda x: x.seconds if is_timed and x.seconds else x._price.effort)
        best = next((trial for trial in trials if trial.passes), None)
        chosen = best or min(trials, key=lambda x: x.kl_divergence if math.isfinite(x.kl_divergence) else math.inf)
        return ModelTuning(
            device=self._device,
            gate=str(self._gate),
            baseline=baseline,
            tokens=scores.tokens,
            best=best,
            closest=chosen,
            untuned=untuned,
            trials=tuple(trials),
            report=chosen._report,
            code=code(chosen.overrides),
            summary=_summary(self._gate, chosen, untuned, len(trials), priced_at),
        )
