"""The Tensix chips, from their data files."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiletwin._families.tensix.device import TensixChip, TensixDevice


def devices() -> Iterator[TensixDevice]:
    for path in sorted(Path(__file__).with_name("chips").glob("*.toml")):
        table = tomllib.loads(path.read_text("utf-8"))
        frozen: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in table.items()}
        yield TensixDevice(table["name"], TensixChip(**frozen))
