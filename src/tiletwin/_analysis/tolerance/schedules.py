"""The ways in which a card may sum an op, and which of them lose too much to count as sound."""

from typing import NamedTuple

import numpy as np

from tiletwin._analysis.diagnose.candidates import kinds_of, traces
from tiletwin._analysis.diagnose.sample import Sample
from tiletwin._analysis.diagnose.yardstick import rms
from tiletwin._analysis.variants import difference, variants
from tiletwin._devices.base import Device
from tiletwin._devices.settings import crossed
from tiletwin._ops.family import family_of

_RUN_WHOLE = 6


class Schedules(NamedTuple):
    sound: list[Device]
    """The declared device, and those with the largest errors."""
    lossy: list[Device]
    """The mildest of each kind."""


def schedules_of(sample: Sample, declared: Device, allows_lossy: bool) -> Schedules:
    """Those with the same products and the same output format. Each kind is tried at its ends and in its middle."""
    call, exact = sample.whole, sample.call.reference
    _, units, schedules = family_of(declared).diagnosing.suspects(call, declared)

    def error(device: Device) -> float:
        """Before the last rounding, which would hide it."""
        errors = (sample.result(device.replace(exact="output")) - exact)[np.isfinite(exact)]
        return rms(errors) if np.isfinite(errors).all() else np.inf

    # Orders in fp32 differ by more than twice, and a sum that happens to be exact must not rule them all out.
    own, size = error(declared), rms(exact[np.isfinite(exact)])
    limit = max(2 * own, float(np.clip(8 * own, 2.0**-20 * size, 2.0**-14 * size)))
    sound, lossy = dict[Device, float](), dict[frozenset[str], Device]()
    for kind in kinds_of(schedules):
        changes = crossed([{}, *units], [kind[0], kind[len(kind) // 2], kind[-1]])
        errors = {x: error(x) for x in variants(call, declared, changes) if traces(x) == traces(declared)}
        sound |= {x: lost for x, lost in errors.items() if lost <= limit or (allows_lossy and lost < np.inf)}
        for device in (x for x in errors if x not in sound):
            lossy.setdefault(frozenset(difference(declared, device)), device)
    worst = {lost: device for device, lost in reversed(sound.items())}  # many give the same bits
    simplest = [x for keys, x in lossy.items() if not any(other < keys for other in lossy)]
    return Schedules([*dict.fromkeys([declared, *(worst[x] for x in sorted(worst)[-_RUN_WHOLE:])])], simplest)
