"""Which typical bugs a tolerance would catch."""

from collections.abc import Iterator

import numpy as np

from tiletwin._analysis.diagnose.k_slices import LOST, weighing, worded
from tiletwin._analysis.diagnose.sample import Sample
from tiletwin._analysis.diagnose.structure import SCALED
from tiletwin._analysis.diagnose.suspicions import Suspicion, mistakes, reductions
from tiletwin._arrays import Array
from tiletwin._formats.tile_formats import TILE


def _bugs(sample: Sample) -> Iterator[Suspicion]:
    part, depth = sample.call, sample.call.depth
    for percent in (0.1, 1, 5):
        yield Suspicion(f"{SCALED} by {percent}%", None, part.reference * percent / 100)
    if part.geometry.factors:
        for block in (slice(depth - length, depth) for length in (1, 8, TILE) if length < depth):
            yield Suspicion(f"{LOST} ({worded(block)})", None, weighing(part, block, 0).reference - part.reference)
    yield from reductions(sample)
    yield from mistakes(sample)


def caught_and_missed(sample: Sample, atol: float, rtol: float) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Each is planted in the sample's dump. A kind counts as caught only if all its forms are."""
    exact, missed = sample.call.reference, dict[str, Suspicion]()
    bugs = [bug for bug in _bugs(sample) if (np.abs(bug.change) > 1e-12 * np.abs(exact)).any()]
    for bug in bugs:
        errors: Array = np.abs(sample.observed + bug.change - exact)
        if not (errors > atol + rtol * np.abs(exact)).any():
            missed.setdefault(bug.pattern, bug)
    caught = dict.fromkeys(bug.pattern for bug in bugs if bug.pattern not in missed)
    return tuple(caught), tuple(bug.pattern + (f" ({bug.detail})" if bug.detail else "") for bug in missed.values())
