"""Runs every check, and carries on after one that differs or cannot run."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tiletwin._analysis.diagnose.verdict import diagnose
from tiletwin._analysis.variants import difference, worded
from tiletwin._arrays import Array
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError, TiletwinError
from tiletwin._families.matrix.schedule_settings import SCHEDULE
from tiletwin._files.atomic import require_writable
from tiletwin._models.ledger import Ledger
from tiletwin._models.schedules import ProductKind, Schedules, add_schedules, schedule_of
from tiletwin._ops.op_call import read_call
from tiletwin._probing.dots import Multiply, checked_call
from tiletwin._probing.targets.cuda.instructions import PtxInstruction, instructions
from tiletwin._probing.targets.devices import gpu_device
from tiletwin._probing.verify import CaseOutcome, Verification, edge_cases
from tiletwin._scoring.compare import differing
from tiletwin.torch._card.calls import TorchCall, torch_calls
from tiletwin.torch._card.capture import Answers, UnansweredError, read_answers
from tiletwin.torch._card.cards import CheckedCard, draws_of, open_card, unit_of
from tiletwin.torch._run import Run
from tiletwin.torch._unit import Tensor, array

_SIDE = 16
_EVERY_NTH_DRAW = 199
_LIBRARYS_CHOICE = {*SCHEDULE, "instruction"}


def _outcome(case: str, observed: Array, expected: Array, remark: str = "", *, counts: bool = True) -> CaseOutcome:
    if observed.shape != expected.shape:
        return CaseOutcome(case, expected.size, expected.size, (), f"the result has shape {observed.shape}")
    wrong = differing(expected, observed)
    if not counts:
        return CaseOutcome(case, 0, 0, (), f"approximate, so not counted: {wrong.sum()} of {wrong.size} differ")
    if wrong.any():
        place = int(wrong.argmax())
        remark = f"first at {place}: {float(observed.flat[place]).hex()}, not {float(expected.flat[place]).hex()}"
    return CaseOutcome(case, wrong.size, int(wrong.sum()), (), remark)


class _Checks:
    def __init__(self, card: CheckedCard | None, answers: Answers, model: Device) -> None:
        self.card, self.answers, self.model, self.seed = card, answers, model, answers.seed
        self.schedules: Schedules = {}

    def _observed(self, key: str, inputs: list[Array], ask: Callable[[CheckedCard], Array]) -> Array:
        return self.answers.to(key, inputs, partial(ask, self.card) if self.card else None)

    def _instruction(self, one: PtxInstruction) -> CaseOutcome:
        cases = edge_cases(one.formats, self.seed, with_c=True)
        operands = [(x.a[:_SIDE], x.b[:, :_SIDE], x.c[:_SIDE, :_SIDE]) for x in cases]

        def results(multiply: Multiply) -> Array:
            found = np.concatenate([checked_call(multiply, *x) for x in operands], axis=None)
            return found.astype(one.formats.accumulate.carrier)

        inputs = [x for three in operands for x in three]
        observed = self._observed(one.mnemonic, inputs, lambda card: results(card.instruction(one)))
        return _outcome(one.mnemonic, observed, results(unit_of(self.model, one)))

    def _draws(self) -> CaseOutcome:
        observed = self._observed("draws", [], lambda card: card.draws(self.seed)[:, ::_EVERY_NTH_DRAW])
        return _outcome("rand and randn", observed, draws_of(self.model, self.seed)[:, ::_EVERY_NTH_DRAW])

    def _product(self, call: TorchCall, inputs: list[Tensor], observed: Array) -> CaseOutcome:
        """Another order along K is the library's right, and is recorded. Any other difference is the model's error."""
        flags: dict[str, Any] = {"allow_tf32": True} if call.dtype == "tf32" else {}
        product, asked = read_call("linear", inputs, self.model, flags)
        believed = chosen = product.resolve(asked)
        expected = product.run(believed)[0]
        if observed.shape == expected.shape and differing(expected, observed).any():
            found = diagnose("linear", *inputs, observed=observed, device=asked)
            own = (x for x in found.matches if x.name == believed.name)
            chosen = next((x for x in own if difference(believed, x).keys() <= _LIBRARYS_CHOICE), believed)
            expected = product.run(chosen)[0]
        outcome = _outcome(call.case, observed, expected, worded(difference(believed, chosen)))
        if not outcome.mismatches:
            settings = {key: value for key, value in schedule_of(chosen).items() if key not in flags}
            self.schedules[ProductKind.of(product.geometry, chosen)] = settings
        return outcome

    def _call(self, call: TorchCall) -> CaseOutcome:
        inputs = call.inputs(self.seed)
        observed = self._observed(call.key, list(map(array, inputs)), lambda card: card.result(call, inputs))
        if call.has_schedule:
            return self._product(call, inputs, observed)
        ledger = Ledger(self.model)
        ledger.schedules = self.schedules
        with Run(ledger):
            expected = call(inputs).numpy()
        return _outcome(call.case, observed, expected, counts=not (ledger.approximate or ledger.rejected))

    def outcomes(self) -> Iterator[CaseOutcome]:
        checks: list[tuple[str, Callable[[], CaseOutcome]]] = []
        if self.model._cuda_threads:
            card = gpu_device(self.model.replace(**dict.fromkeys(self.model.settings)))
            major, minor = card._chip.product(card.name).capability or (0, 0)
            checks += [(one.mnemonic, partial(self._instruction, one)) for one in instructions(10 * major + minor)]
            checks.append(("rand and randn", self._draws))
        checks += [(call.case, partial(self._call, call)) for call in torch_calls()]
        for case, check in checks:
            try:
                yield check()
            except (UnansweredError, TiletwinError) as reason:
                yield CaseOutcome(case, 0, 0, (), f"not checked: {reason}")


def _by_case(outcomes: Iterator[CaseOutcome]) -> tuple[CaseOutcome, ...]:
    joined: dict[str, CaseOutcome] = {}
    for new in outcomes:
        old = joined.get(new.case, CaseOutcome(new.case, 0, 0, ()))
        remark = (old.remark or new.remark) if old.mismatches or not new.mismatches else new.remark
        joined[new.case] = CaseOutcome(
            new.case, old.compared + new.compared, old.mismatches + new.mismatches, (), remark
        )
    return tuple(joined.values())


def verify_card(target: str, device: DeviceLike | None, seed: int, output: Path | None) -> Verification:
    """`target` is torch, torch:DEVICE or a capture. The schedules that were found are saved beside `output`."""
    if target.lower().endswith(".npz"):
        card, answers = None, read_answers(Path(target))
    else:
        card = open_card(target.partition(":")[2])
        answers = Answers(card.name, card.model or "", seed)
    if not (device or answers.model):
        raise InputError(f"Name the model of {answers.target} with --device.")
    model = lookup.device(device or answers.model, preset="pytorch")
    answers.model = answers.model or model.name
    if output:
        require_writable(output.with_suffix(".schedules.toml"))
    checks = _Checks(card, answers, model)
    try:
        cases = _by_case(checks.outcomes())
    finally:  # time on a card is dear, so what it has answered is kept whatever stops the run
        if output:
            answers.save(output)
    if output:
        add_schedules(output.with_suffix(".schedules.toml"), checks.schedules)
    compared, mismatches = sum(x.compared for x in cases), sum(x.mismatches for x in cases)
    return Verification(answers.target, model, compared, mismatches, bool(compared) and not mismatches, cases, 0)
