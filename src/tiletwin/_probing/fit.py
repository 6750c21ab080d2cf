"""`tiletwin.probe`: finds the arithmetic of a black box, and checks it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from textwrap import indent
from typing import cast

from tiletwin._devices.base import Device
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.lookup import DeviceLike
from tiletwin._devices.settings import Setting
from tiletwin._errors import InputError
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.writing import device_file_text
from tiletwin._files.atomic import replacing
from tiletwin._probing import questions, tensix
from tiletwin._probing.dots import Answers, BlackBox, Dot, Example, Multiply, filled, same_bits, same_value
from tiletwin._probing.features import features_of
from tiletwin._probing.findings import findings_of, further_differences, has_published_results, probe_blocks
from tiletwin._probing.grouping import group_length
from tiletwin._probing.hypothesis import Hypothesis
from tiletwin._probing.known import gives, known_units
from tiletwin._probing.outcome import Caveat, UnitFit, extremes_of, kind_of_difference
from tiletwin._probing.search import RuleSearch
from tiletwin._probing.suite import Finding
from tiletwin._probing.targets.lookup import target_and_model
from tiletwin._records import Record
from tiletwin._tables import Block, Table
from tiletwin._units.matrix.rule import RangeEnds


@dataclass(frozen=True)
class Probed(Record):
    """What `tiletwin.probe` has found. It prints as tables of the 17 probes and of the features."""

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
    """`target`, or `device` for recorded results that do not hold the probes' sums."""
    products: int
    """How many the target was asked for."""
    _device_file: str = field(repr=False)
    known: tuple[Device, ...] = ()
    """If the target was recognised rather than fitted, the built-in modes that give its bits."""
    expected_of: Device | None = None
    """The device whose results the probes were held against."""
    as_expected: bool | None = None
    """Whether every probe that ran gave them, as did a few hundred random sums."""
    _further: tuple[int, int] = field(default=(0, 0), repr=False)
    _takes_c: bool = field(default=True, repr=False)

    def _tables(self) -> list[Block]:
        notes = [
            *["{} of {} further random sums differ.".format(*self._further)] * bool(self.expected_of),
            *["The recording lacks these sums, so they ran on the fitted device."] * (self.probes_ran_on != "target"),
            *["A library adds c afterwards, so sums with a c do not show its unit."] * (not self._takes_c),
        ]
        return [*probe_blocks(self.probes, self.expected_of, notes), *self._fit_blocks()]

    def _fit_blocks(self) -> list[Block]:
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
        if not self._device_file:
            raise InputError(f"A device file cannot describe Tensix. Name the device as {self.device}")
        with replacing(Path(path)) as stream:
            stream.write(self._device_file.encode())


def _fitted(hypothesis: Hypothesis, checked: int, caveats: Sequence[Caveat], unseen: Sequence[str] = ()) -> UnitFit:
    features = features_of(hypothesis) | dict.fromkeys(unseen)
    return UnitFit(hypothesis.device(), hypothesis.unit, features, checked, tuple(caveats))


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


def _filled(answers: Answers, box: BlackBox) -> Answers:
    """As a kernel of one shape saw them. Its zeros can change the sign of a zero, and much more on a Radeon."""
    return answers if box.formats.scale else {filled(dot, box.step): x for dot, x in answers.items()}


