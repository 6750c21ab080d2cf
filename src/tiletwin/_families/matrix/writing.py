"""Writes a GPU device as a device file."""

import tomli_w

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.settings import split_pair
from tiletwin._families.matrix.device import MatrixDevice, element_format, mode_of
from tiletwin._families.matrix.files import FORMAT_VERSION
from tiletwin._formats.catalogue import Format


def device_file_text(device: MatrixDevice, evidence: Evidence) -> str:
    """The one mode that `device` selects, and its settings."""
    assert device.dtype
    mode = mode_of(device)
    inputs = list(dict.fromkeys(element_format(name).name for name in split_pair(device.dtype)))
    keys = {"inputs": inputs, "mixed": len(inputs) > 1, "accumulate": mode.accumulate, **mode.rule.keys}
    if mode.scale:
        keys |= {"scale_dtype": mode.scale, "scale_block": mode.scale_block}
    table = {key: value.name if isinstance(value, Format) else value for key, value in keys.items()}
    return tomli_w.dumps(
        {
            "format_version": FORMAT_VERSION,
            "source": evidence.source,
            "mode": [table | {"k": mode.k, "evidence": evidence.basis}],
            "settings": device.settings,
        }
    )
