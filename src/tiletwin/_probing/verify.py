"""Runs seeded edge cases on a target and on its model, and compares the bits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._errors import InputError
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._probing.dots import Dot, Example, Formats, checked_call
from tiletwin._probing.samples import carrying, lowest, numbers, operands, safe_top, with_specials
from tiletwin._probing.targets.base import Call, Target, emulation
from tiletwin._probing.targets.lookup import formats_of, gpu_device, open_target
from tiletwin._records import Record

_SIDE = 32
_LONG_K = 4096


@dataclass(frozen=True)
class CaseOutcome(Record):
    case: str
    compared: int
    mismatches: int
    examples: tuple[Example, ...]
    """The first mismatches."""


def edge_cases(formats: Formats, seed: int, with_c: bool) -> Iterator[Call]:
    rng = np.random.default_rng([5, seed])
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


def target_and_model(
    name: str, device: str | None, dtype: str | None, accumulate: str | None, instruction: str | None
) -> tuple[Target, MatrixDevice]:
    """Each of the two takes from the other the formats that it leaves open."""
    given = {} if device is None else lookup.device(device).settings
    if name.strip().lower().partition(":")[0] == "cuda":
        instruction = instruction or str(given.get("instruction", "")) or None
    result_format = accumulate or given.get("out_dtype") or given.get("accumulate")
    target = open_target(name, dtype or given.get("dtype"), result_format, instruction)
    chosen = device or target.model
    if chosen is None:
        raise InputError(f"Name the model of {target.name} with --device. tiletwin probe can fit one.")
    stated = lookup.device(chosen).settings
    model = gpu_device(
        chosen,
        dtype=stated.get("dtype", target.formats.dtype),
        accumulate=None if "out_dtype" in stated else stated.get("accumulate", target.formats.accumulate),
        instruction=stated.get("instruction", instruction),
    )
    if formats_of(model) != target.formats:
        raise InputError(f"The target takes {target.formats}, but the model takes {formats_of(model)}.")
    return target, model


def capture(target: Target, seed: int) -> list[Call]:
    """The cases with the target's results. Those of a recording are the ones that it holds."""
    if target.recorded is not None:
        return [call for call in target.recorded if call.case]
    return [
        call._replace(d=checked_call(target.multiply, call.a, call.b, call.c))
        for call in edge_cases(target.formats, seed, target.takes_c)
    ]


def compare(calls: list[Call], formats: Formats, model: Device, most_examples: int) -> list[CaseOutcome]:
    """Signs of zero count, and NaN payloads do not."""
    outcomes: dict[str, CaseOutcome] = {}
    for case, a, b, c, d in calls:
        assert d is not None
        expected = checked_call(emulation(model), a, b, c)
        differs = ((d != expected) | (np.signbit(d) != np.signbit(expected))) & ~(np.isnan(d) & np.isnan(expected))
        before = outcomes.get(case, CaseOutcome(case, 0, 0, ()))
        examples = [
            Example.of(
                Dot(tuple(a[i].tolist()), tuple(b[:, j].tolist()), float(c[i, j])),
                formats,
                float(d[i, j]),
                expected[i, j],
            )
            for i, j in np.argwhere(differs)[: most_examples - len(before.examples)]
        ]
        outcomes[case] = CaseOutcome(
            case, before.compared + d.size, before.mismatches + int(differs.sum()), (*before.examples, *examples)
        )
    return list(outcomes.values())
