"""Recognises the built-in units that the search would not find, or not by their own rule."""

import functools
from collections import defaultdict

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._families.matrix import catalogue
from tiletwin._probing.dots import Dot, Formats, same_bits, same_value
from tiletwin._probing.hypothesis import Hypothesis
from tiletwin._probing.space import is_searched

_STRIDE = 23


@functools.cache
def known_units(formats: Formats) -> dict[Hypothesis, list[Device]]:
    found: defaultdict[Hypothesis, list[Device]] = defaultdict(list)
    for bare in catalogue.devices():
        for mode in bare._chip.modes:
            fits = (formats.a, formats.b) in mode.pairs and mode.accumulate == formats.accumulate
            if fits and not (mode.longest_k or formats.scale) and not is_searched(mode.rule, mode.accumulate):
                instruction = f"{mode.instruction}.k{mode.k}"
                device = lookup.device(
                    bare, dtype=formats.dtype, accumulate=mode.accumulate, instruction=instruction, **mode.switches
                )
                found[Hypothesis(mode.unit((formats.a, formats.b)), mode.accumulate)].append(device)
    return dict(found)


def gives(hypothesis: Hypothesis, answers: dict[Dot, float]) -> bool:
    """A rule that is only partly known is held to neither the signs of zeros nor a `c`."""
    is_partial = hypothesis.unit.rule.is_partly_known
    dots = [dot for dot in answers if not (is_partial and dot.c)]
    same = same_value if is_partial else same_bits
    # The plain model refutes most units within a few dots, which spares compiling their kernels.
    if not all(same(hypothesis.predict(dot), answers[dot]) for dot in dots[::-_STRIDE]):
        return False
    return all(map(same, hypothesis.compiled().ask(dots), map(answers.__getitem__, dots)))
