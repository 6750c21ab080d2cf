"""Reads a product's name as people type it and as drivers print it. Only whole names match."""

import difflib
import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tiletwin._devices.base import Device
from tiletwin._devices.settings import word
from tiletwin._errors import DeviceError, NotModelledError

_VENDORS = {
    **dict.fromkeys(("nvidia", "geforce", "tesla"), "NVIDIA"),
    **dict.fromkeys(("amd", "radeon", "instinct"), "AMD"),
    **dict.fromkeys(("intel", "xeon"), "Intel"),
    **dict.fromkeys(("aws", "amazon"), "AWS"),
    **{name.lower(): name for name in ("Google", "Graphcore", "Tenstorrent")},
}
_BRANDS = re.compile(f"(?:{'|'.join(_VENDORS)})*")
_MARKS = re.compile(r"\((r|tm)\)|[®™]|:(sramecc|xnack)[+-]")
_MEMORY = re.compile(r"\b\d+ ?gb\b")
_FILLER = re.compile(r"generation|edition|graphics|gpu|tensorcore|with(?=maxq)|design")
_LINE = re.compile(r"^rt?x")
HOW_TO_PROBE = (
    "To fit a device to it, run `tiletwin probe --target torch -o card.toml` on the card, or give --target a "
    "function of your own, or write questions to take there with `tiletwin probe --kit FOLDER`."
)


class Spelling(NamedTuple):
    key: str
    """What is left without brands, filler words and separators, and with the size of the memory last."""
    vendors: frozenset[str]

    @staticmethod
    def of(name: object) -> "Spelling":
        text = re.sub(r"[\s_-]+", " ", _MARKS.sub(" ", word(name)))
        text = (_MEMORY.sub("", text) + "".join(_MEMORY.findall(text))).replace(" ", "")
        brands = _BRANDS.match(text)
        assert brands
        key = _FILLER.sub("", text[brands.end() :]).replace("mobile", "laptop")
        return Spelling(key, frozenset(vendor for brand, vendor in _VENDORS.items() if brand in brands[0]))


class _Entry(NamedTuple):
    name: str
    architecture: Device
    vendors: frozenset[str]


class NameIndex:
    def __init__(self, architectures: Iterable[Device]) -> None:
        self._entries: dict[str, _Entry] = {}
        for bare in architectures:
            chip = bare._chip
            for text, name in (*((name, name) for name in (bare.name, *chip.products)), *chip.aliases):
                key, vendors = Spelling.of(text)
                self._entries[key] = _Entry(name, bare, vendors | {chip.vendor})
        self._entries = {_LINE.sub("", key): entry for key, entry in self._entries.items()} | self._entries

    def __contains__(self, name: object) -> bool:
        return Spelling.of(name).key in self._entries

    def find(self, name: object) -> tuple[str, Device]:
        """The canonical name, and the architecture. AMD's A10 is not NVIDIA's, so a brand must be the right one."""
        key, vendors = Spelling.of(name)
        if (entry := self._entries.get(key)) and vendors <= entry.vendors:
            return entry.name, entry.architecture
        for refusal in _refusals():
            if re.fullmatch(refusal["pattern"], key):
                advice = f" {HOW_TO_PROBE}" if refusal.get("can_probe", True) else ""
                raise NotModelledError(f"{name} is not modelled. {refusal['reason']}{advice}")
        nearest = dict.fromkeys(self._entries[x].name for x in difflib.get_close_matches(key[:80], self._entries))
        hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
        choices = ", ".join(sorted({entry.architecture.name for entry in self._entries.values()}))
        raise DeviceError(
            f"Unknown device {name!r}.{hint} Choices: {choices}, or a product that `tiletwin devices NAME` lists. "
            "Settings follow a colon, as in h100:dtype=bf16."
        )


@functools.cache
def _refusals() -> list[dict[str, str]]:
    return list(tomllib.loads(Path(__file__).with_name("refused.toml").read_text("utf-8"))["refused"])
