"""`tiletwin.probe`: finds the arithmetic of a black box, and checks it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

from tiletwin._devices.base import Device
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.lookup import DeviceLike
from tiletwin._devices.settings import Setting
from tiletwin._errors import InputError, TiletwinError
from tiletwin._families.matrix.writing import device_file_text
from tiletwin._files.atomic import replacing
from tiletwin._formats.catalogue import FP16
from tiletwin._probing import questions
from tiletwin._probing.dots import BlackBox, Dot, Example, Formats, Multiply, same_bits, same_value
from tiletwin._probing.features import features_of
from tiletwin._probing.grouping import group_length
from tiletwin._probing.hypothesis import Hypothesis
from tiletwin._probing.known import gives, known_units
from tiletwin._probing.search import RuleSearch
from tiletwin._probing.suite import Finding, run_probes
from tiletwin._probing.targets.base import Target
from tiletwin._probing.targets.lookup import open_target
from tiletwin._records import Record
from tiletwin._tables import Block, Table
from tiletwin._units.matrix.rule import RangeEnds

Answers = dict[Dot, float]


@dataclass(frozen=True)
class Caveat(Record):
    """A kind of input on which a device that otherwise fits is not known to give the target's bits."""

    about: str
    example: Example | None

    def __str__(self) -> str:
        if self.example is None:
            return f"The device was not checked on {self.about}."
        return f"The device differs on {self.about}.\n{indent(str(self.example), '  ')}"


