"""Selects ops of a model by kind or by place, to give them other settings."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

from tiletwin._devices.base import Device
from tiletwin._devices.scaling import displacing
from tiletwin._devices.settings import parse_list, word
from tiletwin._errors import DeviceError

CPU = "cpu"
OverridesLike: TypeAlias = Mapping[str, str | Mapping[str, object]] | Iterable[str] | None


class Site(NamedTuple):
    """One op of a model."""

    op: str
    name: str
    """Its dotted place, such as `blk.3.ffn_down` or `model.layers.3.mlp`."""
    kind: str = ""
    """In GGML its weight's type, and in PyTorch its module's class."""

    def matches(self, selector: str) -> bool:
        """A selector is an op, a kind or a run of the name's parts. `@` joins those that must all hold."""
        return all(
            fnmatchcase(self.op.lower(), part)
            or fnmatchcase(self.kind.lower(), part)
            or fnmatchcase(f".{self.name.lower()}.", f"*.{part}.*")
            for part in map(word, selector.split("@"))
        )


class Override(NamedTuple):
    selector: str
    settings: Mapping[str, object] | None
    """None leaves the op to the CPU."""


def read_overrides(given: OverridesLike, device: Device) -> list[Override]:
    """Each is checked against the device now, so that a slip does not surface in the middle of a run."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [text.partition(":")[::2] for text in ([given] if isinstance(given, str) else given or ())]
    overrides = []
    for selector, change in pairs:
        if not all(map(str.strip, selector.split("@"))) or not change:
            raise DeviceError(
                f"Cannot read the override {selector!r}. Write SELECTOR:SETTINGS, "
                "as in MUL_MAT@blk.3:math_fidelity=LoFi or SOFT_MAX:cpu."
            )
        if isinstance(change, str) and word(change) == CPU:
            overrides.append(Override(selector, None))
            continue
        settings = displacing(device, parse_list(change) if isinstance(change, str) else change)
        device.replace(**settings)
        overrides.append(Override(selector, settings))
    return overrides
