"""The Tensix chips, from their data files."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiletwin._families.tensix.device import FIDELITIES, TensixChip, TensixDevice
from tiletwin._formats.tile_formats import TILE_FORMATS


def devices() -> Iterator[TensixDevice]:
    for path in sorted(Path(__file__).with_name("chips").glob("*.toml")):
        table = tomllib.loads(path.read_text("utf-8"))
        aliases = tuple((text, name) for name, texts in table.pop("also").items() for text in texts)
        frozen: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in table.items()}
        yield TensixDevice(table["name"], TensixChip(**frozen, aliases=aliases))


def modes(device: TensixDevice) -> Iterator[dict[str, object]]:
    wide = [fmt.name for fmt in TILE_FORMATS if fmt.name != "fp16"]
    for inputs, dst in ((wide, "bf16"), (wide, "fp32"), (["fp16"], "fp16"), (["fp16"], "fp32")):
        yield {
            "inputs": inputs,
            "accumulate": dst,
            "instruction": "mvmul",
            "evidence": device.evidence.basis,
            "source": device.evidence.source,
            "arithmetic": ", ".join(FIDELITIES),
        }