@dataclass(frozen=True)
class Probed(Record):
    """What `tiletwin.probe` has found. It prints as a table of the features."""

    target: str
    dtype: str
    accumulate: str
    device: Device | None
    """A device that gives the target's bits, or None if nothing fits."""
    features: dict[str, Setting | None]
    """The device's arithmetic. It is empty if nothing fits."""
    checked: int
    """Fresh dot products, not used for fitting, on which the device gave the target's results."""
    caveats: tuple[Caveat, ...]
    closest: Device | None
    """If nothing fits, the best of the devices that were tried."""
    counter_example: Example | None
    """If nothing fits, a dot product on which `closest` is wrong."""
    probes: tuple[Finding, ...]
    probes_ran_on: str
    """`target`, or `device` for recorded results, which cannot answer questions that depend on the fit."""
    products: int
    """How many the target was asked for."""
    _device_file: str = field(repr=False)
    known: tuple[Device, ...] = ()
    """If the target was recognised rather than fitted, the built-in modes that give its bits."""

    def _tables(self) -> list[Block]:
        rows: list[tuple[str, object]] = [("target", self.target), ("formats", f"{self.dtype} into {self.accumulate}")]
        if self.device is None:
            return [
                Table(None, rows),
                f"No device fits. The closest is {self.closest}\nHere is a counter-example:\n"
                + indent(str(self.counter_example), "  "),
            ]
        words = {None: "-", True: "yes", False: "no"}
        rows += [(key, words[x] if x is None or isinstance(x, bool) else x) for key, x in self.features.items()]
        rows += [("same bits as", device) for device in self.known]
        rows += [("device", self.device), ("checked", f"on {self.checked} fresh dot products")]
        return [Table(None, rows), *map(str, self.caveats)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the device as a device file."""
        if self.device is None:
            raise InputError(f"No device fits {self.target}, so there is none to save.")
        with replacing(Path(path)) as stream:
            stream.write(self._device_file.encode())


class _Fit(NamedTuple):
    hypothesis: Hypothesis
    checked: int = 0
    caveats: tuple[Caveat, ...] = ()
    counter_example: Example | None = None
    unseen: tuple[str, ...] = ()
    known: tuple[Device, ...] = ()


def _answers(box: BlackBox, dots: Sequence[Dot]) -> Answers:
    return dict(zip(dots, box.ask(dots), strict=True))


def _wrong(hypothesis: Hypothesis, answers: Answers) -> list[Dot]:
    return [dot for dot, result in answers.items() if not same_value(hypothesis.predict(dot), result)]


def _with_best_ends(hypothesis: Hypothesis, answers: Answers) -> Hypothesis:
    """The search ignores overflow and the sign of zero, so that neither can hide an otherwise perfect fit."""
    rule = hypothesis.unit.rule
    if not isinstance(rule, RangeEnds):
        return hypothesis
    signs = [{}, {"signed_zero": not rule.underflow_is_signed}] if "signed_zero" in rule.facts else [{}]
    variants = [hypothesis.with_rule(ieee_overflow=ieee, **sign) for ieee, sign in product((False, True), signs)]
    huge = hypothesis.output.largest / 2
    ends = [(dot, result) for dot, result in answers.items() if not 0 < abs(result) < huge and len(dot.a) < 10]
    return min(variants, key=lambda variant: sum(not same_bits(variant.predict(dot), x) for dot, x in ends))


def _extremes(box: BlackBox) -> tuple[Answers, list[Caveat]]:
    answers: Answers = {}
    refused = []
    for about, dots in (("overflow", questions.overflows), ("infinities and NaN", questions.non_finite)):
        try:
            answers |= _answers(box, dots(box.formats))
        except Exception as error:  # a model in exact fractions, say, has no answer to these
            refused.append(Caveat(f"{about}, on which the target raised {error!r}", None))
    return answers, refused


def _kind_of_difference(dot: Dot, target: float, model: float) -> str:
    if not all(map(math.isfinite, (*dot.a, *dot.b, dot.c))):
        return "infinities and NaN"
    return "the sign of zero" if target == model else "overflow"


def _caveats(hypothesis: Hypothesis, formats: Formats, answers: Answers, extremes: Answers) -> list[Caveat]:
    seen = answers | extremes
    found: dict[str, Example] = {}
    for dot, model in _answers(hypothesis.compiled(), sorted(seen, key=lambda dot: len(dot.a))).items():
        if not same_bits(seen[dot], model):
            about = _kind_of_difference(dot, seen[dot], model)
            if not hypothesis.pads and len(dot.a) % hypothesis.unit.k:
                about = "a k that is not a whole number of blocks"
            elif dot not in extremes and not same_value(seen[dot], model):
                about = "ordinary numbers"
            found.setdefault(about, Example.of(dot, formats, seen[dot], model))
    return [Caveat(about, example) for about, example in found.items()]


def _unseen(search: RuleSearch, hypothesis: Hypothesis) -> tuple[str, ...]:
    """Features that the formats cannot show, such as the rounding of sums that always fit the result."""
    rule = hypothesis.unit.rule
    if not isinstance(rule, RangeEnds):
        return ()
    others = {
        "rounding": "truncate" if rule.facts["rounding"] == "nearest" else "nearest",
        "flush_c": not rule.flush_c,
        "flush_results": not rule.flush_results,
    }
    return tuple(name for name, other in others.items() if search.cannot_tell(hypothesis, name, other))


def _closest(search: RuleSearch) -> _Fit:
    sample = dict([(dot, result) for dot, result in search.answers.items() if len(dot.a) < 100][::-25])
    best = min(dict.fromkeys(search.runners_up), key=lambda hypothesis: len(_wrong(hypothesis, sample)))
    by_length = sorted(search.answers.items(), key=lambda answer: len(answer[0].a))
    dot, result = next(answer for answer in by_length if _wrong(best, dict([answer])))
    return _Fit(best, counter_example=Example.of(dot, search.formats, result, best.predict(dot)))


def _recognised(box: BlackBox, answers: Answers, partly_known: bool) -> _Fit | None:
    formats = box.formats
    units = {x: names for x, names in known_units(formats).items() if x.unit.rule.is_partly_known == partly_known}
    if not (fitting := [hypothesis for hypothesis in units if gives(hypothesis, answers)]):
        return None
    dots = questions.from_zero(formats) if partly_known else questions.for_checking(formats, 0)
    fresh = _answers(box, [dot for dot in dots if dot not in answers])
    if not (fitting := [hypothesis for hypothesis in fitting if gives(hypothesis, fresh)]):
        return None
    if partly_known:
        caveats = [
            Caveat("a c other than zero, infinities, NaN and the sign of zero, which its rule leaves open", None)
        ]
    else:
        extremes, refused = _extremes(box)
        caveats = [*_caveats(fitting[0], formats, fresh, extremes), *refused]
    return _Fit(fitting[0], len(fresh), tuple(caveats), known=tuple(name for x in fitting for name in units[x]))


def _fit(box: BlackBox) -> _Fit:
    formats, dots = box.formats, questions.for_fitting(box.formats)
    answers = _answers(box, [dot for dot in dots if dot.c == 0])  # an emulated TPU refuses the others
    if fit := _recognised(box, answers, partly_known=True):
        return fit
    answers |= _answers(box, [dot for dot in dots if dot.c])
    if fit := _recognised(box, answers, partly_known=False):
        return fit
    search = RuleSearch(formats, group_length(box))
    search.learn({dot: answers[dot] for dot in dots})
    extremes, refused = _extremes(box)
    for number in range(questions.CHECKS):
        if (hypothesis := search.run()) is None:
            break
        hypothesis = _with_best_ends(hypothesis, search.answers | extremes)
        fresh = _answers(box, [dot for dot in questions.for_checking(formats, number) if dot not in search.answers])
        model = _answers(hypothesis.compiled(), list(fresh))
        differing = {dot: result for dot, result in fresh.items() if not same_value(model[dot], result)}
        if not (refuting := _wrong(hypothesis, differing)):
            caveats = _caveats(hypothesis, formats, search.answers | fresh, extremes)
            return _Fit(
                hypothesis, len(fresh) - len(differing), (*caveats, *refused), unseen=_unseen(search, hypothesis)
            )
        search.learn({dot: fresh[dot] for dot in refuting[:8]})
        search.runners_up.append(hypothesis)
    return _closest(search)


def _findings(target: Target, box: BlackBox, fit: _Fit) -> tuple[Finding, ...]:
    fitted = None if fit.counter_example else fit.hypothesis
    if target.recorded is not None:
        if fitted is None:
            return ()
        box = fitted.compiled()
    narrow = box if box.formats.accumulate == FP16 else None
    if narrow is None and target.with_fp16_results:
        try:
            narrow = BlackBox(target.with_fp16_results(), Formats(box.formats.a, box.formats.b, FP16))
        except TiletwinError:  # the target has no such mode
            narrow = None
    return tuple(run_probes(box, narrow, fitted.unit if fitted else None))


def probe(
    fn: Multiply | DeviceLike, dtype: object = None, accumulate: object = None, *, instruction: str | None = None
) -> Probed:
    """Find the arithmetic of a matrix unit from its results alone.

    `fn(a, b, c)` must return `a @ b + c` for 2-D arrays of any shape. They are float32 (float64 for fp64), and
    hold values of `dtype` (fp16 by default) and, for c and the result, of `accumulate` (fp32 by default). Each
    result must depend only on its own row, column and c. `fn` may also be a device, or anything else that
    `tiletwin probe --target` takes. For "cuda" or a device, `instruction` chooses one, such as "wgmma".

    `.device` gives the same bits as `fn`, and `.features` describes it. Where several devices would, it is the
    simplest. The rules of Radeons, TPUs and the like are recognised whole, and `.known` then names the chips.
    If no device fits, `.device` is None and `.counter_example` shows where the closest one fails.
    """
    target = open_target(fn, dtype, accumulate, instruction)
    box = BlackBox(target.multiply, target.formats)
    fit = _fit(box)
    fits = fit.counter_example is None
    device = fit.hypothesis.device()
    return Probed(
        target=target.name,
        dtype=target.formats.dtype,
        accumulate=target.formats.accumulate.name,
        device=device if fits else None,
        features=features_of(fit.hypothesis) | dict.fromkeys(fit.unseen) if fits else {},
        checked=fit.checked,
        caveats=fit.caveats,
        closest=None if fits else device,
        counter_example=fit.counter_example,
        probes=_findings(target, box, fit),
        probes_ran_on="target" if target.recorded is None else "device",
        products=box.products,
        _device_file=device_file_text(device, Evidence(target.basis, f"fitted to {target.name}")),
        known=fit.known,
    )
