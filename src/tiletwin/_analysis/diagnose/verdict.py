"""`tiletwin.diagnose`: is a card's output rounding, or a bug?"""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tiletwin._analysis.diagnose.dump import Dump, printing_of
from tiletwin._analysis.diagnose.faults import find_fault
from tiletwin._analysis.diagnose.location import Fault, locate
from tiletwin._analysis.diagnose.settings_search import Findings, SettingsSearch
from tiletwin._analysis.variants import difference, worded
from tiletwin._arrays import Array, as_array
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError
from tiletwin._formats.cast import widen
from tiletwin._ops.family import family_of
from tiletwin._ops.op_call import read_call
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import compare
from tiletwin._scoring.score import Score
from tiletwin._scoring.wording import score_rows
from tiletwin._tables import Block, Table

Verdict = Literal["exact", "other_settings", "rounding", "fault"]


@dataclass(frozen=True)
class Diagnosis(Record):
    """What `tiletwin.diagnose` finds. `verdict` is exact, other_settings, rounding or fault."""

    verdict: Verdict
    device: Device
    """The one that gives the same bits, or else the closest."""
    matches: tuple[Device, ...]
    """Every device that matches, fewest changes first. For a large op, all but the first are checked on a sample."""
    fault: Fault | None
    summary: str
    score: Score
    """The dump against the prediction of `device`."""
    decisive: bool
    """Whether a match has enough telling bits to single out a setting, and so is more than luck."""
    digits: int | None
    """For a dump that was pasted as printed, the most digits that a value has. It is judged to those."""
    _arrays: tuple[Array, Array] = field(repr=False, compare=False)

    def _alike(self) -> list[tuple[str, str]]:
        return [
            ("" if i else "also with", _other(self.device, x).removeprefix("with "))
            for i, x in enumerate(self.matches[1:])
        ]

    def _tables(self) -> list[Block]:
        scored = [("scored against", "this device's prediction"), *score_rows(self.score)] * (not self.matches)
        return [Table(None, [("verdict", self.verdict), *self.device._rows(), *self._alike(), *scored]), self.summary]


def _other(before: Device, after: Device) -> str:
    """How `after` differs, as in "with split_k=2"."""
    change = difference(before, after)
    if after.architecture == before.architecture:
        return f"with {worded(change)}"
    made = {key: x for key, x in change.items() if key not in family_of(after).diagnosing.OF_ONE_CHIP}
    return f"on {after.name} ({after.architecture})" + (f" with {worded(made)}" if made else "")


def _of_a_match(believed: Device, findings: Findings, digits: int | None) -> list[str]:
    unit, (first, *others) = "digit" if digits else "bit", findings.matches
    said = [f"Every {unit} " + ("is as predicted." if first == believed else f"matches {_other(believed, first)}.")]
    if chips := [name for name in dict.fromkeys(x.architecture for x in others) if name != first.architecture]:
        said.append(f"So does {' or '.join(chips)}.")
    elif others:
        said.append(f"{len(others)} other setting{'s give' if len(others) > 1 else ' gives'} the same {unit}s.")
    if not findings.is_decisive:
        luck = "" if first == believed else ", so this match may be luck"
        said.append(f"The dump has too few telling bits to single out a setting{luck}.")
    return said


def _without_a_match(believed: Device, findings: Findings, fault: Fault | None, differing: int) -> list[str]:
    size = findings.prediction.size
    if fault is None:
        said = [
            f"No settings give these values ({differing:,} of {size:,} differ), but the error follows no known fault, "
            "and is within what plausible settings and orders of summation give."
        ]
    else:
        said = [f"Rounding cannot explain {fault.count:,} of {size:,} elements, in {fault.where}."]
        if fault.pattern:
            said.append(f"It looks like: {fault.pattern}{f' ({fault.detail})' if fault.detail else ''}.")
    if change := worded(difference(believed, findings.closest)):
        said.append(f"The closest settings have {change}.")
    return said


def _summary(believed: Device, findings: Findings, fault: Fault | None, dump: Dump) -> str:
    digits = dump.printing.digits if dump.printing else None
    if findings.matches:
        said = _of_a_match(believed, findings, digits)
    else:
        said = _without_a_match(believed, findings, fault, int(dump.differs(findings.prediction).sum()))
    if digits:
        said.append(f"The values look printed, so they are judged to the digits given, at most {digits}.")
    if (evidence := findings.closest.evidence).approximate:
        said.append(f"This op's kernel is only approximated ({evidence.source}), so a sound card's bits may differ.")
    return " ".join(said)


def diagnose(
    op: str,
    *operands: object,
    observed: object,
    device: DeviceLike,
    progress: Progress | None = None,
    **keywords: Any,
) -> Diagnosis:
    """Judge a card's output, `observed`, given the op's inputs and the device that is believed to have run it.

    `op` is a name such as "matmul". `operands` and `keywords` are as for its function: its options, `threads`,
    and settings of `device`. With `client`, a Dask client, the search and a matmul's predictions run there. `progress`
    is called with the fraction done.
    """
    call, asked = read_call(op, operands, device, keywords)
    believed, given = call.resolve(asked), as_array(observed, "observed")
    if given.squeeze().shape != tuple(length for length in call.result_shape if length != 1):
        raise InputError(f"observed has shape {given.shape}, but the result has shape {call.result_shape}.")
    with np.errstate(all="ignore"):
        values = widen(given).reshape(call.shape)
        is_integer = family_of(believed).diagnosing.accumulator(believed).is_integer
        dump = Dump(values, None if is_integer else printing_of(values))
        if dump.printing and np.array_equal(
            call.run(believed), values
        ):  # short decimals in may give short decimals out
            dump = Dump(values, None)
        findings = SettingsSearch(call, dump, asked, progress).run()
        fault = None if findings.matches else find_fault(call, dump, findings, believed)
        if is_integer and not (findings.matches or fault):  # nothing rounds there, so every difference is a fault
            fault = locate(call, dump.differs(findings.prediction), None, None)
        summary = _summary(believed, findings, fault, dump)

    verdict: Verdict = "fault" if fault else "rounding"
    if findings.matches:
        verdict = "exact" if findings.closest == believed else "other_settings"
    return Diagnosis(
        verdict=verdict,
        device=findings.closest,
        matches=tuple(findings.matches),
        fault=fault,
        summary=summary,
        score=compare(findings.prediction.reshape(call.result_shape), values.reshape(call.result_shape)),
        decisive=findings.is_decisive,
        digits=dump.printing.digits if dump.printing else None,
        _arrays=(findings.prediction, values),
    )
