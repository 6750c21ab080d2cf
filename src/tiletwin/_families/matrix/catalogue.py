"""The chips that device files describe: the built-in ones, users' own, and `custom`."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from tiletwin._devices.base import Chip
from tiletwin._devices.settings import spell, split_pair, word
from tiletwin._errors import DeviceError
from tiletwin._families.matrix.device import MatrixDevice, fitting_modes
from tiletwin._families.matrix.files import RULE_KEYS, read_device_file, read_modes
from tiletwin._families.matrix.modes import MatrixChip

_CHIPS = Path(__file__).with_name("chips")


@functools.cache
def _built_in(architecture: str) -> MatrixDevice:
    chip, _ = read_device_file(_CHIPS / f"{architecture}.toml", lambda parent: _built_in(word(parent))._chip)
    return MatrixDevice(architecture, chip.of_product(architecture))


def devices() -> Iterator[MatrixDevice]:
    return (_built_in(path.stem) for path in sorted(_CHIPS.glob("*.toml")))


def modes(device: MatrixDevice) -> Iterator[dict[str, object]]:
    for mode in fitting_modes(device):
        keys = mode.rule.keys | mode.switches
        if mode.scale:
            keys |= {"scale_dtype": mode.scale, "scale_block": mode.scale_block}
        if mode.c_format != mode.accumulate:
            keys["c_dtype"] = mode.c_format
        yield {
            "inputs": [fmt.name for fmt in mode.inputs],
            "accumulate": mode.accumulate.name,
            "instruction": f"{mode.instruction}.k{mode.k}",
            "evidence": mode.evidence.basis,
            "source": mode.evidence.source,
            "arithmetic": spell(keys),
        }


def from_file(name: str, settings: dict[str, object], find_chip: Callable[[object], Chip]) -> MatrixDevice:
    chip, made = read_device_file(Path(name), find_chip)
    return MatrixDevice(name, chip).replace(**(made | settings))


def custom(name: str, settings: dict[str, object]) -> MatrixDevice:
    """A one-mode chip, described by the keys of a device file's `[[mode]]` among the settings."""
    unit = {key: settings.pop(key) for key in sorted(settings) if key in RULE_KEYS or key in ("rule", "k")}
    unit = {key: value for key, value in unit.items() if value is not None}
    if not settings.get("dtype"):
        raise DeviceError("A custom device needs a dtype and a rule, as in custom:dtype=fp16,block=8,align_bits=24.")
    dtype = settings["dtype"]
    inputs = list(
        dtype if isinstance(dtype, tuple | list) else split_pair(dtype) if isinstance(dtype, str) else [dtype]
    )
    shared = {
        key: settings[key] for key in ("accumulate", "c_dtype", "scale_dtype", "scale_block") if settings.get(key)
    }
    own = tuple(read_modes(unit | shared | {"inputs": inputs, "mixed": True}, "the device's own settings"))
    chip = MatrixChip(name, "", (), own, nan="quiet")
    return MatrixDevice(name, chip, _definition=word(spell(unit))).replace(**settings)
