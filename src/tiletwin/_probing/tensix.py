"""Recognises Tensix's matrix unit, and finds its fidelity and its Dst.

Only sums of one face and no c are used. Longer ones also depend on how a kernel spills them.
"""

import functools
import math
from itertools import product
from typing import NamedTuple

import numpy as np

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.settings import EITHER, Setting
from tiletwin._errors import DeviceError
from tiletwin._families.tensix import catalogue
from tiletwin._families.tensix.datapath import Tensix
from tiletwin._families.tensix.device import FIDELITIES
from tiletwin._formats.catalogue import BF16, FP16, FP32, TF32, Format
from tiletwin._formats.tile_formats import FACE
from tiletwin._probing import questions
from tiletwin._probing.dots import Answers, BlackBox, Dot, Example, Formats, same_bits, same_value, spread_out
from tiletwin._probing.outcome import Caveat, UnitFit, extremes_of, kind_of_difference, optional_answers
from tiletwin._probing.targets.base import emulation
from tiletwin._units.matrix.plain import exact, rounded
from tiletwin._units.tensix import plain
from tiletwin._units.tensix.matrix_unit import GROUP, MatrixUnit

_WITH_C = "a c other than zero"
_LONG = f"a K above {FACE}, where the kernel's blocks count too (tiletwin diagnose finds those)"
_FEATURES = ("math_fidelity", "fp32_dest_acc_en", "swap_operands", "out_dtype")


class _Datapath(NamedTuple):
    unit: MatrixUnit
    sources: tuple[Format, ...]
    a_is_srca: bool
    packed: Format

    def agrees(self, dot: Dot, result: float) -> bool:
        """By the plain model, which spares compiling every setting's kernel. It leaves a saturated Dst undecided."""
        a, b = (_words(values, fmt) for values, fmt in zip(dot[:2], self.sources, strict=True))
        word, dst = 0, self.unit.dst
        for phase in self.unit.phases:
            word = plain.mvmul(self.unit, *((a, b) if self.a_is_srca else (b, a)), word, phase)
        value = float(np.array(word, f"u{dst.storage.itemsize}").view(dst.storage))
        return not math.isfinite(value) or rounded(exact(value), self.packed, "nearest_away") == result


def _words(values: tuple[float, ...], source: Format) -> list[int]:
    """A face as the unpacker leaves it."""
    if source == FP16:
        words = np.array(values, np.float16).view(np.uint16).tolist()
    else:
        cut = FP32.fraction_bits - source.fraction_bits
        words = (np.array(values, np.float32).view(np.uint32) >> cut << cut).tolist()
    return [*words, *[0] * (FACE - len(values))]


@functools.cache
def _candidates(formats: Formats) -> dict[_Datapath, list[Device]]:
    """Devices that differ in nothing that matters share an entry."""
    found: dict[_Datapath, list[Device]] = {}
    if formats.scale or not {formats.a, formats.b} <= {BF16, FP16, TF32, FP32}:
        return found
    outputs = [fmt for fmt in (FP32, BF16, FP16) if formats.accumulate.holds(fmt)]
    chips = sorted(catalogue.devices(), key=str, reverse=True)
    for swaps, packed, is_wide, fidelity, chip in product(EITHER, outputs, EITHER, FIDELITIES, chips):
        settings = {"math_fidelity": fidelity, "fp32_dest_acc_en": is_wide, "swap_operands": swaps or None}
        try:
            device = lookup.device(chip, dtype=formats.dtype, out_dtype=packed, **settings)
        except DeviceError:  # fp16 beside another format
            continue
        tensix = Tensix(device)  # type: ignore[arg-type]
        if packed == FP16 and tensix.dst != FP16:  # which is not modelled
            continue
        unit = tensix.unit("multiply.products", "accumulate.align", "accumulate.round")
        sources = tuple(map(tensix.source_format, tensix.inputs))
        same = found.setdefault(_Datapath(unit, sources, swaps, tensix.dst if packed.holds(tensix.dst) else packed), [])
        if all(other.name != device.name for other in same):
            same.append(device)
    return found


def erratum_questions(formats: Formats) -> list[Dot]:
    """Sums of -1 in an fp32 Dst's last place, which tell Wormhole from Blackhole."""
    tops = [2.0**exponent for exponent in (10, 12)] if _candidates(formats) else []
    dots = (formats.dot([top, -top, -top * 2.0**-FP32.fraction_bits]) for top in tops)
    return [spread_out(dot, (0, 1, GROUP)) for dot in dots if dot]


def _is_plain(dot: Dot) -> bool:
    return dot.c == 0 and len(dot.a) <= FACE


def _agreeing(paths: list[_Datapath], answers: Answers) -> list[_Datapath]:
    return [path for path in paths if all(path.agrees(dot, x) for dot, x in answers.items() if _is_plain(dot))]


def _features(devices: list[Device]) -> dict[str, Setting | None]:
    """None where the devices that fit disagree."""
    each = [{"chip": x.architecture} | {key: x.settings.get(key, False) for key in _FEATURES} for x in devices]
    return {"rule": "tensix"} | {
        key: x if all(other[key] == x for other in each) else None for key, x in each[0].items()
    }


def recognised(box: BlackBox, answers: Answers, model: Device | None) -> UnitFit | None:
    """`model` settles which chip is named, where both fit."""
    formats, candidates = box.formats, _candidates(box.formats)
    if not (paths := _agreeing(list(candidates), dict(reversed(answers.items())))):  # random sums tell the most
        return None
    paths = _agreeing(paths, box.answers_if_held(erratum_questions(formats)))
    checks = [
        [dot for dot in questions.for_checking(formats, n) if dot not in answers] for n in range(questions.CHECKS)
    ]
    fresh = box.answers([dot for dots in checks for dot in dots if _is_plain(dot)])
    if not (devices := [device for path in _agreeing(paths, fresh) for device in candidates[path]]):
        return None
    device = next((x for x in devices if model and x.architecture == model.architecture), devices[0])

    with_c = [dot for dot in checks[0] if dot.c and len(dot.a) <= FACE]
    long = [dot for dot in checks[0] if not dot.c and len(dot.a) > FACE]
    others, refused = optional_answers(box, {_WITH_C: with_c, _LONG: long})
    extremes, also_refused = extremes_of(box)
    seen = fresh | others | extremes
    predicted = BlackBox(emulation(device), formats).answers(sorted(seen, key=lambda dot: len(dot.a)))
    found: dict[str, Example] = {}
    for dot, x in predicted.items():
        if not same_bits(seen[dot], x):
            about = kind_of_difference(dot, seen[dot], x, dot in extremes)
            if dot in others and not same_value(seen[dot], x):
                about = _WITH_C if dot.c else _LONG
            found.setdefault(about, Example.of(dot, formats, seen[dot], x))
    caveats = (*map(Caveat, found, found.values()), *refused, *also_refused)
    checked = sum(same_value(predicted[dot], x) for dot, x in fresh.items())
    return UnitFit(device, None, _features(devices), checked, caveats, known=tuple(devices))
