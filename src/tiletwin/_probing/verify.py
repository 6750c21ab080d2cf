"""`tiletwin.verify`: runs seeded edge cases on a target and on its model, and compares the bits."""

import importlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.matrix.device import mode_of
from tiletwin._files.atomic import require_writable
from tiletwin._probing.dots import Dot, Example, Formats, Multiply, checked_call
from tiletwin._probing.samples import as_dots, carrying, lowest, numbers, operands, safe_top, with_scales, with_specials
from tiletwin._probing.targets.base import Call, Target, emulation
from tiletwin._probing.targets.captures import holds_whole_card, write_calls
from tiletwin._probing.targets.devices import gpu_device, is_tensix
from tiletwin._probing.targets.lookup import target_and_model
from tiletwin._probing.targets.tiling import tiled
from tiletwin._records import Record
from tiletwin._scoring.compare import differing
from tiletwin._tables import Block, Table

_SIDE = 32
_LONG_K = 4096


@dataclass(frozen=True)
class CaseOutcome(Record):
    case: str
    compared: int
    mismatches: int
    examples: tuple[Example, ...]
    """The first mismatches."""
    remark: str = ""
    """For a whole card: the schedule that was found, the first mismatch, or why nothing was compared."""


@dataclass(frozen=True)
class Verification(Record):
    """What `tiletwin.verify` has found. It prints as a table of the kinds of case."""

    target: str
    device: Device
    """The model that the target was held against."""
    compared: int
    mismatches: int
    passed: bool
    cases: tuple[CaseOutcome, ...]
    _shown: int

    def _tables(self) -> list[Block]:
        compared, mismatches = self.compared, self.mismatches
        columns, unchecked = 3 + any(x.remark for x in self.cases), sum(not x.compared for x in self.cases)
        examples = [f"{x.case}\n{indent(str(example), '  ')}" for x in self.cases for example in x.examples]
        return [
            Table(None, [("target", self.target), ("device", self.device), ("evidence", self.device.evidence)]),
            Table(
                ("case", "results", "mismatches", "remark")[:columns],
                [(x.case, x.compared, x.mismatches, x.remark)[:columns] for x in self.cases],
            ),
            f"{mismatches} of {compared} results differ." if mismatches else f"All {compared} results match.",
            *[f"{unchecked} of the cases could not be checked."] * bool(unchecked),
            *examples[: self._shown],
        ]


def edge_cases(formats: Formats, seed: int, with_c: bool) -> Iterator[Call]:
    rng = np.random.default_rng([5, seed])
    return (_scaled_cases if formats.scale else _plain_cases)(formats, rng, with_c)


def _scaled_cases(formats: Formats, rng: np.random.Generator, with_c: bool) -> Iterator[Call]:
    """The elements' range is short, so it is the scales that reach the ends of the accumulator's."""
    fmt = formats.accumulate

    def case(name: str, k: int, level: int | None, spread: int, cancel: float = 0.1, side: int = _SIDE) -> Call:
        top = safe_top(formats, k)
        elements = operands(rng, formats, (side, k, side), top, 24, subnormal=True, cancel=cancel)
        a, b, c, *scales = with_scales(rng, formats, elements, 0 if level is None else level - top, spread)
        return Call(name, a, b, c if with_c else np.zeros_like(c), scales=tuple(scales))

    for k in (32, 64, 128):
        yield case("ordinary", k, 2, 4)
        yield case("wide range", k, min(fmt.emax - 12, 30), 40)
        yield case("cancellation", k, None, 0, cancel=0.8)
        yield from (case("subnormals", k, fmt.emin + offset, 20) for offset in (-20, -8, 2))
        yield case("overflow", k, fmt.emax - 1, 2)
        call = case("infinities and NaN", k, 0, 4)
        with_specials(rng, formats, (call.a, call.b, call.c if with_c else call.c.copy()), 0.2 / k)
        for scales in call.scales:
            scales[rng.random(scales.shape) < 0.05] = np.nan
        yield call
    yield case("long K", _LONG_K, 0, 6, side=8)


def _plain_cases(formats: Formats, rng: np.random.Generator, with_c: bool) -> Iterator[Call]:
    normal = formats.accumulate.emin

    def case(name: str, k: int, top: int, spread: int, side: int = _SIDE, cancel: float = 0.1) -> Call:
        a, b, c = operands(rng, formats, (side, k, side), top, spread, subnormal=name == "subnormals", cancel=cancel)
        return Call(name, a, b, c if with_c else np.zeros_like(c))

    for k in (4, 8, 16, 32, 64):  # one whole instruction of each length, and several
        top = safe_top(formats, k)
        yield case("ordinary", k, min(top, 2), 6)
        yield case("wide range", k, top, 36)
        yield case("cancellation", k, top, 24, cancel=0.8)
        a, b, c = carrying(rng, formats, (_SIDE, k, _SIDE), top)
        yield Call("carries", a, b, c if with_c else np.zeros_like(c))
    for k in (4, 32):
        for top in (lowest(formats) + 6, normal - 8, normal + 2):
            yield case("subnormals", k, top, 10)
        call = case("subnormals", k, safe_top(formats, k), 24)
        call.a[:] = numbers(rng, formats.a, formats.a.emin - rng.integers(0, 4, call.a.shape))
        yield call
        call = case("overflow", k, formats.accumulate.emax - 1, 3)
        if with_c:
            call.c[::2] = numbers(rng, formats.accumulate, np.full(call.c[::2].shape, formats.accumulate.emax))
        yield call
        call = case("infinities and NaN", k, 0, 6)
        with_specials(rng, formats, (call.a, call.b, call.c if with_c else call.c.copy()), 0.4 / k)
        yield call
    yield case("long K", _LONG_K, min(safe_top(formats, _LONG_K), 2), 6, side=8)


