"""`tiletwin.survey`: one op on every chip, and which of them agree."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from textwrap import fill
from typing import Any

from tiletwin._analysis.variants import variants
from tiletwin._arrays import Array
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import DeviceError, InputError, NotModelledError
from tiletwin._formats.catalogue import BF16, format_of
from tiletwin._ops.catalogue import find_op
from tiletwin._ops.family import family_of
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import Progress
from tiletwin._records import Record
from tiletwin._scoring.compare import compare, differing
from tiletwin._scoring.score import Score
from tiletwin._scoring.wording import figure
from tiletwin._tables import Block, Table


@dataclass(frozen=True)
class Agreement(Record):
    """Devices that give the same bits, NaN payloads apart."""

    devices: tuple[Device, ...]
    """With every default filled in."""
    against_first: Score
    """How far their result is from that of the survey's first group."""
    against_reference: Score


@dataclass(frozen=True)
class Survey(Record):
    """What `tiletwin.survey` finds."""

    op: str
    dtype: str | None
    """The format that every device was given, unless each kept its own."""
    groups: tuple[Agreement, ...]
    """The largest first."""
    lacking: tuple[str, ...]
    """The chips that do not have the op, the format or another setting."""
    refused: dict[str, str]
    """The chips that have them but cannot be run on this input, each with the reason."""

    def _tables(self) -> list[Block]:
        distances, members = [], []
        for number, group in enumerate(self.groups, 1):
            apart, error = group.against_first, group.against_reference
            differ = f"{apart.mismatches} of {apart.elements}"
            figures = map(figure, (apart.max_abs, apart.relative_l2, error.max_abs, error.relative_l2))
            distances.append((number, " ".join(dict.fromkeys(x.name for x in group.devices)), differ, *figures))
            members += [
                (number, x, "approximate" if x.evidence.approximate else x.evidence.basis) for x in group.devices
            ]
        header = ("group", "the same bits on", "differ from 1", "max abs", "relative L2", "max abs error", "L2 error")
        remarks = ["Distances are from group 1, and errors from the float64 reference."]
        if any(x.evidence.approximate for group in self.groups for x in group.devices):
            remarks.append("An approximate device leaves out its library's kernel, so its card may agree with none.")
        if self.lacking:
            remarks.append(fill(f"Not offered by {', '.join(self.lacking)}.", 120))
        remarks += [f"{name} was not run. {reason}" for name, reason in self.refused.items()]
        return [Table(header, distances), Table(("group", "device", "evidence"), members), "\n".join(remarks)]


def _usual_format(call: OpCall) -> str:
    dtype = call.arguments[call.op.operands[0]].dtype
    return (format_of(dtype) if dtype.itemsize <= 2 and dtype.kind not in "biu" else BF16).name


def _results(call: OpCall, device: Device) -> dict[Device, Array]:
    """Where the chip's default unit does not cover the call, those of its others that do."""
    try:
        return {device: call.run(device)}
    except NotModelledError:
        results = {}
        for other in variants(call, device, family_of(device).diagnosing.suspects(call, device).units):
            if other.settings.get("accumulate") == device.settings.get("accumulate"):
                with suppress(NotModelledError):
                    results[other] = call.run(other)
        if not results:
            raise
        return results


def survey(
    op: str,
    *operands: object,
    devices: Iterable[DeviceLike] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **keywords: Any,
) -> Survey:
    """Run one op on every chip that has the format, and group those that agree bit for bit.

    `op` is a name such as "matmul". `operands` and `keywords` are as for its function: its options, and settings that
    every chip is given. `dtype` defaults to the first operand's own format if that is a float of at most 16 bits, and
    otherwise to bf16. `devices` takes the place of the built-in chips; each keeps its own settings, and one that cannot
    run is an error. `threads` defaults to every core, and `progress` is called with the fraction done.
    """
    found = find_op(op)
    call = OpCall(found, found.read(found.bind(operands, keywords)), threads)
    if 0 in call.shape:
        raise InputError(f"The result has shape {call.result_shape}, so there is nothing to compare.")
    settings = {key: value for key, value in keywords.items() if value is not None}
    chosen, lacking = [], {}
    if devices is None:
        settings.setdefault("dtype", _usual_format(call))
        for bare in lookup.architectures():
            try:
                chosen.append(call.resolve(bare.replace(**settings)))
            except DeviceError as error:
                lacking[bare.name] = error
    else:
        named = [devices] if isinstance(devices, str) else devices
        chosen = [call.resolve(lookup.device(device, **settings)) for device in named]
    if not chosen:
        raise DeviceError(f"No device can run this. {next(iter(lacking.values()), 'devices is empty.')}")

    groups: list[tuple[Array, list[Device]]] = []
    refused = {}
    for done, device in enumerate(chosen, 1):
        try:
            results = _results(call, device) if devices is None else {device: call.run(device)}
        except NotModelledError as error:
            if devices is not None or (done == len(chosen) and not groups):
                raise
            results, refused[device.name] = {}, str(error)
        for ran, result in results.items():
            if (members := next((x for bits, x in groups if not differing(bits, result).any()), None)) is None:
                groups.append((result, members := []))
            members.append(ran)
        if progress:
            progress(done / len(chosen))
    groups.sort(key=lambda group: -len(group[1]))
    agreements = (
        Agreement(tuple(members), compare(groups[0][0], result), compare(call.reference, result))
        for result, members in groups
    )
    dtype = str(chosen[0].settings["dtype"]) if "dtype" in settings else None
    return Survey(found.name, dtype, tuple(agreements), tuple(lacking), refused)
