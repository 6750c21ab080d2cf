"""The devices that changes of settings give, and the changes between two devices."""

from collections.abc import Iterable, Iterator

from tiletwin._devices.base import Device
from tiletwin._devices.settings import Change, spell
from tiletwin._errors import TiletwinError
from tiletwin._ops.op_call import OpCall


def variants(call: OpCall, device: Device, changes: Iterable[Change]) -> Iterator[Device]:
    """The distinct resolved devices that these changes give. Those that the chip lacks are left out."""
    seen = set()
    for change in changes:
        try:
            variant = call.resolve(device.replace(**change))
        except TiletwinError:
            continue
        if variant not in seen:
            seen.add(variant)
            yield variant


def difference(before: Device, after: Device) -> Change:
    """An unset flag and a false one are the same."""
    old, new = before.settings, after.settings
    return {key: new.get(key) for key in {**new, **old} if (old.get(key) or None) != (new.get(key) or None)}


def worded(change: Change) -> str:
    made = spell({key: value for key, value in change.items() if value is not None})
    dropped = [key for key, value in change.items() if value is None]
    return " and ".join(filter(None, [made, f"no {' or '.join(dropped)}" if dropped else ""]))