def capture(target: Target, seed: int, partly_known: bool = False) -> list[Call]:
    """The cases with the target's results. Those of a recording are the ones that it holds.

    For a model that is only partly known, they have finite operands and no c.
    """

    def is_covered(call: Call) -> bool:
        return not partly_known or bool(np.isfinite(call.a).all() and np.isfinite(call.b).all() and not call.c.any())

    if target.recorded is not None:
        calls = [call for call in target.recorded if call.case and call.c.size and is_covered(call)]
        if not calls:
            raise InputError(f"{target.name}: it holds none of verify's cases.")
        return calls
    return [
        call._replace(d=checked_call(target.multiply, *call.arguments))
        for call in filter(is_covered, edge_cases(target.formats, seed, target.takes_c and not partly_known))
    ]


def _dot_at(row: int, column: int, a: Array, b: Array, c: Array, *scales: Array) -> Dot:
    own = (scales[0][[row]], scales[1][:, [column]]) if scales else ()
    return as_dots((a[[row]], b[:, [column]], c[[row]][:, [column]], *own))[0]


def compare(calls: list[Call], target: Target, model: Device, most_examples: int) -> list[CaseOutcome]:
    """Signs of zero count, and NaN payloads do not. The model runs in the target's own tiles."""
    formats, multiply = target.formats, tiled(emulation(model), target.shape) if target.shape else emulation(model)
    outcomes: dict[str, CaseOutcome] = {}
    for case, a, b, c, d, scales in calls:
        assert d is not None
        expected = checked_call(multiply, a, b, c, *scales)
        differs = differing(expected, d)
        before = outcomes.get(case, CaseOutcome(case, 0, 0, ()))
        examples = [
            Example.of(_dot_at(i, j, a, b, c, *scales), formats, float(d[i, j]), expected[i, j])
            for i, j in np.argwhere(differs)[: most_examples - len(before.examples)]
        ]
        outcomes[case] = CaseOutcome(
            case, before.compared + d.size, before.mismatches + int(differs.sum()), (*before.examples, *examples)
        )
    return list(outcomes.values())


def _is_whole_card(target: str, device: DeviceLike | None) -> bool:
    """A model without PyTorch's preset is one of a matmul alone."""
    if target.lower().endswith(".npz"):
        return holds_whole_card(Path(target))
    is_torch = target.lower().partition(":")[0] == "torch"
    return is_torch and (device is None or lookup.device(device).settings.get("preset") == "pytorch")


def verify(
    target: Multiply | DeviceLike,
    device: DeviceLike | None = None,
    *,
    dtype: object = None,
    accumulate: object = None,
    instruction: str | None = None,
    shape: Sequence[int] | str | None = None,
    seed: int = 0,
    show: int = 3,
    output: str | os.PathLike[str] | None = None,
) -> Verification:
    """Run seeded edge cases on a target and on its model, and compare the bits. NaN payloads do not count.

    `target` is a function `fn(a, b, c)` that gives `a @ b + c`, or "cuda", "torch", "numpy", "FILE.py:FUNCTION", a
    capture's .npz file or a device. `device` is the model, which a card, a capture or a device supplies itself.
    `dtype`, `accumulate` and `instruction` default to the model's, and then to fp16 into fp32. `seed` chooses the
    cases' values, `show` is how many mismatches of each kind of case are kept, and `output` is a .npz file in which to
    save the target's results. `shape` and block scales are as for `probe`.

    "torch" with none of `dtype`, `accumulate` and `instruction`, and with no `device` or one with preset=pytorch,
    checks a whole card: every instruction, PyTorch's calls and a small model. cuBLAS's schedules go beside `output`.
    """
    if min(seed, show) < 0:
        raise InputError(f"seed and show must not be negative, not {seed} and {show}.")
    if output is not None:
        if Path(output).suffix.lower() != ".npz":
            raise InputError(f"A capture's name must end in .npz, and {output} does not.")
        require_writable(Path(output), [Path(target)] if isinstance(target, str | os.PathLike) else [])
    name = os.fspath(target).strip() if isinstance(target, str | os.PathLike) else ""
    if not (dtype or accumulate or instruction or shape) and _is_whole_card(name, device):
        frontend = importlib.import_module("tiletwin.torch._card.verify")  # it builds on this module
        found: Verification = frontend.verify_card(name, device, seed, None if output is None else Path(output))
        return found
    opened, named = target_and_model(target, device, dtype, accumulate, instruction, shape)
    if named is None:
        raise InputError(f"Name the model of {opened.name} with --device. tiletwin probe can fit one.")
    if is_tensix(named):
        raise NotModelledError("verify does not cover Tensix. tiletwin probe finds and checks its fidelity and Dst.")
    model = gpu_device(named)
    calls = capture(opened, seed, mode_of(model).rule.is_partly_known)
    if output is not None:
        write_calls(Path(output), calls, opened.formats, opened)
    cases = tuple(compare(calls, opened, model, show))
    compared, mismatches = sum(x.compared for x in cases), sum(x.mismatches for x in cases)
    return Verification(opened.name, model, compared, mismatches, not mismatches, cases, show)