def _caveats(hypothesis: Hypothesis, box: BlackBox, answers: Answers, extremes: Answers) -> list[Caveat]:
    extremes = _filled(extremes, box)
    seen = _filled(answers, box) | extremes
    found: dict[str, Example] = {}
    for dot, model in hypothesis.compiled().answers(sorted(seen, key=lambda dot: len(dot.a))).items():
        if not same_bits(seen[dot], model):
            about = kind_of_difference(dot, seen[dot], model, is_extreme=dot in extremes)
            if not hypothesis.pads and len(dot.a) % hypothesis.unit.k:
                about = "a k that is not a whole number of blocks"
            found.setdefault(about, Example.of(dot, box.formats, seen[dot], model))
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
    tried = list(others.items())
    if search.formats.scale:  # products of such short elements may never be cut
        tried += [
            ("align_bits", rule.facts["align_bits"] + 1),
            ("run", rule.facts["run"] // 2),
            ("run", rule.facts["run"] * 2),
        ]
    return tuple(name for name, other in tried if search.cannot_tell(hypothesis, name, other))


def _closest(search: RuleSearch) -> UnitFit:
    sample = dict([(dot, result) for dot, result in search.answers.items() if len(dot.a) < 100][::-25])
    best = min(dict.fromkeys(search.runners_up), key=lambda hypothesis: len(_wrong(hypothesis, sample)))
    if search.formats.scale:  # a kernel may go wrong only in its scales
        without_scales = RuleSearch(search.formats, None)
        without_scales.learn({dot: result for dot, result in search.answers.items() if not dot.scale_a})
        best = without_scales.run() or best
    by_length = sorted(search.answers.items(), key=lambda answer: len(answer[0].a))
    dot, result = next(answer for answer in by_length if _wrong(best, dict([answer])))
    return UnitFit(best.device(), counter_example=Example.of(dot, search.formats, result, best.predict(dot)))


def _recognised(box: BlackBox, answers: Answers, partly_known: bool) -> UnitFit | None:
    formats = box.formats
    units = {x: names for x, names in known_units(formats).items() if x.unit.rule.is_partly_known == partly_known}
    so_far = _filled(answers, box)
    if not (fitting := [hypothesis for hypothesis in units if gives(hypothesis, so_far)]):
        return None
    fresh = (
        box.answers_if_held([dot for dot in questions.from_zero(formats) if dot not in answers]) if partly_known else {}
    )
    if not fresh:
        dots = questions.for_checking(formats, 0)
        fresh = box.answers([dot for dot in dots if dot not in answers and not (partly_known and dot.c)])
    if not (fitting := [hypothesis for hypothesis in fitting if gives(hypothesis, _filled(fresh, box))]):
        return None
    if partly_known:
        caveats = [
            Caveat("a c other than zero, infinities, NaN and the sign of zero, which its rule leaves open", None)
        ]
    else:
        extremes, refused = extremes_of(box)
        caveats = [*_caveats(fitting[0], box, fresh, extremes), *refused]
    return _fitted(fitting[0], len(fresh), caveats)._replace(known=tuple(name for x in fitting for name in units[x]))


def _fit(box: BlackBox, model: Device | None) -> UnitFit:
    formats, dots = box.formats, questions.for_fitting(box.formats) + questions.to_the_end(box.formats, box.step)
    answers = box.answers([dot for dot in dots if dot.c == 0])  # an emulated TPU refuses the others
    if fit := tensix.recognised(box, answers, model) or _recognised(box, answers, partly_known=True):
        return fit
    answers |= box.answers([dot for dot in dots if dot.c])
    if fit := _recognised(box, answers, partly_known=False):
        return fit
    search = RuleSearch(formats, None if formats.scale else group_length(box), box.step)
    search.learn({dot: answers[dot] for dot in dots})
    extremes, refused = extremes_of(box)
    for number in range(questions.CHECKS):
        if (hypothesis := search.run()) is None:
            break
        hypothesis = _with_best_ends(hypothesis, search.answers | extremes)
        fresh = box.answers([dot for dot in questions.for_checking(formats, number) if dot not in search.answers])
        predicted = hypothesis.compiled().answers(list(fresh))
        differing = {dot: result for dot, result in fresh.items() if not same_value(predicted[dot], result)}
        if not (refuting := _wrong(hypothesis, differing)):
            caveats = [*_caveats(hypothesis, box, search.answers | fresh, extremes), *refused]
            return _fitted(hypothesis, len(fresh) - len(differing), caveats, _unseen(search, hypothesis))
        search.learn({dot: fresh[dot] for dot in refuting[:8]})
        search.runners_up.append(hypothesis)
    return _closest(search)


def probe(
    fn: Multiply | DeviceLike,
    dtype: object = None,
    accumulate: object = None,
    *,
    instruction: str | None = None,
    shape: Sequence[int] | str | None = None,
    device: DeviceLike | None = None,
) -> Probed:
    """Find the arithmetic of a matrix unit from its results alone.

    `fn(a, b, c)` must return `a @ b + c` for 2-D arrays. They are float32 (float64 for fp64), and hold values of
    `dtype` (fp16 by default) and, for c and the result, of `accumulate` (fp32 by default). Each result must depend
    only on its own row, column and c. For a `dtype` such as "mxfp4" it is `fn(a, b, c, scale_a, scale_b)`, with
    scales as `matmul` takes them. `fn` may also be a device, or anything else that `tiletwin probe --target` takes.
    For "cuda" or a device, `instruction` chooses one, such as "wgmma".

    With `shape=(m, n, k)`, `fn` gets only an a of (m, k), a b of (k, n) and a c of (m, n). They are filled with
    zeros, and along a longer K each result is the next call's c. With `device`, the 17 classic probes are held
    against that device's results, and it supplies the formats that are left out.

    `.device` gives the same bits as `fn`, and `.features` describes it. Where several devices would, it is the
    simplest. The rules of Tensix, Radeons, TPUs and the like are recognised whole, and `.known` then names the chips.
    If no device fits, `.device` is None and `.counter_example` shows where the closest one fails.
    """
    target, model = target_and_model(fn, device, dtype, accumulate, instruction, shape)
    box = BlackBox(target.multiply, target.formats, target.shape[2] if target.shape else 1)
    fit = _fit(box, model)
    fits = fit.counter_example is None
    if model and device is None and target.basis != "silicon" and not has_published_results(model):
        model = None  # an emulation could only agree with itself
    probes, ran_on = findings_of(target, box, fit, model)
    further = further_differences(box, model) if model else (0, 0)
    evidence = Evidence(target.basis, f"fitted to {target.name}")
    return Probed(
        target=target.name,
        dtype=target.formats.dtype,
        accumulate=target.formats.accumulate.name,
        device=fit.device if fits else None,
        features=dict(fit.features or {}),
        checked=fit.checked,
        caveats=fit.caveats,
        closest=None if fits else fit.device,
        counter_example=fit.counter_example,
        probes=probes,
        probes_ran_on=ran_on,
        products=box.products,
        _device_file=device_file_text(cast(MatrixDevice, fit.device), evidence) if fit.unit else "",
        known=fit.known,
        expected_of=model,
        as_expected=not (further[0] or any(x.matches is False for x in probes)) if model else None,
        _further=further,
        _takes_c=target.takes_c,
    )
